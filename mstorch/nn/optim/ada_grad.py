"""Adagrad. A RowTensor changes only its own rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...common._checks import require
from .._types import LearningRate, WeightDecay
from .optimizer import Optimizer, Shards

__all__ = ["Adagrad"]


def root(squares: torch.Tensor) -> torch.Tensor:
    """A divisor that is never 0: where nothing has accumulated, the gradient is 0 too."""
    return squares.sqrt().clamp_(min=torch.finfo(squares.dtype).tiny)


class Adagrad(Optimizer):
    """`accum += g * g`; `w -= lr * g / sqrt(accum)`."""

    def __init__(
        self,
        params: Iterable[Any],
        accum: float = 0.1,
        learning_rate: LearningRate = 0.001,
        update_slots: bool = True,
        loss_scale: float = 1.0,
        weight_decay: WeightDecay = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        require(self, accum >= 0, "an accum that is not negative")
        self.update_slots = update_slots
        self.accum = self._slot("accum", accum)

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        for weight, grad, squares in zip(weights, grads, *state):
            if self.update_slots:
                squares.addcmul_(grad, grad)
            weight.addcdiv_(grad, root(squares), value=-lr)
