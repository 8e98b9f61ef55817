"""Scaled dot-product attention, sharded by batch and by head."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.dispatch import Operand, Renamed, Rule, Sample, declare, dispatch, example, rewrite
from ..._runtime.state import current
from ..._runtime.tensor import is_global
from ..._sharding.signature import Dims, Mismatch, Signature, parse
from ..arguments import body_of
from .blocked_attention import dropout_attention, masked_softmax, on_shards

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)
_MULTI_HEAD_BODY = body_of(F.multi_head_attention_forward)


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


def attention_signature(
    q: Operand, k: Operand, v: Operand, mask: Any, causal: bool, scale: Any, grouped: bool = False
) -> Signature | None:
    """Query heads that share a key head stay on its rank."""
    if k.shape[:-2] != v.shape[:-2] or (mask and not 2 <= mask.ndim <= q.ndim) or q.ndim != k.ndim:
        return None
    text = f"... l e, ... s e, ... s v{', ... l? s?' if mask else ''} -> ... l v"
    shapes = [t.shape for t in (q, k, v, mask) if t]
    if not grouped or q.ndim < 3 or k.shape[-3] in (1, q.shape[-3]):
        return parse(text, shapes, replicated="l s e v")
    heads, groups = q.shape[-3], k.shape[-3]
    if heads % groups:
        raise Mismatch(f"The {groups} key heads do not divide the {heads} query heads.")
    per_query = [len(shape) > 2 and shape[-3] == heads for shape in shapes]
    shapes = [(*s[:-3], groups, *s[-2:]) if wide else s for s, wide in zip(shapes, per_query)]
    base = parse(text, shapes, replicated="l s e v")

    def widened(dims: Dims) -> Dims:
        return (*dims[:-3], dims[-3]._replace(size=heads, scale=heads // groups), *dims[-2:])

    inputs = tuple(widened(dims) if wide else dims for dims, wide in zip(base.inputs, per_query))
    return replace(base, inputs=inputs, outputs=(widened(base.outputs[0]),))


def _in_order(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...]:
    return query, key, value, attn_mask, is_causal, scale, enable_gqa


@rewrite(F.scaled_dot_product_attention, everywhere=True, steady=True)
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
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {dropout_p}")
    if dropout_p:  # A fused kernel's mask would depend on the sharding.
        return dispatch(dropout_attention, (*inputs, is_causal, scale, enable_gqa, 1 - dropout_p))
    if _is_alone(inputs):
        return NotImplemented
    return Renamed(attention, _in_order)


def _is_alone(tensors: Iterable[Any]) -> bool:
    return not (current().config.decomposes or any(map(is_global, tensors)))


@rewrite(F.multi_head_attention_forward, everywhere=True)
def _multi_head(*args: Any, **kwargs: Any) -> Any:
    """`torch.nn.MultiheadAttention`. Its rare forms run torch's own steps."""
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    rate = call.dropout_p if call.training else 0.0
    if (call.is_causal and call.attn_mask is None) or (not rate and _is_alone(args)):
        return NotImplemented
    rare = (call.bias_k, call.bias_v, call.static_k, call.static_v, call.q_proj_weight)
    if any(t is not None for t in rare) or call.add_zero_attn or call.query.ndim != 3:
        return _MULTI_HEAD_BODY(*args, **kwargs)
    if call.query is call.key is call.value:
        parts = F.linear(call.query, call.in_proj_weight, call.in_proj_bias).chunk(3, -1)
    else:
        biases = [None] * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
        sources = call.query, call.key, call.value
        parts = tuple(map(F.linear, sources, call.in_proj_weight.chunk(3), biases))
    query, key, value = (t.unflatten(-1, (call.num_heads, -1)).permute(1, 2, 0, 3) for t in parts)
    causal = call.is_causal and call.key_padding_mask is None and not call.need_weights
    mask = None if causal else _joint_mask(call.attn_mask, call.key_padding_mask, query)
    if call.need_weights:
        scores = dispatch(torch.matmul, (query * query.shape[-1] ** -0.5, key.transpose(-2, -1)))
        weights = F.dropout(masked_softmax(scores, mask), rate)
        out, shown = weights @ value, weights.mean(1) if call.average_attn_weights else weights
    else:
        out, shown = F.scaled_dot_product_attention(query, key, value, mask, rate, causal), None
    out = out.permute(2, 0, 1, 3).flatten(2)
    return F.linear(out, call.out_proj_weight, call.out_proj_bias), shown


def _joint_mask(pairs: Tensor | None, padding: Tensor | None, query: Tensor) -> Tensor | None:
    """One mask to add, from MultiheadAttention's two, in which True hides a key."""
    masks = [] if padding is None else [padding[:, None, None]]
    if pairs is not None:
        masks.append(pairs.unflatten(0, tuple(query.shape[:2])) if pairs.ndim == 3 else pairs)
    terms = [torch.where(m, -torch.inf, 0.0) if m.dtype == torch.bool else m for m in masks]
    return sum(terms[1:], terms[0]).to(query.dtype) if terms else None


def _flops(out: Tensor, query: Tensor, key: Tensor, *_: object) -> int:
    return 2 * (query.numel() + out.numel()) * key.shape[-2]


_HEADS, _QUERIES, _KEYS = Sample("b h 3 4"), Sample("b 6 3 4"), Sample("b 3 5 4")

declare(
    [attention],
    Rule(
        attention_signature,
        [
            example(attention, _HEADS, _HEADS, _HEADS, None, True, None),
            example(attention, _HEADS, _HEADS, _HEADS, Sample("b 1 3 3"), False, 0.3),
            example(attention, _QUERIES, _KEYS, _KEYS, Sample("6 3 5"), False, None, True),
            example(
                attention, _HEADS, Sample("b 1 5 4"), Sample("b 1 5 2"), None, False, None, True
            ),
        ],
        flops=_flops,
        ignores_floats=True,
        strides="input",
    ),
)
declare(
    [dropout_attention],
    Rule(
        lambda *arguments: attention_signature(*arguments[:-1]),
        [
            example(dropout_attention, _HEADS, _HEADS, _HEADS, None, True, None, False, 0.7),
            example(
                dropout_attention, _QUERIES, _KEYS, _KEYS, Sample("6 3 5"), False, 0.3, True, 0.5
            ),
        ],
        on_shards,
        flops=_flops,
        always_local=True,
        ignores_floats=True,
    ),
)
