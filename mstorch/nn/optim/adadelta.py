"""Adadelta."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...common._checks import require
from ...ops import _formulas
from .._types import LearningRate, WeightDecay
from .optimizer import Optimizer, Shards

__all__ = ["Adadelta"]


class Adadelta(Optimizer):
    """`w -= lr * g * sqrt(mean square of updates + epsilon) / sqrt(that of g + epsilon)`."""

    _moves_all_rows = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate = 1.0,
        rho: float = 0.9,
        epsilon: float = 1e-6,
        loss_scale: float = 1.0,
        weight_decay: WeightDecay = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        require(self, 0 <= rho <= 1, "rho between 0 and 1")
        require(self, epsilon >= 0, "an epsilon that is not negative")
        self.rho, self.epsilon = rho, epsilon
        self.accum, self.accum_update = self._slot("accum"), self._slot("accum_update")

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        for weight, squares, moves, grad in zip(weights, *state, grads):
            _formulas.adadelta(weight, squares, moves, grad, lr, self.rho, self.epsilon)
