"""Attention with several heads, on torch's function."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...ops._arguments import at
from ..cell import Cell
from .basic import Dense, check_positive

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Cell):
    """torch's, with `has_bias` for `bias`. Without `need_weights` it returns a tuple of one."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        has_bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        check_positive(self, embed_dim=embed_dim, num_heads=num_heads)
        if embed_dim % num_heads:
            raise ValueError(f"{at(self)} cannot split {embed_dim} into {num_heads} heads.")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        is_joint = self.kdim == self.vdim == embed_dim

        def made(is_needed: bool, init: str, *shape: int) -> Parameter | None:
            return Parameter(initializer(init, shape, dtype)) if is_needed else None

        self.in_proj_weight = made(is_joint, "xavier_uniform", 3 * embed_dim, embed_dim)
        self.q_proj_weight = made(not is_joint, "xavier_uniform", embed_dim, embed_dim)
        self.k_proj_weight = made(not is_joint, "xavier_uniform", embed_dim, self.kdim)
        self.v_proj_weight = made(not is_joint, "xavier_uniform", embed_dim, self.vdim)
        self.in_proj_bias = made(has_bias, "zeros", 3 * embed_dim)
        self.out_proj = Dense(embed_dim, embed_dim, has_bias=has_bias, dtype=dtype)
        self.bias_k = made(add_bias_kv, "xavier_normal", 1, 1, embed_dim)
        self.bias_v = made(add_bias_kv, "xavier_normal", 1, 1, embed_dim)

    def construct(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
    ) -> tuple[Any, ...]:
        swaps = self.batch_first and query.ndim == 3
        if swaps:
            query, key, value = (x.swapaxes(0, 1) for x in (query, key, value))
        bias = self.out_proj.bias
        output, weights = F.multi_head_attention_forward(
            query, key, value, self.embed_dim, self.num_heads,
            self.in_proj_weight, self.in_proj_bias, self.bias_k, self.bias_v,
            self.add_zero_attn, self.dropout,
            self._cast(self.out_proj.weight), bias if bias is None else self._cast(bias),
            self.training, key_padding_mask, need_weights, attn_mask,
            self.in_proj_weight is None, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight,
            average_attn_weights=average_attn_weights,
        )  # fmt: skip
        output = output.swapaxes(0, 1) if swaps else output
        return (output, weights) if need_weights else (output,)
