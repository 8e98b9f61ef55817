"""Reductions, scans and orderings as functions."""

from __future__ import annotations

from typing import Any

import torch

from ..._rules.ordering import top
from ..._runtime.dispatch import dispatch
from ..._runtime.errors import user_line
from ...common.tensor import Tensor
from .. import operations as P
from ..operations._table import defined_in
from ..operations.math_ops import _axes
from ._table import functional, ours
from .array_func import cast

reduce_sum = functional(P.ReduceSum, "x axis")
reduce_mean = functional(P.ReduceMean, "x axis")
reduce_max = functional(P.ReduceMax, "x axis")
reduce_min = functional(P.ReduceMin, "x axis")


def sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return ours(input).sum(dim, keepdim, dtype=dtype)


def mean(x: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return ours(x).mean(axis, keep_dims)


def prod(input: Any, axis: Any = None, keep_dims: bool = False, dtype: Any = None) -> Any:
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
    input: Any, axis: Any = None, keepdims: bool = False, *, initial: Any = None, where: Any = None
) -> Any:
    return _limited(input, "max", initial, where).amax(axis, keepdims)


def amin(
    input: Any, axis: Any = None, keepdims: bool = False, *, initial: Any = None, where: Any = None
) -> Any:
    return _limited(input, "min", initial, where).amin(axis, keepdims)


def aminmax(input: Any, *, axis: Any = 0, keepdims: bool = False) -> tuple[Any, Any]:
    return amin(input, axis, keepdims), amax(input, axis, keepdims)


def _with_indices(func: Any, x: Any, axis: int | None, keepdims: bool) -> tuple[Any, Any]:
    if axis is None:
        return dispatch(func, (x,)), Tensor(0)
    return tuple(dispatch(func, (x, axis, keepdims)))


def max(
    input: Any,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    initial: Any = None,
    where: Any = None,
) -> tuple[Any, Any]:
    """The values and their indices. Without an axis the index is 0, as in MindSpore."""
    return _with_indices(torch.max, _limited(input, "max", initial, where), axis, keepdims)


def min(
    input: Any,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    initial: Any = None,
    where: Any = None,
) -> tuple[Any, Any]:
    return _with_indices(torch.min, _limited(input, "min", initial, where), axis, keepdims)


def median(input: Any, axis: int = -1, keepdims: bool = False) -> tuple[Any, Any]:
    return _with_indices(torch.median, input, axis, keepdims)


def argmin(input: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    return dispatch(torch.argmin, (input, axis, keepdims)).int()


def argmax(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return dispatch(torch.argmax, (input, dim, keepdim))


def any(input: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return ours(input).any(axis, keep_dims)


def all(input: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return ours(input).all(axis, keep_dims)


def _dims(axis: Any) -> Any:
    return _axes(axis) or None


def nansum(input: Any, axis: Any = None, keepdims: bool = False, *, dtype: Any = None) -> Any:
    return dispatch(torch.nansum, (input, _dims(axis), keepdims), {"dtype": dtype or input.dtype})


def nanmean(input: Any, axis: Any = None, keepdims: bool = False, *, dtype: Any = None) -> Any:
    return dispatch(torch.nanmean, (input, _dims(axis), keepdims), {"dtype": dtype})


def count_nonzero(x: Any, axis: Any = (), keep_dims: bool = False, dtype: Any = torch.int32) -> Any:
    return sum(ours(x) != 0, _dims(axis), keep_dims).to(dtype)


def logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    return dispatch(torch.logsumexp, (input, _dims(dim) or tuple(range(input.ndim)), keepdim))


def _spread(func: Any) -> Any:
    def spread(input: Any, axis: Any = None, ddof: Any = 0, keepdims: bool = False) -> Any:
        return dispatch(func, (input, _dims(axis)), {"correction": int(ddof), "keepdim": keepdims})

    return spread


std, var, std_mean, var_mean = map(_spread, (torch.std, torch.var, torch.std_mean, torch.var_mean))


def norm(
    A: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return dispatch(torch.linalg.norm, (A, ord, dim, keepdim), {"dtype": dtype})


def vector_norm(
    x: Any, ord: Any = 2, axis: Any = None, keepdims: bool = False, *, dtype: Any = None
) -> Any:
    return dispatch(torch.linalg.vector_norm, (x, ord, axis, keepdims), {"dtype": dtype})


def matrix_norm(
    A: Any, ord: Any = "fro", axis: Any = (-2, -1), keepdims: bool = False, *, dtype: Any = None
) -> Any:
    return norm(A, ord, axis, keepdims, dtype=dtype)


def dist(input: Any, other: Any, p: Any = 2) -> Any:
    return vector_norm(input - other, p)


def cumsum(x: Any, axis: int, dtype: Any = None) -> Any:
    return P.CumSum()(x if dtype is None else cast(x, dtype), axis)


def cumprod(input: Any, dim: int, dtype: Any = None) -> Any:
    return dispatch(torch.cumprod, (input, dim), {"dtype": dtype})


def cummax(input: Any, axis: int) -> tuple[Any, Any]:
    return tuple(dispatch(torch.cummax, (input, axis)))


def cummin(input: Any, axis: int) -> tuple[Any, Any]:
    values, indices = dispatch(torch.cummin, (input, axis))
    return values, indices.int()


def logcumsumexp(input: Any, axis: int) -> Any:
    return dispatch(torch.logcumsumexp, (input, axis))


def topk(
    input: Any, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Any, Any]:
    """The result is always sorted, and equal elements are in the order of their indices."""
    values, indices = dispatch(top, (input, int(k), -1 if dim is None else dim, largest))
    return values, indices.int()


def sort(input_x: Any, axis: int = -1, descending: bool = False) -> tuple[Any, Any]:
    return P.Sort(axis, descending)(input_x)


def argsort(input: Any, axis: int = -1, descending: bool = False) -> Any:
    return sort(input, axis, descending)[1]


__all__ = defined_in(globals())
