"""RMSProp, plain and centred."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...common._checks import require
from ...ops import _formulas
from .._types import LearningRate, WeightDecay
from .optimizer import Optimizer, Shards

__all__ = ["RMSProp"]


class RMSProp(Optimizer):
    """`m = momentum * m + lr * g / sqrt(mean_square + epsilon)`; `w -= m`.

    The mean square starts at 1. With `centered`, the square of the mean is taken from it.
    """

    _moves_all_rows = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate = 0.1,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        loss_scale: float = 1.0,
        weight_decay: WeightDecay = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        require(self, min(decay, momentum) >= 0, "decay and momentum that are not negative")
        require(self, epsilon > 0, "epsilon > 0")
        self.decay, self.momentum, self.epsilon, self.centered = decay, momentum, epsilon, centered
        if centered:
            self.mg = self._slot("mean_grad")
        self.ms, self.moment = self._slot("mean_square", 1.0), self._slot("moment")

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        formula: Any = _formulas.centered_rms_prop if self.centered else _formulas.rms_prop
        for shards in zip(weights, *state, grads):
            formula(*shards, lr, self.decay, self.momentum, self.epsilon)
