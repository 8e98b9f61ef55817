"""What the losses share."""

from __future__ import annotations

from typing import Any

import torch

from ...ops import operations as P
from ...ops._arguments import choice
from ...ops.operations.loss_ops import REDUCTIONS
from ..cell import Cell


class LossBase(Cell):
    """A loss's base class. Give strategies to its primitives `reduce_mean` and `reduce_sum`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = choice(self, "reduction", reduction, REDUCTIONS)
        self.reduce, self.average = self.reduction != "none", self.reduction != "sum"
        self.reduce_mean, self.reduce_sum = P.ReduceMean(), P.ReduceSum()
        self.mul, self.cast = P.Mul(), P.Cast()

    def get_axis(self, x: torch.Tensor) -> tuple[int, ...]:
        """All the axes of `x`, which are those that `get_loss` reduces."""
        return tuple(range(x.ndim))

    def get_loss(self, x: torch.Tensor, weights: float | torch.Tensor = 1.0) -> Any:
        """Weigh and reduce the losses of single elements, in single precision at least."""
        dtype = x.dtype
        x = x if dtype in (torch.float32, torch.float64) else self.cast(x, torch.float32)
        x = x if isinstance(weights, float) and weights == 1 else self.mul(weights, x)
        if self.reduce:
            x = (self.reduce_mean if self.average else self.reduce_sum)(x, self.get_axis(x))
        return x if x.dtype == dtype else self.cast(x, dtype)
