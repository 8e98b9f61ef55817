"""Functions of single elements. Operands broadcast, and `dtype` is the result's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

import torch

from ..ops._arguments import at
from ..ops._types import Operand, Result
from ._operands import DType, floating, promoted, tensor

_F = TypeVar("_F", bound=Callable[..., Result])


class _Unary(Protocol):
    def __call__(self, x: Operand, dtype: DType = None) -> Result: ...


class _Binary(Protocol):
    def __call__(self, x1: Operand, x2: Operand, dtype: DType = None) -> Result: ...


def _named(function: _F, name: str) -> _F:
    """Give a closure the name by which pickle finds it."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"NumPy's `{name}`, with the result cast to `dtype` if that is given."
    return function


def _unary(name: str, func: Callable[[Result], Result] | None = None) -> _Unary:
    compute = func or getattr(torch, name)

    def function(x: Operand, dtype: DType = None) -> Result:
        return tensor(compute(tensor(x)), dtype)

    return _named(function, name)


def _binary(name: str, func: Callable[[Result, Result], Result] | None = None) -> _Binary:
    compute = func or getattr(torch, name)

    def function(x1: Operand, x2: Operand, dtype: DType = None) -> Result:
        return tensor(compute(*promoted(x1, x2)), dtype)

    return _named(function, name)


abs = absolute = _unary("absolute", torch.abs)
sign = _unary("sign", lambda x: torch.sign(floating(x)))
reciprocal = _unary("reciprocal", lambda x: tensor(torch.reciprocal(x), x.dtype))
square, sqrt, exp, log = map(_unary, ("square", "sqrt", "exp", "log"))
sin, cos, tanh, floor, ceil = map(_unary, ("sin", "cos", "tanh", "floor", "ceil"))
isnan, isinf, isfinite = map(_unary, ("isnan", "isinf", "isfinite"))

add, subtract = _binary("add"), _binary("subtract", torch.sub)
multiply, divide = _binary("multiply", torch.mul), _binary("divide", torch.div)
floor_divide = _binary("floor_divide", partial(torch.div, rounding_mode="floor"))
mod = remainder = _binary("remainder")
power = _binary("power", torch.pow)
maximum, minimum = map(_binary, ("maximum", "minimum"))
equal, not_equal = _binary("equal", torch.eq), _binary("not_equal", torch.ne)
less, less_equal = _binary("less", torch.lt), _binary("less_equal", torch.le)
greater, greater_equal = _binary("greater", torch.gt), _binary("greater_equal", torch.ge)
logical_and, logical_or = map(_binary, ("logical_and", "logical_or"))


def round(a: Operand, decimals: int = 0) -> Result:
    """Each element rounded to `decimals` places. A half goes to the even neighbour."""
    x = tensor(a)
    if x.is_floating_point():
        return torch.round(x, decimals=decimals)
    return x if decimals >= 0 else torch.round(x.double(), decimals=decimals).to(x.dtype)


def clip(x: Operand, xmin: Operand | None, xmax: Operand | None, dtype: DType = None) -> Result:
    """Each element limited to `[xmin, xmax]`. One of the bounds may be None."""
    if xmin is None and xmax is None:
        raise ValueError(f"{at('clip')} needs xmin or xmax, but both are None.")
    x, *bounds = promoted(x, *(bound for bound in (xmin, xmax) if bound is not None))
    low, high = None if xmin is None else bounds[0], None if xmax is None else bounds[-1]
    return tensor(torch.clamp(x, low, high), dtype)


def where(condition: Operand, x: Operand, y: Operand) -> Result:
    """`x` where `condition` is not zero, and elsewhere `y`."""
    return torch.where(tensor(condition, bool), *promoted(x, y))
