"""The places of the greatest and least elements. The first of equals wins, under any sharding."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._runtime.dispatch import LocalContext, Operand, Rule, Sample, declare, example, spellings
from ..._sharding.signature import Mismatch, Signature, declaration, names, parse, position
from .reductions import along, custom_dims, neutral, reduced, reduction

_NOWHERE = torch.iinfo(torch.int64).max


def _same(x: Tensor, y: Tensor) -> Tensor:
    return (x == y) | (x.isnan() & y.isnan())


def _global_index(ctx: LocalContext, index: Tensor, dims: list[int]) -> Tensor:
    """A position among the shard's flattened `dims`, as one among the global tensor's."""
    result, stride = torch.zeros_like(index), 1
    for dim in reversed(dims):
        span = ctx.box()[dim]
        length = span.stop - span.start
        result += (index % length + span.start) * stride
        index, stride = index // length, stride * ctx.signature.inputs[0][dim].size
    return result


def _best(ctx: LocalContext, x: Tensor, op: str) -> tuple[Tensor, Tensor]:
    """Each rank offers its best element, and of the best offers the earliest wins."""
    dims, pick = custom_dims(ctx), torch.max if op == "max" else torch.min
    x = x.flatten(dims[0], dims[-1]).movedim(dims[0], 0)
    if len(x):
        value, index = pick(x, 0)
        index = _global_index(ctx, index, dims)
    else:  # The offer still depends on `x`, so that backward is the same on every rank.
        value = torch.cat([x, x.new_full((1, *x.shape[1:]), neutral(x, op))])[0]
        index = torch.full_like(value, _NOWHERE, dtype=torch.int64)
    values, indices = ctx.stack(value), ctx.stack(index)
    wins = _same(values, pick(values.detach(), 0).values)
    index, winner = torch.where(wins, indices, _NOWHERE).min(0)
    shape = ctx.output_shape()
    return values.gather(0, winner[None]).reshape(shape), index.reshape(shape)


def _index_of(op: str) -> Callable[..., Tensor]:
    return lambda ctx, input, *_, **__: _best(ctx, input.detach(), op)[1]


def _value_and_index(op: str) -> Callable[..., Any]:
    return lambda ctx, input, *_, **__: getattr(torch.return_types, op)(_best(ctx, input, op))


def _pair_signature(role: str) -> Callable[..., Signature | None]:
    """With no dimension, `max` and `median` give no index."""

    def signature(input: Operand, dim: Any = None, keepdim: bool = False) -> Any:
        return None if dim is None else reduced(input, dim, keepdim, role, 2)

    return signature


def top(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """`torch.topk`, sorted, in which equal elements are in the order of their indices."""
    keys = torch.detach(x).movedim(dim, -1)
    values, places = torch.topk(keys, k, largest=largest)
    if k and x.ndim:
        # Of the elements that equal the last one chosen, torch may have taken any.
        edge, length = values[..., -1:], keys.shape[-1]
        steps = torch.arange(length, device=x.device)
        earliest = torch.where(_same(keys, edge), steps, length).topk(k, largest=False).values
        tied = _same(values, edge)
        nth = (tied.cumsum(-1) - 1).clamp(min=0)
        places = torch.where(tied, earliest.gather(-1, nth), places).sort().values
        order = keys.gather(-1, places).argsort(stable=True, descending=largest)
        places = places.gather(-1, order)
    places = places.movedim(-1, dim)
    return torch.gather(x, dim, places), places


def _top(ctx: LocalContext, x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Each rank offers its own best k. The offers are in the order of the blocks."""
    (factor,), x = ctx.signature.custom, x.movedim(dim, -1)
    counts = [min(k, stop - start) for start, stop in pairwise(ctx.layouts.cuts[factor].bounds)]
    values, places = top(x, min(k, x.shape[-1]), -1, largest)

    def offers(own: Tensor) -> Tensor:
        room = own.new_zeros(*own.shape[:-1], max(counts) - own.shape[-1])
        blocks = ctx.stack(torch.cat([own, room], -1))
        return torch.cat([block[..., :count] for block, count in zip(blocks, counts)], -1)

    values, chosen = top(offers(values), k, -1, largest)
    places = offers(places + ctx.box()[dim].start).gather(-1, chosen)
    return values.movedim(-1, dim), places.movedim(-1, dim)


def _top_signature(role: str) -> Callable[..., Signature | None]:
    def signature(input: Operand, k: int, dim: int = -1, *_: Any, **__: Any) -> Signature | None:
        if not input.ndim:
            return None
        dim = position(dim, input.ndim)
        factors = names(input.ndim)
        if not 0 <= k <= input.shape[dim]:
            raise Mismatch(f"It cannot choose {k} of {input.shape[dim]} elements.")
        out = [*factors[:dim], "k", *factors[dim + 1 :]]
        roles: Any = {role: factors[dim], "k": k}
        return parse(declaration([factors], [out, out]), [input.shape], **roles)

    return signature


def stable_sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return torch.sort(x, stable=True, dim=dim, descending=descending)


_TIES = Sample("a b", "ties")

for _op in ("max", "min"):
    _arg, _both = getattr(torch, f"arg{_op}"), getattr(torch, _op)
    declare(
        spellings(f"arg{_op}"),
        Rule(
            reduction("custom"),
            [example(_arg, _TIES, *(() if _op == "max" else (0, True)))],
            _index_of(_op),
        ),
    )
    declare(
        spellings(_op),
        Rule(
            _pair_signature("custom"),
            [example(_both, _TIES, 1, _op == "max")],
            _value_and_index(_op),
        ),
    )
declare(
    [top],
    Rule(
        _top_signature("custom"),
        [
            example(top, Sample("a 7", "ties"), 3, 1, True),
            example(top, Sample("5 a", "ties"), 4, 0, False),
        ],
        _top,
    ),
)
# torch does not specify which of equal elements these choose, so only full rows give its answer.
declare(
    spellings("topk"),
    Rule(_top_signature("replicated"), [example(torch.topk, Sample("a 7", "ties"), 3)]),
)
declare(
    spellings("median nanmedian mode"),
    Rule(_pair_signature("replicated"), [example(torch.median, _TIES, 0)]),
)
declare(
    [stable_sort, *spellings("sort")],
    Rule(
        along("replicated", 2),
        [example(stable_sort, _TIES, 0, True)],
        shards_inputs_only=True,
        strides="input",
    ),
)
declare(
    spellings("argsort"), Rule(along("replicated"), [example(torch.argsort, _TIES, stable=True)])
)
