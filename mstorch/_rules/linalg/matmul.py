"""Matrix products."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import no_dispatch
from ..._runtime.base.torch_private import autocast_enabled, quick_apply, will_run
from ..._runtime.data_parallel import (
    InputSum,
    WeightPasses,
    WeightProduct,
    leaf_behind,
    outer_sums,
    product_in_stage,
)
from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Renamed,
    Rule,
    RuleCall,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
    spellings,
)
from ..._runtime.redistribute import backward_map
from ..._sharding import arrange
from ..._sharding.arrange import Arrangement
from ..._sharding.layout import Layout
from ..._sharding.signature import Signature, parse

_WORTH_A_NODE = 2**18  # elements of a weight; below this, a node in Python costs more than it saves


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    if transpose_b and not transpose_a and b.ndim == 2:
        return F.linear(a, b)
    return torch.matmul(
        torch.transpose(a, -2, -1) if transpose_a else a,
        torch.transpose(b, -2, -1) if transpose_b else b,
    )


def _signature(
    input: Operand, other: Operand, transpose_a: bool = False, transpose_b: bool = False
) -> Signature | str | None:
    if isinstance(transpose_a, torch.dtype):  # torch.mm(a, b, out_dtype)
        return None
    if input.ndim == 1:
        return "k, k ->" if other.ndim == 1 else "k, ... k n -> ... n"
    if other.ndim == 1:
        return "... k, k -> ..."
    a, b = "k m" if transpose_a else "m k", "n k" if transpose_b else "k n"
    return parse(f"... {a}, ... {b} -> ... m n", [input.shape, other.shape], last="m k n")


def _is_blockwise(request: RuleCall) -> bool:
    """MindSpore's ((a, b), (a, b)) on a * b devices: both inputs are gathered along k."""
    counts = request.counts
    factors = [[d.factor for d in dims] for dims in request.signature.inputs]
    if counts is None or factors != [["m", "k"], ["k", "n"]] or len(counts) != 2:
        return False
    same = len(counts[0]) == 2 and counts[0] == counts[1] and min(counts[0]) >= 1
    return same and prod(counts[0]) == request.world > 1


def _arrange(request: RuleCall) -> Arrangement:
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


class _MirroredProduct(WeightProduct):
    """An activation times a weight, whose backward makes the most of the sums that follow it.

    Given an `InputSum`, the activation's gradient is summed while the weight's is computed. Given
    a `Use`, the weight's is computed in its place in a mirror bucket.
    """

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (a, b), (transpose_b, input_sum, use) = ctx.saved_tensors, ctx.facts
        (from_a, _), (from_b, _) = ctx.next_functions
        with no_dispatch():
            grad_a = torch.matmul(grad, b if transpose_b else b.t()) if will_run(from_a) else None
            mirror = use and use.mirror()
            if not ((mirror and id(use.leaf) in mirror.asked) or will_run(from_b)):
                return grad_a, None, None
            wait = input_sum and grad_a is not None and input_sum.start(grad_a)
            place = mirror and mirror.landing(use, b)
            grad_b = outer_sums(grad, a, place) if transpose_b else outer_sums(a, grad, place)
            passed_on = use.hand_over(grad_b, mirror) if use else grad_b
            return wait() if wait else grad_a, passed_on, None


_product = quick_apply(_MirroredProduct)


def _is_worth_a_node(ctx: LocalContext, input: Tensor, other: Tensor) -> bool:
    shape = ctx.held[1].shape
    large = len(shape) == 2 <= input.ndim and shape[0] * shape[1] >= _WORTH_A_NODE
    large = large and not ctx.rank.tracer  # A compiler derives its own backward.
    return large and other.requires_grad and torch.is_grad_enabled() and not other.is_complex()


def _in_stage(ctx: LocalContext, input: Tensor, other: Tensor, transpose_b: bool) -> Tensor:
    is_weight = isinstance(leaf_behind(other), torch.nn.Parameter)
    other = ctx.read(1, ctx.autocast(1, other))
    out = product_in_stage(ctx.rank, input, other, transpose_b) if is_weight else None
    return matmul(input, other, False, transpose_b) if out is None else out


def _local(
    ctx: LocalContext,
    input: Tensor,
    other: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    first, second = ctx.redistributions
    if first.mirrors and input.is_cuda and isinstance(back := backward_map(input), InputSum):
        back.products += 1  # NCCL sums in place, and would need a copy.
    # These conditions hold on all ranks or none, and again when a checkpoint recomputes.
    sums = first.mirrors or second.mirrors
    if (sums or ctx.rank.is_stage) and not transpose_a and _is_worth_a_node(ctx, input, other):
        if ctx.rank.is_stage and (not sums or ctx.rank.caches[WeightPasses].postpones):
            return _in_stage(ctx, input, other, transpose_b)
        if not autocast_enabled():
            use, back = ctx.mirrored(1, other), backward_map(input) if first.mirrors else None
            facts = transpose_b, back if isinstance(back, InputSum) else None, use
            return _product(input, other if use else ctx.read(1, other), facts)
    if second.forward or second.backward:
        other = ctx.read(1, ctx.autocast(1, other))
    return matmul(input, other, transpose_a, transpose_b)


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
        _local,
        always_local=True,
        reads_itself=1,
        arrange=_arrange,
        flops=_flops,
    ),
)


@rewrite(Tensor.__rmatmul__)
def _reflected(b: Tensor, a: Tensor) -> Any:
    return dispatch(torch.matmul, (a, b))


def _transposing(input: Tensor, weight: Tensor, *_: None, **__: None) -> tuple[Any, ...]:
    return input, weight, False, True


@rewrite(F.linear, steady=True)
def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Any:
    if weight.ndim not in (1, 2) or out is not None:
        return NotImplemented
    if weight.ndim == 1:
        out = dispatch(torch.matmul, (input, weight))
    elif input.ndim == 1:
        out = dispatch(torch.matmul, (weight, input))
    elif bias is None:
        return Renamed(matmul, _transposing)
    else:
        out = dispatch(matmul, (input, weight, False, True))
    if bias is None:
        return out
    # After the reduction: before it, each rank would add a copy.
    return dispatch(torch.add, (out, dispatch(Tensor.to, (bias, out.dtype))))
