"""Sums, extremes, norms and products over axes. An `axis` of None stands for all."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..ops._types import Ints, Operand, Result, Sizes
from ._operands import DType, axes_of, floating, ints, promoted, tensor


def _reduced(func: Callable[..., Result], x: Result, axis: Sizes | None, keepdims: bool) -> Result:
    axes = axes_of(func.__name__, axis, x.ndim)
    # torch would take no axes for all of them.
    return func(x, axes, keepdim=keepdims) if axes else func(x[None], 0)


def sum(
    a: Operand, axis: Sizes | None = None, dtype: DType = None, keepdims: bool = False
) -> Result:
    """The sum, of elements cast to `dtype` if that is given. Integers otherwise give int64."""
    return tensor(_reduced(torch.sum, tensor(a, dtype), axis, keepdims), dtype)


def mean(
    a: Operand, axis: Sizes | None = None, keepdims: bool = False, dtype: DType = None
) -> Result:
    """The mean, of elements cast to `dtype` if that is given. Integers otherwise give float32."""
    return tensor(_reduced(torch.mean, floating(tensor(a, dtype)), axis, keepdims), dtype)


def amax(a: Operand, axis: Sizes | None = None, keepdims: bool = False) -> Result:
    """The largest element."""
    return _reduced(torch.amax, tensor(a), axis, keepdims)


def amin(a: Operand, axis: Sizes | None = None, keepdims: bool = False) -> Result:
    """The smallest element."""
    return _reduced(torch.amin, tensor(a), axis, keepdims)


max, min = amax, amin


def argmax(a: Operand, axis: int | None = None) -> Result:
    """The first position of the largest element, as int64."""
    x = tensor(a)
    return torch.argmax(x.to(torch.uint8) if x.dtype == torch.bool else x, axis)


def argmin(a: Operand, axis: int | None = None) -> Result:
    """The first position of the smallest element. As in MindSpore, it is int32."""
    x = tensor(a)
    return torch.argmin(x.to(torch.uint8) if x.dtype == torch.bool else x, axis).to(torch.int32)


def norm(
    x: Operand, ord: float | str | None = None, axis: Ints | None = None, keepdims: bool = False
) -> Result:
    """A vector or matrix norm, chosen by `ord` and `axis` as in `numpy.linalg.norm`."""
    return torch.linalg.norm(floating(x), ord, axis, keepdims)


def matmul(x1: Operand, x2: Operand, dtype: DType = None) -> Result:
    """Matrix products over leading dimensions, which broadcast."""
    return tensor(torch.matmul(*promoted(x1, x2)), dtype)


def outer(a: Operand, b: Operand) -> Result:
    """The matrix of products of each element of `a` with each of `b`."""
    return torch.outer(*map(torch.ravel, promoted(a, b)))


def tensordot(a: Operand, b: Operand, axes: int | Sequence[Ints] = 2) -> Result:
    """Sums of products over pairs of axes, or over the last `axes` of `a` and the first of `b`."""
    x, y = promoted(a, b)
    return torch.tensordot(x, y, axes if isinstance(axes, int) else [list(ints(n)) for n in axes])
