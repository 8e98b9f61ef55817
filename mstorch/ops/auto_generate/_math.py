"""Primitives of single elements and of reductions, with torch's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..._rules.pointwise.elementwise import with_numbers
from ..._rules.reduction.ordering import stable_sort, top
from ..._rules.reduction.scans import scan
from ...common.dtype import pytype_to_dtype
from .._arguments import choice, listed
from .._types import DTypeLike, Ints, Result, Scalar
from ..function.nn_func import swiglu
from ..operations import Range
from ..operations._arguments import composed
from ..operations._made import Maker
from ..operations.reduce_ops import spaced
from ..primitive import Primitive


def _typed(x: torch.Tensor, dtype: DTypeLike | None) -> torch.Tensor:
    return x if dtype is None else x.to(pytype_to_dtype(dtype))


class AddExt(Primitive):
    """`input + alpha * other`."""

    _func: Callable[..., Any] = staticmethod(torch.add)

    def __call__(self, input: torch.Tensor, other: Scalar, alpha: float = 1) -> Result:
        return self._run(self._func, input, other, alpha=alpha)


class SubExt(AddExt):
    """`input - alpha * other`."""

    _func = staticmethod(torch.sub)


class AddcmulExt(Primitive):
    """`input + value * tensor1 * tensor2`."""

    _func: Callable[..., Any] = staticmethod(torch.addcmul)

    def __call__(
        self, input: torch.Tensor, tensor1: torch.Tensor, tensor2: torch.Tensor, value: float = 1
    ) -> Result:
        return self._run(self._func, input, tensor1, tensor2, value=value)


class AddcdivExt(AddcmulExt):
    """`input + value * tensor1 / tensor2`."""

    _func = staticmethod(torch.addcdiv)


class RemainderTensorTensor(Primitive):
    """The remainder with the sign of `other`."""

    _func: Callable[..., Any] = staticmethod(torch.remainder)

    def __call__(self, input: Scalar, other: Scalar) -> Result:
        if isinstance(input, torch.Tensor):
            return self._run(self._func, input, other)
        return self._run(with_numbers, self._func, input, other)


class RemainderTensorScalar(RemainderTensorTensor):
    """The remainder of a tensor by a number, with the number's sign."""


class RemainderScalarTensor(RemainderTensorTensor):
    """The remainder of a number by a tensor, with the tensor's signs."""


class FmodTensor(RemainderTensorTensor):
    """The remainder with the sign of `input`."""

    _func = staticmethod(torch.fmod)


class FmodScalar(FmodTensor):
    """The remainder of a tensor by a number, with the tensor's signs."""


class Muls(RemainderTensorTensor):
    """A tensor times a number."""

    _func = staticmethod(torch.mul)


class Divs(RemainderTensorTensor):
    """A tensor divided by a number."""

    _func = staticmethod(torch.div)


class SoftplusExt(Primitive):
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above the threshold."""

    def __call__(self, input: torch.Tensor, beta: float = 1, threshold: float = 20) -> Result:
        return self._run(F.softplus, input, beta, threshold)


class LeakyReLUExt(Primitive):
    """`x`, times the slope where it is negative."""

    def __call__(self, input: torch.Tensor, negative_slope: float = 0.01) -> Result:
        return self._run(F.leaky_relu, input, negative_slope)


class EluExt(Primitive):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(F.elu, input, self.alpha)


class Swiglu(Primitive):
    """The SiLU of the first half of a dimension, times the second half."""

    def __call__(self, input: torch.Tensor, dim: int = -1) -> Result:
        return composed(self, lambda x: swiglu(x, dim), input)


class RotaryPositionEmbedding(Primitive):
    """Rotates pairs along the last dimension: of its two halves, or in mode 1 of neighbours."""

    def __call__(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mode: int = 0
    ) -> Result:
        shape, dim = ((-1, 2), -1) if choice(self, "mode", mode, (0, 1)) else ((2, -1), -2)

        def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
            first, second = torch.unbind(torch.unflatten(x, -1, shape), dim)
            return x * cos + torch.flatten(torch.stack((-second, first), dim), -2) * sin

        return composed(self, rotated, x, cos, sin)


class SumExt(Primitive):
    """The sum over dimensions, by default all."""

    _func: Callable[..., Any] = staticmethod(torch.sum)

    def __call__(
        self,
        input: torch.Tensor,
        dim: Ints | None = None,
        keepdim: bool = False,
        dtype: DTypeLike | None = None,
    ) -> Result:
        return _typed(self._run(self._func, _typed(input, dtype), listed(dim), keepdim), dtype)


class MeanExt(SumExt):
    """The mean over dimensions, by default all."""

    _func = staticmethod(torch.mean)


class Max(Primitive):
    """The greatest element."""

    _func: Callable[..., Any] = staticmethod(torch.max)

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(self._func, input)


class Min(Max):
    """The least element."""

    _func = staticmethod(torch.min)


class MaxDim(Primitive):
    """The greatest values along a dimension, and their indices."""

    _func: Callable[..., Any] = staticmethod(torch.max)

    def __call__(self, input: torch.Tensor, dim: int, keepdim: bool = False) -> tuple[Result, ...]:
        return tuple(self._run(self._func, input, dim, keepdim))


class MinDim(MaxDim):
    """The least values along a dimension, and their indices."""

    _func = staticmethod(torch.min)


class ArgMaxExt(Primitive):
    """The index of the first greatest element, along a dimension or of all."""

    def __call__(
        self, input: torch.Tensor, dim: int | None = None, keepdim: bool = False
    ) -> Result:
        return self._run(torch.argmax, input, dim, keepdim)


class CumsumExt(Primitive):
    """Running sums along a dimension. Those of integers are int64 by default."""

    def __call__(self, input: torch.Tensor, dim: int, dtype: DTypeLike | None = None) -> Result:
        is_exact = not (input.is_floating_point() or input.is_complex())
        dtype = dtype or (torch.int64 if is_exact else None)
        return _typed(self._run(scan, _typed(input, dtype), dim, False, False, False), dtype)


class SortExt(Primitive):
    """The sorted values and their indices. Ties always keep their order."""

    def __call__(
        self, input: torch.Tensor, dim: int = -1, descending: bool = False, stable: bool = False
    ) -> tuple[Result, ...]:
        return tuple(self._run(stable_sort, input, dim, descending))


class TopkExt(Primitive):
    """The `k` greatest or least along a dimension, always sorted, and their indices."""

    def __call__(
        self, input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> tuple[Result, ...]:
        return tuple(self._run(top, input, int(k), dim, largest))


class Arange(Range):
    """From `start` up to, but without, `end`. A strategy shards the result."""

    def __init__(self) -> None:
        super().__init__(float("inf"))

    def __call__(
        self, start: Scalar, end: Scalar, step: Scalar, dtype: DTypeLike | None = None
    ) -> Result:
        return self._range(start, end, step, None if dtype is None else pytype_to_dtype(dtype))


class LinSpaceExt(Maker):
    """Evenly spaced values from `start` to `end`. A strategy shards the result."""

    _inputs = 3

    def __call__(
        self, start: Scalar, end: Scalar, steps: int | torch.Tensor, dtype: DTypeLike | None = None
    ) -> Result:
        return _typed(spaced(self, start, end, steps), dtype or torch.float32)


__all__ = [
    "AddExt", "AddcdivExt", "AddcmulExt", "Arange", "ArgMaxExt", "CumsumExt", "Divs", "EluExt",
    "FmodScalar", "FmodTensor", "LeakyReLUExt", "LinSpaceExt", "Max", "MaxDim", "MeanExt", "Min",
    "MinDim", "Muls", "RemainderScalarTensor", "RemainderTensorScalar", "RemainderTensorTensor",
    "RotaryPositionEmbedding", "SoftplusExt", "SortExt", "SubExt", "SumExt", "Swiglu", "TopkExt",
]  # fmt: skip
