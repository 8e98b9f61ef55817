"""Operators of common layers: biases, and activations that are not plain torch functions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.dispatch import Operand, Rule, Sample, declare, example, spellings
from ..._runtime.tensor import raw_shape
from ..._sharding.signature import Mismatch, Signature, declaration, names, parse, position


def _prelu_signature(input: Operand, weight: Operand) -> Signature | str:
    if weight.shape in ((), (1,)):
        return parse(
            f"..., {'w' * weight.ndim} -> ...", [input.shape, weight.shape], replicated="w"
        )
    return "n c ..., c -> n c ..."


def bias_add(x: Tensor, bias: Tensor) -> Tensor:
    """Add a vector along dimension 1."""
    if len(shape := raw_shape(x)) < 2 or raw_shape(bias) != shape[1:2]:
        raise RuntimeError("the bias does not fit dimension 1")
    return torch.add(x, bias if len(shape) == 2 else bias[(..., *[None] * (len(shape) - 2))])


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


def relu_with_mask(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.relu(x), (x > 0).to(torch.uint8)


def _glu_signature(input: Operand, dim: int = -1) -> Signature:
    factors, axis = names(input.ndim), position(dim, input.ndim)
    if input.shape[axis] % 2:
        raise Mismatch(f"Dimension {axis} has no two equal halves.")
    text = declaration([factors], [[*factors[:axis], "half", *factors[axis + 1 :]]])
    return parse(text, [input.shape], replicated=factors[axis], half=input.shape[axis] // 2)


def response_norm(x: Tensor, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    """Divides by a power of the sum of squares over the neighbouring channels."""
    squares = F.pad(x.square().movedim(1, -1), (radius, radius))
    return x / (bias + alpha * squares.unfold(-1, 2 * radius + 1, 1).sum(-1).movedim(-1, 1)) ** beta


def _channels_replicated(x: Operand, *_: Any) -> Signature:
    return parse("n c ... -> n c ...", [x.shape], replicated="c")


declare([relu_with_mask], Rule("... -> ..., ...", [example(relu_with_mask, Sample("a"))]))
declare([F.glu], Rule(_glu_signature, [example(F.glu, Sample("a 4 b"), 1)]))
declare(
    [response_norm],
    Rule(
        _channels_replicated,
        [example(response_norm, Sample("n 4 h"), 1, 1.0, 0.5, 0.75)],
        ignores_floats=True,
    ),
)
