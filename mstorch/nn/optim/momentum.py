"""Gradient descent with momentum."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._types import LearningRate, WeightDecay
from .sgd import Descent

__all__ = ["Momentum"]


class Momentum(Descent):
    """`a = momentum * a + g`; `w -= lr * a`, or with Nesterov `w -= lr * (g + momentum * a)`."""

    _slot_names = ("moments",)

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate,
        momentum: float,
        weight_decay: WeightDecay = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self._set_momentum(momentum)
        self.use_nesterov = self._nesterov = use_nesterov
        self.moments = self._slot("moments")
