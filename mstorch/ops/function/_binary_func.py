"""Elementwise functions of two or more inputs, which broadcast."""

from __future__ import annotations

from typing import Any, overload

import torch

from ...common.sparse_tensor import RowTensor
from .. import operations as P
from .._types import Operand, Result
from ._table import UNSET, TorchFunction, given

_add = P.Add()
_sub = P.Sub()
_mul = P.Mul()
_floor_divide = P.FloorDiv()
_remainder = P.FloorMod()
_fmod = P.Mod()
_pow = P.Pow()
_atan2 = P.Atan2()
_maximum = P.Maximum()
_minimum = P.Minimum()
_equal = P.Equal()
_not_equal = P.NotEqual()
_greater = P.Greater()
_greater_equal = P.GreaterEqual()
_less = P.Less()
_less_equal = P.LessEqual()
_logical_and = P.LogicalAnd()
_logical_or = P.LogicalOr()
_tensor_div = P.Div()
_truncate_div = P.TruncateDiv()
_truncate_mod = P.TruncateMod()
_xdivy = P.Xdivy()
_xlogy = P.Xlogy()
_fmax = P.Fmax()
_fmin = P.Fmin()
_hypot = P.Hypot()
_heaviside = P.Heaviside()
_nextafter = P.NextAfter()
_gcd = P.Gcd()
_lcm = P.Lcm()
_igamma = P.Igamma()
_igammac = P.Igammac()
_zeta = P.Zeta()
_polar = P.Polar()
_lerp = P.Lerp()
_logical_xor = P.LogicalXor()
_bitwise_and = P.BitwiseAnd()
_bitwise_or = P.BitwiseOr()
_bitwise_xor = P.BitwiseXor()
_bitwise_left_shift = P.LeftShift()
_bitwise_right_shift = P.RightShift()
_copysign = TorchFunction("Copysign", torch.copysign)
_ldexp = TorchFunction("Ldexp", torch.ldexp)
_logaddexp = TorchFunction("Logaddexp", torch.logaddexp)
_logaddexp2 = TorchFunction("Logaddexp2", torch.logaddexp2)
_float_power = TorchFunction("FloatPower", torch.float_power)


@overload
def add(input: Operand, other: Operand) -> Result: ...
@overload
def add(input: Operand | RowTensor, other: Operand | RowTensor) -> Any: ...
def add(input: Operand | RowTensor, other: Operand | RowTensor, *more: Operand) -> Any:
    """The elementwise sum."""
    return _add(input, other, *more)  # torch also takes (input, alpha, other).


tensor_add = add


@overload
def sub(input: Operand, other: Operand) -> Result: ...
@overload
def sub(input: Operand | RowTensor, other: Operand | RowTensor) -> Any: ...
def sub(input: Operand | RowTensor, other: Operand | RowTensor, *more: Operand) -> Any:
    """The elementwise difference."""
    return _sub(input, other, *more)  # torch also takes (input, alpha, other).


tensor_sub = sub


@overload
def mul(input: Operand, other: Operand) -> Result: ...
@overload
def mul(input: Operand | RowTensor, other: Operand | RowTensor) -> Any: ...
def mul(input: Operand | RowTensor, other: Operand | RowTensor) -> Any:
    """The elementwise product."""
    return _mul(input, other)


multiply = tensor_mul = mul


def floor_divide(input: Operand, other: Operand) -> Result:
    """The elementwise quotient, rounded down."""
    return _floor_divide(input, other)


tensor_floordiv = floor_divide


def floor_div(
    x: Operand = UNSET, y: Operand = UNSET, *, input: Operand = UNSET, other: Operand = UNSET
) -> Result:
    """The elementwise quotient, rounded down."""
    return _floor_divide(given("x or input", x, input), given("y or other", y, other))


def remainder(input: Operand, other: Operand) -> Result:
    """The elementwise remainder, with the sign of the divisor."""
    return _remainder(input, other)


def floor_mod(
    x: Operand = UNSET, y: Operand = UNSET, *, input: Operand = UNSET, other: Operand = UNSET
) -> Result:
    """The elementwise remainder, with the sign of the divisor."""
    return _remainder(given("x or input", x, input), given("y or other", y, other))


tensor_mod = floor_mod


def fmod(input: Operand, other: Operand) -> Result:
    """The elementwise remainder, with the sign of the dividend."""
    return _fmod(input, other)


def pow(input: Operand, exponent: Operand) -> Result:
    """Each element of the first input to the power of the second."""
    return _pow(input, exponent)


pows = tensor_pow = pow


def atan2(input: Operand, other: Operand) -> Result:
    """The angle of each point, given its y coordinate and then its x coordinate."""
    return _atan2(input, other)


arctan2 = atan2


def maximum(input: Operand, other: Operand) -> Result:
    """The greater of each pair of elements. NaN propagates."""
    return _maximum(input, other)


def minimum(input: Operand, other: Operand) -> Result:
    """The lesser of each pair of elements. NaN propagates."""
    return _minimum(input, other)


def equal(input: Operand, other: Operand) -> Result:
    """Elementwise `==`."""
    return _equal(input, other)


eq = equal


def not_equal(input: Operand, other: Operand) -> Result:
    """Elementwise `!=`."""
    return _not_equal(input, other)


ne = not_equal


def greater(input: Operand, other: Operand) -> Result:
    """Elementwise `>`."""
    return _greater(input, other)


gt = tensor_gt = greater


def greater_equal(input: Operand, other: Operand) -> Result:
    """Elementwise `>=`."""
    return _greater_equal(input, other)


ge = tensor_ge = greater_equal


def less(input: Operand, other: Operand) -> Result:
    """Elementwise `<`."""
    return _less(input, other)


lt = tensor_lt = less


def less_equal(input: Operand, other: Operand) -> Result:
    """Elementwise `<=`."""
    return _less_equal(input, other)


le = tensor_le = less_equal


def logical_and(input: Operand, other: Operand) -> Result:
    """Whether both elements of each pair are nonzero."""
    return _logical_and(input, other)


def logical_or(input: Operand, other: Operand) -> Result:
    """Whether at least one element of each pair is nonzero."""
    return _logical_or(input, other)


@overload
def tensor_div(x: Operand, y: Operand) -> Result: ...
@overload
def tensor_div(x: Operand | RowTensor, y: Operand | RowTensor) -> Any: ...
def tensor_div(x: Operand | RowTensor, y: Operand | RowTensor) -> Any:
    """The elementwise quotient. Integers give a floating-point result."""
    return _tensor_div(x, y)


@overload
def true_divide(dividend: Operand, divisor: Operand) -> Result: ...
@overload
def true_divide(dividend: Operand | RowTensor, divisor: Operand | RowTensor) -> Any: ...
def true_divide(dividend: Operand | RowTensor, divisor: Operand | RowTensor) -> Any:
    """The elementwise quotient. Integers give a floating-point result."""
    return _tensor_div(dividend, divisor)


def truncate_div(x: Operand, y: Operand) -> Result:
    """The elementwise quotient, rounded towards zero."""
    return _truncate_div(x, y)


def truncate_mod(x: Operand, y: Operand) -> Result:
    """The remainder of a division that rounds towards zero."""
    return _truncate_mod(x, y)


def xdivy(x: Operand, y: Operand) -> Result:
    """The elementwise quotient, and 0 where the dividend is 0."""
    return _xdivy(x, y)


def xlogy(input: Operand, other: Operand) -> Result:
    """The first input times the logarithm of the second, and 0 where the first is 0."""
    return _xlogy(input, other)


def fmax(input: Operand, other: Operand) -> Result:
    """The greater of each pair of elements, ignoring a NaN in one of them."""
    return _fmax(input, other)


def fmin(input: Operand, other: Operand) -> Result:
    """The lesser of each pair of elements, ignoring a NaN in one of them."""
    return _fmin(input, other)


def hypot(input: Operand, other: Operand) -> Result:
    """The root of the sum of the squares of each pair of elements."""
    return _hypot(input, other)


def heaviside(input: Operand, values: Operand) -> Result:
    """0 for negative elements, 1 for positive ones, and the second input for zeros."""
    return _heaviside(input, values)


def nextafter(input: Operand, other: Operand) -> Result:
    """The float that follows each element in the direction of the second input."""
    return _nextafter(input, other)


def gcd(input: Operand, other: Operand) -> Result:
    """The greatest common divisor of each pair of integers."""
    return _gcd(input, other)


def lcm(input: Operand, other: Operand) -> Result:
    """The least common multiple of each pair of integers."""
    return _lcm(input, other)


def igamma(input: Operand, other: Operand) -> Result:
    """The regularized lower incomplete gamma function."""
    return _igamma(input, other)


def igammac(input: Operand, other: Operand) -> Result:
    """The regularized upper incomplete gamma function."""
    return _igammac(input, other)


def zeta(input: Operand, other: Operand) -> Result:
    """The Hurwitz zeta function of each pair of elements."""
    return _zeta(input, other)


def polar(abs: Operand, angle: Operand) -> Result:
    """Complex numbers from their magnitudes and angles."""
    return _polar(abs, angle)


def lerp(input: Operand, end: Operand, weight: Operand) -> Result:
    """Linear interpolation from the first input to the second, weighted by the third."""
    return _lerp(input, end, weight)


def logical_xor(input: Operand, other: Operand) -> Result:
    """Whether exactly one element of each pair is nonzero."""
    return _logical_xor(input, other)


def bitwise_and(input: Operand, other: Operand) -> Result:
    """Elementwise `&`."""
    return _bitwise_and(input, other)


def bitwise_or(input: Operand, other: Operand) -> Result:
    """Elementwise `|`."""
    return _bitwise_or(input, other)


def bitwise_xor(input: Operand, other: Operand) -> Result:
    """Elementwise `^`."""
    return _bitwise_xor(input, other)


def bitwise_left_shift(input: Operand, other: Operand) -> Result:
    """Elementwise `<<`."""
    return _bitwise_left_shift(input, other)


def bitwise_right_shift(input: Operand, other: Operand) -> Result:
    """Elementwise `>>`."""
    return _bitwise_right_shift(input, other)


def copysign(x: Operand, other: Operand) -> Result:
    """The magnitudes of `x` with the signs of `other`."""
    return _copysign(x, other)


def ldexp(x: Operand, other: Operand) -> Result:
    """`x * 2**other`, elementwise."""
    return _ldexp(x, other)


def logaddexp(input: Operand, other: Operand) -> Result:
    """`log(exp(input) + exp(other))`, computed without overflow."""
    return _logaddexp(input, other)


def logaddexp2(input: Operand, other: Operand) -> Result:
    """`log2(2**input + 2**other)`, computed without overflow."""
    return _logaddexp2(input, other)


def float_power(input: Operand, exponent: Operand) -> Result:
    """`input ** exponent`, computed and returned in double precision."""
    return _float_power(input, exponent)


__all__ = [
    "add", "arctan2", "atan2", "bitwise_and", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "copysign", "eq", "equal", "float_power", "floor_div",
    "floor_divide", "floor_mod", "fmax", "fmin", "fmod", "gcd", "ge", "greater", "greater_equal",
    "gt", "heaviside", "hypot", "igamma", "igammac", "lcm", "ldexp", "le", "lerp", "less",
    "less_equal", "logaddexp", "logaddexp2", "logical_and", "logical_or", "logical_xor", "lt",
    "maximum", "minimum", "mul", "multiply", "ne", "nextafter", "not_equal", "polar", "pow", "pows",
    "remainder", "sub", "tensor_add", "tensor_div", "tensor_floordiv", "tensor_ge", "tensor_gt",
    "tensor_le", "tensor_lt", "tensor_mod", "tensor_mul", "tensor_pow", "tensor_sub", "true_divide",
    "truncate_div", "truncate_mod", "xdivy", "xlogy", "zeta",
]  # fmt: skip
