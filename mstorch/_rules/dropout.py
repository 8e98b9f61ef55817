"""Dropout, whose mask depends on an element's position and so not on the cut."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.dispatch import dispatch
from .._runtime.random import BITS, new_token, random_bits
from .._runtime.rule import Rule, Sample, declare, example, rewrite
from .._runtime.site import Site
from .._sharding.layout import Box, Shape


def _drop(x: Tensor, keep: float, with_mask: bool, box: Box, shape: Shape) -> Any:
    mask, limit = x.new_empty(x.shape), round(keep * 2**BITS) - 2 ** (BITS - 1)
    for piece, bits in random_bits(mask, box, shape, new_token()):
        torch.lt(bits, limit, out=piece)
    scale = 1 / keep if keep else 0.0
    return (x * (mask * scale), mask) if with_mask else x * mask.mul_(scale)


def dropout(x: Tensor, keep: float, with_mask: bool) -> Any:
    return _drop(x, keep, with_mask, tuple(slice(0, n) for n in x.shape), tuple(x.shape))


def _local(site: Site, x: Tensor, keep: float, with_mask: bool) -> Any:
    return _drop(x, keep, with_mask, site.box(), site.held[0].shape)


declare(
    [dropout],
    Rule(
        lambda x, keep, with_mask: "... -> ..., ..." if with_mask else "... -> ...",
        [example(dropout, Sample("a b c"), 0.7, True), example(dropout, Sample("a"), 0.5, False)],
        _local,
        always_local=True,
    ),
)


@rewrite(F.dropout, everywhere=True)
def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or p == 0:
        return input
    out = dispatch(dropout, (input, 1.0 - p, False))
    return dispatch(Tensor.copy_, (input, out)) if inplace else out


@rewrite(torch.dropout, everywhere=True)
def _aten_dropout(input: Tensor, p: float, train: bool) -> Any:
    return _dropout(input, p, train)
