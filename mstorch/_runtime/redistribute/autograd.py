"""One autograd node for every linear communication: its backward is its adjoint."""

from typing import Any

import torch
from torch import Tensor

from ..base import Map, no_dispatch
from ..base.torch_private import quick_apply
from ..state import local


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, maps: tuple[Map, Map]) -> Tensor:
        ctx.there, ctx.back = maps
        return maps[0](x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        with no_dispatch():
            return linear(grad, ctx.back, ctx.there), None


_apply = quick_apply(_Linear)


def linear(x: Tensor, there: Map, back: Map) -> Tensor:
    """`there(x)`, differentiable to any order. Each map returns a new tensor, and no view."""
    if tracer := local.rank.tracer:
        return tracer.linear(x, there, back)
    return _apply(x, (there, back)) if x.requires_grad and torch.is_grad_enabled() else there(x)


def backward_map(result: Tensor) -> Map | None:
    """The `back` with which `linear` made a tensor, if it did."""
    return getattr(result.grad_fn, "back", None)


def unchanged(x: Tensor) -> Tensor:
    return torch.detach(x)
