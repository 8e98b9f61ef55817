"""Sparse gradients: some rows of a table, from the lookup to the optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..._sharding.layout import Axes, Layout, Shape, members
from ..base import ParallelError, accumulator, user_line
from ..base.torch_private import sparse_parts
from ..comm import Cause
from ..state import Rank
from .autograd import backward_map
from .peers import Peers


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
    (values, counts), positions = _runs(keys >> bits), np.empty_like(keys)
    positions[keys & (2**bits - 1)] = np.arange(len(values)).repeat(counts)
    return torch.from_numpy(values), torch.from_numpy(positions), torch.from_numpy(counts)


def _runs(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a sorted array, and their counts."""
    is_edge = np.ones(len(ordered) + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_edge[1:-1])
    edges = is_edge.nonzero()[0]
    return ordered[edges[:-1]], edges[1:] - edges[:-1]


def counted(keys: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted distinct keys among those that a mask chooses, and how often each occurs."""
    if not keys.is_cpu:
        return torch.unique(keys[chosen], return_counts=True)
    kept = keys.numpy().compress(chosen.numpy().ravel())  # torch's mask takes ten times as long.
    kept.sort()
    values, counts = _runs(kept)
    return torch.from_numpy(values), torch.from_numpy(counts)


def put_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """`table[ids] = rows`, for distinct ids."""
    is_plain = table.is_cpu and table.is_contiguous() and rows.is_contiguous()
    if is_plain and rows.numel() and table.dtype == rows.dtype == torch.float32:
        # torch copies an element at a time. As one item, a row takes one memcpy.
        item = np.dtype((np.void, rows.nbytes // len(rows)))
        target, source = (t.detach().numpy().reshape(-1).view(item) for t in (table, rows))
        target.put(ids.numpy(), source)
    else:
        table.index_copy_(0, ids, rows)


def add_rows(count: int, positions: Tensor, values: Tensor) -> Tensor:
    """`count` rows, each the sum of the values at its position."""
    wide = accumulator(values.dtype)
    total = values.new_zeros(count, *values.shape[1:], dtype=wide)
    return total.index_add_(0, positions, values.to(wide)).to(values.dtype)


class _LastOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, values: Tensor, origin: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> NoReturn:
        raise ParallelError(
            f"At {user_line()}, a sparse gradient is differentiated again. "
            "Use the dense Gather where a second-order gradient passes through the table."
        )


def last_order(values: Tensor, origin: Tensor) -> Tensor:
    """`values`, which came from `origin` unseen by autograd: their gradient is an error, not 0."""
    tracked = origin.requires_grad and torch.is_grad_enabled()
    return _LastOrder.apply(values, origin) if tracked else values


class SparseGrad(NamedTuple):
    """Rows of one shard. An entry stands for `counts` lookups, since each decays its row."""

    ids: Tensor
    values: Tensor
    counts: Tensor | None = None  # None: one each
    unique: bool = False

    @staticmethod
    def of(sparse: Tensor) -> SparseGrad:
        if sparse.sparse_dim() > 1:
            sparse = sparse.to_dense().to_sparse(1)
        indices, values = sparse_parts(sparse)
        return SparseGrad(indices[0], last_order(values, sparse))

    @staticmethod
    def joined(parts: Sequence[SparseGrad]) -> SparseGrad:
        if len(parts) == 1:
            return parts[0]
        ids, values = torch.cat([p.ids for p in parts]), torch.cat([p.values for p in parts])
        if all(p.counts is None for p in parts):
            return SparseGrad(ids, values)
        return SparseGrad(ids, values, torch.cat([p.repeats for p in parts]))

    @property
    def repeats(self) -> Tensor:
        return torch.ones_like(self.ids) if self.counts is None else self.counts

    def merged(self) -> SparseGrad:
        """Each row once."""
        if self.unique:
            return self
        ids, positions, counts = distinct(self.ids)
        if self.counts is not None:
            counts = add_rows(len(ids), positions, self.counts)
        return SparseGrad(ids, add_rows(len(ids), positions, self.values), counts, True)

    def listed(self) -> SparseGrad:
        """An entry for each lookup: a repeat that was merged comes back as a row of zeros."""
        if self.counts is None or self.ids.is_meta:
            return SparseGrad(self.ids, self.values)
        again = self.ids.repeat_interleave(self.counts - 1)
        zeros = self.values.new_zeros(len(again), *self.values.shape[1:])
        return SparseGrad(torch.cat([self.ids, again]), torch.cat([self.values, zeros]))

    def where(self, keep: Tensor) -> SparseGrad:
        if keep.is_meta:
            return self
        counts = None if self.counts is None else self.counts[keep]
        return SparseGrad(self.ids[keep], self.values[keep], counts, self.unique)

    def sparse(self, shape: Sequence[int]) -> Tensor:
        ids, values, _, _ = self.listed()
        return torch.sparse_coo_tensor(ids[None], values, tuple(shape), check_invariants=False)

    def dense(self, shape: Shape) -> Tensor:
        return add_rows(shape[0], self.ids, self.values)


Gradient = Tensor | SparseGrad


def takes_rows(table: Tensor) -> bool:
    """Whether a sparse gradient of `table` can be passed on as it is."""
    return table.grad_fn is None or getattr(backward_map(table), "takes_rows", False)


def gather_rows(peers: Peers, rows: SparseGrad) -> SparseGrad:
    """All members' entries, in the order of the group."""
    if peers.size == 1:
        return rows
    sizes = peers.all_gather_object(len(rows.ids))
    labels = rows.ids[:, None] if rows.counts is None else torch.stack([rows.ids, rows.counts], 1)
    labels, values = peers.all_gather(labels, sizes), peers.all_gather(rows.values, sizes)
    counts = None if rows.counts is None else labels[:, 1].contiguous()
    return SparseGrad(labels[:, 0].contiguous(), values, counts)


def prepare_rows(rank: Rank, source: Layout, target: Layout) -> None:
    """Open the groups that `redistribute_rows` will use, which must not happen in backward."""
    rank.mesh.group(source.partial)
    for cut in () if source.summed is target else source.cuts:
        rank.mesh.group(cut.axes)


def redistribute_rows(
    rank: Rank, rows: SparseGrad, source: Layout, target: Layout, origin: Cause | None = None
) -> SparseGrad:
    """Take a sparse gradient to another layout of its table. No message grows with the table."""

    def along(axes: Axes) -> Peers:
        why = "exchanges the rows of a sparse gradient"
        return Peers(rank, members(axes, rank.index), why, origin)

    if source.partial:
        rows = gather_rows(along(source.partial), rows.merged())
    if source.summed is target:
        return rows
    rows = rows.merged()
    values = rows.values
    for dim, (axes, bounds) in enumerate(source.cuts):
        if dim and axes:  # The ranks that hold a row's other columns list the same ids.
            values = along(axes).all_gather(values, [b - a for a, b in pairwise(bounds)], dim)
    rows = rows._replace(ids=rows.ids + source.box(rank.index)[0].start, values=values)
    rows = gather_rows(along(source.cuts[0].axes), rows)
    span, *columns = target.box(rank.index)
    rows = rows.where((rows.ids >= span.start) & (rows.ids < span.stop))
    values = rows.values[(slice(None), *columns)]
    return SparseGrad(rows.ids - span.start, values, rows.counts, True)
