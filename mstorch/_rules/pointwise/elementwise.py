"""Operators that treat each element alone, with broadcasting."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import accumulator
from ..._runtime.dispatch import (
    Operand,
    Rule,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
    spellings,
)
from ..arguments import operands_in

_UNARY = """abs absolute neg negative positive square sign sgn exp exp2 expm1 sin cos tan sinh cosh
    tanh asinh atan erf erfc sigmoid ceil floor round trunc frac isnan isinf isfinite nan_to_num
    logical_not relu relu6 elu selu celu gelu silu mish softplus softsign leaky_relu hardtanh
    hardswish hardsigmoid hardshrink softshrink tanhshrink logsigmoid clone zeros_like ones_like"""
_UNARY_ON_UNIT = "log log2 log10 log1p sqrt rsqrt reciprocal asin acos atanh erfinv logit lgamma"
_BINARY = """add sub subtract rsub mul multiply maximum minimum fmax fmin atan2 hypot logaddexp
    copysign eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose logical_and
    logical_or logical_xor clamp_min clamp_max"""
_BINARY_ON_POSITIVES = "div divide true_divide remainder fmod pow xlogy"
_BITWISE = "bitwise_and bitwise_or bitwise_xor"
_TERNARY = "addcmul lerp clamp clip"
_OTHERS = """where masked_fill addcdiv threshold bitwise_not copy_ fill_ zero_ empty_like full_like
    floor_divide to_dense"""
_RARER = """acosh arccos arccosh arcsin arcsinh arctan arctanh arctan2 angle conj_physical deg2rad
    rad2deg digamma polygamma fix i0 sinc signbit isneginf isposinf isreal logaddexp2 float_power
    heaviside nextafter ldexp gcd lcm igamma igammac bitwise_left_shift bitwise_right_shift polar
    complex mvlgamma"""
_SPECIAL = """digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln i0
    i0e i1 i1e log1p log_ndtr logit ndtr ndtri psi round sinc xlog1py xlogy zeta polygamma
    multigammaln airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0
    modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 hermite_polynomial_h hermite_polynomial_he
    laguerre_polynomial_l legendre_polynomial_p"""
_SPECIAL += "".join(f" {s}chebyshev_polynomial_{k}" for s in ("", "shifted_") for k in "tuvw")
_OPERATORS = """add radd iadd sub rsub isub mul rmul imul div rdiv idiv truediv rtruediv itruediv
    floordiv rfloordiv ifloordiv mod rmod imod pow rpow ipow neg pos abs invert and rand iand or ror
    ior xor rxor ixor lshift rlshift ilshift rshift rrshift irshift eq ne lt le gt ge"""
_CASTS = "to float double half bfloat16 long int short char byte bool cpu cuda contiguous"
_CASTS += " cfloat cdouble chalf"


def broadcasting(*args: Any, **kwargs: Any) -> str:
    return ", ".join(["..."] * len(operands_in([*args, *kwargs.values()]))) + " -> ..."


def _unless_bare(*args: Any, **kwargs: Any) -> str | None:
    """`where(mask)` and `tensor([a, b])` are other operators under the same name."""
    nested = bool(args) and isinstance(args[0], (tuple, list))
    return None if nested or len(args) + len(kwargs) == 1 else broadcasting(*args, **kwargs)


def _with_in_place(names: str) -> list[Any]:
    return spellings(names) + spellings(" ".join(f"{name}_" for name in names.split()))


def _examples(names: str, *args: Any) -> list[Any]:
    return [example(spellings(name)[0], *args) for name in names.split()]


def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


def fast_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """torch's own has no gradient, where this has zeros."""
    return torch.div(x, y, rounding_mode="floor")


def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    return torch.square(x - y)


def divide_or_zero(x: Tensor, y: Tensor) -> Tensor:
    zero = y == 0
    return torch.where(zero, 0, x / torch.where(zero, 1, y))


def zero_or_divide(x: Tensor, y: Tensor) -> Tensor:
    """0 where `x` is 0, whatever `y` is."""
    zero = x == 0
    return torch.where(zero, 0, x / torch.where(zero, 1, y))


def multiply_or_zero(x: Tensor, y: Tensor) -> Tensor:
    """0 where `y` is 0, whatever `x` is."""
    return torch.where((y == 0) & ~torch.isfinite(x), 0, x) * y


def truncate_divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode="trunc")


def nearly_equal(x: Tensor, y: Tensor, tolerance: float) -> Tensor:
    return torch.abs(x - y) < tolerance


def add_product(x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
    return x + value * a * b


def add_quotient(x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
    return x + value * a / b


def rounded(x: Tensor, decimals: int = 0) -> Tensor:
    return torch.round(x, decimals=decimals) if decimals else torch.round(x)


def population_count(x: Tensor) -> Tensor:
    wide = x.long()
    ones = [wide >> bit & 1 for bit in range(8 * x.element_size())]
    return add_all(ones).to(torch.uint8)


class Carry(torch.autograd.Function):
    """The value of one tensor with the gradient of another."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def bessel(x: Tensor, kind: str, order: int) -> Tensor:
    """The functions of order 0 and 1 of `kind` j, y, k, or ke for the scaled k.

    torch has their values and no derivatives, which follow from the two orders.
    """
    family = {"k": "modified_bessel_k", "ke": "scaled_modified_bessel_k"}.get(
        kind, f"bessel_{kind}"
    )
    at = x.detach().to(accumulator(x.dtype))
    zeroth, first = (getattr(torch.special, f"{family}{n}")(at) for n in (0, 1))
    value, slope = zeroth, -first
    if order:
        value = first
        slope = (-zeroth if "k" in kind else zeroth) - torch.where(at == 0, 0.5, first / at)
    slope = slope + value if kind == "ke" else slope
    return Carry.apply(value, x * slope).to(x.dtype)


def add_all(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], torch.clone(terms[0]))


def with_numbers(func: Any, *inputs: Any) -> Any:
    """An elementwise `func` whose Python numbers become scalar tensors."""
    like = [item for item in inputs if isinstance(item, Tensor)][-1]

    def scalar(number: Any) -> Tensor:
        wide = torch.result_type(like, number)
        # Beside a tensor with dimensions, a scalar's precision does not change the result's type.
        wide = accumulator(wide) if like.ndim else wide
        return torch.full((), number, dtype=wide, device=like.device)

    return func(*(item if isinstance(item, Tensor) else scalar(item) for item in inputs))


_X, _Y = Sample("a b"), Sample("b")
_POSITIVE = Sample("a b", "positive")

declare(
    [
        *_with_in_place(f"{_UNARY} {_UNARY_ON_UNIT} {_BINARY} {_BINARY_ON_POSITIVES}"),
        *_with_in_place(f"{_BITWISE} {_TERNARY} {_OTHERS} {_RARER}"),
        *spellings(" ".join(f"__{name}__" for name in _OPERATORS.split())),
        *(getattr(torch.special, name) for name in _SPECIAL.split()),
        *(select, floor_divide, fast_gelu, tanh_gelu, squared_difference, divide_or_zero, add_all),
        *(zero_or_divide, multiply_or_zero, truncate_divide, nearly_equal, rounded, bessel),
        *(add_product, add_quotient, population_count, with_numbers),
    ],
    Rule(
        broadcasting,
        [
            example(torch.mul, Sample("a 1 c"), Sample("b c")),
            example(torch.add, Sample("b"), Sample("a 1")),
            example(torch.sub, _X, Sample("")),
            example(Tensor.__rsub__, _X, 2.5),
            example(select, Sample("a b", "bool"), _X, _Y),
            example(torch.masked_fill, _X, Sample("b", "bool"), 0.5),
            example(torch.addcdiv, _X, _Y, _POSITIVE),
            example(divide_or_zero, _X, Sample("b", "int")),
            example(squared_difference, _X, _Y),
            example(add_all, [_X, _X, _X]),
            example(floor_divide, _X, _POSITIVE),
            example(fast_gelu, _X),
            example(with_numbers, torch.maximum, 0.25, _X),
            example(tanh_gelu, _X),
            example(zero_or_divide, Sample("a b", "ties"), Sample("b", "positive")),
            example(add_product, _X, _Y, _X, Sample("1")),
            example(population_count, Sample("a", "int")),
            example(bessel, Sample("a", "positive"), "ke", 1),
            *_examples(_UNARY, Sample("a")),
            *_examples(_UNARY_ON_UNIT, Sample("a", "unit")),
            *_examples(_BINARY, Sample("a"), Sample("a")),
            *_examples(_BINARY_ON_POSITIVES, Sample("a", "positive"), Sample("a", "positive")),
            *_examples(_BITWISE, Sample("a", "int"), Sample("a", "int")),
            *_examples(_TERNARY, Sample("a"), Sample("a"), Sample("a")),
        ],
        ignores_floats=True,
    ),
)
declare(
    [torch.where, torch.tensor],
    Rule(_unless_bare, [example(torch.where, Sample("a b", "bool"), _Y, 0.5)], ignores_floats=True),
)
declare(
    [getattr(Tensor, name) for name in _CASTS.split()],
    Rule("... -> ...", [example(Tensor.to, _X, torch.float32)], defers=True),
)
declare(
    [Tensor.type, torch.as_tensor, torch.asarray],
    Rule(
        lambda x, *_, **__: "... -> ..." if type(x) is Operand else None,
        [example(torch.as_tensor, _X)],
    ),
)


@torch.no_grad()
def _write_detached(value: Tensor, _: int, input: Tensor) -> None:
    dispatch(Tensor.copy_, (input, value))


declare(
    spellings("detach"),
    Rule("... -> ...", [example(torch.detach, _X)], write_back=_write_detached),
)


@rewrite(Tensor.to, Tensor.type_as, steady=True)
def _to_like(x: Tensor, other: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Of another tensor, a cast needs only the type."""
    if not isinstance(other, Tensor):
        return NotImplemented
    return dispatch(Tensor.to, (x, other.device, other.dtype, *args), kwargs)
