"""Reading rows of a table that is cut by row. Each row crosses once to each rank that needs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._runtime.collectives import takes_rows
from .._runtime.linear import charge, gather_blocks, linear, source_line, swap_rows
from .._runtime.moves import Move
from .._runtime.rank import Rank
from .._runtime.rows import Rows, distinct, last_order, move_rows, prepare_rows_move
from .._runtime.shard import bare
from .._runtime.site import Site
from .._runtime.torch_private import has_hooks, no_dispatch
from .._runtime.transport import Group
from .._sharding.layout import independent

ROWS = "row"


@dataclass
class Table:
    """A table as the user holds it, about to be read in the layout of `site`."""

    rank: Rank
    tensor: Tensor
    axis: int
    sparse: bool
    site: Site | None = None

    @property
    def move(self) -> Move | None:
        return self.site.moves[0] if self.site else None

    @property
    def height(self) -> int:
        if self.site is None:
            return self.tensor.shape[self.axis]
        span = self.site.box()[self.axis]
        return span.stop - span.start

    def take(self, index: Tensor, counts: Tensor | None = None) -> Tensor:
        """Entries of this rank's shard, along a new first dimension; each serves `counts` ids."""
        table, move = self.tensor, self.move
        tracked = table.requires_grad and torch.is_grad_enabled()
        if self.sparse and self.axis == 0 and tracked and takes_rows(table):
            if self.rank.call:
                self.rank.call.tables.add(id(table))
            if move:
                prepare_rows_move(self.rank, move.gradient, move.source)
            return _TakeRows.apply(table, self.rank, move, index, counts)
        shard = bare(move(table) if move else table)
        return (shard.movedim(self.axis, 0) if self.axis else shard).index_select(0, index)

    def shaped(self, entries: Tensor, batch: Sequence[int]) -> Tensor:
        """Entries in the shape of a result, for ids of shape `batch`."""
        out = entries.view((*batch, *entries.shape[1:]))
        before = range(len(batch), len(batch) + self.axis)
        return out.movedim(tuple(before), tuple(range(self.axis))).contiguous() if before else out


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, rank: Rank, move: Move | None, index: Tensor, counts: Tensor | None
    ) -> Tensor:
        ctx.facts = rank, move, index.clone(), counts, table.shape, source_line(rank)
        ctx.leaf = table if table.grad_fn is None else None
        return torch.index_select(move.there(table) if move else table, 0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        rank, move, index, counts, shape, line = ctx.facts
        with no_dispatch():
            rows, leaf = Rows(index, grad.contiguous(), counts), ctx.leaf
            if move:
                charge(rank, line)
                rows = _moved(rank, rows, move)
            if leaf is None or has_hooks(leaf) or not (rank.call and rank.call.backward):
                return rows.sparse(shape), None, None, None, None
            # A sparse tensor cannot carry the counts, so the rows go round autograd.
            rank.call.rows.append((leaf, rows))
        return None, None, None, None, None


def _moved(rank: Rank, rows: Rows, move: Move) -> Rows:
    if move.gradient is move.source:
        return rows
    with torch.no_grad():
        moved = move_rows(rank, rows, move.gradient, move.source)
    return moved._replace(values=last_order(moved.values, rows.values))


def read_here(table: Table, index: Tensor, zero_outside: bool) -> Tensor:
    """Entries of a table whose rows this rank has."""
    if zero_outside and not index.is_meta:
        inside = (index >= 0) & (index < table.height)
        if not inside.all():
            places = inside.nonzero()[:, 0]
            found = table.take(index[places])
            return found.new_zeros(len(index), *found.shape[1:]).index_copy(0, places, found)
    return table.take(index)


class _Needs:
    """The distinct rows that some ids name, sorted, and so grouped by the rank that has them."""

    def __init__(self, index: Tensor, bounds: Sequence[int], own: int) -> None:
        self.ids, self.positions, self.counts = distinct(index.reshape(-1))
        if index.is_meta:
            self.edges = _most_edges(index.numel(), bounds, own)
        else:
            self.edges = torch.searchsorted(self.ids, self.ids.new_tensor(bounds)).tolist()
        self.sizes = [stop - start for start, stop in pairwise(self.edges)]

    def spread(self, rows: Tensor) -> Tensor:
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


def fetch(site: Site, table: Table, index: Tensor) -> Tensor:
    """This rank's block of the result, for an `index` of rows of the whole table."""
    rank, (axes, bounds) = site.rank, site.layouts.cuts[ROWS]
    group = site.group(axes, "looks up")
    own, given, out = group.index(rank.index), site.layouts.inputs[1], site.layouts.outputs[0]
    batch = slice(table.axis, table.axis + index.ndim)
    if independent(out.axes + axes):
        return table.shaped(_fetch_for_all(rank, table, index, bounds, group), index.shape)
    if out.cuts[batch] == given.cuts:
        needs = _Needs(index, bounds, own)
        served, counts, sends = _ask(rank, needs, table.height, group)
        served = served - bounds[own]
    else:
        dim = next(d for d, cut in enumerate(out.cuts[batch]) if cut != given.cuts[d])
        origin = given.cuts[dim].span(rank.index).start
        spans = [out.cuts[batch][dim].span(peer) for peer in group]
        starts, lengths = [s.start - origin for s in spans], [s.stop - s.start for s in spans]
        served, counts, sends = _foresee(index - bounds[own], dim, starts, lengths, table.height)
        index = index.narrow(dim, min(starts[own], index.shape[dim]), lengths[own])
        needs = _Needs(index, bounds, own)
    rows = linear(
        rank,
        table.take(served, counts),
        lambda x: swap_rows(rank, x, sends, needs.sizes, group),
        lambda x: swap_rows(rank, x, needs.sizes, sends, group),
    )
    return table.shaped(needs.spread(rows), index.shape)


def _fetch_for_all(
    rank: Rank, table: Table, index: Tensor, bounds: Sequence[int], group: Group
) -> Tensor:
    """Every member has the same ids and wants every entry."""
    own = group.index(rank.index)
    needs = _Needs(index, bounds, own)
    if index.is_meta:
        needs.sizes[own] = min(index.numel(), table.height)
    start, size = sum(needs.sizes[:own]), needs.sizes[own]
    mine = slice(0, size) if index.is_meta else slice(needs.edges[own], needs.edges[own + 1])
    rows = linear(
        rank,
        table.take(needs.ids[mine] - bounds[own], needs.counts[mine]),
        lambda x: gather_blocks(rank, x, 0, needs.sizes, group),
        lambda x: x[start : start + size].detach(),
    )
    return needs.spread(rows)


def _ask(rank: Rank, needs: _Needs, height: int, group: Group) -> tuple[Tensor, Tensor, list[int]]:
    """Each member knows only its own ids: it sends each owner the distinct ones, with counts."""
    own = group.index(rank.index)
    if needs.ids.is_meta:
        sends = [min(len(needs.ids), height)] * len(group)
        sends[own] = 0
    else:
        sends = [sizes[own] for sizes in rank.transport.share(needs.sizes, group)]
    asked = torch.stack([needs.ids, needs.counts], 1)[needs.edges[0] : needs.edges[-1]]
    ids, counts = swap_rows(rank, asked, needs.sizes, sends, group).unbind(1)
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
    keys, _, counts = distinct((index + shifts)[(index >= 0) & (index < height)])
    edges = torch.searchsorted(keys, torch.arange(len(starts) + 1, device=keys.device) * height)
    return keys % max(height, 1), counts, edges.diff().tolist()
