"""Sparse gradients: some rows of a table, from the lookup to the optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._sharding.layout import Layout, Shape, members
from .errors import ParallelError, user_line
from .linear import gather_blocks
from .rank import Rank
from .torch_private import sparse_parts
from .transport import Group, accumulator


def distinct(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted distinct ids, each id's position among them, and how often each occurs."""
    if ids.is_meta:
        return torch.empty_like(ids), torch.empty_like(ids), torch.empty_like(ids)
    if ids.device.type == "cpu" and ids.dtype == torch.int64 and len(ids) > 256:
        array, bits = ids.numpy(), len(ids).bit_length()
        if max(-int(array.min()), int(array.max())) < 2 ** (62 - bits):
            return _distinct_by_one_sort(array, bits)
    return torch.unique(ids, return_inverse=True, return_counts=True)


def _distinct_by_one_sort(ids: np.ndarray, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """With each id's place in its low bits, a plain sort does, and is quicker than argsort."""
    keys = ids << bits | np.arange(len(ids))
    keys.sort()
    places, ordered = keys & (2**bits - 1), keys >> bits
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    counts, positions = np.diff(starts, append=len(ids)), np.empty_like(places)
    positions[places] = np.repeat(np.arange(len(starts)), counts)
    return torch.from_numpy(ordered[starts]), torch.from_numpy(positions), torch.from_numpy(counts)


def put_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """`table[ids] = rows`, for distinct ids."""
    if table.device.type == "cpu" and table.dtype == torch.float32:
        table.detach().numpy()[ids.numpy()] = (
            rows.detach().numpy()
        )  # It copies whole rows, unlike torch.
    else:
        table.index_copy_(0, ids, rows)


def add_rows(count: int, positions: Tensor, values: Tensor) -> Tensor:
    """`count` rows, each the sum of the values at its position."""
    wide = accumulator(values.dtype)
    total = values.new_zeros(count, *values.shape[1:], dtype=wide)
    return total.index_add_(0, positions, values.to(wide)).to(values.dtype)


class _LastOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, origin: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise ParallelError(
            f"At {user_line()}, a sparse gradient is differentiated again. "
            "Use the dense Gather where a second-order gradient passes through the table."
        )


def last_order(values: Tensor, origin: Tensor) -> Tensor:
    """`values`, which came from `origin` unseen by autograd: their gradient is an error, not 0."""
    tracked = origin.requires_grad and torch.is_grad_enabled()
    return _LastOrder.apply(values, origin) if tracked else values


class Rows(NamedTuple):
    """Rows of one shard. An entry stands for `counts` lookups, since each decays its row."""

    ids: Tensor
    values: Tensor
    counts: Tensor | None = None  # None: one each
    unique: bool = False

    @staticmethod
    def of(sparse: Tensor) -> Rows:
        if sparse.sparse_dim() > 1:
            sparse = sparse.to_dense().to_sparse(1)
        indices, values = sparse_parts(sparse)
        return Rows(indices[0], last_order(values, sparse))

    @staticmethod
    def joined(parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        ids, values = torch.cat([p.ids for p in parts]), torch.cat([p.values for p in parts])
        if all(p.counts is None for p in parts):
            return Rows(ids, values)
        return Rows(ids, values, torch.cat([p.repeats for p in parts]))

    @property
    def repeats(self) -> Tensor:
        return torch.ones_like(self.ids) if self.counts is None else self.counts

    def merged(self) -> Rows:
        """Each row once."""
        if self.unique:
            return self
        ids, positions, counts = distinct(self.ids)
        if self.counts is not None:
            counts = add_rows(len(ids), positions, self.counts)
        return Rows(ids, add_rows(len(ids), positions, self.values), counts, True)

    def listed(self) -> Rows:
        """An entry for each lookup: a repeat that was merged comes back as a row of zeros."""
        if self.counts is None or self.ids.is_meta:
            return Rows(self.ids, self.values)
        again = self.ids.repeat_interleave(self.counts - 1)
        zeros = self.values.new_zeros(len(again), *self.values.shape[1:])
        return Rows(torch.cat([self.ids, again]), torch.cat([self.values, zeros]))

    def where(self, keep: Tensor) -> Rows:
        if keep.is_meta:
            return self
        counts = None if self.counts is None else self.counts[keep]
        return Rows(self.ids[keep], self.values[keep], counts, self.unique)

    def sparse(self, shape: Sequence[int]) -> Tensor:
        ids, values, _, _ = self.listed()
        return torch.sparse_coo_tensor(ids[None], values, tuple(shape), check_invariants=False)

    def dense(self, shape: Shape) -> Tensor:
        return add_rows(shape[0], self.ids, self.values)


def gather_rows(rank: Rank, rows: Rows, group: Group) -> Rows:
    """All members' entries, in the order of the group."""
    if len(group) == 1:
        return rows
    sizes = rank.transport.share(len(rows.ids), group)
    labels = rows.ids[:, None] if rows.counts is None else torch.stack([rows.ids, rows.counts], 1)
    labels = gather_blocks(rank, labels, 0, sizes, group)
    values = gather_blocks(rank, rows.values, 0, sizes, group)
    counts = None if rows.counts is None else labels[:, 1].contiguous()
    return Rows(labels[:, 0].contiguous(), values, counts)


def prepare_rows_move(rank: Rank, source: Layout, target: Layout) -> None:
    """Open the groups that `move_rows` will use, which must not happen in backward."""
    rank.transport.prepare(source.partial)
    if source.summed is not target:
        for cut in source.cuts:
            rank.transport.prepare(cut.axes)


def move_rows(rank: Rank, rows: Rows, source: Layout, target: Layout) -> Rows:
    """Move a sparse gradient between layouts of its table. No message grows with the table."""
    if source.partial:
        rows = gather_rows(rank, rows.merged(), members(source.partial, rank.index))
    if source.summed is target:
        return rows
    rows = rows.merged()
    values = rows.values
    for dim, (axes, bounds) in enumerate(source.cuts):
        if dim and axes:  # The ranks that hold a row's other columns list the same ids.
            widths = [stop - start for start, stop in pairwise(bounds)]
            values = gather_blocks(rank, values, dim, widths, members(axes, rank.index))
    rows = rows._replace(ids=rows.ids + source.box(rank.index)[0].start, values=values)
    rows = gather_rows(rank, rows, members(source.cuts[0].axes, rank.index))
    span, *columns = target.box(rank.index)
    rows = rows.where((rows.ids >= span.start) & (rows.ids < span.stop))
    return Rows(rows.ids - span.start, rows.values[(slice(None), *columns)], rows.counts, True)
