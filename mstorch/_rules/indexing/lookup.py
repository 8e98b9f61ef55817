"""Gathers and embedding lookups: their rule, their layouts and their index checks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import constant, user_line
from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    RuleCall,
    Sample,
    declare,
    dispatch,
    example,
    require,
    rewrite,
    spellings,
)
from ..._runtime.state import current
from ..._runtime.tensor import held_layout, is_sharded, layout_of, meta
from ..._sharding import arrange
from ..._sharding.arrange import Arrangement, Malformed
from ..._sharding.layout import Layout, chunk_bounds, count_of, independent
from ..._sharding.redistribution import cost
from ..._sharding.signature import Dim, Mismatch, Signature, declaration, names, parse, position
from .fetch import ROWS, Table, fetch, read_here

FIELDS = "field"


@dataclass(frozen=True)
class Form:
    """The constants of a lookup."""

    axis: int = 0
    sparse: bool = False  # whether the table's gradient is rows
    outside: str = "wrap"  # an index outside the table: "raise", "zero", or "wrap" if negative
    offset: int = 0
    blocks: tuple[tuple[int, int], ...] = ()  # manual_split: each field's rows and first index
    masked: bool = False  # each rank gives its own rows and zeros, which leaves a partial sum

    def starts(self, height: int) -> list[int]:
        return [min(start, height) for start in accumulate((n for n, _ in self.blocks), initial=0)]


def _column_facts(form: Form, height: int, width: int, device: torch.device) -> Tensor:
    """For each column of ids: its field's first index, first row and number of rows."""
    starts, edges = form.starts(height), chunk_bounds(width, len(form.blocks))
    facts = [
        (offset, starts[f], starts[f + 1] - starts[f])
        for f, (_, offset) in enumerate(form.blocks)
        for _ in range(edges[f], edges[f + 1])
    ]
    return constant(facts, device, torch.int64).view(width, 3).T


def _validity(
    ids: Tensor, form: Form, height: int, width: int, columns: slice
) -> tuple[Tensor, str] | None:
    if form.blocks:
        first, _, count = _column_facts(form, height, width, ids.device)[:, columns]
        index = ids - form.offset - first
        return (index >= 0) & (index < count), (
            f"lies outside its manual_split block; the (rows, offset) pairs are {form.blocks}."
        )
    if form.outside == "zero":
        return None
    index = ids.long()
    low = -height if form.outside == "wrap" else 0
    return (index >= low) & (index < height), f"lies outside the table, which has {height} rows."


def _rows_of(ids: Tensor, form: Form, height: int, width: int, columns: slice) -> Tensor:
    """The rows of the global table that the ids name."""
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"The lookup at {user_line()} needs integer indices, not {ids.dtype}.")
    index = ids.long() - form.offset if form.offset else ids.long()
    if form.blocks:
        first, start, _ = _column_facts(form, height, width, ids.device)[:, columns]
        return index + (start - first)
    return torch.where(index < 0, index + height, index) if form.outside == "wrap" else index


def global_rows(table: Tensor, ids: Tensor, form: Form) -> Tensor:
    """The checked rows that ids name, on one device."""
    height = table.shape[form.axis]
    if [offset for _, offset in form.blocks] == form.starts(height)[:-1]:
        form = replace(form, blocks=())  # Such blocks only say where rows live.
    facts = height, ids.shape[-1] if ids.ndim else 1, slice(None)
    index = _rows_of(ids, form, *facts)
    if validity := _validity(ids, form, *facts):
        require(None, ids, *validity, sync=form.sparse)
    return index


def lookup(table: Tensor, ids: Tensor, form: Form) -> Tensor:
    """`table` with dimension `form.axis` replaced by the entries that `ids` name."""
    source = Table(current(), table, position(form.axis, table.ndim), form.sparse)
    if form.blocks:
        _signature(Operand(tuple(table.shape)), Operand(tuple(ids.shape)), form)
    index = global_rows(table, ids, form).reshape(-1)
    return source.shaped(read_here(source, index, form.outside == "zero"), ids.shape)


def _signature(table: Operand, ids: Operand, form: Form) -> Signature:
    axis = position(form.axis, table.ndim)
    factors, batch = names(table.ndim, "t"), names(ids.ndim, "i")
    factors[axis] = ROWS
    text = declaration([factors, batch], [[*factors[:axis], *batch, *factors[axis + 1 :]]])
    signature = parse(text, [table.shape, ids.shape], custom="" if form.masked else ROWS)
    return _by_fields(signature, form) if form.blocks else signature


def _by_fields(plain: Signature, form: Form) -> Signature:
    """Under manual_split, the table's row blocks are sharded together with the columns of ids."""
    (table, ids), out = plain.inputs, plain.outputs[0]
    if table[0].factor != ROWS or not ids:
        raise Mismatch("manual_split needs axis 0 and indices with at least one dimension.")
    if sum(n for n, _ in form.blocks) < table[0].size:
        raise Mismatch(f"The manual_split blocks {form.blocks} do not cover {table[0].size} rows.")
    rows = Dim(FIELDS, table[0].size, edges=tuple(form.starts(table[0].size)))
    columns = Dim(FIELDS, ids[-1].size, edges=chunk_bounds(ids[-1].size, len(form.blocks)))
    others = {f: n for f, n in plain.sizes.items() if f not in (ROWS, ids[-1].factor)}
    return Signature(
        ((rows, *table[1:]), (*ids[:-1], columns)),
        (tuple(columns if dim == ids[-1] else dim for dim in out),),
        {FIELDS: len(form.blocks), **others},
    )


def table_matrix(request: RuleCall) -> Arrangement:
    """MindSpore's device matrix for a lookup: replicas, then the ids' axes, then the rows'."""
    signature, counts = request.signature, request.counts
    if counts is None:
        return arrange.by_inputs(signature, request.held)
    if "data_parallel" in request.attributes and len(counts) == 1:
        counts = (counts[0], (1,) * len(signature.inputs[1]))
    per_factor = arrange.factor_counts(signature, counts)
    if per_factor.get(FIELDS) != signature.sizes.get(FIELDS):
        raise Malformed(
            f"manual_split has {signature.sizes[FIELDS]} blocks, so the table's rows and the "
            "indices' columns must be split that many ways."
        )
    if per_factor.get(ROWS, 1) > 1:
        batch = [dim.factor for dim in signature.inputs[1]]
        per_factor = dict(sorted(per_factor.items(), key=lambda item: item[0] not in batch))
    cuts = arrange.factor_cuts(signature, per_factor, request.world, max(counts[0]) > 1)
    return arrange.arrange(signature, cuts, request.world)


def _arrange(request: RuleCall) -> Arrangement:
    """With sharded rows, also choose who gets which results, and whether ids stay sharded."""
    layouts = table_matrix(request)
    if ROWS not in layouts.cuts or ROWS not in request.signature.custom:
        return layouts
    axes, held, ids = layouts.cuts[ROWS].axes, request.held[1], layouts.inputs[1]
    first = [dim.factor for dim in request.signature.inputs[0]].index(ROWS)
    term = layouts.outputs[0].with_partial(axes)
    # The results can be sharded along the table's axes in each of the ids' dimensions.
    scattered = {arrange.scattered(term, first + d): d for d in range(len(ids.shape))}
    kept = [  # the dimension in which the ids already are, if they are
        d for d, cut in enumerate(held.cuts) if cut.axes == axes and held is ids.with_cut(d, cut)
    ]
    if request.out_counts is not None:
        (final,) = arrange.final_layouts([term], request.out_counts)
    elif kept and request.counts is None:
        final = term.summed.with_cut(first + kept[0], held.cuts[kept[0]])
        scattered[final] = kept[0]
    elif term.shape and not ids.axes and term.shape[0] % (term.counts[0] * count_of(axes)) == 0:
        final = arrange.scattered(term, 0)
    else:
        final = term.summed
    delivered = term.summed
    if final in scattered:  # Then each rank fetches only the rows of its own block of the result.
        wanted = ids.with_cut(scattered[final], final.cuts[first + scattered[final]])
        delivered = final
        if held.axes or cost(ids, wanted):
            ids = wanted
    return replace(
        layouts,
        inputs=(layouts.inputs[0], ids),
        gradients=(layouts.gradients[0], ids),
        outputs=(delivered,),
        finals=(final,) if final is not delivered or request.out_counts else None,
    )


def _extents(ctx: LocalContext, form: Form, ids: Layout) -> tuple[int, int, slice]:
    columns = ids.box(ctx.rank.index)[-1] if ids.shape else slice(None)
    return ctx.held[0].shape[form.axis], ids.shape[-1] if ids.shape else 1, columns


def check_ids(ctx: LocalContext, table: Tensor, ids: Tensor, form: Form) -> None:
    if validity := _validity(ids, form, *_extents(ctx, form, ctx.held[1])):
        ctx.require(
            1, ids, *validity, sync=form.sparse or (ROWS in ctx.layouts.cuts and not form.masked)
        )


def local_rows(ctx: LocalContext, table: Tensor, ids: Tensor, form: Form) -> tuple[Table, Tensor]:
    """This rank's part of the table, and the rows of the global table that its ids name."""
    source = Table(ctx.rank, table, form.axis % table.ndim, form.sparse, ctx)
    return source, _rows_of(ids, form, *_extents(ctx, form, ctx.layouts.inputs[1]))


def _own_rows(ctx: LocalContext, table: Table, index: Tensor) -> Tensor:
    """This rank's term of the result. The host need not read the ids for it."""
    own = index.reshape(-1) - ctx.box()[table.axis].start
    if not table.height:
        nothing = table.take(own[:0]).sum(0)
        return table.shaped(nothing.expand(len(own), *nothing.shape).clone(), index.shape)
    near = own.clamp(0, table.height - 1)
    elsewhere, rows = near != own, table.take(near)
    return table.shaped(
        rows.masked_fill(elsewhere.view(-1, *[1] * (rows.ndim - 1)), 0), index.shape
    )


def _local(ctx: LocalContext, table: Tensor, ids: Tensor, form: Form) -> Tensor:
    source, index = local_rows(ctx, table, ids, form)
    if ROWS in ctx.layouts.cuts:
        return _own_rows(ctx, source, index) if form.masked else fetch(ctx, source, index)
    if form.blocks:
        index = index - ctx.box()[0].start
    return source.shaped(read_here(source, index.reshape(-1), form.outside == "zero"), ids.shape)


_TABLE = Sample("r w")

declare(
    [lookup],
    Rule(
        _signature,
        [
            example(lookup, _TABLE, Sample("b f", "index r"), Form()),
            example(lookup, _TABLE, Sample("b f", "index r"), Form(sparse=True)),
            example(lookup, _TABLE, Sample("b f", "index r"), Form(outside="raise", masked=True)),
            example(lookup, Sample("r"), Sample("b", "index r"), Form(sparse=True)),
            example(lookup, Sample("a r w"), Sample("b", "index r"), Form(axis=1)),
            example(lookup, _TABLE, Sample("", "index r"), Form(axis=0)),
            example(lookup, Sample("5 w"), Sample("b f", "index 9"), Form(0, True, "zero", 2)),
        ],
        _local,
        always_local=True,
        reads_itself=0,
        is_lookup=True,
        check=check_ids,
        arrange=_arrange,
    ),
)


def is_vocabulary(table: Tensor, ids: Tensor) -> bool:
    """Whether a table is sharded by row among ranks that have the same ids."""
    rank = current()
    layout = layout_of(meta.known_twin(rank, table))
    layout = layout and (layout.in_use or layout)  # Sharding for storage alone does not count.
    if not (layout and len(layout.cuts) == 2 and layout.cuts[0].axes):
        return False
    return independent(layout.axes + held_layout(rank, ids).axes)


@torch.no_grad()
def _renormalise(table: Tensor, ids: Tensor, max_norm: float, order: float) -> None:
    """Scale down, in place, the rows that are looked up and longer than `max_norm`."""
    used = torch.zeros(len(table), dtype=torch.bool, device=ids.device)
    used = torch.index_fill(used, 0, ids.reshape(-1).long(), True)
    norms = torch.linalg.vector_norm(table, order, 1, True)
    table.mul_(torch.where(used[:, None] & (norms > max_norm), max_norm / (norms + 1e-7), 1))


@rewrite(F.embedding, everywhere=True)
def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None and is_sharded(weight):
        _renormalise(weight, input, max_norm, norm_type)
    elif max_norm is not None:
        return NotImplemented
    if scale_grad_by_freq:
        return NotImplemented
    form = Form(sparse=sparse, outside="raise", masked=not sparse and is_vocabulary(weight, input))
    out = dispatch(lookup, (weight, input, form), name="embedding" if form.masked else None)
    if padding_idx is None:
        return out
    padded = dispatch(torch.eq, (input, padding_idx % weight.shape[0]))
    return torch.where(padded.unsqueeze(-1), out.detach(), out)


@rewrite(*spellings("index_select"))
def _index_select(input: Tensor, dim: int, index: Tensor) -> Any:
    if index.ndim != 1 or not input.ndim:
        return NotImplemented
    return dispatch(lookup, (input, index, Form(dim, outside="raise")))
