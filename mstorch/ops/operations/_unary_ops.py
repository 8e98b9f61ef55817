"""Elementwise primitives of one input."""

from __future__ import annotations

import operator

import torch

from ..._rules.pointwise import elementwise
from .._types import Result
from ..primitive import Primitive
from ._table import Renamed


class Neg(Renamed):
    """The negative of each element."""

    _func = staticmethod(torch.neg)
    _on_rows = staticmethod(operator.neg)


class Abs(Renamed):
    """The absolute value of each element."""

    _func = staticmethod(torch.abs)


class Square(Renamed):
    """The square of each element."""

    _func = staticmethod(torch.square)


class Sqrt(Renamed):
    """The square root of each element."""

    _func = staticmethod(torch.sqrt)


class Rsqrt(Renamed):
    """One over the square root of each element."""

    _func = staticmethod(torch.rsqrt)


class Reciprocal(Renamed):
    """One over each element."""

    _func = staticmethod(torch.reciprocal)


class Inv(Renamed):
    """One over each element. This is not a matrix inverse."""

    _func = staticmethod(torch.reciprocal)


class Exp(Renamed):
    """The exponential of each element."""

    _func = staticmethod(torch.exp)


class Expm1(Renamed):
    """`exp(x) - 1` of each element, accurate near zero."""

    _func = staticmethod(torch.expm1)


class Log(Renamed):
    """The natural logarithm of each element."""

    _func = staticmethod(torch.log)


class Log1p(Renamed):
    """`log(1 + x)` of each element, accurate near zero."""

    _func = staticmethod(torch.log1p)


class Sin(Renamed):
    """The sine of each element."""

    _func = staticmethod(torch.sin)


class Cos(Renamed):
    """The cosine of each element."""

    _func = staticmethod(torch.cos)


class Tan(Renamed):
    """The tangent of each element."""

    _func = staticmethod(torch.tan)


class Asin(Renamed):
    """The inverse sine of each element."""

    _func = staticmethod(torch.asin)


class ACos(Renamed):
    """The inverse cosine of each element."""

    _func = staticmethod(torch.acos)


class Atan(Renamed):
    """The inverse tangent of each element."""

    _func = staticmethod(torch.atan)


class Sinh(Renamed):
    """The hyperbolic sine of each element."""

    _func = staticmethod(torch.sinh)


class Cosh(Renamed):
    """The hyperbolic cosine of each element."""

    _func = staticmethod(torch.cosh)


class Asinh(Renamed):
    """The inverse hyperbolic sine of each element."""

    _func = staticmethod(torch.asinh)


class Acosh(Renamed):
    """The inverse hyperbolic cosine of each element."""

    _func = staticmethod(torch.acosh)


class Atanh(Renamed):
    """The inverse hyperbolic tangent of each element."""

    _func = staticmethod(torch.atanh)


class Sinc(Renamed):
    """`sin(pi * x) / (pi * x)` of each element, and 1 at zero."""

    _func = staticmethod(torch.sinc)


class Erf(Renamed):
    """The error function of each element."""

    _func = staticmethod(torch.erf)


class Erfc(Renamed):
    """One minus the error function of each element."""

    _func = staticmethod(torch.erfc)


class Erfinv(Renamed):
    """The inverse error function of each element."""

    _func = staticmethod(torch.erfinv)


class Lgamma(Renamed):
    """The logarithm of the absolute value of the gamma function of each element."""

    _func = staticmethod(torch.lgamma)


class Digamma(Renamed):
    """The derivative of the log-gamma function at each element."""

    _func = staticmethod(torch.digamma)


class Angle(Renamed):
    """The phase of each complex element, in radians."""

    _func = staticmethod(torch.angle)


class Conj(Renamed):
    """The complex conjugate of each element."""

    _func = staticmethod(torch.conj_physical)


class ComplexAbs(Renamed):
    """The magnitude of each complex element."""

    _func = staticmethod(torch.abs)


class BesselI0(Renamed):
    """The modified Bessel function of the first kind, of order 0."""

    _func = staticmethod(torch.special.i0)


class BesselI0e(Renamed):
    """The modified Bessel function I0, scaled by `exp(-abs(x))`."""

    _func = staticmethod(torch.special.i0e)


class BesselI1(Renamed):
    """The modified Bessel function of the first kind, of order 1."""

    _func = staticmethod(torch.special.i1)


class BesselI1e(Renamed):
    """The modified Bessel function I1, scaled by `exp(-abs(x))`."""

    _func = staticmethod(torch.special.i1e)


class Floor(Renamed):
    """Each element rounded down."""

    _func = staticmethod(torch.floor)


class Ceil(Renamed):
    """Each element rounded up."""

    _func = staticmethod(torch.ceil)


class Rint(Renamed):
    """Each element rounded to the nearest integer, with ties to even."""

    _func = staticmethod(torch.round)


class Trunc(Renamed):
    """Each element rounded towards zero."""

    _func = staticmethod(torch.trunc)


class Sign(Renamed):
    """-1, 0 or 1, by the sign of each element."""

    _func = staticmethod(torch.sign)


class IsNan(Renamed):
    """Whether each element is NaN."""

    _func = staticmethod(torch.isnan)


class IsInf(Renamed):
    """Whether each element is infinite."""

    _func = staticmethod(torch.isinf)


class IsFinite(Renamed):
    """Whether each element is neither infinite nor NaN."""

    _func = staticmethod(torch.isfinite)


class LogicalNot(Renamed):
    """Whether each element is zero."""

    _func = staticmethod(torch.logical_not)


class Invert(Renamed):
    """Each element with its bits flipped."""

    _func = staticmethod(torch.bitwise_not)


class PopulationCount(Renamed):
    """The number of set bits in each element."""

    _func = staticmethod(elementwise.population_count)


class _Bessel(Primitive):
    """The class name selects the function: BesselK1e is the scaled K of order 1."""

    def __call__(self, x: torch.Tensor) -> Result:
        kind, order, *scaled = list(type(self).__name__.removeprefix("Bessel").lower())
        return self._run(elementwise.bessel, x, "ke" if scaled else kind, int(order))


class BesselJ0(_Bessel):
    """The Bessel function of the first kind, of order 0."""


class BesselJ1(_Bessel):
    """The Bessel function of the first kind, of order 1."""


class BesselY0(_Bessel):
    """The Bessel function of the second kind, of order 0."""


class BesselY1(_Bessel):
    """The Bessel function of the second kind, of order 1."""


class BesselK0(_Bessel):
    """The modified Bessel function of the second kind, of order 0."""


class BesselK1(_Bessel):
    """The modified Bessel function of the second kind, of order 1."""


class BesselK0e(_Bessel):
    """The modified Bessel function K0, scaled by `exp(x)`."""


class BesselK1e(_Bessel):
    """The modified Bessel function K1, scaled by `exp(x)`."""


__all__ = [
    "ACos", "Abs", "Acosh", "Angle", "Asin", "Asinh", "Atan", "Atanh", "BesselI0", "BesselI0e",
    "BesselI1", "BesselI1e", "BesselJ0", "BesselJ1", "BesselK0", "BesselK0e", "BesselK1",
    "BesselK1e", "BesselY0", "BesselY1", "Ceil", "ComplexAbs", "Conj", "Cos", "Cosh", "Digamma",
    "Erf", "Erfc", "Erfinv", "Exp", "Expm1", "Floor", "Inv", "Invert", "IsFinite", "IsInf", "IsNan",
    "Lgamma", "Log", "Log1p", "LogicalNot", "Neg", "PopulationCount", "Reciprocal", "Rint", "Rsqrt",
    "Sign", "Sin", "Sinc", "Sinh", "Sqrt", "Square", "Tan", "Trunc",
]  # fmt: skip
