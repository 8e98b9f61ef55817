"""Matrix products."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.dispatch import dispatch
from .._runtime.rule import Operand, Request, Rule, Sample, declare, example, rewrite, spellings
from .._sharding import arrange
from .._sharding.arrange import Arrangement
from .._sharding.layout import Layout
from .._sharding.signature import Signature, parse


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return torch.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)


def _signature(
    input: Operand, other: Operand, transpose_a: bool = False, transpose_b: bool = False
) -> Signature | str:
    if input.ndim == 1:
        return "k, k ->" if other.ndim == 1 else "k, ... k n -> ... n"
    if other.ndim == 1:
        return "... k, k -> ..."
    a, b = "k m" if transpose_a else "m k", "n k" if transpose_b else "k n"
    return parse(f"... {a}, ... {b} -> ... m n", [input.shape, other.shape], last="m k n")


def _is_blockwise(request: Request) -> bool:
    """MindSpore's ((a, b), (a, b)) on a * b devices: both inputs are gathered along k."""
    counts, factors = (
        request.counts,
        [[d.factor for d in dims] for dims in request.signature.inputs],
    )
    if counts is None or factors != [["m", "k"], ["k", "n"]] or len(counts) != 2:
        return False
    same = len(counts[0]) == 2 and counts[0] == counts[1] and min(counts[0]) >= 1
    return same and prod(counts[0]) == request.world > 1


def _arrange(request: Request) -> Arrangement:
    signature, counts, world = request.signature, request.counts, request.world
    if counts is None:
        return arrange.by_inputs(signature, request.held)
    if _is_blockwise(request):
        rows, columns = counts[0]
        layouts = arrange.by_strategy(signature, ((rows, 1), (1, columns)), world)
        stored = (Layout.from_counts(held.shape, counts[0], world) for held in request.held)
        return replace(layouts, stored=tuple(stored))
    layouts = arrange.by_strategy(signature, counts, world)
    out = layouts.outputs[0]
    if "forward_reduce_scatter" in request.attributes and not request.out_counts and out.partial:
        return replace(layouts, finals=(arrange.scattered(out, max(len(out.shape) - 2, 0)),))
    return layouts


def _flops(out: Tensor, a: Tensor, b: Any = None, transpose_a: bool = False, *_: Any) -> int:
    return 2 * out.numel() * a.shape[-2 if transpose_a else -1]


declare(
    [matmul, *spellings("matmul mm bmm mv dot __matmul__")],
    Rule(
        _signature,
        [
            example(torch.mm, Sample("m k"), Sample("k n")),
            example(matmul, Sample("m k"), Sample("n k"), False, True),
            example(matmul, Sample("k m"), Sample("k n"), True, False),
            example(matmul, Sample("b k m"), Sample("b n k"), True, True),
            example(torch.matmul, Sample("b m k"), Sample("k n")),
            example(torch.matmul, Sample("1 m k"), Sample("a b k n")),
            example(torch.matmul, Sample("m k"), Sample("k")),
            example(torch.matmul, Sample("k"), Sample("b k n")),
            example(torch.dot, Sample("k"), Sample("k")),
        ],
        arrange=_arrange,
        flops=_flops,
    ),
)


@rewrite(Tensor.__rmatmul__)
def _reflected(b: Tensor, a: Tensor) -> Any:
    return dispatch(torch.matmul, (a, b))


@rewrite(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2:
        return NotImplemented
    if input.ndim == 1:
        out = dispatch(torch.matmul, (weight, input))
    else:
        out = dispatch(matmul, (input, weight, False, True))
    if bias is None:
        return out
    # After the reduction: before it, each rank would add a copy.
    return dispatch(torch.add, (out, dispatch(Tensor.to, (bias, out.dtype))))
