"""Arithmetic, comparisons, matrix products and reductions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..._rules import elementwise, reductions
from ..._rules.matmul import matmul
from ..._runtime.errors import ShapeError, user_line
from ...common.sparse_tensor import RowTensor
from ..primitive import Primitive
from ._table import renamed

Add = TensorAdd = renamed("Add", torch.add, operator.add)
Sub = renamed("Sub", torch.sub, operator.sub)
Mul = renamed("Mul", torch.mul, operator.mul)
Div = renamed("Div", torch.div, operator.truediv)
RealDiv = renamed("RealDiv", torch.div, operator.truediv)
DivNoNan = renamed("DivNoNan", elementwise.divide_or_zero)
FloorDiv = renamed("FloorDiv", elementwise.floor_divide)
FloorMod = renamed("FloorMod", torch.remainder)
Mod = renamed("Mod", torch.fmod)
Pow = renamed("Pow", torch.pow)
Maximum = renamed("Maximum", torch.maximum)
Minimum = renamed("Minimum", torch.minimum)
SquaredDifference = renamed("SquaredDifference", elementwise.squared_difference)
Atan2 = renamed("Atan2", torch.atan2)

Neg = renamed("Neg", torch.neg, operator.neg)
Abs = renamed("Abs", torch.abs)
Square = renamed("Square", torch.square)
Sqrt = renamed("Sqrt", torch.sqrt)
Rsqrt = renamed("Rsqrt", torch.rsqrt)
Reciprocal = renamed("Reciprocal", torch.reciprocal)
Exp = renamed("Exp", torch.exp)
Expm1 = renamed("Expm1", torch.expm1)
Log = renamed("Log", torch.log)
Log1p = renamed("Log1p", torch.log1p)
Sin = renamed("Sin", torch.sin)
Cos = renamed("Cos", torch.cos)
Tan = renamed("Tan", torch.tan)
Erf = renamed("Erf", torch.erf)
Floor = renamed("Floor", torch.floor)
Ceil = renamed("Ceil", torch.ceil)
Round = renamed("Round", torch.round)
Sign = renamed("Sign", torch.sign)
IsNan = renamed("IsNan", torch.isnan)
IsFinite = renamed("IsFinite", torch.isfinite)

Equal = renamed("Equal", torch.eq)
NotEqual = renamed("NotEqual", torch.ne)
Greater = renamed("Greater", torch.gt)
GreaterEqual = renamed("GreaterEqual", torch.ge)
Less = renamed("Less", torch.lt)
LessEqual = renamed("LessEqual", torch.le)
LogicalAnd = renamed("LogicalAnd", torch.logical_and)
LogicalOr = renamed("LogicalOr", torch.logical_or)
LogicalNot = renamed("LogicalNot", torch.logical_not)


class AddN(Primitive):
    def __call__(self, x: Sequence[Any]) -> Any:
        if any(isinstance(term, RowTensor) for term in x):
            return sum(x[1:], x[0])
        return self._run(elementwise.add_all, list(x))


class _Write(Primitive):
    _method: Any

    def __call__(self, variable: Any, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) and self._method is torch.Tensor.copy_:
            return self._run(torch.Tensor.fill_, variable, value)
        return self._run(self._method, variable, value)


class Assign(_Write):
    _method = staticmethod(torch.Tensor.copy_)


class AssignAdd(_Write):
    _method = staticmethod(torch.Tensor.add_)


class AssignSub(_Write):
    _method = staticmethod(torch.Tensor.sub_)


class MatMul(Primitive):
    """A matrix product. A strategy describes the inputs as they are stored, before any transpose.

    With the attribute `forward_reduce_scatter`, a cut inner dimension leaves the rows cut too.
    """

    def __init__(self, transpose_a: bool = False, transpose_b: bool = False) -> None:
        super().__init__()
        self.transpose_a, self.transpose_b = transpose_a, transpose_b

    def __call__(self, a: Any, b: Any) -> Any:
        if not (self.transpose_a or self.transpose_b):
            return self._run(torch.matmul, a, b)
        if min(len(a.shape), len(b.shape)) < 2:
            raise ShapeError(
                f"{self.name} at {user_line()} cannot transpose {a.shape} and {b.shape}."
            )
        return self._run(matmul, a, b, self.transpose_a, self.transpose_b)


class BatchMatMul(MatMul):
    """Matrix products over leading dimensions, which broadcast."""


def _axes(axis: Any) -> tuple[int, ...]:
    axis = axis.tolist() if isinstance(axis, torch.Tensor) else axis
    return (
        ()
        if axis is None
        else tuple(map(int, axis))
        if isinstance(axis, Sequence)
        else (int(axis),)
    )


class _Reduce(Primitive):
    _func: Any

    def __init__(self, keep_dims: bool = False) -> None:
        super().__init__()
        self.keep_dims = keep_dims

    def __call__(self, x: Any, axis: Any = ()) -> Any:
        return self._run(self._func, x, _axes(axis) or tuple(range(len(x.shape))), self.keep_dims)


class ReduceSum(_Reduce):
    """Keeps an integer type, unlike `Tensor.sum`. With `skip_mode`, no axes means no sum."""

    _func = staticmethod(torch.sum)

    def __init__(self, keep_dims: bool = False, skip_mode: bool = False) -> None:
        super().__init__(keep_dims)
        self.skip_mode = skip_mode

    def __call__(self, x: Any, axis: Any = ()) -> Any:
        if self.skip_mode and not _axes(axis):
            return x
        total = super().__call__(x, axis)
        return total if x.dtype.is_floating_point or x.dtype == torch.bool else total.to(x.dtype)


class ReduceMean(_Reduce):
    _func = staticmethod(torch.mean)


class ReduceMax(_Reduce):
    _func = staticmethod(torch.amax)


class ReduceMin(_Reduce):
    _func = staticmethod(torch.amin)


class ReduceProd(_Reduce):
    _func = staticmethod(reductions.product)


class ReduceAny(_Reduce):
    _func = staticmethod(torch.any)


class ReduceAll(_Reduce):
    _func = staticmethod(torch.all)


__all__ = [
    "Abs",
    "Add",
    "AddN",
    "Assign",
    "AssignAdd",
    "AssignSub",
    "Atan2",
    "BatchMatMul",
    "Ceil",
    "Cos",
    "Div",
    "DivNoNan",
    "Equal",
    "Erf",
    "Exp",
    "Expm1",
    "Floor",
    "FloorDiv",
    "FloorMod",
    "Greater",
    "GreaterEqual",
    "IsFinite",
    "IsNan",
    "Less",
    "LessEqual",
    "Log",
    "Log1p",
    "LogicalAnd",
    "LogicalNot",
    "LogicalOr",
    "MatMul",
    "Maximum",
    "Minimum",
    "Mod",
    "Mul",
    "Neg",
    "NotEqual",
    "Pow",
    "RealDiv",
    "Reciprocal",
    "ReduceAll",
    "ReduceAny",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
    "ReduceSum",
    "Round",
    "Rsqrt",
    "Sign",
    "Sin",
    "Sqrt",
    "Square",
    "SquaredDifference",
    "Sub",
    "Tan",
    "TensorAdd",
]
