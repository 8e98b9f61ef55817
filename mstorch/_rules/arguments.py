"""What many rules need to find torch's functions and to read their arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from types import FunctionType, NotImplementedType
from typing import Any

import torch
from torch import Tensor

from .._runtime.base import Args, Function, no_dispatch, tensors_in
from .._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    declare,
    example,
    rewrite,
    spellings,
    takes,
)
from .._runtime.state import current
from .._runtime.tensor import held_layout
from .._sharding.layout import Box, Shape, full_box

Rewritten = Tensor | NotImplementedType  # the result of a rewrite that may decline


def operands_in(value: object) -> list[Operand]:
    """The tensors that a signature function finds in an argument, or in nested lists of them."""
    if isinstance(value, (tuple, list)):
        return [operand for item in value for operand in operands_in(item)]
    return [value] if isinstance(value, Operand) else []


def listed(args: Sequence[Any]) -> Sequence[Any]:
    """Values that torch takes either one by one, or in one list."""
    return args[0] if args and isinstance(args[0], (tuple, list)) else args


def place_of(ctx: LocalContext | None, x: Tensor) -> tuple[Box, Shape]:
    """The box of the first input's shard `x`, and the global shape. One device has no context."""
    if ctx:
        return ctx.box(), ctx.held[0].shape
    return full_box(x.shape), tuple(x.shape)


def declare_each(name: str, rule_for: Callable[..., Rule], *calls: Args) -> None:
    """Give each spelling its `rule_for(func, *examples)`. The first has the calls as examples."""
    for i, func in enumerate(spellings(name)):
        declare([func], rule_for(func, *(example(func, *call) for call in calls if not i)))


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
