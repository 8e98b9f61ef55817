"""Attention over a sharded sequence.

The ranks trade their tokens for query heads, each with the keys that its heads need. Where the
heads do not go round, the ranks that share some divide the queries among them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import Function
from ..._runtime.data_parallel import drop_after_use, dropping_weights
from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    Sample,
    declare,
    dispatch,
    example,
    is_sequence,
    sequence_rewrite,
    spellings,
)
from ..._runtime.tensor.rng import new_token
from ..._sharding.signature import Dim, Dims, Signature, parse
from ..arguments import Rewritten
from .attention import attention, attention_signature
from .blocked_attention import Blocks, masked_softmax, narrowed, on_shards, without_autocast
from .head_exchange import HeadExchange, Share

_MASK_ELEMENTS = {"cpu": 2**22, "cuda": 2**27}  # that exist at a time
_LEAST_ROWS = 64
_ALIGNMENT = 16  # CUDA's kernel would copy a mask whose rows start elsewhere.


@dataclass(frozen=True)
class _Spec:
    """The constants of a call."""

    keys: int  # how many there are in all
    causal: bool = False
    scale: float | None = None
    grouped: bool = False
    keep: float = 1.0


def _alongside(keys: int, queries: int) -> Dim:
    """The keys, sharded as the queries are."""
    if keys == queries or not queries:
        return Dim("l" if queries else None, keys)
    return Dim("l", keys, edges=tuple(i * keys // queries for i in range(queries + 1)))


def _with_dim(dims: Dims, at: int, dim: Dim) -> Dims:
    return (*dims[:at], dim, *dims[at:][1:])


def _signature(
    q: Operand, k: Operand, v: Operand, mask: Operand | None, form: _Spec
) -> Signature | None:
    """Any rank may need any part of the mask, which models build on every rank anyway."""
    base = attention_signature(q, k, v, mask, form.causal, form.scale, form.grouped)
    if base is None:
        return None
    queries, keys = Dim("l", q.shape[-2]), _alongside(k.shape[-2], q.shape[-2])
    inputs = [_with_dim(dims, -2, dim) for dims, dim in zip(base.inputs, (queries, keys, keys))]
    return Signature(
        (*inputs, *base.inputs[3:]),
        (_with_dim(base.outputs[0], -2, queries),),
        {**base.sizes, "l": queries.size},
        frozenset("l"),
    )


def _shares_of(
    heads: int, key_heads: int, bounds: Sequence[int], keys: int, causal: bool
) -> tuple[list[Share], list[Share]]:
    """Each rank's queries, and the keys for them."""
    ranks, length = len(bounds) - 1, bounds[-1]
    groups = max(
        n
        for n in range(1, ranks + 1)
        if ranks % n == 0 == heads % n and (key_heads % n == 0 or n % key_heads == 0)
    )
    parts, queries, their_keys = ranks // groups, [], []
    # A late query sees more keys, so each rank gets an early run and the opposite late one.
    edges = [length * i // (2 * parts) for i in range(2 * parts + 1)]
    for part, group in (divmod(rank, groups) for rank in range(ranks)):
        runs = [range(bounds[part * groups], bounds[(part + 1) * groups])]
        if causal and parts > 1:
            runs = [range(*edges[i : i + 2]) for i in (part, 2 * parts - 1 - part)]
        first = group * key_heads // groups
        queries.append(Share(range(group * heads // groups, (group + 1) * heads // groups), runs))
        their_keys.append(Share(range(first, first + max(key_heads // groups, 1)), [range(keys)]))
    return queries, their_keys


def _additive(like: Tensor, shape: Sequence[int], fill: float) -> Tensor:
    width = -(-shape[-1] // _ALIGNMENT) * _ALIGNMENT
    return like.new_full((*shape[:-1], width), fill)[..., : shape[-1]]


def _later_keys(like: Tensor, rows: range, keys: int) -> Tensor:
    return _additive(like, (len(rows), keys), -torch.inf).triu_(rows.start + 1)


def _to_add(like: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return _additive(like, mask.shape, -torch.inf).masked_fill_(mask, 0)
    return _additive(like, mask.shape, 0).copy_(mask)


def _made_again(make: partial[Tensor], source: Tensor) -> Tensor:
    """A mask that backward makes anew, since autograd would keep one for each layer."""
    mask = make()
    drop_after_use(mask, source, make)
    return mask


@dataclass(frozen=True)
class _OwnQueries:
    """One rank's share of a call."""

    form: _Spec
    runs: Sequence[range]
    mask: Tensor | None  # for its heads
    mask_like: Tensor  # empty, and of the type in which masks are added
    dropout: Blocks | None

    def blocks(self) -> Iterator[range]:
        """The queries that go together. A causal block that starts at 0 needs no mask."""
        mask, form = self.mask, self.form
        row = form.keys * (1 if mask is None else prod(mask.shape[:-2]))
        budget = _MASK_ELEMENTS.get(self.mask_like.device.type, row * self.runs[-1].stop)
        for run in self.runs:
            is_free = not (form.causal and run.start) if mask is None else mask.shape[-2] == 1
            height = max(len(run) if is_free else budget // max(row, 1), _LEAST_ROWS)
            yield from (run[top : top + height] for top in range(0, len(run) or 1, height))

    def _mask_for(self, rows: range) -> Tensor | None:
        if (mask := self.mask) is None:
            return None
        mask = mask[..., rows.start : rows.stop, :] if mask.shape[-2] > 1 else mask
        if mask.requires_grad:
            return mask.to(self.mask_like.dtype)
        return _made_again(partial(_to_add, self.mask_like, mask), mask)

    def attend(self, rows: range, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        form, mask, repeats = self.form, self._mask_for(rows), q.shape[-3] // k.shape[-3]
        if self.dropout:
            return replace(self.dropout, first=rows.start, repeats=repeats).apply(q, k, v, mask)
        if form.causal and rows.stop < form.keys:
            k, v = k[..., : rows.stop, :], v[..., : rows.stop, :]
        if not (form.causal and rows.start):
            return attention(q, k, v, mask, form.causal, form.scale, repeats > 1)
        mask = _made_again(partial(_later_keys, self.mask_like, rows, k.shape[-2]), self.mask_like)
        if repeats == 1:
            return attention(q, k, v, mask, False, form.scale)
        # CUDA has no fused kernel for both a mask and groups.
        wide = [[h.expand(*h.shape[:-3], repeats, -1, -1) for h in t.split(1, -3)] for t in (k, v)]
        groups = zip(q.split(repeats, -3), *wide)
        return _joined([attention(q, k, v, mask, False, form.scale) for q, k, v in groups], -3)

    def __call__(self, query: Tensor, both: Tensor) -> Tensor:
        key, value = both.split([query.shape[-1], both.shape[-1] - query.shape[-1]], -1)
        blocks = list(self.blocks())
        parts = query.split([len(rows) for rows in blocks], -2) if blocks[1:] else [query]
        with dropping_weights() if torch.is_grad_enabled() else nullcontext():
            return _joined([self.attend(*each, key, value) for each in zip(blocks, parts)], -2)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if parts[1:] else parts[0]


def _dropout(ctx: LocalContext, form: _Spec, heads: range, width: int) -> Blocks | None:
    if form.keep == 1:
        return None
    layout = ctx.layouts.outputs[0]
    *batch, own = layout.box(ctx.rank.index)[:-2]
    box = *batch, slice(own.start + heads.start, own.start + heads.stop)
    scale, shape = width**-0.5 if form.scale is None else form.scale, layout.shape[:-1]
    return Blocks(form.causal, scale, 1, form.keep, new_token(), box, (*shape, form.keys))


def _with_all_tokens(
    ctx: LocalContext | None, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, form: _Spec
) -> Tensor:
    arguments = q, k, v, mask, form.causal, form.scale, form.grouped
    return attention(*arguments) if form.keep == 1 else on_shards(ctx, *arguments, form.keep)


def _local(
    ctx: LocalContext, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, form: _Spec
) -> Tensor:
    if not ctx.axes():
        return _with_all_tokens(ctx, query, key, value, mask, form)
    peers = ctx.peers(ctx.axes(), "attends along a sharded sequence")
    query, key, value = narrowed(query, key, value)
    heads, key_heads = query.shape[-3], key.shape[-3]
    if not heads:  # Nor have its peers any.
        _dropout(ctx, form, range(0), query.shape[-1])
        return attention(query, key, value, mask, False, None)
    of_queries, of_keys = (layout.cuts[-2].bounds for layout in ctx.layouts.inputs[:2])
    shares, key_shares = _shares_of(heads, key_heads, of_queries, form.keys, form.causal)
    queries, own = HeadExchange(peers, heads, of_queries, shares), shares[peers.index]
    (like,) = narrowed((query if mask is None or mask.dtype == torch.bool else mask).new_empty(0))
    if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1:
        mask = mask[..., own.heads.start : own.heads.stop, :, :]
    dropout = _dropout(ctx, form, own.heads, query.shape[-1])
    work = _OwnQueries(form, own.runs, mask, like, dropout)
    with without_autocast(query):
        compute = partial(work, queries.to_shares(query))
        both = torch.cat([key, value], -1)
        out = HeadExchange(peers, key_heads, of_keys, key_shares).compute_with(both, compute)
    return queries.to_blocks(out)


def sequence_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, form: _Spec) -> Tensor:
    return _with_all_tokens(None, q, k, v, mask, form)


def _flops(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, form: _Spec) -> int:
    return 2 * (q.numel() + out.numel()) * form.keys


_SELF, _QUERIES, _KEYS = Sample("b 2 7 4"), Sample("b 6 7 4"), Sample("b 3 5 4")

declare(
    [sequence_attention],
    Rule(
        _signature,
        [
            example(sequence_attention, _SELF, _SELF, _SELF, None, _Spec(7, True)),
            example(
                sequence_attention, _QUERIES, _KEYS, _KEYS, Sample("6 7 5"), _Spec(5, grouped=True)
            ),
            example(
                sequence_attention, _QUERIES, _KEYS, _KEYS, None, _Spec(5, True, 0.3, True, 0.5)
            ),
        ],
        _local,
        always_local=True,
        flops=_flops,
        ignores_floats=True,
        strides="input",
    ),
)


@sequence_rewrite(F.scaled_dot_product_attention)
def _attention(
    _: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Rewritten:
    if not any(is_sequence(t, -2) for t in (query, key)) or not 3 <= query.ndim == key.ndim:
        return NotImplemented
    heads, key_heads = query.shape[-3], key.shape[-3]
    fits = 0 < key_heads <= heads and (enable_gqa or key_heads in (1, heads))
    if not (fits and 0 <= dropout_p <= 1 and _are_usual(query, key, value, attn_mask, is_causal)):
        return NotImplemented
    is_decoding = not is_sequence(query, -2) and query.shape[-2] <= query.shape[-1]
    if is_decoding and not (is_causal or dropout_p or heads % key_heads):
        return _where_the_keys_are(query, key, value, attn_mask, scale)
    form = _Spec(key.shape[-2], is_causal, scale, enable_gqa, 1 - dropout_p)
    return dispatch(sequence_attention, (query, key, value, attn_mask, form), name="attention")


def _are_usual(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """The other calls are rare or wrong, and go to torch's own kernel."""
    if len({t.dtype for t in narrowed(*(t.new_empty(0) for t in (q, k, v)))}) > 1:
        return False
    return mask is None or (not causal and (mask.dtype == torch.bool or mask.is_floating_point()))


def _where_the_keys_are(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """A few queries, as in decoding: only their results travel, and the cache stays."""
    *batch, heads, length, width = query.shape
    grouped = key.shape[-3], heads // key.shape[-3] * length
    query = query * (width**-0.5 if scale is None else scale)
    scores = query.reshape(*batch, *grouped, width) @ key.transpose(-2, -1)
    weights = masked_softmax(scores.reshape(*scores.shape[:-3], heads, length, -1), mask)
    out = weights.reshape(*weights.shape[:-3], *grouped, -1) @ value
    return out.reshape(*out.shape[:-3], heads, length, -1)


def sequence_product(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """Queries times keys, or weights times values. The tokens of `b` lie along `dim`."""
    return torch.matmul(a, b)


def _product_signature(a: Operand, b: Operand, dim: int) -> Signature:
    base = parse("... l k, ... k n -> ... l n", [a.shape, b.shape], replicated="k n", custom="l")
    keys = _with_dim(base.inputs[1], dim, _alongside(b.shape[dim], a.shape[-2]))
    return replace(base, inputs=(base.inputs[0], keys))


def _local_product(ctx: LocalContext, a: Tensor, b: Tensor, dim: int) -> Tensor:
    peers = ctx.peers(ctx.axes(), "gathers keys or values along a sharded sequence")
    bounds, heads, (a, b) = ctx.layouts.inputs[1].cuts[dim].bounds, b.shape[-3], narrowed(a, b)
    exchange = HeadExchange(
        peers, heads, bounds, [Share(range(heads), [range(bounds[-1])])] * peers.size, False
    )
    if dim == -2:
        return exchange.compute_with(b, partial(torch.matmul, a))
    return exchange.compute_with(b.mT, lambda keys: torch.matmul(a, keys.mT))


def _product_flops(out: Tensor, a: Tensor, b: Tensor, dim: int) -> int:
    return 2 * out.numel() * a.shape[-1]


declare(
    [sequence_product],
    Rule(
        _product_signature,
        [
            example(sequence_product, Sample("b h m 3"), Sample("b h 3 m"), -1),
            example(sequence_product, Sample("b 2 m 5"), Sample("b 1 5 3"), -2),
        ],
        _local_product,
        flops=_product_flops,
    ),
)


@sequence_rewrite(*spellings("matmul bmm __matmul__"))
def _product(func: Function, a: Tensor, b: Tensor, /) -> Rewritten:
    """Attention that is written out. Every rank keeps its queries, and so has equal work."""
    dim = next((dim for dim in (-1, -2) if is_sequence(b, dim)), None)
    if dim is None or not is_sequence(a, -2) or b.ndim < 3:
        return NotImplemented
    if func.__name__ == "bmm" and not (a.ndim == b.ndim == 3 and len(a) == len(b)):
        return NotImplemented
    return dispatch(sequence_product, (a, b, dim), name="matmul")
