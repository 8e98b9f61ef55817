"""Attention with dropout by position, a block of queries at a time.

Backward computes each block's scores and mask again, so no score matrix is kept.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import accumulator, autocast_type, no_dispatch
from ..._runtime.dispatch import LocalContext
from ..._runtime.state import current
from ..._runtime.tensor.rng import fill_mask, new_token
from ..._sharding.layout import Box, Shape, full_box

_SCORES = {"cpu": 2**20, "cuda": 2**26}  # in one block
_LEAST_ROWS = 32

Operands = list[Tensor | None]  # queries, keys, values and perhaps a mask


def masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.softmax(scores, -1)
    hidden = ~mask if mask.dtype == torch.bool else mask == -torch.inf
    scores = scores if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    # As in torch, a query that may see no key gives zeros.
    blind = hidden.all(-1, True)
    weights = torch.softmax(scores.masked_fill(hidden, -torch.inf).masked_fill(blind, 0), -1)
    return weights.masked_fill(blind, 0)


@dataclass(frozen=True)
class Blocks:
    causal: bool
    scale: float
    repeats: int  # query heads for each key head
    keep: float
    token: int
    box: Box  # of this rank's batches and heads
    shape: Shape  # of the global scores
    first: int = 0  # the global position of the first query

    def of(self, query: Tensor) -> Iterator[tuple[slice, slice]]:
        """Each block's queries, and the keys that they may see."""
        length, keys = query.shape[-2], self.shape[-1]
        row = max(1, prod(span.stop - span.start for span in self.box) * keys)
        height = max(_LEAST_ROWS, _SCORES.get(query.device.type, row * length) // row)
        for top in range(0, length or 1, height):
            bottom = min(top + height, length)
            yield (
                slice(top, bottom),
                slice(0, min(self.first + bottom, keys) if self.causal else keys),
            )

    def attend(
        self, rows: slice, seen: slice, q: Tensor, k: Tensor, v: Tensor, mask: Any
    ) -> Tensor:
        if self.repeats > 1:
            k, v = (t.repeat_interleave(self.repeats, -3) for t in (k, v))
        scores = (q * self.scale) @ k.mT
        rows = slice(self.first + rows.start, self.first + rows.stop)
        if self.causal:
            later = q.new_ones(scores.shape[-2:], dtype=torch.bool).triu_(rows.start + 1)
            scores = scores.masked_fill(later, -torch.inf)
        weights, box = masked_softmax(scores, mask), (*self.box, rows, seen)
        kept = 1 / self.keep if self.keep else 0.0
        if tracer := current().tracer:
            return (weights * tracer.mask(weights, box, self.shape, self.keep, kept)) @ v
        factors = weights.new_empty(weights.shape)
        return (weights * fill_mask(factors, box, self.shape, self.token, self.keep, kept)) @ v

    def apply(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        with without_autocast(query):
            if current().tracer:  # A graph takes one block, and its compiler decides what to keep.
                every = slice(0, query.shape[-2]), slice(0, self.shape[-1])
                return self.attend(*every, query, key, value, mask)
            return _Recomputed.apply(self, query, key, value, mask)


def _parts(operands: Operands, rows: slice, seen: slice) -> list[Any]:
    """The views that one block reads. A mask's dimension of length 1 stands for all."""
    every, mask = slice(None), operands[3]
    pairs = () if mask is None else zip((rows, seen), mask.shape[-2:])
    of_mask = [span if length > 1 else every for span, length in pairs]
    spans = [rows, every], [seen, every], [seen, every], of_mask
    return [t if t is None else t[..., span[0], span[1]] for t, span in zip(operands, spans)]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: Blocks, query: Tensor, *others: Tensor | None) -> Tensor:
        ctx.blocks, operands = blocks, [query, *others]
        ctx.save_for_backward(*operands)
        results = [blocks.attend(*at, *_parts(operands, *at)) for at in blocks.of(query)]
        return torch.cat(results, -2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        twice = torch.is_grad_enabled()
        with no_dispatch(), without_autocast(grad):
            totals = [
                torch.zeros_like(t, dtype=accumulator(t.dtype)) if is_needed else None
                for t, is_needed in zip(operands, needs)
            ]
            for rows, seen in ctx.blocks.of(grad):
                with torch.enable_grad():
                    given = [t if twice or t is None else t.detach() for t in operands]
                    given = [t.requires_grad_() if n else t for t, n in zip(given, needs)]
                    parts = _parts(given, rows, seen)
                    out = ctx.blocks.attend(rows, seen, *parts)
                wanted = [part for part, is_needed in zip(parts, needs) if is_needed]
                terms = torch.autograd.grad(out, wanted, grad[..., rows, :], create_graph=twice)
                places = [place for place in _parts(totals, rows, seen) if place is not None]
                for place, term in zip(places, terms):
                    place.add_(term)
        return None, *totals


def _kind(x: Tensor) -> str:
    """For autocast, which knows no meta device."""
    return "cpu" if x.is_meta else x.device.type


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(_kind(x), enabled=False)


def narrowed(*tensors: Tensor) -> list[Tensor]:
    """As autocast would hand them to a product."""
    if not (dtype := autocast_type(_kind(tensors[0]))):
        return list(tensors)
    return [t.to(dtype) if t.is_floating_point() and t.itemsize < 8 else t for t in tensors]


def on_shards(
    ctx: LocalContext | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
    keep: float,
) -> Tensor:
    heads = key.shape[-3] if grouped and key.ndim > 2 else 0
    repeats = query.shape[-3] // heads if heads else 1
    mask = None if mask is None else torch.atleast_2d(mask)
    if ctx:
        layout = ctx.layouts.outputs[0]
        box, batch = layout.box(ctx.rank.index)[:-2], layout.shape[:-2]
    else:
        of_keys = (*key.shape[:-3], heads * repeats) if heads else key.shape[:-2]
        of_mask = () if mask is None else mask.shape[:-2]
        batch = tuple(torch.broadcast_shapes(query.shape[:-2], of_keys, of_mask))
        box = full_box(batch)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    shape = (*batch, query.shape[-2], key.shape[-2])
    token = 0 if current().tracer else new_token()
    blocks = Blocks(causal, scale, max(repeats, 1), keep, token, box, shape)
    query, key, value = narrowed(query, key, value)
    return blocks.apply(query, key, value, mask)


def dropout_attention(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    return on_shards(None, query, key, value, *others)
