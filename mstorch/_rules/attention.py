"""Scaled dot-product attention."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._runtime.dispatch import dispatch
from .._runtime.rule import Operand, Rule, Sample, declare, example, rewrite
from .._sharding.signature import Signature, parse


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
) -> Tensor:
    if not query.numel():  # The fused kernels divide by the number of heads.
        return query @ key.mT @ value + (0 if mask is None else mask.sum())
    return F.scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale=scale)


def _attention_signature(
    q: Operand, k: Operand, v: Operand, mask: Any, *_: Any
) -> Signature | None:
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2] or (mask and mask.ndim < 2):
        return None
    text = f"... l e, ... s e, ... s v{', ... l? s?' if mask else ''} -> ... l v"
    return parse(text, [t.shape for t in (q, k, v, mask) if t], whole="l s e v")


@rewrite(F.scaled_dot_product_attention)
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
    if dropout_p or enable_gqa:
        return NotImplemented
    return dispatch(attention, (query, key, value, attn_mask, is_causal, scale))


_HEADS = Sample("b h 3 4")

declare(
    [attention],
    Rule(
        _attention_signature,
        [
            example(attention, _HEADS, _HEADS, _HEADS, None, True, None),
            example(attention, _HEADS, _HEADS, _HEADS, Sample("b 1 3 3"), False, 0.3),
        ],
        flops=lambda out, q, k, v, *_: 2 * (q.numel() + out.numel()) * k.shape[-2],
    ),
)
