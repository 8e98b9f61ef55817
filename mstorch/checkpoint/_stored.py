"""Tensors that are read a box at a time, wherever they are kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from .._runtime.base import lasting
from .._sharding.layout import Axis, Box, Cut, Layout, Shape, count_of, full_box, independent

BLOCK = 2**22  # bytes that are read at a time; larger buffers fragment the heap


class CheckpointError(RuntimeError, ValueError):
    """A checkpoint is absent, damaged or not written, or does not fit the net."""


def shape_of(box: Box) -> Shape:
    return tuple(span.stop - span.start for span in box)


def box_at(start: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))


def within(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return box_at([a.start - b.start for a, b in zip(box, outer)], shape_of(box))


def blocks(box: Box, row_bytes: int, size: int) -> Iterator[Box]:
    """A box as runs of rows that take about `size` bytes. An empty box has none."""
    if not box:
        yield box
    elif 0 not in shape_of(box):
        step = max(1, size // row_bytes)
        for top in range(box[0].start, box[0].stop, step):
            yield (slice(top, min(top + step, box[0].stop)), *box[1:])


def _layout(world: int, dims: list[Any]) -> Layout:
    cuts = [Cut(tuple(Axis(*axis) for axis in axes), tuple(bounds)) for axes, bounds in dims]
    layout = Layout(world, cuts)
    spanned = all(c.bounds[0] == 0 and len(c.bounds) == count_of(c.axes) + 1 for c in cuts)
    if not spanned or not independent((*layout.axes, Axis(world, 1))):
        raise ValueError(f"{dims} is no layout for {world} ranks")
    return layout


class Slice(NamedTuple):
    """Says that a stored tensor is one rank's shard of a larger one."""

    layout: Layout
    rank: int
    save: str = ""  # the same for the slices of one save; the release wrote none

    def to_json(self) -> dict[str, Any]:
        layouts = [self.layout.cuts, (self.layout.in_use or self.layout).cuts]
        note = {"version": 1, "rank": self.rank, "world": self.layout.world, "layouts": layouts}
        return {**note, "save": self.save}

    @staticmethod
    def from_json(note: dict[str, Any], shape: Shape) -> Slice:
        if note["version"] != 1:
            raise ValueError(f"its slices are of version {note['version']}, which is newer")
        kept, used = (_layout(note["world"], cuts) for cuts in note["layouts"])
        rank = note["rank"]
        if not 0 <= rank < kept.world or (kept.local_shape(rank), kept.shape) != (
            shape,
            used.shape,
        ):
            raise ValueError(f"a tensor of shape {shape} is not rank {rank}'s slice of {kept}")
        return Slice(kept.used_as(used), rank, str(note.get("save", "")))


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file or in memory, read on demand.

    `fetch` takes a box that is not empty and returns a plain tensor, which must not be written to.
    """

    dtype: torch.dtype
    shape: Shape
    fetch: Callable[[Box], torch.Tensor]
    slice_of: Slice | None = None
    origin: str = "parts"  # Ranks that read from one origin get one value.
    resume: str = field(default="", repr=False)  # its file's notes for a Model that resumes

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, box: Box | None = None) -> torch.Tensor:
        """A box, by default all, on the CPU."""
        box = full_box(self.shape) if box is None else box
        if 0 in shape_of(box):
            return torch.empty(shape_of(box), dtype=self.dtype, device="cpu")
        return self.fetch(box).cpu()

    def read_into(self, out: torch.Tensor, box: Box, *_: Any) -> None:
        """Fill `out`, of any type and device, with a box. It also serves as a `Lazy`'s fill."""
        for block in blocks(box, self.row_bytes, BLOCK):
            out[within(block, box)] = self.fetch(block)

    def pieces(self) -> Iterator[tuple[Box, torch.Tensor]]:
        """All of it, a few blocks at a time."""
        boxes = blocks(full_box(self.shape), self.row_bytes, 4 * BLOCK)
        return ((box, self.read(box)) for box in boxes)

    def part(self, box: Box, slice_of: Slice | None = None) -> StoredTensor:
        def fetch(inner: Box) -> torch.Tensor:
            start = [a.start + b.start for a, b in zip(inner, box)]
            return self.fetch(box_at(start, shape_of(inner)))

        return StoredTensor(self.dtype, shape_of(box), fetch, slice_of, resume=self.resume)

    def copied(self) -> StoredTensor:
        """Its present value, in the host's memory."""
        data = lasting(self.shape, self.dtype, torch.device("cpu"))
        if data.numel():
            data.copy_(self.fetch(full_box(self.shape)))
        return replace(self, fetch=data.__getitem__)


Values = dict[str, StoredTensor | str]  # what a file holds, by name


def resume_in(values: Iterable[object]) -> str:
    """The notes that came with tensors from a file, stored or as Parameters."""
    notes = (v.resume if isinstance(v, StoredTensor) else getattr(v, "_resume", "") for v in values)
    return next(filter(None, notes), "")


def joined(
    what: str, dtype: torch.dtype, shape: Shape, pieces: Sequence[tuple[Box, StoredTensor]]
) -> StoredTensor:
    """A tensor made of pieces that do not overlap. Reading where there is none is an error."""
    corners = [[(span.start, span.stop) for span in box] for box, _ in pieces]
    edges = np.array(corners, np.int64).reshape(len(pieces), len(shape), 2)

    def fetch(box: Box) -> torch.Tensor:
        starts = np.maximum(edges[..., 0], np.array([span.start for span in box], np.int64))
        stops = np.minimum(edges[..., 1], np.array([span.stop for span in box], np.int64))
        sizes = np.maximum(stops - starts, 0)
        if sizes.prod(1).sum() != prod(shape_of(box)):
            raise CheckpointError(f"Some slices of {what} are missing.")
        out = torch.empty(shape_of(box), dtype=dtype, device="cpu")
        for i in np.flatnonzero(sizes.all(1)).tolist():
            common, (place, piece) = box_at(starts[i].tolist(), sizes[i].tolist()), pieces[i]
            piece.read_into(out[within(common, box)], within(common, place))
        return out

    return StoredTensor(dtype, shape, fetch)


def stacked(what: str, parts: Sequence[StoredTensor], dim: int = 0) -> StoredTensor:
    """The parts end to end along a dimension."""
    first, end, pieces = parts[0], 0, []
    others = {(len(p.shape), p.shape[:dim], p.shape[dim + 1 :], p.dtype) for p in parts}
    if len(others) > 1 or dim >= len(first.shape):
        kinds = ", ".join(f"{p.dtype} {p.shape}" for p in parts)
        raise CheckpointError(f"The slices of {what} cannot be joined on axis {dim}: {kinds}.")
    for part in parts:
        start = [end if d == dim else 0 for d in range(len(part.shape))]
        pieces.append((box_at(start, part.shape), part))
        end += part.shape[dim]
    return joined(what, first.dtype, (*first.shape[:dim], end, *first.shape[dim + 1 :]), pieces)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The elements of a plain CPU tensor, in row-major order."""
    flat = tensor.resolve_conj().reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.new_empty(flat.shape).copy_(flat)
    return flat.view(torch.uint8).numpy().data
