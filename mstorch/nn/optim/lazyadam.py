"""Adam on the rows that a batch reads."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._types import LearningRate, WeightDecay
from .adam import Adam

__all__ = ["LazyAdam"]


class LazyAdam(Adam):
    """Adam, in which a RowTensor changes only the rows that it lists. `t` counts every step."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: WeightDecay = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        options = beta1, beta2, eps, use_locking, use_nesterov, weight_decay, loss_scale
        super().__init__(params, learning_rate, *options, use_lazy=True)
