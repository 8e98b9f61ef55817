"""Arithmetic, comparisons and matrix products as functions."""

from __future__ import annotations

from typing import Any

import torch

from ..._runtime.dispatch import dispatch
from .. import operations as P
from ._table import functional, ours

add = tensor_add = functional(P.Add, "input other")
sub = subtract = functional(P.Sub, "input other")
mul = multiply = tensor_mul = functional(P.Mul, "input other")
floor_div = floor_divide = functional(P.FloorDiv, "input other")
floor_mod = remainder = functional(P.FloorMod, "input other")
fmod = functional(P.Mod, "input other")
pow = functional(P.Pow, "input exponent")
atan2 = functional(P.Atan2, "input other")
maximum = functional(P.Maximum, "input other")
minimum = functional(P.Minimum, "input other")
addn = functional(P.AddN, "x")
neg = negative = functional(P.Neg)
abs = functional(P.Abs)
square = functional(P.Square)
sqrt = functional(P.Sqrt)
rsqrt = functional(P.Rsqrt)
reciprocal = functional(P.Reciprocal)
exp = functional(P.Exp)
expm1 = functional(P.Expm1)
log = functional(P.Log)
log1p = functional(P.Log1p)
erf = functional(P.Erf)
sin = functional(P.Sin)
cos = functional(P.Cos)
tan = functional(P.Tan)
floor = functional(P.Floor)
ceil = functional(P.Ceil)
round = functional(P.Round)
sign = functional(P.Sign)
isnan = functional(P.IsNan)
isfinite = functional(P.IsFinite)
equal = eq = functional(P.Equal, "input other")
not_equal = ne = functional(P.NotEqual, "input other")
greater = gt = functional(P.Greater, "input other")
greater_equal = ge = functional(P.GreaterEqual, "input other")
less = lt = functional(P.Less, "input other")
less_equal = le = functional(P.LessEqual, "input other")
logical_and = functional(P.LogicalAnd, "input other")
logical_or = functional(P.LogicalOr, "input other")
logical_not = functional(P.LogicalNot)
matmul = functional(P.MatMul, "input other")
mm = functional(P.MatMul, "input mat2")
bmm = functional(P.BatchMatMul, "input_x mat2")


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return P.Div()(input, other)
    return dispatch(torch.div, (ours(input), other), {"rounding_mode": rounding_mode})


divide = div


__all__ = [
    "abs",
    "add",
    "addn",
    "atan2",
    "bmm",
    "ceil",
    "cos",
    "div",
    "divide",
    "eq",
    "equal",
    "erf",
    "exp",
    "expm1",
    "floor",
    "floor_div",
    "floor_divide",
    "floor_mod",
    "fmod",
    "ge",
    "greater",
    "greater_equal",
    "gt",
    "isfinite",
    "isnan",
    "le",
    "less",
    "less_equal",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "lt",
    "matmul",
    "maximum",
    "minimum",
    "mm",
    "mul",
    "multiply",
    "ne",
    "neg",
    "negative",
    "not_equal",
    "pow",
    "reciprocal",
    "remainder",
    "round",
    "rsqrt",
    "sign",
    "sin",
    "sqrt",
    "square",
    "sub",
    "subtract",
    "tan",
    "tensor_add",
    "tensor_mul",
]
