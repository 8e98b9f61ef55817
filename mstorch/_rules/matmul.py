"""Matrix products."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.dispatch import dispatch
from .._runtime.linear import charge
from .._runtime.mirror import Use
from .._runtime.rule import Operand, Request, Rule, Sample, declare, example, rewrite, spellings
from .._runtime.site import Site
from .._runtime.torch_private import autocast_enabled, no_dispatch, quick_apply, will_run
from .._sharding import arrange
from .._sharding.arrange import Arrangement
from .._sharding.layout import Layout
from .._sharding.signature import Signature, parse

_WORTH_A_NODE = 2**18  # elements of a weight; below this, a node in Python costs more than it saves


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return torch.matmul(
        torch.transpose(a, -2, -1) if transpose_a else a,
        torch.transpose(b, -2, -1) if transpose_b else b,
    )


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


class _Product(torch.autograd.Function):
    """An activation times a weight, whose backward makes the most of the sums that follow it.

    The activation's gradient is summed while the weight's is computed, if this is the only
    consumer of its move. With a `use`, the weight's is computed in its place in a mirror bucket.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, facts: tuple[bool, Use | None]) -> Tensor:
        ctx.facts = facts
        ctx.save_for_backward(a, b)
        out = torch.matmul(a, torch.t(b) if facts[0] else b)
        return out if out.ndim == 2 else out.detach()  # It must not be a view.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (a, b), (transpose_b, use) = ctx.saved_tensors, ctx.facts
        (from_a, _), (from_b, _) = ctx.next_functions
        with no_dispatch():
            mirror, wait, grad_a = use and use.mirror(), None, None
            to_b = bool(mirror and id(use.leaf) in mirror.asked) or will_run(from_b)
            if will_run(from_a):
                grad_a = torch.matmul(grad, b if transpose_b else torch.t(b))
                sole = hasattr(from_a, "sums_over") and not hasattr(from_a, "shared")
                if sole and to_b and not torch.is_grad_enabled():
                    rank, _, _, line = from_a.maps
                    charge(rank, line)
                    wait = rank.transport.all_reduce(grad_a, from_a.sums_over, scratch=True)
                    from_a.done = True
            if not to_b:
                return grad_a, None, None
            if grad.ndim > 2:
                a, grad = torch.flatten(a, 0, -2), torch.flatten(grad, 0, -2)
            left, right = (grad, a) if transpose_b else (a, grad)
            place = mirror and mirror.landing(use, b.shape, b.dtype)
            grad_b = torch.mm(torch.t(left), right, out=place)
            grad_b = use.hand_over(grad_b, mirror) if use else grad_b
            return wait() if wait else grad_a, grad_b, None


_product = quick_apply(_Product)


def _local(
    site: Site, input: Tensor, other: Tensor, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    first, second = site.moves
    # These conditions hold on all ranks or none, and again when a checkpoint recomputes.
    if (first.mirrors or second.mirrors) and other.requires_grad and not transpose_a:
        shape = site.held[1].shape
        large = len(shape) == 2 <= input.ndim and shape[0] * shape[1] >= _WORTH_A_NODE
        if large and torch.is_grad_enabled() and not (autocast_enabled() or other.is_complex()):
            use = second.mirrored(other)
            return _product(input, other if use else second(other), (transpose_b, use))
    if second.forward or second.backward:
        other = second(other)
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
        unmoved=1,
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
