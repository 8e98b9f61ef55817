"""Scaled dot-product attention, cut by batch and by head."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.dispatch import dispatch
from .._runtime.operate import is_spread
from .._runtime.rank import current
from .._runtime.rule import Operand, Rule, Sample, declare, example, rewrite
from .._sharding.signature import Dims, Mismatch, Signature, parse


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool = False,
) -> Tensor:
    if not query.numel():  # The fused kernels divide by the number of heads.
        nothing = sum(t.sum() for t in (key, value, mask) if t is not None)
        return query @ query.new_zeros(query.shape[-1], value.shape[-1]) + nothing
    return F.scaled_dot_product_attention(
        query, key, value, mask, 0.0, causal, scale=scale, enable_gqa=grouped
    )


def _signature(
    q: Operand, k: Operand, v: Operand, mask: Any, causal: bool, scale: Any, grouped: bool = False
) -> Signature | None:
    """Query heads that share a key head stay on its rank."""
    if k.shape[:-2] != v.shape[:-2] or (mask and not 2 <= mask.ndim <= q.ndim) or q.ndim != k.ndim:
        return None
    text = f"... l e, ... s e, ... s v{', ... l? s?' if mask else ''} -> ... l v"
    shapes = [t.shape for t in (q, k, v, mask) if t]
    if not grouped or q.ndim < 3 or k.shape[-3] in (1, q.shape[-3]):
        return parse(text, shapes, whole="l s e v")
    heads, groups = q.shape[-3], k.shape[-3]
    if heads % groups:
        raise Mismatch(f"The {groups} key heads do not divide the {heads} query heads.")
    per_query = [len(shape) > 2 and shape[-3] == heads for shape in shapes]
    shapes = [(*s[:-3], groups, *s[-2:]) if wide else s for s, wide in zip(shapes, per_query)]
    base = parse(text, shapes, whole="l s e v")

    def widened(dims: Dims) -> Dims:
        return (*dims[:-3], dims[-3]._replace(size=heads, scale=heads // groups), *dims[-2:])

    inputs = tuple(widened(dims) if wide else dims for dims, wide in zip(base.inputs, per_query))
    return replace(base, inputs=inputs, outputs=(widened(base.outputs[0]),))


@rewrite(F.scaled_dot_product_attention, everywhere=True)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    inputs = query, key, value, attn_mask
    if dropout_p:
        return _with_dropout(*inputs, dropout_p, is_causal, scale, enable_gqa)
    if not (current().spread or current().observer or any(map(is_spread, inputs))):
        return NotImplemented
    return dispatch(attention, (*inputs, is_causal, scale, enable_gqa))


def _with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    """Step by step, because the mask that a fused kernel draws would depend on the cut."""
    if grouped and key.shape[-3] != query.shape[-3]:
        key, value = (_repeated(t, query.shape[-3]) for t in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = dispatch(torch.matmul, (query * scale, key.transpose(-2, -1)))
    if causal:
        seen = torch.ones(tuple(scores.shape[-2:]), dtype=torch.bool, device=query.device).tril()
        scores = scores.masked_fill(~seen, -torch.inf)
    if mask is None:
        return F.dropout(torch.softmax(scores, -1), rate) @ value
    hidden = ~mask if mask.dtype == torch.bool else mask == -torch.inf
    scores = scores if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    # As in torch, a query that may see no key gives zeros.
    blind = hidden.all(-1, True)
    weights = torch.softmax(scores.masked_fill(hidden, -torch.inf).masked_fill(blind, 0), -1)
    return F.dropout(weights.masked_fill(blind, 0), rate) @ value


def _repeated(x: Tensor, heads: int) -> Tensor:
    *batch, groups, length, width = x.shape
    return x.unsqueeze(-3).expand(*batch, groups, heads // groups, length, width).flatten(-4, -3)


_HEADS, _QUERIES, _KEYS = Sample("b h 3 4"), Sample("b 6 3 4"), Sample("b 3 5 4")

declare(
    [attention],
    Rule(
        _signature,
        [
            example(attention, _HEADS, _HEADS, _HEADS, None, True, None),
            example(attention, _HEADS, _HEADS, _HEADS, Sample("b 1 3 3"), False, 0.3),
            example(attention, _QUERIES, _KEYS, _KEYS, Sample("6 3 5"), False, None, True),
            example(
                attention, _HEADS, Sample("b 1 5 4"), Sample("b 1 5 2"), None, False, None, True
            ),
        ],
        flops=lambda out, q, k, v, *_: 2 * (q.numel() + out.numel()) * k.shape[-2],
    ),
)
