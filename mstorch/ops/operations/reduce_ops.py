"""Reductions, scans, orderings, contractions and ranges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._rules.linalg.contractions import dot_equation
from ..._rules.pointwise.draws import positions
from ..._rules.reduction.ordering import stable_sort, top
from ..._rules.reduction.scans import scan
from ..._rules.reduction.statistics import square_sums
from ..._runtime.base import user_line
from ..._runtime.dispatch import dispatch
from .._types import Ints, Result, Scalar, Sizes
from ..primitive import Primitive
from ._made import Maker, sizes
from .math_ops import _axes, _Reduce


class SquareSumAll(Primitive):
    """The sum of the squares of `x`, and that of `y`."""

    def __call__(self, x: torch.Tensor, y: torch.Tensor) -> tuple[Result, Result]:
        return self._run(square_sums, x, y)


class EuclideanNorm(_Reduce):
    """The 2-norm over axes, by default all."""

    def __call__(self, x: torch.Tensor, axis: Sizes = ()) -> Result:
        return self._run(torch.linalg.vector_norm, x, 2, _axes(axis) or None, self.keep_dims)


class LpNorm(Primitive):
    """The norm of order `p`, and at least `epsilon`."""

    def __init__(
        self, axis: Ints, p: int = 2, keep_dims: bool = False, epsilon: float = 1e-12
    ) -> None:
        super().__init__()
        self.axis, self.p, self.keep_dims, self.epsilon = axis, p, keep_dims, epsilon

    def __call__(self, input: torch.Tensor) -> Result:
        dims = _axes(self.axis) or None
        norm = self._run(torch.linalg.vector_norm, input, self.p, dims, self.keep_dims)
        return norm.clamp(min=self.epsilon)


class ReduceStd(Primitive):
    """The standard deviation and the mean."""

    def __init__(self, axis: Ints = (), unbiased: bool = True, keep_dims: bool = False) -> None:
        super().__init__()
        self.axis, self.unbiased, self.keep_dims = axis, unbiased, keep_dims

    def __call__(self, x: torch.Tensor) -> tuple[Result, Result]:
        dims = _axes(self.axis) or None
        deviation = self._run(torch.std, x, dims, self.unbiased, self.keep_dims)
        return deviation, self._run(torch.mean, x, dims, self.keep_dims)


class CumSum(Primitive):
    """Running sums. `exclusive` leaves out each element itself; `reverse` starts from the end."""

    _product = False

    def __init__(self, exclusive: bool = False, reverse: bool = False) -> None:
        super().__init__()
        self.exclusive, self.reverse = exclusive, reverse

    def __call__(self, input: torch.Tensor, axis: int) -> Result:
        return self._run(scan, input, int(axis), self._product, self.exclusive, self.reverse)


class CumProd(CumSum):
    """As CumSum, with products."""

    _product = True


class Argmax(Primitive):
    """The index of the first greatest element, or of the first NaN."""

    _func: Any = staticmethod(torch.argmax)

    def __init__(self, axis: int = -1, output_type: torch.dtype = torch.int32) -> None:
        super().__init__()
        self.axis, self.output_type = axis, output_type

    def __call__(self, input_x: torch.Tensor) -> Result:
        return self._run(self._func, input_x, self.axis).to(self.output_type)


class Argmin(Argmax):
    """The index of the first least element, or of the first NaN."""

    _func = staticmethod(torch.argmin)


class ArgMaxWithValue(Primitive):
    """The index of the first greatest element, and then its value."""

    _func: Any = staticmethod(torch.max)

    def __init__(self, axis: int = 0, keep_dims: bool = False) -> None:
        super().__init__()
        self.axis, self.keep_dims = axis, keep_dims

    def __call__(self, input: torch.Tensor) -> tuple[Result, Result]:
        value, index = self._run(self._func, input, self.axis, self.keep_dims)
        return index, value


class ArgMinWithValue(ArgMaxWithValue):
    """The index of the first least element, and then its value."""

    _func = staticmethod(torch.min)


class TopK(Primitive):
    """The `k` greatest along the last axis and their indices, always sorted, ties by index."""

    def __init__(self, sorted: bool = True) -> None:
        super().__init__()
        self.sorted = sorted

    def __call__(self, input_x: torch.Tensor, k: int | torch.Tensor) -> tuple[Result, Result]:
        values, indices = self._run(top, input_x, int(k), -1, True)
        return values, indices.int()


class Sort(Primitive):
    """The sorted values and their int32 indices. Ties keep their order; the axis is not sharded."""

    def __init__(self, axis: int = -1, descending: bool = False) -> None:
        super().__init__()
        self.axis, self.descending = axis, descending

    def __call__(self, x: torch.Tensor) -> tuple[Result, Result]:
        values, indices = self._run(stable_sort, x, self.axis, self.descending)
        return values, indices.int()


class Einsum(Primitive):
    """The Einstein summation that `equation` describes, of a sequence of tensors."""

    def __init__(self, equation: str) -> None:
        super().__init__()
        self.equation = equation

    def __call__(self, x: Sequence[torch.Tensor]) -> Result:
        return self._run(torch.einsum, self.equation, *x)


class TensorDot(Primitive):
    """Contracts two tensors over paired axes, which a strategy must shard alike."""

    def __init__(self, axes: int | Sequence[int] | Sequence[Ints]) -> None:
        super().__init__()
        self.axes = axes

    def __call__(self, x1: torch.Tensor, x2: torch.Tensor) -> Result:
        equation = dot_equation(tuple(x1.shape), tuple(x2.shape), self.axes)
        return self._run(torch.einsum, equation, x1, x2)


class Ger(Primitive):
    """The outer product."""

    def __call__(self, x1: torch.Tensor, x2: torch.Tensor) -> Result:
        return self._run(torch.outer, x1, x2)


class Cdist(Primitive):
    """The distance of order `p` from each row of one input to each of the other."""

    def __init__(self, p: float = 2.0) -> None:
        super().__init__()
        if not p >= 0:
            raise ValueError(f"{self.name} at {user_line()} needs p >= 0, not {p}.")
        self.p = p

    def __call__(self, x1: torch.Tensor, x2: torch.Tensor) -> Result:
        return self._run(torch.cdist, x1, x2, float(self.p), "donot_use_mm_for_euclid_dist")


class Range(Maker):
    """From `start` up to, but without, `end`. A strategy shards the result."""

    _inputs = 3

    def __init__(self, maxlen: float = 1000000) -> None:
        super().__init__()
        self.maxlen = maxlen

    def __call__(self, start: Scalar, end: Scalar, step: Scalar) -> Result:
        return self._range(start, end, step, None)

    def _range(self, start: Any, end: Any, step: Any, dtype: torch.dtype | None) -> Any:
        start, end, step = (v.item() if hasattr(v, "item") else v for v in (start, end, step))
        exact = all(isinstance(value, int) for value in (start, end, step))
        if not step or (end - start) * step < 0:
            raise ValueError(
                f"At {user_line()}, steps of {step} do not lead from {start} to {end}."
            )
        length = len(range(start, end, step)) if exact else math.ceil((end - start) / step)
        if length > self.maxlen:
            raise ValueError(
                f"The range at {user_line()} has {length} elements, and maxlen is {self.maxlen}."
            )
        steps = dispatch(
            positions, (self._blank([length], torch.int64 if exact else torch.float64),)
        )
        return (steps * step + start).to(dtype or (torch.int64 if exact else torch.float32))


class LinSpace(Maker):
    """`num` evenly spaced values from `start` to `stop`. A strategy shards the result."""

    _inputs = 3

    def __call__(self, start: Scalar, stop: Scalar, num: int | torch.Tensor) -> Result:
        wide = getattr(start, "dtype", None) == torch.float64
        return spaced(self, start, stop, num).to(torch.float64 if wide else torch.float32)


def spaced(maker: Maker, start: Scalar, stop: Scalar, count: int | torch.Tensor) -> Result:
    (length,) = sizes(count)
    t = dispatch(positions, (maker._blank([length], torch.float64),)) / max(length - 1, 1)
    return (1 - t) * start + t * stop


__all__ = [
    "ArgMaxWithValue",
    "ArgMinWithValue",
    "Argmax",
    "Argmin",
    "Cdist",
    "CumProd",
    "CumSum",
    "Einsum",
    "EuclideanNorm",
    "Ger",
    "LinSpace",
    "LpNorm",
    "Range",
    "ReduceStd",
    "Sort",
    "SquareSumAll",
    "TensorDot",
    "TopK",
]
