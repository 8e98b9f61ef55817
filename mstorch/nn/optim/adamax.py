"""Adam with the largest gradient in place of the root mean square."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...ops import _formulas
from .._types import LearningRate, WeightDecay
from ._groups import host_scalar
from .adam import checked_betas
from .optimizer import Optimizer, Shards

__all__ = ["AdaMax"]


class AdaMax(Optimizer):
    """`v = max(beta2 * v, abs(g))`; `w -= lr / (1 - beta1**t) * m / (v + eps)`."""

    _moves_all_rows = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: WeightDecay = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.beta1, self.beta2, self.eps = checked_betas(self, beta1, beta2, eps)
        self.beta1_power = host_scalar([1.0], "beta1_power")
        self.moment1, self.moment2 = self._slot("moment1"), self._slot("moment2")

    def _stepped(self, step: int) -> None:
        self.beta1_power.fill_(self.beta1**step)

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        power = self.beta1**step
        for weight, m, v, grad in zip(weights, *state, grads):
            _formulas.ada_max(weight, m, v, grad, power, lr, self.beta1, self.beta2, self.eps)
