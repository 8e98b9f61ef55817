"""Arithmetic, comparisons, matrix products and reductions."""

# ruff: noqa: F403, F405

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._rules.linalg.matmul import matmul
from ..._rules.pointwise import elementwise
from ..._rules.reduction import reductions
from ..._runtime.base import ShapeError, user_line
from ...common.sparse_tensor import RowTensor
from .._overflow import as_status, is_status
from .._types import Operand, Result, Sizes
from ..primitive import Primitive
from ._binary_ops import *
from ._unary_ops import *


class Round(Primitive):
    """Each element rounded to `decimals` places, with ties to even."""

    def __call__(self, input: torch.Tensor, decimals: int = 0) -> Result:
        return self._run(elementwise.rounded, input, decimals)


class Logit(Primitive):
    """`log(x / (1 - x))`. An `eps` of 0 or more first clamps `x` to `[eps, 1 - eps]`."""

    def __init__(self, eps: float = -1.0) -> None:
        super().__init__()
        self.eps = eps

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(torch.logit, input, self.eps if self.eps >= 0 else None)


class NanToNum(Primitive):
    """Replaces NaN and infinities, by default with 0 and the type's extreme values."""

    def __init__(
        self, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
    ) -> None:
        super().__init__()
        self.nan, self.posinf, self.neginf = nan, posinf, neginf

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(torch.nan_to_num, input, self.nan, self.posinf, self.neginf)


class ApproximateEqual(Primitive):
    """Whether each pair of elements differs by less than `tolerance`."""

    def __init__(self, tolerance: float = 1e-5) -> None:
        super().__init__()
        self.tolerance = tolerance

    def __call__(self, x: torch.Tensor, y: torch.Tensor) -> Result:
        return self._run(elementwise.nearly_equal, x, y, self.tolerance)


class IsClose(Primitive):
    """Whether `abs(input - other) <= atol + rtol * abs(other)`, elementwise."""

    def __init__(self, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> None:
        super().__init__()
        self.rtol, self.atol, self.equal_nan = rtol, atol, equal_nan

    def __call__(self, input: torch.Tensor, other: torch.Tensor) -> Result:
        return self._run(torch.isclose, input, other, self.rtol, self.atol, self.equal_nan)


class AddN(Primitive):
    """The elementwise sum of a sequence of tensors or RowTensors."""

    def __call__(self, x: Sequence[torch.Tensor | RowTensor]) -> Any:
        if any(isinstance(term, RowTensor) for term in x):
            return sum(x[1:], x[0])
        return self._run(elementwise.add_all, list(x))


class AccumulateNV2(AddN):
    """AddN by another name."""


class _Write(Primitive):
    _method: Any

    def __call__(self, variable: torch.Tensor, value: Operand) -> Result:
        if not isinstance(value, torch.Tensor) and self._method is torch.Tensor.copy_:
            return self._run(torch.Tensor.fill_, variable, value)
        return self._run(self._method, variable, value)


class Assign(_Write):
    """Overwrites `variable` with `value`, in place."""

    _method = staticmethod(torch.Tensor.copy_)


class AssignAdd(_Write):
    """Adds `value` to `variable`, in place."""

    _method = staticmethod(torch.Tensor.add_)


class AssignSub(_Write):
    """Subtracts `value` from `variable`, in place."""

    _method = staticmethod(torch.Tensor.sub_)


class MatMul(Primitive):
    """A matrix product. A strategy describes the inputs as they are stored, before any transpose.

    With the attribute `forward_reduce_scatter`, a sharded inner dimension gives sharded rows.
    """

    def __init__(self, transpose_a: bool = False, transpose_b: bool = False) -> None:
        super().__init__()
        self.transpose_a, self.transpose_b = transpose_a, transpose_b

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> Result:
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
    if axis is None:
        return ()
    return tuple(map(int, axis)) if isinstance(axis, Sequence) else (int(axis),)


class _Reduce(Primitive):
    _func: Any

    def __init__(self, keep_dims: bool = False) -> None:
        super().__init__()
        self.keep_dims = keep_dims

    def __call__(self, x: torch.Tensor, axis: Sizes = ()) -> Result:
        return self._run(self._func, x, _axes(axis) or tuple(range(len(x.shape))), self.keep_dims)


class ReduceSum(_Reduce):
    """The sum over axes, in the input's type. No axes means all, or with `skip_mode` none."""

    _func = staticmethod(torch.sum)

    def __init__(self, keep_dims: bool = False, skip_mode: bool = False) -> None:
        super().__init__(keep_dims)
        self.skip_mode = skip_mode

    def __call__(self, x: torch.Tensor, axis: Sizes = ()) -> Result:
        if self.skip_mode and not _axes(axis):
            return x
        total = super().__call__(x, axis)
        if is_status(x):
            return as_status(total)
        return total if x.dtype.is_floating_point or x.dtype == torch.bool else total.to(x.dtype)


class ReduceMean(_Reduce):
    """The mean over axes, by default all. For integers it is rounded towards zero."""

    _func = staticmethod(torch.mean)

    def __call__(self, x: torch.Tensor, axis: Sizes = ()) -> Result:
        if x.dtype.is_floating_point or x.dtype.is_complex:
            return super().__call__(x, axis)
        return super().__call__(x.to(torch.float64), axis).to(x.dtype)


class ReduceMax(_Reduce):
    """The maximum over axes, by default all."""

    _func = staticmethod(torch.amax)


class ReduceMin(_Reduce):
    """The minimum over axes, by default all."""

    _func = staticmethod(torch.amin)


class ReduceProd(_Reduce):
    """The product over axes, by default all."""

    _func = staticmethod(reductions.product)


class ReduceAny(_Reduce):
    """Whether any element is true along the axes, by default all."""

    _func = staticmethod(torch.any)


class ReduceAll(_Reduce):
    """Whether every element is true along the axes, by default all."""

    _func = staticmethod(torch.all)


__all__ = [
    "ACos", "Abs", "AccumulateNV2", "Acosh", "Add", "AddN", "Addcdiv", "Addcmul", "Angle",
    "ApproximateEqual", "Asin", "Asinh", "Assign", "AssignAdd", "AssignSub", "Atan", "Atan2",
    "Atanh", "BatchMatMul", "BesselI0", "BesselI0e", "BesselI1", "BesselI1e", "BesselJ0",
    "BesselJ1", "BesselK0", "BesselK0e", "BesselK1", "BesselK1e", "BesselY0", "BesselY1",
    "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Ceil", "Complex", "ComplexAbs", "Conj", "Cos", "Cosh",
    "Digamma", "Div", "DivNoNan", "Equal", "Erf", "Erfc", "Erfinv", "Exp", "Expm1", "Floor",
    "FloorDiv", "FloorMod", "Fmax", "Fmin", "Gcd", "Greater", "GreaterEqual", "Heaviside", "Hypot",
    "Igamma", "Igammac", "Inv", "Invert", "IsClose", "IsFinite", "IsInf", "IsNan", "Lcm",
    "LeftShift", "Lerp", "Less", "LessEqual", "Lgamma", "Log", "Log1p", "LogicalAnd", "LogicalNot",
    "LogicalOr", "LogicalXor", "Logit", "MatMul", "Maximum", "Minimum", "Mod", "Mul", "MulNoNan",
    "NanToNum", "Neg", "NextAfter", "NotEqual", "Polar", "PopulationCount", "Pow", "RealDiv",
    "Reciprocal", "ReduceAll", "ReduceAny", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "RightShift", "Rint", "Round", "Rsqrt", "Sign", "Sin", "Sinc", "Sinh", "Sqrt",
    "Square", "SquaredDifference", "Sub", "Tan", "TensorAdd", "Trunc", "TruncateDiv", "TruncateMod",
    "Xdivy", "Xlogy", "Zeta",
]  # fmt: skip
