"""Reductions, scans and orderings as functions."""

from __future__ import annotations

from typing import Any

import torch

from ..._runtime.dispatch import dispatch
from ...common.tensor import Tensor
from .. import operations as P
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
    return P.ReduceProd(keep_dims)(input if dtype is None else cast(input, dtype), axis)


def amax(input: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return ours(input).amax(axis, keepdims)


def amin(input: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return ours(input).amin(axis, keepdims)


def _with_indices(func: Any, x: Any, axis: int | None, keepdims: bool) -> tuple[Any, Any]:
    if axis is None:
        return dispatch(func, (x,)), Tensor(0)
    return tuple(dispatch(func, (x, axis, keepdims)))


def max(input: Any, axis: int | None = None, keepdims: bool = False) -> tuple[Any, Any]:
    """The values and their indices. Without an axis the index is 0, as in MindSpore."""
    return _with_indices(torch.max, input, axis, keepdims)


def min(input: Any, axis: int | None = None, keepdims: bool = False) -> tuple[Any, Any]:
    return _with_indices(torch.min, input, axis, keepdims)


def argmax(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return dispatch(torch.argmax, (input, dim, keepdim))


def any(input: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return ours(input).any(axis, keep_dims)


def all(input: Any, axis: Any = None, keep_dims: bool = False) -> Any:
    return ours(input).all(axis, keep_dims)


__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "max",
    "mean",
    "min",
    "prod",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "sum",
]
