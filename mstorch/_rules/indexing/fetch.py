"""Reading rows of a row-sharded table. Each row crosses once to each rank that needs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import Effect, host_call, no_dispatch
from ..._runtime.base.torch_private import has_hooks
from ..._runtime.data_parallel import SparseGrads
from ..._runtime.dispatch import LocalContext
from ..._runtime.redistribute import (
    Peers,
    Redistribution,
    SparseGrad,
    counted,
    distinct,
    host_router,
    linear,
    takes_rows,
)
from ..._runtime.state import Rank
from ..._runtime.tensor import bare
from ..._sharding.layout import independent

ROWS = "row"


@dataclass
class Table:
    """A table as the user holds it, about to be read in the layout of `ctx`."""

    rank: Rank
    tensor: Tensor
    axis: int
    sparse: bool
    ctx: LocalContext | None = None

    @property
    def height(self) -> int:
        if self.ctx is None:
            return self.tensor.shape[self.axis]
        span = self.ctx.box()[self.axis]
        return span.stop - span.start

    def take(self, index: Tensor, counts: Tensor | None = None) -> Tensor:
        """Entries of this rank's shard, along a new first dimension; each serves `counts` ids."""
        table, ctx, step = self.tensor, self.ctx, self.rank.step
        tracked = table.requires_grad and torch.is_grad_enabled()
        if self.sparse and self.axis == 0 and tracked and takes_rows(table):
            _sized_by_ids()
            if step:
                step.parts[SparseGrads].tables.add(id(table))
            plan = ctx and ctx.redistributions[0]
            rows = _TakeRows.apply(table, self.rank, plan, index, counts)
            router = host_router(self.rank)
            return router.looked_up(plan, table, rows) if router and plan else rows
        shard = bare(ctx.read(0, table) if ctx else table)
        return (shard.movedim(self.axis, 0) if self.axis else shard).index_select(0, index)

    def shaped(self, entries: Tensor, batch: Sequence[int]) -> Tensor:
        """Entries in the shape of a result, for ids of shape `batch`."""
        out = entries.view((*batch, *entries.shape[1:]))
        before = range(len(batch), len(batch) + self.axis)
        return out.movedim(tuple(before), tuple(range(self.axis))).contiguous() if before else out


@host_call(Effect.REFUSES)
def _sized_by_ids() -> None:
    """looks up a sharded or sparse table, whose sizes depend on the ids"""


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        rank: Rank,
        plan: Redistribution | None,
        index: Tensor,
        counts: Tensor | None,
    ) -> Tensor:
        ctx.facts = rank, plan and plan.sparse_back(), index.clone(), counts, table.shape
        ctx.leaf = table if table.grad_fn is None else None
        return torch.index_select(plan.there(table) if plan else table, 0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        rank, back, index, counts, shape = ctx.facts
        with no_dispatch():
            rows, leaf = SparseGrad(index, grad.contiguous(), counts), ctx.leaf
            rows = back(rows) if back else rows
            if leaf is None or has_hooks(leaf) or not (rank.step and rank.step.backward):
                return rows.sparse(shape), None, None, None, None
            rank.step.parts[SparseGrads].found.append((leaf, rows))
        return None, None, None, None, None


def read_here(
    table: Table, index: Tensor, zero_outside: bool, counts: Tensor | None = None
) -> Tensor:
    """Entries of a table whose rows this rank has; each serves `counts` ids."""
    if zero_outside and not index.is_meta:
        inside = (index >= 0) & (index < table.height)
        if not inside.all():
            places = inside.nonzero()[:, 0]
            found = table.take(index[places], None if counts is None else counts[places])
            return found.new_zeros(len(index), *found.shape[1:]).index_copy(0, places, found)
    return table.take(index, counts)


class _DistinctRows:
    """The distinct rows that some ids name, sorted, and so grouped by the rank that has them."""

    def __init__(self, index: Tensor, bounds: Sequence[int], own: int) -> None:
        _sized_by_ids()
        self.ids, self.positions, self.counts = distinct(index.reshape(-1))
        if index.is_meta:
            self.edges = _most_edges(index.numel(), bounds, own)
        else:
            self.edges = torch.searchsorted(self.ids, self.ids.new_tensor(bounds)).tolist()
        self.sizes = [stop - start for start, stop in pairwise(self.edges)]

    def per_id(self, rows: Tensor) -> Tensor:
        """One entry for each id, given the rows. Ids outside the table get zeros."""
        below, above = self.edges[0], len(self.ids) - self.edges[-1]
        if (below or above) and not rows.is_meta:
            pads = [rows.new_zeros(n, *rows.shape[1:]) for n in (below, above)]
            rows = torch.cat([pads[0], rows, pads[1]])
        return rows.index_select(0, self.positions)


def _most_edges(count: int, bounds: Sequence[int], own: int) -> list[int]:
    """For a dry run: the split of `count` ids that takes the most rows from other ranks."""
    edges = [0]
    for block, (start, stop) in enumerate(pairwise(bounds)):
        edges.append(edges[-1] if block == own else min(count, edges[-1] + stop - start))
    return edges


def fetch(ctx: LocalContext, table: Table, index: Tensor) -> Tensor:
    """This rank's block of the result, for an `index` of rows of the global table."""
    _sized_by_ids()
    rank, (axes, bounds) = ctx.rank, ctx.layouts.cuts[ROWS]
    peers = ctx.peers(axes, "exchanges the rows of a sharded table")
    own, given, out = peers.index, ctx.layouts.inputs[1], ctx.layouts.outputs[0]
    batch = slice(table.axis, table.axis + index.ndim)
    if independent(out.axes + axes):
        return table.shaped(_fetch_for_all(peers, table, index, bounds), index.shape)
    if out.cuts[batch] == given.cuts:
        needs = _DistinctRows(index, bounds, own)
        served, counts, sends = _ask(peers, needs, table.height)
        served = served - bounds[own]
    else:
        dim = next(d for d, cut in enumerate(out.cuts[batch]) if cut != given.cuts[d])
        origin = given.cuts[dim].span(rank.index).start
        spans = [out.cuts[batch][dim].span(peer) for peer in peers.group]
        starts, lengths = [s.start - origin for s in spans], [s.stop - s.start for s in spans]
        served, counts, sends = _foresee(index - bounds[own], dim, starts, lengths, table.height)
        index = index.narrow(dim, min(starts[own], index.shape[dim]), lengths[own])
        needs = _DistinctRows(index, bounds, own)
    rows = peers.all_to_all(table.take(served, counts), sends, needs.sizes)
    return table.shaped(needs.per_id(rows), index.shape)


def _fetch_for_all(peers: Peers, table: Table, index: Tensor, bounds: Sequence[int]) -> Tensor:
    """Every member has the same ids and wants every entry."""
    own = peers.index
    needs = _DistinctRows(index, bounds, own)
    if index.is_meta:
        needs.sizes[own] = min(index.numel(), table.height)
    start, size = sum(needs.sizes[:own]), needs.sizes[own]
    mine = slice(0, size) if index.is_meta else slice(needs.edges[own], needs.edges[own + 1])
    rows = linear(
        table.take(needs.ids[mine] - bounds[own], needs.counts[mine]),
        lambda x: peers.all_gather(x, needs.sizes),
        lambda x: x[start : start + size].detach(),
    )
    return needs.per_id(rows)


def _ask(peers: Peers, needs: _DistinctRows, height: int) -> tuple[Tensor, Tensor, list[int]]:
    """Each member knows only its own ids: it sends each owner the distinct ones, with counts."""
    own = peers.index
    if needs.ids.is_meta:
        sends = [min(len(needs.ids), height)] * peers.size
        sends[own] = 0
    else:
        sends = peers.exchange_sizes(needs.sizes)
    asked = torch.stack([needs.ids, needs.counts], 1)[needs.edges[0] : needs.edges[-1]]
    ids, counts = peers.all_to_all(asked, needs.sizes, sends).unbind(1)
    return ids, counts.contiguous(), sends


def _foresee(
    index: Tensor, dim: int, starts: list[int], lengths: list[int], height: int
) -> tuple[Tensor, Tensor, list[int]]:
    """Every member knows all the ids, so each works out what the others need of its rows."""
    if index.is_meta:
        each = index.numel() // max(index.shape[dim], 1)
        sends = [min(length * each, height) for length in lengths]
        return index.new_empty(sum(sends)), index.new_empty(sum(sends)), sends
    shifts = index.new_zeros(index.shape[dim], *[1] * (index.ndim - dim - 1))
    for member, (start, length) in enumerate(zip(starts, lengths)):
        shifts[start : start + length] = member * height
    keys, counts = counted(index + shifts, (index >= 0) & (index < height))
    edges = torch.searchsorted(keys, torch.arange(len(starts) + 1, device=keys.device) * height)
    return keys % max(height, 1), counts, edges.diff().tolist()
