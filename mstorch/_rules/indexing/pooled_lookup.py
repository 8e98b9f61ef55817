"""Lookups that pool each sample's rows by field.

Either a rank pools its own rows before it sends, or it fetches each distinct row of its samples.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._runtime.dispatch import (
    RULES,
    LocalContext,
    Operand,
    Rule,
    RuleCall,
    Sample,
    declare,
    example,
    require,
)
from ..._runtime.redistribute import add_rows, distinct
from ..._runtime.state import current
from ..._sharding import arrange
from ..._sharding.arrange import Arrangement
from ..._sharding.layout import Shape, block_of, count_of
from ..._sharding.signature import Signature, parse
from ..reduction.segments import segment_extreme
from .fetch import ROWS, Table, read_here
from .lookup import Form, check_ids, global_rows, local_rows, table_matrix


@dataclass(frozen=True)
class Pooling:
    form: Form
    fields: int
    op: str = "sum"  # or max, over the entries whose weight is not 0
    max_norm: float | None = None


def clipped(rows: Tensor, squares: Tensor, max_norm: float | Tensor) -> Tensor:
    """Rows scaled down to a norm of at most `max_norm`, given the sums of their squares."""
    return rows * (max_norm / squares.clamp(min=max_norm**2).sqrt())


def _segments(fields: Tensor, count: int) -> Tensor:
    samples = torch.arange(len(fields), device=fields.device)[:, None]
    return (fields + samples * count).reshape(-1)


def _pool(
    ctx: LocalContext | None,
    table: Table,
    index: Tensor,
    weights: Tensor,
    fields: Tensor,
    how: Pooling,
) -> Tensor:
    batch, index, weights = len(index), index.reshape(-1), weights.reshape(-1, 1)
    zero_outside = how.form.outside == "zero"
    segments = _segments(fields, how.fields)
    if ctx and ROWS in ctx.layouts.cuts and not index.is_meta:
        cut, total = ctx.layouts.cuts[ROWS], ctx.signature.sizes[ROWS]
        span = cut.span(ctx.rank.index)
        mine = (index >= span.start) & (index < span.stop)
        if block_of(cut.axes, ctx.rank.index) == 0:  # Someone must supply the zeros.
            mine |= (index < 0) | (index >= total)
        places = mine.nonzero()[:, 0]
        index, weights, segments = index[places] - span.start, weights[places], segments[places]
    if how.max_norm is None:
        rows = read_here(table, index, zero_outside)
    else:  # Each distinct row's norm is computed, and summed over its columns' ranks, once.
        ids, positions, counts = distinct(index)
        rows = read_here(table, ids, zero_outside, counts)
        squares = rows.square().sum(1, keepdim=True)
        rows = clipped(rows, ctx.sum(squares, ["w"], reused=True) if ctx else squares, how.max_norm)
        rows = rows.index_select(0, positions)
    return _pooled(ctx, rows, weights, segments, batch, how)


def _pooled(
    ctx: LocalContext | None,
    rows: Tensor,
    weights: Tensor,
    segments: Tensor,
    batch: int,
    how: Pooling,
) -> Tensor:
    rows = rows * weights.to(rows.dtype)
    if how.op == "sum":
        pooled = add_rows(batch * how.fields, segments, rows)
    else:
        segments = torch.where(weights[:, 0] == 0, batch * how.fields, segments)
        pooled = segment_extreme(ctx, rows, segments, batch * how.fields + 1, "max")[:-1]
        pooled = torch.where(pooled == -torch.inf, 0, pooled)
    return pooled.view(batch, how.fields, rows.shape[1])


def _valid_fields(fields: Tensor, count: int) -> tuple[Tensor, Tensor, str]:
    return fields, (fields >= 0) & (fields < count), f"is not one of the {count} fields."


def pooled_lookup(
    table: Tensor, ids: Tensor, weights: Tensor, fields: Tensor, how: Pooling
) -> Tensor:
    """For each sample and field, the pooled `weights * table[ids]` of the entries in that field."""
    RULES[pooled_lookup].bind((table, ids, weights, fields, how), {})  # It checks the shapes.
    require(None, *_valid_fields(fields, how.fields), sync=True)
    source = Table(current(), table, 0, how.form.sparse)
    return _pool(None, source, global_rows(table, ids, how.form), weights, fields, how)


def _signature(
    table: Operand, ids: Operand, weights: Operand, fields: Operand, how: Pooling
) -> Signature:
    shapes = [t.shape for t in (table, ids, weights, fields)]
    custom = "" if how.op == "sum" else ROWS
    return parse(f"{ROWS} w, b k, b k, b k -> b f w", shapes, "k", custom, f=how.fields)


def _arrange(request: RuleCall) -> Arrangement:
    layouts = table_matrix(request)
    out = layouts.outputs[0]
    if (
        out.partial
        and out.shape[0] % (out.counts[0] * count_of(out.partial)) == 0
        and not request.out_counts
    ):
        return replace(layouts, finals=(arrange.scattered(out, 0),))
    return layouts


def _check(
    ctx: LocalContext, table: Tensor, ids: Tensor, weights: Tensor, fields: Tensor, how: Pooling
) -> None:
    check_ids(ctx, table, ids, how.form)
    ctx.require(3, *_valid_fields(fields, how.fields), sync=True)


def _local(
    ctx: LocalContext, table: Tensor, ids: Tensor, weights: Tensor, fields: Tensor, how: Pooling
) -> Tensor:
    return _pool(ctx, *local_rows(ctx, table, ids, how.form), weights, fields, how)


def _pool_rows(rows: Tensor, weights: Tensor, fields: Tensor, how: Pooling) -> Tensor:
    batch, rows = len(rows), rows.flatten(0, 1)
    if how.max_norm is not None:
        rows = clipped(rows, rows.square().sum(1, keepdim=True), how.max_norm)
    return _pooled(None, rows, weights.reshape(-1, 1), _segments(fields, how.fields), batch, how)


def pool_rows(rows: Tensor, weights: Tensor, fields: Tensor, how: Pooling) -> Tensor:
    """`pooled_lookup`, given the row of each entry."""
    require(None, *_valid_fields(fields, how.fields), sync=True)
    return _pool_rows(rows, weights, fields, how)


def fetches_first(shape: Shape, fields: int, ranks: int) -> bool:
    """Whether fetching a sharded table's rows sends less than pooling, even if no id repeats."""
    return ranks > 1 and shape[0] % ranks == 0 and shape[1] <= fields * ranks


def field_sums(weights: Tensor, fields: Tensor, count: int) -> Tensor:
    """For each sample and field, the sum of the weights in that field."""
    total = add_rows(len(fields) * count, _segments(fields, count), weights.reshape(-1))
    return total.view(len(fields), count)


_FIELDS = Sample("b 5", "index 3")

declare(
    [pooled_lookup],
    Rule(
        _signature,
        [
            example(
                pooled_lookup,
                Sample("r w"),
                Sample("b 5", ids),
                Sample("b 5", weights),
                _FIELDS,
                how,
            )
            for ids, weights, how in (
                ("index r", "real", Pooling(Form(sparse=True), 4)),
                ("index 12", "real", Pooling(Form(sparse=True, outside="zero"), 3, "sum", 0.8)),
                ("index r", "ties", Pooling(Form(), 4, "max")),
            )
        ],
        _local,
        always_local=True,
        reads_itself=0,
        is_lookup=True,
        check=_check,
        arrange=_arrange,
    ),
)
declare(
    [pool_rows],
    Rule(
        lambda *args: parse(
            "b k w, b k, b k -> b f w", [t.shape for t in args[:3]], "k w", f=args[3].fields
        ),
        [
            example(pool_rows, Sample("b 5 3"), Sample("b 5", weights), _FIELDS, how)
            for weights, how in (
                ("real", Pooling(Form(), 4, "sum", 0.8)),
                ("ties", Pooling(Form(), 3, "max")),
            )
        ],
        lambda _, *args: _pool_rows(*args),
        always_local=True,
        check=lambda ctx, _, __, fields, how: ctx.require(
            2, *_valid_fields(fields, how.fields), sync=True
        ),
    ),
)
declare(
    [field_sums],
    Rule(
        lambda w, fields, count: parse("b k, b k -> b f", [w.shape, fields.shape], f=count),
        [example(field_sums, Sample("b 5"), _FIELDS, 4)],
    ),
)
