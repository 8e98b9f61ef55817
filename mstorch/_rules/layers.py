"""Operators of common layers: PReLU, biases and layer normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.rule import Operand, Rule, Sample, declare, example, spellings
from .._sharding.signature import Signature, declaration, names, parse


def _prelu_signature(input: Operand, weight: Operand) -> Signature | str:
    if weight.shape in ((), (1,)):
        return parse(f"..., {'w' * weight.ndim} -> ...", [input.shape, weight.shape], whole="w")
    return "n c ..., c -> n c ..."


def bias_add(x: Tensor, bias: Tensor) -> Tensor:
    """Add a vector along dimension 1."""
    if x.ndim < 2 or bias.shape != x.shape[1:2]:
        raise RuntimeError("the bias does not fit dimension 1")
    return x + (bias if x.ndim == 2 else bias[(..., *[None] * (x.ndim - 2))])


def _layer_norm_signature(
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: Any = 0,
) -> Signature:
    inner = names(len(normalized_shape))
    vectors = [t.shape for t in (weight, bias) if t is not None]
    text = declaration([["...", *inner], *[inner] * len(vectors)], [["...", *inner]])
    return parse(text, [input.shape, *vectors], whole=" ".join(inner))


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
    [F.layer_norm],
    Rule(
        _layer_norm_signature,
        [example(F.layer_norm, Sample("a b 5"), (5,), weight=Sample("5"), bias=Sample("5"))],
    ),
)
