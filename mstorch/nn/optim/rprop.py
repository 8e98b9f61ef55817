"""Resilient backpropagation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...common._checks import require
from .._types import LearningRate, WeightDecay
from .optimizer import Optimizer, Shards

__all__ = ["Rprop"]


class Rprop(Optimizer):
    """Each element has a step size, which grows while its gradient keeps its sign.

    It starts at `lr`, is multiplied by one of `etas`, and stays within `step_sizes`.
    """

    _moves_all_rows = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate = 0.1,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50.0),
        weight_decay: WeightDecay = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        require(self, len(etas) == 2 and 0 < etas[0] < 1 < etas[1], "0 < etas[0] < 1 < etas[1]")
        ordered = len(step_sizes) == 2 and step_sizes[0] <= step_sizes[1]
        require(self, ordered, "the least and the greatest of the step_sizes")
        self.etaminus, self.etaplus = etas
        self.step_size_min, self.step_size_max = step_sizes
        self.prev, self.step_size = self._slot("prev"), self._slot("step_size")

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        for weight, grad, previous, size in zip(weights, grads, *state):
            if step == 1:
                size.fill_(lr)
            trend = grad.sign() * previous.sign()
            changed = torch.where(trend > 0, size * self.etaplus, size * self.etaminus)
            size.copy_(torch.where(trend == 0, size, changed))
            size.clamp_(self.step_size_min, self.step_size_max)
            previous.copy_(torch.where(trend < 0, 0, grad))
            weight.addcmul_(previous.sign(), size, value=-1)
