"""Slicing, gathering and segment reductions."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..._rules.indexing.entries import pick
from ..._rules.indexing.lookup import Form, lookup
from ..._rules.indexing.subscripts import Selection
from ..._rules.reduction import segments
from ..._runtime.base import ShapeError, StrategyError, user_line
from ..._runtime.dispatch import dispatch
from ..._runtime.state import current
from ..._runtime.tensor.generator import shared_generator
from ..._runtime.tensor.rng import new_token, seeded_token
from ...common._methods import gather_call, points, slabs
from ...common.tensor import Tensor
from .._types import Operand, Result, Sizes
from ..primitive import Primitive
from ._arguments import also, ints, placed
from ._seeds import DrawCount

if TYPE_CHECKING:
    from typing_extensions import Self


class StridedSlice(Primitive):
    """Slices any axes, sharded or not. Bit `i` of a mask applies to entry `i` of the bounds."""

    def __init__(
        self,
        begin_mask: int = 0,
        end_mask: int = 0,
        ellipsis_mask: int = 0,
        new_axis_mask: int = 0,
        shrink_axis_mask: int = 0,
    ) -> None:
        super().__init__()
        self.begin_mask, self.end_mask, self.ellipsis_mask = begin_mask, end_mask, ellipsis_mask
        self.new_axis_mask, self.shrink_axis_mask = new_axis_mask, shrink_axis_mask
        masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
        if min(masks) < 0 or ellipsis_mask.bit_count() > 1:
            raise ValueError(
                f"StridedSlice at {user_line()} cannot use the masks {masks}. None may be "
                "negative, and ellipsis_mask has at most one bit."
            )

    def _item(self, bit: int, begin: int, end: int, stride: int) -> Any:
        if self.ellipsis_mask & bit:
            return ...
        if self.new_axis_mask & bit:
            return None
        if self.shrink_axis_mask & bit:
            return begin
        start = None if self.begin_mask & bit else begin
        return slice(start, None if self.end_mask & bit else end, stride)

    def __call__(self, input_x: torch.Tensor, begin: Sizes, end: Sizes, strides: Sizes) -> Result:
        begin, end, strides = ints(begin), ints(end), ints(strides)
        if not len(begin) == len(end) == len(strides) or 0 in strides:
            raise ValueError(
                f"StridedSlice at {user_line()} needs begin, end and strides of one length, and "
                f"no stride of 0, not {begin}, {end} and {strides}."
            )
        items = [self._item(1 << i, *three) for i, three in enumerate(zip(begin, end, strides))]
        return Selection(input_x.shape, items).read(input_x, self._run)


class Slice(Primitive):
    """The block of `size` that starts at `begin`. A size of -1 takes the rest of its axis."""

    @also(input_x="input")
    def __call__(self, input: torch.Tensor, begin: Sizes, size: Sizes) -> Result:
        begin, size, shape = ints(begin), ints(size), input.shape
        items = [slice(b, n if s == -1 else b + s) for b, s, n in zip(begin, size, shape)]
        inside = all(0 <= item.start <= item.stop <= n for item, n in zip(items, shape))
        if not (inside and len(begin) == len(size) == len(shape)):
            raise ShapeError(
                f"Slice at {user_line()} cannot take the size {size} from {begin} on, "
                f"in a tensor of shape {shape}."
            )
        return Selection(shape, items).read(input, self._run)


class MaskedSelect(Primitive):
    """The elements where `mask` is true, as a vector."""

    def __call__(self, input: torch.Tensor, mask: torch.Tensor) -> Result:
        return dispatch(torch.masked_select, placed(self, input, mask))


class NonZero(Primitive):
    """The coordinates of the nonzero elements, one per row."""

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(torch.nonzero, input)


class GatherD(Primitive):
    """Picks an element along `dim` for each index, like `torch.gather`. Any axis may be sharded."""

    def __call__(self, x: torch.Tensor, dim: int | torch.Tensor, index: torch.Tensor) -> Result:
        return self._run(pick, x, index, slabs(x, int(dim), elements=True, wraps=True))


class GatherNd(Primitive):
    """The entries at the coordinates in the last axis of `indices`, which cannot be sharded."""

    def __call__(self, input_x: torch.Tensor, indices: torch.Tensor) -> Result:
        return self._run(pick, input_x, indices, points(indices))


class _Lookup(Primitive):
    """The attributes `manual_split` and `manual_split_with_offset` give each field a row block."""

    _blocks: tuple[tuple[int, int], ...] = ()

    def add_prim_attr(self, name: str, value: Any) -> Self:
        if name in ("manual_split", "manual_split_with_offset"):
            self._blocks = _row_blocks(self.name, value)
        return super().add_prim_attr(name, value)

    def _look_up(self, table: Any, indices: Any, **form: Any) -> Any:
        indices = indices if isinstance(indices, torch.Tensor) else Tensor(indices)
        return self._run(lookup, table, indices, Form(blocks=self._blocks, **form))


def _row_blocks(name: str, value: Any) -> tuple[tuple[int, int], ...]:
    blocks = list(value) if isinstance(value, (tuple, list)) else []
    if all(type(rows) is int for rows in blocks):
        blocks = list(zip(blocks, accumulate(blocks, initial=0)))
    pairs = all(isinstance(b, (tuple, list)) and [type(n) for n in b] == [int, int] for b in blocks)
    if not blocks or not pairs or any(rows < 1 or offset < 0 for rows, offset in blocks):
        raise StrategyError(
            f"{name} at {user_line()} cannot use {value!r} as manual_split.\nGive each block's "
            "rows, as in (3, 5), or rows and first index, as in ((3, 0), (5, 3))."
        )
    return tuple((rows, offset) for rows, offset in blocks)


class Gather(_Lookup):
    """The entries of a table along an axis. Negative indices count from the end."""

    _sparse = False

    def __init__(self, batch_dims: int = 0) -> None:
        super().__init__()
        self.batch_dims = batch_dims

    def __call__(
        self, input_params: torch.Tensor, input_indices: Operand, axis: int | torch.Tensor
    ) -> Result:
        if self.batch_dims:
            return self._run(*gather_call(input_params, input_indices, int(axis), self.batch_dims))
        return self._look_up(input_params, input_indices, axis=int(axis), sparse=self._sparse)


class GatherV2(Gather):
    """Gather's old name."""


class SparseGatherV2(Gather):
    """Gather, whose gradient on axis 0 is a RowTensor."""

    _sparse = True


class EmbeddingLookup(_Lookup):
    """Row `index - offset`, or zeros if there is none. The gradient is a RowTensor."""

    def __call__(self, params: torch.Tensor, indices: Operand, offset: int = 0) -> Result:
        return self._look_up(params, indices, sparse=True, outside="zero", offset=int(offset))


class Unique(Primitive):
    """The distinct values in order of appearance, and each element's position among them."""

    def __call__(self, x: torch.Tensor) -> tuple[Result, Result]:
        positions, values = self._run(segments.unique, x)
        return values, positions


class _Segments(Primitive):
    """Entries with a negative segment id are left out."""

    _op: str

    def __call__(
        self, x: torch.Tensor, segment_ids: torch.Tensor, num_segments: int | torch.Tensor
    ) -> Result:
        return self._run(segments.segment_reduce, x, segment_ids, int(num_segments), self._op)


class UnsortedSegmentSum(_Segments):
    """The sum of the entries of each segment. Negative ids are left out."""

    _op = "sum"


class UnsortedSegmentProd(_Segments):
    """The product of the entries of each segment. Negative ids are left out."""

    _op = "prod"


class UnsortedSegmentMax(_Segments):
    """The maximum of the entries of each segment. Negative ids are left out."""

    _op = "max"


class UnsortedSegmentMin(_Segments):
    """The minimum of the entries of each segment. Negative ids are left out."""

    _op = "min"


class UniformCandidateSampler(Primitive):
    """Classes drawn evenly from `range(range_max)`, the same on every rank, and expected counts."""

    def __init__(
        self,
        num_true: int,
        num_sampled: int,
        unique: bool,
        range_max: int,
        seed: int = 0,
        remove_accidental_hits: bool = False,
    ) -> None:
        super().__init__()
        if min(num_true, num_sampled, range_max) < 1 or (unique and num_sampled > range_max):
            raise ValueError(
                f"UniformCandidateSampler at {user_line()} cannot draw {num_sampled} "
                f"{'distinct ' * unique}classes of {range_max}, for {num_true} true ones."
            )
        self.num_true, self.num_sampled, self.unique = num_true, num_sampled, unique
        self.range_max, self.seed, self._stream = range_max, seed, object()
        if seed:
            self._count = DrawCount(f"UniformCandidateSampler {seed}", self._stream)
        self.remove_accidental_hits = remove_accidental_hits

    def _draw(self, true_classes: Any) -> np.ndarray:
        rank = current()
        if rank.is_dry_run:
            return np.zeros(self.num_sampled, np.int64)
        hits = np.unique(Tensor(true_classes).asnumpy() if self.remove_accidental_hits else [])
        hits = hits[(hits >= 0) & (hits < self.range_max)]
        count = self.range_max - len(hits)
        if count < (self.num_sampled if self.unique else 1):
            raise ValueError(
                f"UniformCandidateSampler at {user_line()} has only {count} classes left to draw "
                f"{self.num_sampled} from, once the true ones are removed."
            )
        with shared_generator(rank, rank.config.global_view):
            token = seeded_token(self._stream, (self.seed,)) if self.seed else new_token()
        drawn = np.random.default_rng(token).choice(
            count, self.num_sampled, replace=not self.unique
        )
        # `drawn` numbers the classes that remain. Add how many removed classes precede each one.
        return drawn + np.searchsorted(hits - np.arange(len(hits)), drawn, "right")

    def __call__(self, true_classes: torch.Tensor) -> tuple[Result, Result, Result]:
        if true_classes.ndim != 2 or true_classes.shape[1] != self.num_true:
            raise ShapeError(
                f"UniformCandidateSampler at {user_line()} needs true classes of shape "
                f"(batch, {self.num_true}), not {true_classes.shape}."
            )
        sampled = Tensor(self._draw(true_classes), true_classes.dtype)
        zeros = self._run(torch.zeros_like, true_classes), torch.zeros_like(sampled)
        true_count, count = (t.float() + self.num_sampled / self.range_max for t in zeros)
        return sampled, true_count, count


__all__ = [
    "EmbeddingLookup",
    "Gather",
    "GatherD",
    "GatherNd",
    "GatherV2",
    "MaskedSelect",
    "NonZero",
    "Slice",
    "SparseGatherV2",
    "StridedSlice",
    "UniformCandidateSampler",
    "Unique",
    "UnsortedSegmentMax",
    "UnsortedSegmentMin",
    "UnsortedSegmentProd",
    "UnsortedSegmentSum",
]
