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
from ._table import defined_in, renamed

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
Xdivy = renamed("Xdivy", elementwise.zero_or_divide)
Xlogy = renamed("Xlogy", torch.xlogy)
MulNoNan = renamed("MulNoNan", elementwise.multiply_or_zero)
TruncateDiv = renamed("TruncateDiv", elementwise.truncate_divide)
TruncateMod = renamed("TruncateMod", torch.fmod)
Fmax = renamed("Fmax", torch.fmax)
Fmin = renamed("Fmin", torch.fmin)
Hypot = renamed("Hypot", torch.hypot)
Heaviside = renamed("Heaviside", torch.heaviside)
NextAfter = renamed("NextAfter", torch.nextafter)
Gcd = renamed("Gcd", torch.gcd)
Lcm = renamed("Lcm", torch.lcm)
Igamma = renamed("Igamma", torch.igamma)
Igammac = renamed("Igammac", torch.igammac)
Complex = renamed("Complex", torch.complex)
Polar = renamed("Polar", torch.polar)
Zeta = renamed("Zeta", torch.special.zeta)
Lerp = renamed("Lerp", torch.lerp)
Addcmul = renamed("Addcmul", elementwise.add_product)
Addcdiv = renamed("Addcdiv", elementwise.add_quotient)

Neg = renamed("Neg", torch.neg, operator.neg)
Abs = renamed("Abs", torch.abs)
Square = renamed("Square", torch.square)
Sqrt = renamed("Sqrt", torch.sqrt)
Rsqrt = renamed("Rsqrt", torch.rsqrt)
Reciprocal = renamed("Reciprocal", torch.reciprocal)
Inv = renamed("Inv", torch.reciprocal)
Exp = renamed("Exp", torch.exp)
Expm1 = renamed("Expm1", torch.expm1)
Log = renamed("Log", torch.log)
Log1p = renamed("Log1p", torch.log1p)
Sin = renamed("Sin", torch.sin)
Cos = renamed("Cos", torch.cos)
Tan = renamed("Tan", torch.tan)
Asin = renamed("Asin", torch.asin)
ACos = renamed("ACos", torch.acos)
Atan = renamed("Atan", torch.atan)
Sinh = renamed("Sinh", torch.sinh)
Cosh = renamed("Cosh", torch.cosh)
Asinh = renamed("Asinh", torch.asinh)
Acosh = renamed("Acosh", torch.acosh)
Atanh = renamed("Atanh", torch.atanh)
Sinc = renamed("Sinc", torch.sinc)
Erf = renamed("Erf", torch.erf)
Erfc = renamed("Erfc", torch.erfc)
Erfinv = renamed("Erfinv", torch.erfinv)
Lgamma = renamed("Lgamma", torch.lgamma)
Digamma = renamed("Digamma", torch.digamma)
Angle = renamed("Angle", torch.angle)
Conj = renamed("Conj", torch.conj_physical)
ComplexAbs = renamed("ComplexAbs", torch.abs)
BesselI0 = renamed("BesselI0", torch.special.i0)
BesselI0e = renamed("BesselI0e", torch.special.i0e)
BesselI1 = renamed("BesselI1", torch.special.i1)
BesselI1e = renamed("BesselI1e", torch.special.i1e)
Floor = renamed("Floor", torch.floor)
Ceil = renamed("Ceil", torch.ceil)
Rint = renamed("Rint", torch.round)
Trunc = renamed("Trunc", torch.trunc)
Sign = renamed("Sign", torch.sign)
IsNan = renamed("IsNan", torch.isnan)
IsInf = renamed("IsInf", torch.isinf)
IsFinite = renamed("IsFinite", torch.isfinite)

Equal = renamed("Equal", torch.eq)
NotEqual = renamed("NotEqual", torch.ne)
Greater = renamed("Greater", torch.gt)
GreaterEqual = renamed("GreaterEqual", torch.ge)
Less = renamed("Less", torch.lt)
LessEqual = renamed("LessEqual", torch.le)
LogicalAnd = renamed("LogicalAnd", torch.logical_and)
LogicalOr = renamed("LogicalOr", torch.logical_or)
LogicalXor = renamed("LogicalXor", torch.logical_xor)
LogicalNot = renamed("LogicalNot", torch.logical_not)

BitwiseAnd = renamed("BitwiseAnd", torch.bitwise_and)
BitwiseOr = renamed("BitwiseOr", torch.bitwise_or)
BitwiseXor = renamed("BitwiseXor", torch.bitwise_xor)
LeftShift = renamed("LeftShift", torch.bitwise_left_shift)
RightShift = renamed("RightShift", torch.bitwise_right_shift)
Invert = renamed("Invert", torch.bitwise_not)
PopulationCount = renamed("PopulationCount", elementwise.population_count)


class _Bessel(Primitive):
    """The name says which: BesselK1e is the scaled function K of order 1."""

    def __call__(self, x: Any) -> Any:
        kind, order, *scaled = list(type(self).__name__.removeprefix("Bessel").lower())
        return self._run(elementwise.bessel, x, "ke" if scaled else kind, int(order))


BesselJ0, BesselJ1, BesselY0, BesselY1, BesselK0, BesselK1, BesselK0e, BesselK1e = (
    type(f"Bessel{name}", (_Bessel,), {"__module__": __name__})
    for name in ("J0", "J1", "Y0", "Y1", "K0", "K1", "K0e", "K1e")
)


class Round(Primitive):
    """To the nearest, and a half to the even neighbour."""

    def __call__(self, input: Any, decimals: int = 0) -> Any:
        return self._run(elementwise.rounded, input, decimals)


class Logit(Primitive):
    def __init__(self, eps: float = -1.0) -> None:
        super().__init__()
        self.eps = eps

    def __call__(self, input: Any) -> Any:
        return self._run(torch.logit, input, self.eps if self.eps >= 0 else None)


class NanToNum(Primitive):
    def __init__(self, nan: Any = None, posinf: Any = None, neginf: Any = None) -> None:
        super().__init__()
        self.nan, self.posinf, self.neginf = nan, posinf, neginf

    def __call__(self, input: Any) -> Any:
        return self._run(torch.nan_to_num, input, self.nan, self.posinf, self.neginf)


class ApproximateEqual(Primitive):
    def __init__(self, tolerance: float = 1e-5) -> None:
        super().__init__()
        self.tolerance = tolerance

    def __call__(self, x: Any, y: Any) -> Any:
        return self._run(elementwise.nearly_equal, x, y, self.tolerance)


class IsClose(Primitive):
    def __init__(self, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> None:
        super().__init__()
        self.rtol, self.atol, self.equal_nan = rtol, atol, equal_nan

    def __call__(self, input: Any, other: Any) -> Any:
        return self._run(torch.isclose, input, other, self.rtol, self.atol, self.equal_nan)


class AddN(Primitive):
    def __call__(self, x: Sequence[Any]) -> Any:
        if any(isinstance(term, RowTensor) for term in x):
            return sum(x[1:], x[0])
        return self._run(elementwise.add_all, list(x))


class AccumulateNV2(AddN):
    """AddN by another name."""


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
    if axis is None:
        return ()
    return tuple(map(int, axis)) if isinstance(axis, Sequence) else (int(axis),)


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
    """The mean of integers is an integer, rounded towards zero."""

    _func = staticmethod(torch.mean)

    def __call__(self, x: Any, axis: Any = ()) -> Any:
        if x.dtype.is_floating_point or x.dtype.is_complex:
            return super().__call__(x, axis)
        return super().__call__(x.to(torch.float64), axis).to(x.dtype)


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


__all__ = defined_in(globals())
