"""Updating the weights once in several steps, with the mean of their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import ops
from ..common.parameter import Parameter
from ..common.tensor import Tensor
from ..nn.cell import Cell
from ..nn.optim import Optimizer
from ..train.callback._base import require_count

__all__ = ["GradientAccumulation", "gradient_accumulation_op", "gradient_clear_op"]

gradient_accumulation_op = ops.MultitypeFuncGraph("gradient_accumulation_op")
gradient_clear_op = ops.MultitypeFuncGraph("gradient_clear_op")


@gradient_accumulation_op.register("Number", "Tensor", "Tensor")
def _add_share(steps: int, mean: Parameter, grad: Tensor) -> Parameter:
    ops.assign_add(mean, grad / steps)
    return mean


@gradient_clear_op.register("Tensor")
def _clear(mean: Parameter) -> Parameter:
    ops.assign(mean, torch.zeros_like(mean))
    return mean


class GradientAccumulation(Cell):
    """Takes a loss and gradients, and returns the loss. Every so many calls it updates."""

    def __init__(self, max_accumulation_step: int, optimizer: Optimizer) -> None:
        super().__init__(auto_prefix=False)
        self._max_accumulation_step = require_count(self, "steps", max_accumulation_step, 1)
        self.optimizer, self.weights = optimizer, optimizer.parameters
        self.hyper_map = ops.HyperMap()
        self._grad_accumulation = self.weights.clone("grad_accumulation", "zeros")
        self._accumulation_step = Parameter(Tensor(0, torch.int32), "accumulation_step")

    def construct(self, loss: Any, grads: Sequence[Tensor]) -> Any:
        for mean, grad in zip(self._grad_accumulation, grads, strict=True):
            _add_share(self._max_accumulation_step, mean, grad)
        ops.assign_add(self._accumulation_step, 1)
        if self._accumulation_step >= self._max_accumulation_step:
            self.optimizer(self._grad_accumulation)
            for held in (self._accumulation_step, *self._grad_accumulation):
                _clear(held)
        return loss
