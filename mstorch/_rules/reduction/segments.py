"""Unsorted segment reductions, and Unique."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import accumulator
from ..._runtime.dispatch import LocalContext, Operand, Rule, Sample, declare, example, require
from ..._runtime.redistribute import add_rows, distinct
from ..._sharding.signature import Mismatch, Signature, declaration, names, parse
from ..pointwise.elementwise import Carry
from .reductions import neutral


def segment_extreme(
    ctx: LocalContext | None, values: Tensor, ids: Tensor, count: int, op: str
) -> Tensor:
    """Each segment's `max` or `min` over all ranks that share the custom factors."""
    index = ids.view(-1, *[1] * (values.ndim - 1)).expand(values.shape)
    best = values.new_full((count, *values.shape[1:]), neutral(values, op))
    best.scatter_reduce_(0, index, values.detach(), f"a{op}")
    best = ctx.extreme(best, op) if ctx else best
    if not (values.requires_grad and torch.is_grad_enabled()):
        return best
    # Ties share the gradient evenly, wherever they lie.
    hits, wide = values == best[ids], accumulator(values.dtype)
    sums = torch.stack(
        [add_rows(count, ids, t.to(wide)) for t in (torch.where(hits, values, 0), hits)]
    )
    total, ties = ctx.sum(sums) if ctx else sums
    return Carry.apply(best, (total / ties.detach().clamp(min=1)).to(values.dtype))


def _reduce(ctx: LocalContext | None, data: Tensor, ids: Tensor, count: int, op: str) -> Tensor:
    values = data.reshape(ids.numel(), *data.shape[ids.ndim :])
    ids = ids.reshape(-1).long()
    ids = torch.where(ids < 0, count, ids)  # Negative ids go to a spare segment, which is dropped.
    if op == "sum":
        return add_rows(count + 1, ids, values)[:count].clone()
    if op == "prod":
        index = ids.view(-1, *[1] * (values.ndim - 1)).expand(values.shape)
        how = "sum" if values.is_meta else op  # The product's backward reads values.
        own = values.new_ones(count + 1, *values.shape[1:]).scatter_reduce(0, index, values, how)
        return ctx.stack(own[:count]).prod(0, dtype=own.dtype) if ctx else own[:count]
    best = segment_extreme(ctx, values, ids, count + 1, op)[:count]
    if not best.is_floating_point():
        return best
    # MindSpore fills an empty segment with the most extreme finite value.
    limits = torch.finfo(best.dtype)
    return torch.where(best == neutral(best, op), limits.min if op == "max" else limits.max, best)


def _outside(count: int) -> str:
    return f"is not one of the {count} segments."


def segment_reduce(data: Tensor, ids: Tensor, count: int, op: str) -> Tensor:
    if data.shape[: ids.ndim] != ids.shape:
        raise Mismatch("The segment ids must have the data's leading shape.")
    require(None, ids, ids < count, _outside(count), sync=False)
    return _reduce(None, data, ids, count, op)


def _signature(data: Operand, ids: Operand, count: int, op: str) -> Signature:
    rows, rest = names(ids.ndim, "i"), names(data.ndim - ids.ndim)
    text = declaration([rows + rest, rows], [["s", *rest]])
    return parse(
        text, [data.shape, ids.shape], custom="" if op == "sum" else " ".join(rows), s=count
    )


def _check(ctx: LocalContext, data: Tensor, ids: Tensor, count: int, op: str) -> None:
    ctx.require(1, ids, ids < count, _outside(count), sync=False)


declare(
    [segment_reduce],
    Rule(
        _signature,
        [
            example(segment_reduce, Sample("a b w"), Sample("a b", "index 4"), 5, "sum"),
            example(segment_reduce, Sample("a w", "ties"), Sample("a", "index 3"), 4, "max"),
            example(segment_reduce, Sample("a w", "int"), Sample("a", "index 3"), 4, "min"),
            example(segment_reduce, Sample("a w"), Sample("a", "index 3"), 4, "prod"),
        ],
        lambda ctx, *args: _reduce(ctx if args[-1] != "sum" else None, *args),
        check=_check,
    ),
)


def _first_seen(x: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values in order of appearance, and each element's position among them."""
    values, positions, _ = distinct(x)
    if x.is_meta:
        return values, torch.empty_like(x, dtype=torch.int64)
    steps = torch.arange(len(x), device=x.device)
    first = steps.new_full(values.shape, len(x)).scatter_reduce_(0, positions, steps, "amin")
    order = first.argsort()
    return values[order], order.argsort()[positions]


def unique(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each element's position among the distinct values, and those in order of appearance."""
    if x.ndim != 1:
        raise Mismatch("Unique takes a vector.")
    values, positions = _first_seen(x.detach())
    return positions.to(torch.int64 if x.dtype == torch.int64 else torch.int32), values


def _unique(ctx: LocalContext, x: Tensor) -> Any:
    """Only each rank's distinct values are sent."""
    peers = ctx.peers(ctx.axes(), "merges the ranks' distinct values")
    own, positions = _first_seen(x.detach())
    sizes = peers.all_gather_object(len(own))
    among_all, values = unique(peers.all_gather(own, sizes))
    return among_all[positions + sum(sizes[: peers.index])], values


declare(
    [unique],
    Rule(
        lambda x: parse("n -> n", [x.shape], custom="n"),
        [example(unique, Sample("n", "index 4"))],
        _unique,
    ),
)
