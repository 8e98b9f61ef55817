"""Operators of common layers: PReLU and biases."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.rule import Operand, Rule, Sample, declare, example, spellings
from .._sharding.signature import Signature, parse


def _prelu_signature(input: Operand, weight: Operand) -> Signature | str:
    if weight.shape in ((), (1,)):
        return parse(f"..., {'w' * weight.ndim} -> ...", [input.shape, weight.shape], whole="w")
    return "n c ..., c -> n c ..."


def bias_add(x: Tensor, bias: Tensor) -> Tensor:
    """Add a vector along dimension 1."""
    if x.ndim < 2 or bias.shape != x.shape[1:2]:
        raise RuntimeError("the bias does not fit dimension 1")
    return x + (bias if x.ndim == 2 else bias[(..., *[None] * (x.ndim - 2))])


def bias_add_last(x: Tensor, bias: Tensor) -> Tensor:
    if x.ndim < 2 or bias.shape != x.shape[-1:]:
        raise RuntimeError("the bias does not fit the last dimension")
    return x + bias


declare(
    spellings("prelu"),
    Rule(
        _prelu_signature,
        [
            example(torch.prelu, Sample("n c h"), Sample("c")),
            example(torch.prelu, Sample("n c"), Sample("1")),
        ],
    ),
)
declare(
    [bias_add], Rule("n c ..., c -> n c ...", [example(bias_add, Sample("n c h"), Sample("c"))])
)
declare(
    [bias_add_last],
    Rule("n ... c, c -> n ... c", [example(bias_add_last, Sample("n c"), Sample("c"))]),
)
