"""Reductions, scans and orderings as functions."""

from __future__ import annotations

from typing import Any

import torch

from ..._rules.reduction.ordering import top
from ..._runtime.base import user_line
from ..._runtime.dispatch import dispatch
from ...common.tensor import Tensor
from .. import operations as P
from .._types import DTypeLike, Ints, Operand, Result, Sizes
from ..operations.math_ops import _axes
from ._table import ours
from .array_func import cast

_reduce_sum = P.ReduceSum()
_reduce_mean = P.ReduceMean()
_reduce_max = P.ReduceMax()
_reduce_min = P.ReduceMin()


def reduce_sum(x: torch.Tensor, axis: Sizes = ()) -> Result:
    """The sum over axes, by default all, in the input's type."""
    return _reduce_sum(x, axis)


def reduce_mean(x: torch.Tensor, axis: Sizes = ()) -> Result:
    """The mean over axes, by default all. For integers it is rounded towards zero."""
    return _reduce_mean(x, axis)


def reduce_max(x: torch.Tensor, axis: Sizes = ()) -> Result:
    """The maximum over axes, by default all."""
    return _reduce_max(x, axis)


def reduce_min(x: torch.Tensor, axis: Sizes = ()) -> Result:
    """The minimum over axes, by default all."""
    return _reduce_min(x, axis)


def sum(
    input: Operand,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Result:
    """The sum over dimensions, by default all."""
    return ours(input).sum(dim, keepdim, dtype=dtype)


def mean(x: Operand, axis: Ints | None = None, keep_dims: bool = False) -> Result:
    """The mean over axes, by default all."""
    return ours(x).mean(axis, keep_dims)


def prod(
    input: Operand,
    axis: Ints | None = None,
    keep_dims: bool = False,
    dtype: torch.dtype | None = None,
) -> Result:
    """The product over axes, by default all."""
    return ours(input).prod(axis, keep_dims, dtype=dtype)


def _limited(x: Any, op: str, initial: Any, where: Any) -> Any:
    """The input of a `max` or `min` that starts from `initial`, and sees only some elements."""
    x = ours(x)
    if where is not None:
        if initial is None:
            raise ValueError(f"{op} at {user_line()} needs `initial` beside `where`.")
        x = torch.where(where, x, initial).to(x.dtype)
    if initial is None:
        return x
    return (P.Maximum if op == "max" else P.Minimum)()(x, initial).to(x.dtype)


def amax(
    input: torch.Tensor,
    axis: Ints | None = None,
    keepdims: bool = False,
    *,
    initial: Operand | None = None,
    where: torch.Tensor | None = None,
) -> Result:
    """The maximum over axes, by default all. `where` selects elements, and needs `initial`."""
    return _limited(input, "max", initial, where).amax(axis, keepdims)


def amin(
    input: torch.Tensor,
    axis: Ints | None = None,
    keepdims: bool = False,
    *,
    initial: Operand | None = None,
    where: torch.Tensor | None = None,
) -> Result:
    """The minimum over axes, by default all. `where` selects elements, and needs `initial`."""
    return _limited(input, "min", initial, where).amin(axis, keepdims)


def aminmax(
    input: torch.Tensor, *, axis: Ints = 0, keepdims: bool = False
) -> tuple[Result, Result]:
    """The minimum and the maximum along an axis, by default axis 0."""
    return amin(input, axis, keepdims), amax(input, axis, keepdims)


def _with_indices(func: Any, x: Any, axis: int | None, keepdims: bool) -> tuple[Any, Any]:
    if axis is None:
        return dispatch(func, (x,)), Tensor(0)
    return tuple(dispatch(func, (x, axis, keepdims)))


def max(
    input: torch.Tensor,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    initial: Operand | None = None,
    where: torch.Tensor | None = None,
) -> tuple[Result, Result]:
    """The maxima along an axis and their indices. Without an axis, the index is 0."""
    return _with_indices(torch.max, _limited(input, "max", initial, where), axis, keepdims)


def min(
    input: torch.Tensor,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    initial: Operand | None = None,
    where: torch.Tensor | None = None,
) -> tuple[Result, Result]:
    """The minima along an axis and their indices. Without an axis, the index is 0."""
    return _with_indices(torch.min, _limited(input, "min", initial, where), axis, keepdims)


def median(input: torch.Tensor, axis: int = -1, keepdims: bool = False) -> tuple[Result, Result]:
    """The medians along an axis and their indices. Of two middle values it takes the lower."""
    return _with_indices(torch.median, input, axis, keepdims)


def argmin(input: torch.Tensor, axis: int | None = None, keepdims: bool = False) -> Result:
    """The int32 index of the minimum along an axis, by default of the flattened tensor."""
    return dispatch(torch.argmin, (input, axis, keepdims)).int()


def argmax(input: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Result:
    """The int64 index of the maximum along a dimension, by default of the flattened tensor."""
    return dispatch(torch.argmax, (input, dim, keepdim))


def any(input: Operand, axis: Ints | None = None, keep_dims: bool = False) -> Result:
    """Whether any element is true along the axes, by default all."""
    return ours(input).any(axis, keep_dims)


def all(input: Operand, axis: Ints | None = None, keep_dims: bool = False) -> Result:
    """Whether every element is true along the axes, by default all."""
    return ours(input).all(axis, keep_dims)


def _dims(axis: Any) -> Any:
    return _axes(axis) or None


def nansum(
    input: torch.Tensor,
    axis: Ints | None = None,
    keepdims: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Result:
    """The sum over axes, by default all, with NaN counted as 0."""
    return dispatch(torch.nansum, (input, _dims(axis), keepdims), {"dtype": dtype or input.dtype})


def nanmean(
    input: torch.Tensor,
    axis: Ints | None = None,
    keepdims: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Result:
    """The mean over axes, by default all, of the elements that are not NaN."""
    return dispatch(torch.nanmean, (input, _dims(axis), keepdims), {"dtype": dtype})


def count_nonzero(
    x: Operand, axis: Ints = (), keep_dims: bool = False, dtype: torch.dtype = torch.int32
) -> Result:
    """The number of nonzero elements along the axes, by default all."""
    return sum(ours(x) != 0, _dims(axis), keep_dims).to(dtype)


def logsumexp(input: torch.Tensor, dim: Ints, keepdim: bool = False) -> Result:
    """`log(sum(exp(input)))` over dimensions, computed without overflow."""
    return dispatch(torch.logsumexp, (input, _dims(dim) or tuple(range(input.ndim)), keepdim))


def std(
    input: torch.Tensor, axis: Ints | None = None, ddof: float = 0, keepdims: bool = False
) -> Result:
    """The standard deviation over axes. It divides by `n - ddof`, so by `n` by default."""
    return dispatch(torch.std, (input, _dims(axis)), {"correction": int(ddof), "keepdim": keepdims})


def var(
    input: torch.Tensor, axis: Ints | None = None, ddof: float = 0, keepdims: bool = False
) -> Result:
    """The variance over axes. It divides by `n - ddof`, so by `n` by default."""
    return dispatch(torch.var, (input, _dims(axis)), {"correction": int(ddof), "keepdim": keepdims})


def std_mean(
    input: torch.Tensor, axis: Ints | None = None, ddof: float = 0, keepdims: bool = False
) -> tuple[Result, Result]:
    """The standard deviation and the mean over axes. `ddof` is 0 by default."""
    return dispatch(
        torch.std_mean, (input, _dims(axis)), {"correction": int(ddof), "keepdim": keepdims}
    )


def var_mean(
    input: torch.Tensor, axis: Ints | None = None, ddof: float = 0, keepdims: bool = False
) -> tuple[Result, Result]:
    """The variance and the mean over axes. `ddof` is 0 by default."""
    return dispatch(
        torch.var_mean, (input, _dims(axis)), {"correction": int(ddof), "keepdim": keepdims}
    )


def norm(
    A: torch.Tensor,
    ord: float | str | None = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Result:
    """A vector or matrix norm, chosen by `ord` and `dim` as in `torch.linalg.norm`."""
    return dispatch(torch.linalg.norm, (A, ord, dim, keepdim), {"dtype": dtype})


def vector_norm(
    x: torch.Tensor,
    ord: float | str = 2,
    axis: Ints | None = None,
    keepdims: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Result:
    """The vector norm of order `ord` over axes, by default all."""
    return dispatch(torch.linalg.vector_norm, (x, ord, axis, keepdims), {"dtype": dtype})


def matrix_norm(
    A: torch.Tensor,
    ord: float | str = "fro",
    axis: Ints = (-2, -1),
    keepdims: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Result:
    """The norm of the matrices in two axes, by default the Frobenius norm."""
    return norm(A, ord, axis, keepdims, dtype=dtype)


def dist(input: torch.Tensor, other: torch.Tensor, p: float = 2) -> Result:
    """The `p`-norm of `input - other`."""
    return vector_norm(input - other, p)


def cumsum(x: torch.Tensor, axis: int, dtype: DTypeLike | None = None) -> Result:
    """The running sum along an axis."""
    return P.CumSum()(x if dtype is None else cast(x, dtype), axis)


def cumprod(input: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> Result:
    """The running product along a dimension."""
    return dispatch(torch.cumprod, (input, dim), {"dtype": dtype})


def cummax(input: torch.Tensor, axis: int) -> tuple[Result, Result]:
    """The running maximum along an axis, and its int64 indices."""
    return tuple(dispatch(torch.cummax, (input, axis)))


def cummin(input: torch.Tensor, axis: int) -> tuple[Result, Result]:
    """The running minimum along an axis, and its int32 indices."""
    values, indices = dispatch(torch.cummin, (input, axis))
    return values, indices.int()


def logcumsumexp(input: torch.Tensor, axis: int) -> Result:
    """The logarithm of the running sum of exponentials along an axis."""
    return dispatch(torch.logcumsumexp, (input, axis))


def topk(
    input: torch.Tensor, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Result, Result]:
    """The `k` largest or smallest elements and their indices. Always sorted, with ties by index."""
    values, indices = dispatch(top, (input, int(k), -1 if dim is None else dim, largest))
    return values, indices.int()


def sort(input_x: torch.Tensor, axis: int = -1, descending: bool = False) -> tuple[Result, Result]:
    """The sorted values and their int32 indices. Ties keep their order; the axis is not sharded."""
    return P.Sort(axis, descending)(input_x)


def argsort(input: torch.Tensor, axis: int = -1, descending: bool = False) -> Result:
    """The int32 indices that sort an axis. Ties keep their order."""
    return sort(input, axis, descending)[1]


__all__ = [
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "argsort", "count_nonzero",
    "cummax", "cummin", "cumprod", "cumsum", "dist", "logcumsumexp", "logsumexp", "matrix_norm",
    "max", "mean", "median", "min", "nanmean", "nansum", "norm", "prod", "reduce_max",
    "reduce_mean", "reduce_min", "reduce_sum", "sort", "std", "std_mean", "sum", "topk", "var",
    "var_mean", "vector_norm",
]  # fmt: skip
