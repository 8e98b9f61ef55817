"""Arithmetic, comparisons and matrix products as functions."""

# ruff: noqa: F403, F405

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime.base import user_line
from ..._runtime.dispatch import dispatch
from ...common.sparse_tensor import RowTensor
from .. import operations as P
from .._types import Ints, Operand, Result, Scalar
from ._binary_func import *
from ._binary_func import sub
from ._unary_func import *

_addn = P.AddN()
_matmul = P.MatMul()
_outer = P.Ger()
_linspace = P.LinSpace()
_bmm = P.BatchMatMul()


def addn(x: Sequence[torch.Tensor | RowTensor]) -> Any:
    """The elementwise sum of a sequence of tensors or RowTensors."""
    return _addn(x)


accumulate_n = addn


def matmul(input: torch.Tensor, other: torch.Tensor) -> Result:
    """The matrix product. Leading dimensions broadcast, and vectors are allowed."""
    return _matmul(input, other)


def outer(input: torch.Tensor, vec2: torch.Tensor) -> Result:
    """The outer product."""
    return _outer(input, vec2)


ger = outer


def linspace(start: Scalar, end: Scalar, steps: int | torch.Tensor) -> Result:
    """`steps` evenly spaced values from `start` to `end`, both included."""
    return _linspace(start, end, steps)


def mv(mat: torch.Tensor, vec: torch.Tensor) -> Result:
    """The product of a matrix and a vector."""
    return _matmul(mat, vec)


def mm(input: torch.Tensor, mat2: torch.Tensor) -> Result:
    """The product of two matrices."""
    return _matmul(input, mat2)


def bmm(input_x: torch.Tensor, mat2: torch.Tensor) -> Result:
    """Matrix products over leading dimensions, which broadcast."""
    return _bmm(input_x, mat2)


def div(
    input: Operand | RowTensor, other: Operand | RowTensor, *, rounding_mode: str | None = None
) -> Any:
    """The elementwise quotient, optionally rounded by "floor" or "trunc"."""
    kinds = {None: P.Div, "floor": P.FloorDiv, "trunc": P.TruncateDiv}
    if rounding_mode not in kinds:
        raise ValueError(
            f"div at {user_line()} rounds by None, 'floor' or 'trunc', not {rounding_mode!r}."
        )
    return kinds[rounding_mode]()(input, other)


divide = div


def subtract(input: Operand | RowTensor, other: Any, *, alpha: float = 1) -> Any:
    """`input - alpha * other`, elementwise."""
    return sub(input, other if alpha == 1 else other * alpha)


def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, value: Operand = 1) -> Result:
    """`input + value * tensor1 * tensor2`, elementwise."""
    return P.Addcmul()(input, tensor1, tensor2, value)


def addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, value: Operand = 1) -> Result:
    """`input + value * tensor1 / tensor2`, elementwise."""
    return P.Addcdiv()(input, tensor1, tensor2, value)


def clamp(input: torch.Tensor, min: Scalar | None = None, max: Scalar | None = None) -> Result:
    """Each element kept within the limits, each of which is a number, a tensor or None."""
    if min is None and max is None:
        raise ValueError(f"clamp at {user_line()} needs a min or a max.")
    if isinstance(min, torch.Tensor) != isinstance(max, torch.Tensor) and min is not None:
        input, min = dispatch(torch.clamp, (input, min)), None  # torch takes two of one kind.
    return input if min is None and max is None else dispatch(torch.clamp, (input, min, max))


clip = clamp


def logit(input: torch.Tensor, eps: float | None = None) -> Result:
    """`log(x / (1 - x))` of each element, first clamped to `[eps, 1 - eps]` if `eps` is given."""
    return dispatch(torch.logit, (input, eps))


def polygamma(n: int | torch.Tensor, input: torch.Tensor) -> Result:
    """The `n`-th derivative of the digamma function at each element."""
    return dispatch(torch.polygamma, (int(n), input))


def nan_to_num(
    input: torch.Tensor,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Result:
    """Replaces NaN and infinities, by default with 0 and the type's extreme values."""
    return P.NanToNum(nan, posinf, neginf)(input)


def approximate_equal(x: torch.Tensor, y: torch.Tensor, tolerance: float = 1e-5) -> Result:
    """Whether each pair of elements differs by less than `tolerance`."""
    return P.ApproximateEqual(tolerance)(x, y)


def isclose(
    input: torch.Tensor,
    other: torch.Tensor,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Result:
    """Whether `abs(input - other) <= atol + rtol * abs(other)`, elementwise."""
    return P.IsClose(rtol, atol, equal_nan)(input, other)


def einsum(equation: str, *operands: torch.Tensor) -> Result:
    """The Einstein summation that `equation` describes."""
    return dispatch(torch.einsum, (equation, *operands))


def tensor_dot(
    x1: torch.Tensor, x2: torch.Tensor, axes: int | Sequence[int] | Sequence[Ints]
) -> Result:
    """Contracts two tensors over `axes`: a count, or the axes of each."""
    return P.TensorDot(axes)(x1, x2)


def dot(input: torch.Tensor, other: torch.Tensor) -> Result:
    """Contracts the last axis of `input` with the last but one of `other`, as NumPy does."""
    return tensor_dot(input, other, (-1, -2 if other.ndim > 1 else 0))


def inner(input: torch.Tensor, other: torch.Tensor) -> Result:
    """Contracts the last axes of two tensors."""
    return dispatch(torch.inner, (input, other))


def cdist(x1: torch.Tensor, x2: torch.Tensor, p: float = 2.0) -> Result:
    """The distance of order `p` from each row of one input to each of the other."""
    return P.Cdist(p)(x1, x2)


def addmm(
    input: torch.Tensor,
    mat1: torch.Tensor,
    mat2: torch.Tensor,
    *,
    beta: Scalar = 1,
    alpha: Scalar = 1,
) -> Result:
    """`beta * input + alpha * (mat1 @ mat2)`."""
    return dispatch(torch.addmm, (input, mat1, mat2), {"beta": beta, "alpha": alpha})


def addmv(
    input: torch.Tensor,
    mat: torch.Tensor,
    vec: torch.Tensor,
    *,
    beta: Scalar = 1,
    alpha: Scalar = 1,
) -> Result:
    """`beta * input + alpha * (mat @ vec)`."""
    return dispatch(torch.addmv, (input, mat, vec), {"beta": beta, "alpha": alpha})


def addr(
    x: torch.Tensor, vec1: torch.Tensor, vec2: torch.Tensor, *, beta: Scalar = 1, alpha: Scalar = 1
) -> Result:
    """`beta * x + alpha * outer(vec1, vec2)`."""
    return dispatch(torch.addr, (x, vec1, vec2), {"beta": beta, "alpha": alpha})


def addbmm(
    input: torch.Tensor,
    batch1: torch.Tensor,
    batch2: torch.Tensor,
    *,
    beta: Scalar = 1,
    alpha: Scalar = 1,
) -> Result:
    """`beta * input + alpha * (batch1 @ batch2).sum(0)`."""
    return dispatch(torch.addbmm, (input, batch1, batch2), {"beta": beta, "alpha": alpha})


def baddbmm(
    input: torch.Tensor,
    batch1: torch.Tensor,
    batch2: torch.Tensor,
    beta: Scalar = 1,
    alpha: Scalar = 1,
) -> Result:
    """`beta * input + alpha * (batch1 @ batch2)`."""
    return dispatch(torch.baddbmm, (input, batch1, batch2), {"beta": beta, "alpha": alpha})


def arange(
    start: Scalar = 0,
    end: Scalar | None = None,
    step: Scalar = 1,
    *,
    dtype: torch.dtype | None = None,
) -> Result:
    """Values in `[start, end)`, `step` apart. A single argument is the end."""
    start, end = (0, start) if end is None else (start, end)
    return P.Range(math.inf)._range(start, end, step, dtype)


def range(start: Scalar, end: Scalar, step: Scalar, maxlen: int = 1000000) -> Result:
    """Values in `[start, end)`, `step` apart. More than `maxlen` of them is an error."""
    return P.Range(maxlen)(start, end, step)


def logspace(
    start: Scalar, end: Scalar, steps: int, base: float = 10, *, dtype: torch.dtype = torch.float32
) -> Result:
    """`base` to the power of `steps` evenly spaced values from `start` to `end`."""
    return (base ** linspace(start, end, steps).double()).to(dtype)


def batch_dot(x1: torch.Tensor, x2: torch.Tensor, axes: Ints | None = None) -> Result:
    """Contracts one axis of each input, for each row. By default, as a matrix product does."""
    axes = (-1, -1 if x2.ndim == 2 else -2) if axes is None else axes
    first, second = (axes, axes) if isinstance(axes, int) else axes
    if min(x1.ndim, x2.ndim) < 2 or 0 in (first % x1.ndim, second % x2.ndim):
        raise ValueError(f"batch_dot at {user_line()} cannot contract the batch, which is axis 0.")
    x1, x2 = torch.movedim(x1, first, -1), torch.movedim(x2, second, 1)
    rows, columns = tuple(x1.shape[1:-1]), tuple(x2.shape[2:])
    left = x1.reshape(len(x1), math.prod(rows), x1.shape[-1])
    right = x2.reshape(len(x2), x2.shape[1], math.prod(columns))
    return torch.bmm(left, right).reshape(len(x1), *(rows + columns or (1,)))


def svd(input: torch.Tensor, full_matrices: bool = False, compute_uv: bool = True) -> Any:
    """The singular values `s`, or with `compute_uv` the `(s, u, v)` of `u @ diag(s) @ v.T`."""
    if not compute_uv:
        return dispatch(torch.linalg.svdvals, (input,))
    u, s, vh = dispatch(torch.linalg.svd, (input, full_matrices))
    return s, u, vh.mT.conj()


__all__ = [
    "abs", "absolute", "accumulate_n", "acos", "acosh", "add", "addbmm", "addcdiv", "addcmul",
    "addmm", "addmv", "addn", "addr", "angle", "approximate_equal", "arange", "arccos", "arccosh",
    "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan", "atan2", "atanh",
    "baddbmm", "batch_dot", "bessel_i0", "bessel_i0e", "bessel_i1", "bessel_i1e", "bessel_j0",
    "bessel_j1", "bessel_k0", "bessel_k0e", "bessel_k1", "bessel_k1e", "bessel_y0", "bessel_y1",
    "bitwise_and", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bmm",
    "cdist", "ceil", "clamp", "clip", "conj", "copysign", "cos", "cosh", "deg2rad", "digamma",
    "div", "divide", "dot", "einsum", "eq", "equal", "erf", "erfc", "erfinv", "exp", "exp2",
    "expm1", "float_power", "floor", "floor_div", "floor_divide", "floor_mod", "fmax", "fmin",
    "fmod", "frac", "gcd", "ge", "ger", "greater", "greater_equal", "gt", "heaviside", "hypot",
    "i0", "igamma", "igammac", "inner", "inv", "invert", "isclose", "isfinite", "isinf", "isnan",
    "isneginf", "isposinf", "isreal", "lcm", "ldexp", "le", "lerp", "less", "less_equal", "lgamma",
    "linspace", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2", "logical_and",
    "logical_not", "logical_or", "logical_xor", "logit", "logspace", "lt", "matmul", "maximum",
    "minimum", "mm", "mul", "multiply", "mv", "nan_to_num", "ne", "neg", "negative", "nextafter",
    "not_equal", "outer", "polar", "polygamma", "population_count", "positive", "pow", "pows",
    "rad2deg", "range", "reciprocal", "remainder", "round", "rsqrt", "sgn", "sign", "signbit",
    "sin", "sinc", "sinh", "sqrt", "square", "sub", "subtract", "svd", "tan", "tensor_add",
    "tensor_div", "tensor_dot", "tensor_exp", "tensor_floordiv", "tensor_ge", "tensor_gt",
    "tensor_le", "tensor_lt", "tensor_mod", "tensor_mul", "tensor_pow", "tensor_sub", "true_divide",
    "trunc", "truncate_div", "truncate_mod", "xdivy", "xlogy", "zeta",
]  # fmt: skip
