"""Where a graph ends on one stage and goes on elsewhere. Gradients cross in boxes."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..base import ParallelError, user_line
from ..base.torch_private import quick_apply


@dataclass(eq=False)
class GradientBox:
    gradient: Tensor | None = None

    def take(self) -> Tensor | None:
        gradient, self.gradient = self.gradient, None
        return gradient


class _Departure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, box: GradientBox) -> Tensor:
        ctx.box = box
        return x.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        return ctx.box.take(), None


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, data: list[Tensor], box: GradientBox) -> Tensor:
        ctx.box = box
        ctx.set_materialize_grads(False)
        return torch.detach(data[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None, None]:
        ctx.box.gradient = grad
        return None, None, None


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, data: list[Tensor]) -> Tensor:
        return torch.detach(data[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise ParallelError(
            f"The backward pass at {user_line()} reaches a tensor that was kept from a call of a "
            "pipeline, or from another micro-batch. Return it from the model, or detach it."
        )


_depart, _arrive, _refuse = map(quick_apply, (_Departure, _Arrival, _NoGradient))


class Exit:
    """The end of a graph. It keeps neither the tensor's memory nor its later history."""

    def __init__(self, shard: Tensor) -> None:
        self.box = GradientBox()
        with torch.enable_grad():
            self.root: Tensor = _depart(shard, self.box)

    def seeded(self, gradient: Tensor) -> Tensor:
        """The root of a backward pass that starts with this gradient."""
        self.box.gradient = gradient
        return self.root


def arrived(anchor: Tensor, data: Tensor, box: GradientBox) -> Tensor:
    """`data` as the start of a graph. Unlike a leaf, it may be written to."""
    with torch.enable_grad():
        return _arrive(anchor, [data], box)


def without_gradient(anchor: Tensor, data: Tensor) -> Tensor:
    """Backward is sure to visit what depends on `anchor`, so the loss is not silent."""
    return _refuse(anchor, [data])
