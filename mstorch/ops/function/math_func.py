"""Arithmetic, comparisons and matrix products as functions."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..._runtime.dispatch import dispatch
from ..._runtime.errors import user_line
from .. import operations as P
from ..operations._table import defined_in, renamed
from ._table import functional

add = tensor_add = functional(P.Add, "input other")
sub = tensor_sub = functional(P.Sub, "input other")
mul = multiply = tensor_mul = functional(P.Mul, "input other")
floor_divide = tensor_floordiv = functional(P.FloorDiv, "input other")
floor_div = functional(P.FloorDiv, "x|input y|other")
remainder = functional(P.FloorMod, "input other")
floor_mod = tensor_mod = functional(P.FloorMod, "x|input y|other")
fmod = functional(P.Mod, "input other")
pow = pows = tensor_pow = functional(P.Pow, "input exponent")
atan2 = arctan2 = functional(P.Atan2, "input other")
maximum = functional(P.Maximum, "input other")
minimum = functional(P.Minimum, "input other")
addn = accumulate_n = functional(P.AddN, "x")
neg = negative = functional(P.Neg)
abs = absolute = functional(P.Abs)
square = functional(P.Square)
sqrt = functional(P.Sqrt, "x|input")
rsqrt = functional(P.Rsqrt)
reciprocal = functional(P.Reciprocal)
exp = tensor_exp = functional(P.Exp)
expm1 = functional(P.Expm1)
log = functional(P.Log)
log1p = functional(P.Log1p)
erf = functional(P.Erf)
sin = functional(P.Sin)
cos = functional(P.Cos)
tan = functional(P.Tan)
floor = functional(P.Floor)
ceil = functional(P.Ceil)
round = functional(P.Round, "input decimals")
sign = functional(P.Sign)
isnan = functional(P.IsNan)
isfinite = functional(P.IsFinite)
equal = eq = functional(P.Equal, "input other")
not_equal = ne = functional(P.NotEqual, "input other")
greater = gt = tensor_gt = functional(P.Greater, "input other")
greater_equal = ge = tensor_ge = functional(P.GreaterEqual, "input other")
less = lt = tensor_lt = functional(P.Less, "input other")
less_equal = le = tensor_le = functional(P.LessEqual, "input other")
logical_and = functional(P.LogicalAnd, "input other")
logical_or = functional(P.LogicalOr, "input other")
logical_not = functional(P.LogicalNot)
tensor_div = functional(P.Div, "x y")
true_divide = functional(P.Div, "dividend divisor")
truncate_div = functional(P.TruncateDiv, "x y")
truncate_mod = functional(P.TruncateMod, "x y")
xdivy = functional(P.Xdivy, "x y")
xlogy = functional(P.Xlogy, "input other")
fmax = functional(P.Fmax, "input other")
fmin = functional(P.Fmin, "input other")
hypot = functional(P.Hypot, "input other")
heaviside = functional(P.Heaviside, "input values")
nextafter = functional(P.NextAfter, "input other")
gcd = functional(P.Gcd, "input other")
lcm = functional(P.Lcm, "input other")
igamma = functional(P.Igamma, "input other")
igammac = functional(P.Igammac, "input other")
zeta = functional(P.Zeta, "input other")
polar = functional(P.Polar, "abs angle")
lerp = functional(P.Lerp, "input end weight")
logical_xor = functional(P.LogicalXor, "input other")
bitwise_and = functional(P.BitwiseAnd, "input other")
bitwise_or = functional(P.BitwiseOr, "input other")
bitwise_xor = functional(P.BitwiseXor, "input other")
bitwise_left_shift = functional(P.LeftShift, "input other")
bitwise_right_shift = functional(P.RightShift, "input other")
invert = functional(P.Invert, "x")
population_count = functional(P.PopulationCount, "input_x")
inv = functional(P.Inv, "x")
asin = functional(P.Asin)
arcsin = functional(P.Asin, "x")
acos = arccos = functional(P.ACos)
atan = arctan = functional(P.Atan)
sinh = functional(P.Sinh)
cosh = functional(P.Cosh)
asinh = arcsinh = functional(P.Asinh)
acosh = arccosh = functional(P.Acosh)
atanh = arctanh = functional(P.Atanh)
sinc = functional(P.Sinc)
erfc = functional(P.Erfc)
erfinv = functional(P.Erfinv)
lgamma = functional(P.Lgamma)
digamma = functional(P.Digamma)
angle = functional(P.Angle)
conj = functional(P.Conj)
trunc = functional(P.Trunc)
isinf = functional(P.IsInf)
i0 = functional(P.BesselI0)
bessel_i0 = functional(P.BesselI0, "x")
bessel_i0e = functional(P.BesselI0e, "x")
bessel_i1 = functional(P.BesselI1, "x")
bessel_i1e = functional(P.BesselI1e, "x")
bessel_j0 = functional(P.BesselJ0, "x")
bessel_j1 = functional(P.BesselJ1, "x")
bessel_y0 = functional(P.BesselY0, "x")
bessel_y1 = functional(P.BesselY1, "x")
bessel_k0 = functional(P.BesselK0, "x")
bessel_k1 = functional(P.BesselK1, "x")
bessel_k0e = functional(P.BesselK0e, "x")
bessel_k1e = functional(P.BesselK1e, "x")

# MindSpore has no primitives for these.
exp2 = functional(renamed("Exp2", torch.exp2))
log2 = functional(renamed("Log2", torch.log2))
log10 = functional(renamed("Log10", torch.log10))
sgn = functional(renamed("Sgn", torch.sgn))
signbit = functional(renamed("Signbit", torch.signbit))
positive = functional(renamed("Positive", torch.positive))
isneginf = functional(renamed("Isneginf", torch.isneginf))
isposinf = functional(renamed("Isposinf", torch.isposinf))
isreal = functional(renamed("Isreal", torch.isreal))
frac = functional(renamed("Frac", torch.frac), "x")
deg2rad = functional(renamed("Deg2Rad", torch.deg2rad), "x")
rad2deg = functional(renamed("Rad2Deg", torch.rad2deg), "x")
copysign = functional(renamed("Copysign", torch.copysign), "x other")
ldexp = functional(renamed("Ldexp", torch.ldexp), "x other")
logaddexp = functional(renamed("Logaddexp", torch.logaddexp), "input other")
logaddexp2 = functional(renamed("Logaddexp2", torch.logaddexp2), "input other")
float_power = functional(renamed("FloatPower", torch.float_power), "input exponent")

matmul = functional(P.MatMul, "input other")
outer = ger = functional(P.Ger, "input vec2")
linspace = functional(P.LinSpace, "start end steps")
mv = functional(P.MatMul, "mat vec")
mm = functional(P.MatMul, "input mat2")
bmm = functional(P.BatchMatMul, "input_x mat2")


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    kinds = {None: P.Div, "floor": P.FloorDiv, "trunc": P.TruncateDiv}
    if rounding_mode not in kinds:
        raise ValueError(
            f"div at {user_line()} rounds by None, 'floor' or 'trunc', not {rounding_mode!r}."
        )
    return kinds[rounding_mode]()(input, other)


divide = div


def subtract(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return sub(input, other if alpha == 1 else other * alpha)


def addcmul(input: Any, tensor1: Any, tensor2: Any, value: Any = 1) -> Any:
    return P.Addcmul()(input, tensor1, tensor2, value)


def addcdiv(input: Any, tensor1: Any, tensor2: Any, value: Any = 1) -> Any:
    return P.Addcdiv()(input, tensor1, tensor2, value)


def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """Each limit is a number, a tensor or None."""
    if min is None and max is None:
        raise ValueError(f"clamp at {user_line()} needs a min or a max.")
    if isinstance(min, torch.Tensor) != isinstance(max, torch.Tensor) and min is not None:
        input, min = dispatch(torch.clamp, (input, min)), None  # torch takes two of one kind.
    return input if min is None and max is None else dispatch(torch.clamp, (input, min, max))


clip = clamp


def logit(input: Any, eps: float | None = None) -> Any:
    return dispatch(torch.logit, (input, eps))


def polygamma(n: Any, input: Any) -> Any:
    return dispatch(torch.polygamma, (int(n), input))


def nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    return P.NanToNum(nan, posinf, neginf)(input)


def approximate_equal(x: Any, y: Any, tolerance: float = 1e-5) -> Any:
    return P.ApproximateEqual(tolerance)(x, y)


def isclose(
    input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    return P.IsClose(rtol, atol, equal_nan)(input, other)


def einsum(equation: str, *operands: Any) -> Any:
    return dispatch(torch.einsum, (equation, *operands))


def tensor_dot(x1: Any, x2: Any, axes: Any) -> Any:
    return P.TensorDot(axes)(x1, x2)


def dot(input: Any, other: Any) -> Any:
    """As NumPy's: over the last axis of one and the last but one of the other."""
    return tensor_dot(input, other, (-1, -2 if other.ndim > 1 else 0))


def inner(input: Any, other: Any) -> Any:
    return dispatch(torch.inner, (input, other))


def cdist(x1: Any, x2: Any, p: float = 2.0) -> Any:
    return P.Cdist(p)(x1, x2)


def addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return dispatch(torch.addmm, (input, mat1, mat2), {"beta": beta, "alpha": alpha})


def addmv(input: Any, mat: Any, vec: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return dispatch(torch.addmv, (input, mat, vec), {"beta": beta, "alpha": alpha})


def addr(x: Any, vec1: Any, vec2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return dispatch(torch.addr, (x, vec1, vec2), {"beta": beta, "alpha": alpha})


def addbmm(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return dispatch(torch.addbmm, (input, batch1, batch2), {"beta": beta, "alpha": alpha})


def baddbmm(input: Any, batch1: Any, batch2: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    return dispatch(torch.baddbmm, (input, batch1, batch2), {"beta": beta, "alpha": alpha})


def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None) -> Any:
    start, end = (0, start) if end is None else (start, end)
    return P.Range(math.inf)._range(start, end, step, dtype)


def range(start: Any, end: Any, step: Any, maxlen: int = 1000000) -> Any:
    return P.Range(maxlen)(start, end, step)


def logspace(
    start: Any, end: Any, steps: int, base: Any = 10, *, dtype: Any = torch.float32
) -> Any:
    return (base ** linspace(start, end, steps).double()).to(dtype)


__all__ = defined_in(globals())
