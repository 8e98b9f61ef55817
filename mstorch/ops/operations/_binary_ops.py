"""Elementwise primitives of two or more inputs, which broadcast."""

from __future__ import annotations

import operator

import torch

from ..._rules.pointwise import elementwise
from ._table import Renamed


class Add(Renamed):
    """The elementwise sum."""

    _func = staticmethod(torch.add)
    _on_rows = staticmethod(operator.add)


TensorAdd = Add


class Sub(Renamed):
    """The elementwise difference."""

    _func = staticmethod(torch.sub)
    _on_rows = staticmethod(operator.sub)


class Mul(Renamed):
    """The elementwise product."""

    _func = staticmethod(torch.mul)
    _on_rows = staticmethod(operator.mul)


class Div(Renamed):
    """The elementwise quotient. Integers give a floating-point result."""

    _func = staticmethod(torch.div)
    _on_rows = staticmethod(operator.truediv)


class RealDiv(Renamed):
    """The elementwise quotient, the same as Div."""

    _func = staticmethod(torch.div)
    _on_rows = staticmethod(operator.truediv)


class DivNoNan(Renamed):
    """The elementwise quotient, and 0 where the divisor is 0."""

    _func = staticmethod(elementwise.divide_or_zero)


class FloorDiv(Renamed):
    """The elementwise quotient, rounded down."""

    _func = staticmethod(elementwise.floor_divide)


class FloorMod(Renamed):
    """The elementwise remainder, with the sign of the divisor."""

    _func = staticmethod(torch.remainder)


class Mod(Renamed):
    """The elementwise remainder, with the sign of the dividend."""

    _func = staticmethod(torch.fmod)


class Pow(Renamed):
    """Each element of the first input to the power of the second."""

    _func = staticmethod(torch.pow)


class Maximum(Renamed):
    """The greater of each pair of elements. NaN propagates."""

    _func = staticmethod(torch.maximum)


class Minimum(Renamed):
    """The lesser of each pair of elements. NaN propagates."""

    _func = staticmethod(torch.minimum)


class SquaredDifference(Renamed):
    """The square of the elementwise difference."""

    _func = staticmethod(elementwise.squared_difference)


class Atan2(Renamed):
    """The angle of each point, given its y coordinate and then its x coordinate."""

    _func = staticmethod(torch.atan2)


class Xdivy(Renamed):
    """The elementwise quotient, and 0 where the dividend is 0."""

    _func = staticmethod(elementwise.zero_or_divide)


class Xlogy(Renamed):
    """The first input times the logarithm of the second, and 0 where the first is 0."""

    _func = staticmethod(torch.xlogy)


class MulNoNan(Renamed):
    """The elementwise product, and 0 where the second input is 0."""

    _func = staticmethod(elementwise.multiply_or_zero)


class TruncateDiv(Renamed):
    """The elementwise quotient, rounded towards zero."""

    _func = staticmethod(elementwise.truncate_divide)


class TruncateMod(Renamed):
    """The remainder of a division that rounds towards zero."""

    _func = staticmethod(torch.fmod)


class Fmax(Renamed):
    """The greater of each pair of elements, ignoring a NaN in one of them."""

    _func = staticmethod(torch.fmax)


class Fmin(Renamed):
    """The lesser of each pair of elements, ignoring a NaN in one of them."""

    _func = staticmethod(torch.fmin)


class Hypot(Renamed):
    """The root of the sum of the squares of each pair of elements."""

    _func = staticmethod(torch.hypot)


class Heaviside(Renamed):
    """0 for negative elements, 1 for positive ones, and the second input for zeros."""

    _func = staticmethod(torch.heaviside)


class NextAfter(Renamed):
    """The float that follows each element in the direction of the second input."""

    _func = staticmethod(torch.nextafter)


class Gcd(Renamed):
    """The greatest common divisor of each pair of integers."""

    _func = staticmethod(torch.gcd)


class Lcm(Renamed):
    """The least common multiple of each pair of integers."""

    _func = staticmethod(torch.lcm)


class Igamma(Renamed):
    """The regularized lower incomplete gamma function."""

    _func = staticmethod(torch.igamma)


class Igammac(Renamed):
    """The regularized upper incomplete gamma function."""

    _func = staticmethod(torch.igammac)


class Complex(Renamed):
    """Complex numbers from their real and imaginary parts."""

    _func = staticmethod(torch.complex)


class Polar(Renamed):
    """Complex numbers from their magnitudes and angles."""

    _func = staticmethod(torch.polar)


class Zeta(Renamed):
    """The Hurwitz zeta function of each pair of elements."""

    _func = staticmethod(torch.special.zeta)


class Lerp(Renamed):
    """Linear interpolation from the first input to the second, weighted by the third."""

    _func = staticmethod(torch.lerp)


class Addcmul(Renamed):
    """`input + value * x1 * x2`, called as `(input, x1, x2, value)`."""

    _func = staticmethod(elementwise.add_product)


class Addcdiv(Renamed):
    """`input + value * x1 / x2`, called as `(input, x1, x2, value)`."""

    _func = staticmethod(elementwise.add_quotient)


class Equal(Renamed):
    """Elementwise `==`."""

    _func = staticmethod(torch.eq)


class NotEqual(Renamed):
    """Elementwise `!=`."""

    _func = staticmethod(torch.ne)


class Greater(Renamed):
    """Elementwise `>`."""

    _func = staticmethod(torch.gt)


class GreaterEqual(Renamed):
    """Elementwise `>=`."""

    _func = staticmethod(torch.ge)


class Less(Renamed):
    """Elementwise `<`."""

    _func = staticmethod(torch.lt)


class LessEqual(Renamed):
    """Elementwise `<=`."""

    _func = staticmethod(torch.le)


class LogicalAnd(Renamed):
    """Whether both elements of each pair are nonzero."""

    _func = staticmethod(torch.logical_and)


class LogicalOr(Renamed):
    """Whether at least one element of each pair is nonzero."""

    _func = staticmethod(torch.logical_or)


class LogicalXor(Renamed):
    """Whether exactly one element of each pair is nonzero."""

    _func = staticmethod(torch.logical_xor)


class BitwiseAnd(Renamed):
    """Elementwise `&`."""

    _func = staticmethod(torch.bitwise_and)


class BitwiseOr(Renamed):
    """Elementwise `|`."""

    _func = staticmethod(torch.bitwise_or)


class BitwiseXor(Renamed):
    """Elementwise `^`."""

    _func = staticmethod(torch.bitwise_xor)


class LeftShift(Renamed):
    """Elementwise `<<`."""

    _func = staticmethod(torch.bitwise_left_shift)


class RightShift(Renamed):
    """Elementwise `>>`."""

    _func = staticmethod(torch.bitwise_right_shift)


__all__ = [
    "Add", "Addcdiv", "Addcmul", "Atan2", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Complex", "Div",
    "DivNoNan", "Equal", "FloorDiv", "FloorMod", "Fmax", "Fmin", "Gcd", "Greater", "GreaterEqual",
    "Heaviside", "Hypot", "Igamma", "Igammac", "Lcm", "LeftShift", "Lerp", "Less", "LessEqual",
    "LogicalAnd", "LogicalOr", "LogicalXor", "Maximum", "Minimum", "Mod", "Mul", "MulNoNan",
    "NextAfter", "NotEqual", "Polar", "Pow", "RealDiv", "RightShift", "SquaredDifference", "Sub",
    "TensorAdd", "TruncateDiv", "TruncateMod", "Xdivy", "Xlogy", "Zeta",
]  # fmt: skip
