"""Adagrad with regularisation. A RowTensor changes only its own rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...common._checks import require
from .._types import LearningRate, WeightDecay
from .ada_grad import root
from .optimizer import Optimizer, Shards

__all__ = ["ProximalAdagrad"]


class ProximalAdagrad(Optimizer):
    """Adagrad's step, and then each weight shrinks by `l1` and `l2` at its own rate."""

    def __init__(
        self,
        params: Iterable[Any],
        accum: float = 0.1,
        learning_rate: LearningRate = 0.001,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: WeightDecay = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        require(self, min(accum, l1, l2) >= 0, "accum, l1 and l2 that are not negative")
        self.l1, self.l2 = l1, l2
        self.accum = self._slot("accum", accum)

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        for weight, grad, squares in zip(weights, grads, *state):
            rate = lr / root(squares.addcmul_(grad, grad))
            moved = weight - rate * grad
            weight.copy_(
                moved.sign() * (moved.abs() - rate * self.l1).relu() / (1 + rate * self.l2)
            )
