"""torch takes NumPy's keywords, and integers of many types. Rules see only the usual forms."""

import inspect
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base import SCALARS, Args, Function, Kwargs
from ..base.torch_private import overload_parameters
from .rule import REWRITES, RULES

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_NUMPY_KEYWORDS |= dict.fromkeys(("a", "x", "x1"), "input")


class _Parameters(NamedTuple):
    renamed: dict[str, str]  # the keywords that are NumPy's names for this function's own
    integers: frozenset[int | str]  # the positions and keywords at which a tensor is an integer


@lru_cache(maxsize=4096)
def _parameters(func: Function, count: int) -> _Parameters | None:
    """For a call with `count` positional arguments. None if the arguments must stay as they are."""
    name, is_ours = getattr(func, "__name__", "__"), "mstorch" in str(inspect.getmodule(func))
    has_rule = func in RULES or func in REWRITES
    if not has_rule or is_ours or name.startswith("__") or name in ("tensor", "as_tensor"):
        return None
    overloads = overload_parameters(name)
    if inspect.isfunction(func):  # Its positions need not be those of the operator of its name.
        return _Parameters({}, frozenset({"dim", "dims", "shape", "sizes", "split_size"}))
    known = {keyword for overload in overloads for keyword, _ in overload}
    renamed = {old: new for old, new in _NUMPY_KEYWORDS.items() if old not in known}
    return _Parameters(renamed, _integers(overloads, count))


def _integers(overloads: list[list[tuple[str, str]]], count: int) -> frozenset[int | str]:
    takes_value: dict[int | str, bool] = defaultdict(bool)
    for overload in overloads:
        # As in `x.view(2, 3)`, a list of integers may be spread over the arguments.
        is_spread = len(overload) > 1 and overload[1][1] == "List[int]"
        overload = overload + overload[1:2] * count * is_spread
        for position, (keyword, kind) in enumerate(overload if len(overload) >= count else ()):
            for at in (position, keyword):
                takes_value[at] |= any(word in kind for word in ("Tensor", "number", "float"))
    return frozenset(at for at, is_value in takes_value.items() if at and not is_value)


def _plain(value: object, is_integer: bool) -> object:
    """The value itself, unless it holds an integer of another type than Python's."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, (tuple, list)):
        items = [_plain(item, is_integer) for item in value]
        return value if all(a is b for a, b in zip(items, value)) else items
    if is_integer and isinstance(value, Tensor) and not value.ndim:
        is_exact = not (value.is_floating_point() or value.is_complex())
        return int(value) if is_exact and value.dtype != torch.bool else value
    return int(value) if isinstance(value, np.integer) else value


def usual_form(func: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The arguments as rules expect them, or None if they are so already. Dispatch must be on."""
    if (parameters := _parameters(func, len(args))) is None:
        return None
    (renamed, integers), given = parameters, list(args)
    changed = False
    for i, arg in enumerate(args):
        given[i] = _plain(arg, i in integers)
        changed |= given[i] is not arg
    options = {}
    for keyword, value in kwargs.items():
        if keyword == "out" and value is None:
            changed = True
            continue
        name = renamed.get(keyword, keyword)
        name = keyword if name in kwargs else name
        options[name] = _plain(value, name in integers)
        changed |= name != keyword or options[name] is not value
    return (given, options) if changed else None
