"""Primitives that index, join, split and multiply, with torch's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F

from ..._rules.indexing.entries import put
from ..._rules.indexing.subscripts import Selection
from ..._rules.shape.patterns import repeat_each
from ..._sharding.signature import position
from ...common._methods import slabs
from ...common.dtype import pytype_to_dtype
from ...common.tensor import Tensor
from .._arguments import choice
from .._types import DTypeLike, Operand, Result, Sizes
from ..operations import OneHot, Stack
from ..operations._arguments import OnFirstInput, composed, ints
from ..primitive import Primitive


class Scatter(Primitive):
    """A copy with `src` written, added or multiplied at `index` along a dimension."""

    def __call__(
        self,
        input: torch.Tensor,
        dim: int,
        index: torch.Tensor,
        src: torch.Tensor,
        reduce: str = "none",
    ) -> Result:
        way = choice(self, "reduce", reduce, ("none", "add", "multiply"))
        way = {"none": "update", "multiply": "mul"}.get(way, way)
        src = src if src.shape == index.shape else src[tuple(map(slice, index.shape))]
        return self._run(put, input, index, src, slabs(input, dim, elements=True), way)


class InplaceCopy(Primitive):
    """Writes `src` into `input`, and returns that."""

    def __call__(
        self, input: torch.Tensor, src: torch.Tensor, non_blocking: bool = False
    ) -> Result:
        return self._run(torch.Tensor.copy_, input, src)


class IndexSelect(Primitive):
    """The slices at `index` along a dimension."""

    def __call__(self, input: torch.Tensor, dim: int, index: torch.Tensor) -> Result:
        return composed(self, lambda x, ids: torch.index_select(x, dim, ids), input, index)


class Embedding(Primitive):
    """The rows of `weight` at the indices `input`, as torch's `embedding` gives them."""

    def __call__(
        self,
        input: torch.Tensor,
        weight: torch.Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
    ) -> Result:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq
        return composed(self, lambda ids, table: F.embedding(ids, table, *options), input, weight)


class OneHotExt(OneHot):
    """OneHot, where -1 classes stands for one more than the largest index."""

    def __call__(
        self,
        tensor: torch.Tensor,
        num_classes: int | torch.Tensor,
        on_value: Operand,
        off_value: Operand,
    ) -> Result:
        depth = int(torch.max(tensor)) + 1 if num_classes == -1 else num_classes
        return super().__call__(tensor, depth, on_value, off_value)


class StackExt(Stack):
    """Joins tensors of one shape along a new dimension."""

    def __init__(self, dim: int = 0) -> None:
        super().__init__(dim)


class SliceExt(Primitive):
    """`start:end:step` along one dimension."""

    def __call__(self, input: torch.Tensor, dim: int, start: int, end: int, step: int) -> Result:
        items = [*[slice(None)] * position(dim, input.ndim), slice(start, end, step)]
        return Selection(input.shape, items).read(input, self._run)


class SplitTensor(Primitive):
    """Pieces of `split_size` along a dimension. The last may be shorter."""

    def __call__(
        self, input: torch.Tensor, split_size: int | Sequence[int], dim: int = 0
    ) -> tuple[Result, ...]:
        sizes = split_size if isinstance(split_size, int) else [*ints(split_size)]
        return tuple(composed(self, lambda x: torch.split(x, sizes, dim), input))


class SplitWithSize(SplitTensor):
    """Pieces of the given sizes along a dimension."""


class RepeatInterleaveInt(Primitive):
    """Each slice along a dimension, `repeats` times over. With no dimension, each element."""

    def __call__(
        self,
        input: torch.Tensor,
        repeats: int,
        dim: int | None = None,
        output_size: int | None = None,
    ) -> Result:
        if dim is None:
            return composed(self, lambda x: torch.repeat_interleave(x, repeats), input)
        return self._run(repeat_each, input, int(repeats), dim)


class RepeatInterleaveTensor(OnFirstInput):
    """Each slice along a dimension, as often as its element of `repeats` says."""

    def __call__(
        self,
        input: torch.Tensor,
        repeats: Sizes,
        dim: int | None = None,
        output_size: int | None = None,
    ) -> Result:
        counts = repeats if isinstance(repeats, torch.Tensor) else Tensor(repeats)
        repeat = partial(torch.repeat_interleave, output_size=output_size)
        return composed(self, lambda x: repeat(x, counts, dim), input)


class Outer(Primitive):
    """The outer product."""

    def __call__(self, input: torch.Tensor, vec2: torch.Tensor) -> Result:
        return self._run(torch.outer, input, vec2)


class MatMulExt(Primitive):
    """The matrix product, with leading dimensions broadcast."""

    def __call__(self, input: torch.Tensor, other: torch.Tensor) -> Result:
        return self._run(torch.matmul, input, other)


class BatchMatMulExt(Primitive):
    """The matrix products of two batches."""

    def __call__(self, input: torch.Tensor, mat2: torch.Tensor) -> Result:
        return self._run(torch.bmm, input, mat2)


class TraceV2(Primitive):
    """The sums along the diagonals of two axes."""

    def __call__(
        self,
        input: torch.Tensor,
        offset: int = 0,
        axis1: int = 1,
        axis2: int = 0,
        dtype: DTypeLike | None = None,
    ) -> Result:
        kind = None if dtype is None else pytype_to_dtype(dtype)
        return composed(
            self,
            lambda x: torch.sum(torch.diagonal(x, offset, axis1, axis2), -1, dtype=kind),
            input,
        )


class SolveTriangular(Primitive):
    """The `x` with `a @ x = b`, where `trans` 1 transposes `a` and 2 conjugates it as well."""

    def __call__(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        trans: int | str = 0,
        lower: bool = False,
        unit_diagonal: bool = False,
    ) -> Result:
        ways = (0, 1, 2, "N", "T", "C")
        way = ways.index(choice(self, "trans", trans, ways)) % 3

        def solved(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            are_vectors = b.ndim == a.ndim - 1
            a, b = (a, a.mT, a.mT.conj())[way], b[..., None] if are_vectors else b
            is_upper = lower == bool(way)
            x = torch.linalg.solve_triangular(a, b, upper=is_upper, unitriangular=unit_diagonal)
            return x[..., 0] if are_vectors else x

        return composed(self, solved, a, b)


class LstsqV2(Primitive):
    """The solution of least squares, its residuals, and the rank and singular values of `A`."""

    def __call__(
        self, A: torch.Tensor, B: torch.Tensor, driver: str | None = None
    ) -> tuple[Result, ...]:
        return tuple(composed(self, lambda a, b: torch.linalg.lstsq(a, b, driver=driver), A, B))


__all__ = [
    "BatchMatMulExt", "Embedding", "IndexSelect", "InplaceCopy", "LstsqV2", "MatMulExt",
    "OneHotExt", "Outer", "RepeatInterleaveInt", "RepeatInterleaveTensor", "Scatter", "SliceExt",
    "SolveTriangular", "SplitTensor", "SplitWithSize", "StackExt", "TraceV2",
]  # fmt: skip
