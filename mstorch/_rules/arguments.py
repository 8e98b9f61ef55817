"""What many rules need to find torch's functions and to read their arguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial, reduce
from types import FunctionType, NotImplementedType

import torch
from torch import Tensor

from .._runtime.base import Function, no_dispatch, tensors_in
from .._runtime.dispatch import Operand, rewrite, spellings, takes
from .._runtime.state import current
from .._runtime.tensor import held_layout

Rewritten = Tensor | NotImplementedType  # the result of a rewrite that may decline


def count_operands(values: Iterable[object]) -> int:
    """How many tensors a signature function finds among these arguments, in lists too."""
    return sum(
        count_operands(value) if isinstance(value, (tuple, list)) else type(value) is Operand
        for value in values
    )


def functions_named(name: str) -> list[Function]:
    """All that torch has under a name, which may be in a module of its own, as "linalg.inv" is."""
    *path, own = name.split(".")
    func = getattr(reduce(getattr, path, torch), own, None)
    return spellings(own) if not path else [func] if func else []


def body_of(func: Function) -> Function:
    """A copy of one of torch's Python functions that does not hand its call to dispatch.

    The operators in its body still do.
    """
    asks = (f"has_torch_function{kind}" for kind in ("", "_unary", "_variadic"))
    names = {**func.__globals__, **dict.fromkeys(asks, lambda *_: False)}
    copy = FunctionType(func.__code__, names, None, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def composed(compositions: Mapping[str, Function]) -> None:
    """Rewrite the operators of these names, where an input is sharded.

    A call that does not fit the composition's parameters is left to torch.
    """
    for names, compose in compositions.items():
        for func in (func for name in names.split() for func in functions_named(name)):
            rewrite(func)(partial(_where_sharded, compose))


def _where_sharded(compose: Function, /, *args: object, **kwargs: object) -> object:
    rank = current()
    if not takes(compose, len(args), tuple(kwargs)):
        return NotImplemented
    with no_dispatch():
        is_sharded = any(held_layout(rank, t).axes for t in tensors_in((args, kwargs)))
    return compose(*args, **kwargs) if is_sharded else NotImplemented
