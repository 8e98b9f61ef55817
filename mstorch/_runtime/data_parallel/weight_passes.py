"""The weight's half of a product's backward, above all on a pipeline's stage.

Micro-batches add to one gradient, so the product adds in place. Under a zero-bubble schedule that
half is put off, since no other stage waits for it.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base import autocast_type, no_dispatch
from ..base.torch_private import autocast_enabled, quick_apply, will_run
from ..state import Rank
from ..tensor import raw_grad


@dataclass
class WeightPasses:
    """How a stage treats its weights' gradients, and those that it has put off."""

    postpones: bool = False  # in the running call
    is_adding: bool = False  # whether the running backward pass is the pipeline's own
    waiting: list[Tensor] = field(default_factory=list)  # a backward from these does the work


def outer_sums(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """The sum of the outer products of two tensors' rows, perhaps put in `out` or added to it."""
    if left.ndim > 2:
        left, right = torch.flatten(left, 0, -2), torch.flatten(right, 0, -2)
    if add and out is not None:
        return out.addmm_(torch.t(left), right)
    return torch.mm(torch.t(left), right, out=out)


def _gradient(passes: WeightPasses, factors: list[Tensor], weight: Tensor | None) -> Tensor | None:
    """What autograd has to take to the weight, which is nothing if that has a gradient already."""
    left, right = factors
    total = None if weight is None or not passes.is_adding else raw_grad.__get__(weight)
    if total is None or total.is_sparse or torch.is_grad_enabled():
        return outer_sums(left, right)
    outer_sums(left, right, total, add=True)
    return None


class _Later(torch.autograd.Function):
    """A number whose backward computes the weight's gradient from what `factors` then holds."""

    @staticmethod
    def forward(ctx: Any, b: Tensor, passes: WeightPasses, factors: list[Tensor]) -> Tensor:
        ctx.facts = passes, factors, b if b.is_leaf else None
        return b.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None, None]:
        with no_dispatch():
            found = _gradient(*ctx.facts)
        ctx.facts[1].clear()
        return found, None, None


class WeightProduct(torch.autograd.Function):
    """An activation times a weight, transposed if `facts[0]`. Subclasses define backward."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, facts: tuple[object, ...]) -> Tensor:
        ctx.facts = facts
        ctx.save_for_backward(a, b)
        out = torch.matmul(a, torch.t(b) if facts[0] else b)
        return out if out.ndim == 2 else out.detach()  # It must not be a view.


class _StageProduct(WeightProduct):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (is_transposed, passes, weight, later) = ctx.saved_tensors, ctx.facts
        with no_dispatch():
            is_due = will_run(ctx.next_functions[0][0])
            grad_a = torch.matmul(grad, b if is_transposed else b.t()) if is_due else None
            factors, grad_b = [grad, a] if is_transposed else [a, grad], None
            if later is None:
                grad_b = _gradient(passes, factors, weight)
            elif passes.is_adding:
                later[1][:] = map(torch.detach, factors)
                passes.waiting.append(later[0])
        return grad_a, grad_b, None


_later, _product = quick_apply(_Later), quick_apply(_StageProduct)


def product_in_stage(rank: Rank, a: Tensor, b: Tensor, is_transposed: bool) -> Tensor | None:
    """An activation times what it reads of a weight, or None if torch's backward is as good."""
    passes = rank.caches[WeightPasses]
    if not (passes.postpones and a.requires_grad):
        is_plain = b.is_leaf and not autocast_enabled()
        return _product(a, b, (is_transposed, passes, b, None)) if is_plain else None
    if (dtype := autocast_type(rank.device.type)) and b.dtype != torch.float64:
        a, b = a.to(dtype), b.to(dtype)
    factors: list[Tensor] = []
    later = _later(b, passes, factors), factors
    return _product(a, torch.detach(b), (is_transposed, passes, None, later))
