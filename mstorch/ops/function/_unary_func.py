"""Elementwise functions of one input."""

from __future__ import annotations

from typing import Any, overload

import torch

from ...common.sparse_tensor import RowTensor
from .. import operations as P
from .._types import Operand, Result
from ._table import UNSET, TorchFunction, given

_neg = P.Neg()
_abs = P.Abs()
_square = P.Square()
_sqrt = P.Sqrt()
_rsqrt = P.Rsqrt()
_reciprocal = P.Reciprocal()
_exp = P.Exp()
_expm1 = P.Expm1()
_log = P.Log()
_log1p = P.Log1p()
_erf = P.Erf()
_sin = P.Sin()
_cos = P.Cos()
_tan = P.Tan()
_floor = P.Floor()
_ceil = P.Ceil()
_round = P.Round()
_sign = P.Sign()
_isnan = P.IsNan()
_isfinite = P.IsFinite()
_logical_not = P.LogicalNot()
_invert = P.Invert()
_population_count = P.PopulationCount()
_inv = P.Inv()
_asin = P.Asin()
_acos = P.ACos()
_atan = P.Atan()
_sinh = P.Sinh()
_cosh = P.Cosh()
_asinh = P.Asinh()
_acosh = P.Acosh()
_atanh = P.Atanh()
_sinc = P.Sinc()
_erfc = P.Erfc()
_erfinv = P.Erfinv()
_lgamma = P.Lgamma()
_digamma = P.Digamma()
_angle = P.Angle()
_conj = P.Conj()
_trunc = P.Trunc()
_isinf = P.IsInf()
_i0 = P.BesselI0()
_bessel_i0e = P.BesselI0e()
_bessel_i1 = P.BesselI1()
_bessel_i1e = P.BesselI1e()
_bessel_j0 = P.BesselJ0()
_bessel_j1 = P.BesselJ1()
_bessel_y0 = P.BesselY0()
_bessel_y1 = P.BesselY1()
_bessel_k0 = P.BesselK0()
_bessel_k1 = P.BesselK1()
_bessel_k0e = P.BesselK0e()
_bessel_k1e = P.BesselK1e()
_exp2 = TorchFunction("Exp2", torch.exp2)
_log2 = TorchFunction("Log2", torch.log2)
_log10 = TorchFunction("Log10", torch.log10)
_sgn = TorchFunction("Sgn", torch.sgn)
_signbit = TorchFunction("Signbit", torch.signbit)
_positive = TorchFunction("Positive", torch.positive)
_isneginf = TorchFunction("Isneginf", torch.isneginf)
_isposinf = TorchFunction("Isposinf", torch.isposinf)
_isreal = TorchFunction("Isreal", torch.isreal)
_frac = TorchFunction("Frac", torch.frac)
_deg2rad = TorchFunction("Deg2Rad", torch.deg2rad)
_rad2deg = TorchFunction("Rad2Deg", torch.rad2deg)


@overload
def neg(input: Operand) -> Result: ...
@overload
def neg(input: Operand | RowTensor) -> Any: ...
def neg(input: Operand | RowTensor) -> Any:
    """The negative of each element."""
    return _neg(input)


negative = neg


def abs(input: Operand) -> Result:
    """The absolute value of each element."""
    return _abs(input)


absolute = abs


def square(input: Operand) -> Result:
    """The square of each element."""
    return _square(input)


def sqrt(x: Operand = UNSET, *, input: Operand = UNSET) -> Result:
    """The square root of each element."""
    return _sqrt(given("x or input", x, input))


def rsqrt(input: Operand) -> Result:
    """One over the square root of each element."""
    return _rsqrt(input)


def reciprocal(input: Operand) -> Result:
    """One over each element."""
    return _reciprocal(input)


def exp(input: Operand) -> Result:
    """The exponential of each element."""
    return _exp(input)


tensor_exp = exp


def expm1(input: Operand) -> Result:
    """`exp(x) - 1` of each element, accurate near zero."""
    return _expm1(input)


def log(input: Operand) -> Result:
    """The natural logarithm of each element."""
    return _log(input)


def log1p(input: Operand) -> Result:
    """`log(1 + x)` of each element, accurate near zero."""
    return _log1p(input)


def erf(input: Operand) -> Result:
    """The error function of each element."""
    return _erf(input)


def sin(input: Operand) -> Result:
    """The sine of each element."""
    return _sin(input)


def cos(input: Operand) -> Result:
    """The cosine of each element."""
    return _cos(input)


def tan(input: Operand) -> Result:
    """The tangent of each element."""
    return _tan(input)


def floor(input: Operand) -> Result:
    """Each element rounded down."""
    return _floor(input)


def ceil(input: Operand) -> Result:
    """Each element rounded up."""
    return _ceil(input)


def round(input: torch.Tensor, decimals: int = 0) -> Result:
    """Each element rounded to `decimals` places, with ties to even."""
    return _round(input, decimals)


def sign(input: Operand) -> Result:
    """-1, 0 or 1, by the sign of each element."""
    return _sign(input)


def isnan(input: Operand) -> Result:
    """Whether each element is NaN."""
    return _isnan(input)


def isfinite(input: Operand) -> Result:
    """Whether each element is neither infinite nor NaN."""
    return _isfinite(input)


def logical_not(input: Operand) -> Result:
    """Whether each element is zero."""
    return _logical_not(input)


def invert(x: Operand) -> Result:
    """Each element with its bits flipped."""
    return _invert(x)


def population_count(input_x: Operand) -> Result:
    """The number of set bits in each element."""
    return _population_count(input_x)


def inv(x: Operand) -> Result:
    """One over each element. This is not a matrix inverse."""
    return _inv(x)


def asin(input: Operand) -> Result:
    """The inverse sine of each element."""
    return _asin(input)


def arcsin(x: Operand) -> Result:
    """The inverse sine of each element."""
    return _asin(x)


def acos(input: Operand) -> Result:
    """The inverse cosine of each element."""
    return _acos(input)


arccos = acos


def atan(input: Operand) -> Result:
    """The inverse tangent of each element."""
    return _atan(input)


arctan = atan


def sinh(input: Operand) -> Result:
    """The hyperbolic sine of each element."""
    return _sinh(input)


def cosh(input: Operand) -> Result:
    """The hyperbolic cosine of each element."""
    return _cosh(input)


def asinh(input: Operand) -> Result:
    """The inverse hyperbolic sine of each element."""
    return _asinh(input)


arcsinh = asinh


def acosh(input: Operand) -> Result:
    """The inverse hyperbolic cosine of each element."""
    return _acosh(input)


arccosh = acosh


def atanh(input: Operand) -> Result:
    """The inverse hyperbolic tangent of each element."""
    return _atanh(input)


arctanh = atanh


def sinc(input: Operand) -> Result:
    """`sin(pi * x) / (pi * x)` of each element, and 1 at zero."""
    return _sinc(input)


def erfc(input: Operand) -> Result:
    """One minus the error function of each element."""
    return _erfc(input)


def erfinv(input: Operand) -> Result:
    """The inverse error function of each element."""
    return _erfinv(input)


def lgamma(input: Operand) -> Result:
    """The logarithm of the absolute value of the gamma function of each element."""
    return _lgamma(input)


def digamma(input: Operand) -> Result:
    """The derivative of the log-gamma function at each element."""
    return _digamma(input)


def angle(input: Operand) -> Result:
    """The phase of each complex element, in radians."""
    return _angle(input)


def conj(input: Operand) -> Result:
    """The complex conjugate of each element."""
    return _conj(input)


def trunc(input: Operand) -> Result:
    """Each element rounded towards zero."""
    return _trunc(input)


def isinf(input: Operand) -> Result:
    """Whether each element is infinite."""
    return _isinf(input)


def i0(input: Operand) -> Result:
    """The modified Bessel function of the first kind, of order 0."""
    return _i0(input)


def bessel_i0(x: Operand) -> Result:
    """The modified Bessel function of the first kind, of order 0."""
    return _i0(x)


def bessel_i0e(x: Operand) -> Result:
    """The modified Bessel function I0, scaled by `exp(-abs(x))`."""
    return _bessel_i0e(x)


def bessel_i1(x: Operand) -> Result:
    """The modified Bessel function of the first kind, of order 1."""
    return _bessel_i1(x)


def bessel_i1e(x: Operand) -> Result:
    """The modified Bessel function I1, scaled by `exp(-abs(x))`."""
    return _bessel_i1e(x)


def bessel_j0(x: torch.Tensor) -> Result:
    """The Bessel function of the first kind, of order 0."""
    return _bessel_j0(x)


def bessel_j1(x: torch.Tensor) -> Result:
    """The Bessel function of the first kind, of order 1."""
    return _bessel_j1(x)


def bessel_y0(x: torch.Tensor) -> Result:
    """The Bessel function of the second kind, of order 0."""
    return _bessel_y0(x)


def bessel_y1(x: torch.Tensor) -> Result:
    """The Bessel function of the second kind, of order 1."""
    return _bessel_y1(x)


def bessel_k0(x: torch.Tensor) -> Result:
    """The modified Bessel function of the second kind, of order 0."""
    return _bessel_k0(x)


def bessel_k1(x: torch.Tensor) -> Result:
    """The modified Bessel function of the second kind, of order 1."""
    return _bessel_k1(x)


def bessel_k0e(x: torch.Tensor) -> Result:
    """The modified Bessel function K0, scaled by `exp(x)`."""
    return _bessel_k0e(x)


def bessel_k1e(x: torch.Tensor) -> Result:
    """The modified Bessel function K1, scaled by `exp(x)`."""
    return _bessel_k1e(x)


def exp2(input: Operand) -> Result:
    """2 to the power of each element."""
    return _exp2(input)


def log2(input: Operand) -> Result:
    """The base-2 logarithm of each element."""
    return _log2(input)


def log10(input: Operand) -> Result:
    """The base-10 logarithm of each element."""
    return _log10(input)


def sgn(input: Operand) -> Result:
    """The sign of each element, which for a complex one is `x / abs(x)`."""
    return _sgn(input)


def signbit(input: Operand) -> Result:
    """Whether the sign bit of each element is set."""
    return _signbit(input)


def positive(input: Operand) -> Result:
    """The input's values, unchanged: unary `+`."""
    return _positive(input)


def isneginf(input: Operand) -> Result:
    """Whether each element is negative infinity."""
    return _isneginf(input)


def isposinf(input: Operand) -> Result:
    """Whether each element is positive infinity."""
    return _isposinf(input)


def isreal(input: Operand) -> Result:
    """Whether each element has no imaginary part."""
    return _isreal(input)


def frac(x: Operand) -> Result:
    """The fractional part of each element, with the element's sign."""
    return _frac(x)


def deg2rad(x: Operand) -> Result:
    """Each angle converted from degrees to radians."""
    return _deg2rad(x)


def rad2deg(x: Operand) -> Result:
    """Each angle converted from radians to degrees."""
    return _rad2deg(x)


__all__ = [
    "abs", "absolute", "acos", "acosh", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctanh", "asin", "asinh", "atan", "atanh", "bessel_i0", "bessel_i0e", "bessel_i1",
    "bessel_i1e", "bessel_j0", "bessel_j1", "bessel_k0", "bessel_k0e", "bessel_k1", "bessel_k1e",
    "bessel_y0", "bessel_y1", "ceil", "conj", "cos", "cosh", "deg2rad", "digamma", "erf", "erfc",
    "erfinv", "exp", "exp2", "expm1", "floor", "frac", "i0", "inv", "invert", "isfinite", "isinf",
    "isnan", "isneginf", "isposinf", "isreal", "lgamma", "log", "log1p", "log2", "log10",
    "logical_not", "neg", "negative", "population_count", "positive", "rad2deg", "reciprocal",
    "round", "rsqrt", "sgn", "sign", "signbit", "sin", "sinc", "sinh", "sqrt", "square", "tan",
    "tensor_exp", "trunc",
]  # fmt: skip
