"""FTRL. A RowTensor changes only its own rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

from ...common._checks import require
from .._types import WeightDecay
from .optimizer import Optimizer, Shards

__all__ = ["FTRL"]


class FTRL(Optimizer):
    """Follow the regularised leader, with a constant learning rate. It decays every parameter."""

    _decays_all = True

    def __init__(
        self,
        params: Iterable[Any],
        initial_accum: float = 0.1,
        learning_rate: float = 0.001,
        lr_power: float = -0.5,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: WeightDecay = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        constant = isinstance(learning_rate, (int, float)) and len(self._rates) == 1
        require(self, constant and learning_rate > 0, "one constant, positive learning rate")
        require(
            self, min(initial_accum, l1, l2) >= 0, "initial_accum, l1 and l2 that are not negative"
        )
        require(self, lr_power <= 0, "lr_power <= 0")
        self.l1, self.l2, self.lr_power = l1, l2, lr_power
        self.moments, self.linear = self._slot("moments", initial_accum), self._slot("linear")

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        for weight, grad, squares, linear in zip(weights, grads, *state):
            before = squares.pow(-self.lr_power)
            after = squares.addcmul_(grad, grad).pow(-self.lr_power)
            linear.add_(grad).addcmul_(after - before, weight, value=-1 / lr)
            scale = (after / lr + 2 * self.l2).clamp_(min=torch.finfo(weight.dtype).tiny)
            torch.div(-F.softshrink(linear, self.l1), scale, out=weight)
