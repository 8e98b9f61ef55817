"""Fused attention, as a function."""

from __future__ import annotations

import torch

from .. import operations as P
from .._types import Result, Sizes

__all__ = ["flash_attention_score"]


def flash_attention_score(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    head_num: int,
    real_shift: torch.Tensor | None = None,
    drop_mask: torch.Tensor | None = None,
    padding_mask: None = None,
    attn_mask: torch.Tensor | None = None,
    prefix: Sizes | None = None,
    actual_seq_qlen: Sizes | None = None,
    actual_seq_kvlen: Sizes | None = None,
    keep_prob: float = 1.0,
    scalar_value: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    inner_precise: int = 0,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
) -> Result:
    """The last result of `FlashAttentionScore`."""
    band = pre_tokens, next_tokens
    attend = P.FlashAttentionScore(
        head_num, keep_prob, scalar_value, *band, inner_precise, input_layout, sparse_mode
    )
    masks, ends = (drop_mask, padding_mask, attn_mask), (actual_seq_qlen, actual_seq_kvlen)
    return attend(query, key, value, real_shift, *masks, prefix, *ends)[3]
