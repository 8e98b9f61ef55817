"""Gradient descent, plain and with momentum."""

from __future__ import annotations

from typing import Any

from ..._runtime.torch_private import fused_sgd
from .optimizer import Optimizer, Shards, host_scalar, read, require

__all__ = ["SGD"]


class Descent(Optimizer):
    """With momentum every row of a table goes on moving, as under a dense gradient."""

    dampening = 0.0
    _nesterov = False

    def _set_momentum(self, momentum: float) -> None:
        require(self, momentum >= 0, "a momentum that is not negative")
        self._given = momentum
        self.momentum = host_scalar(float(momentum), "momentum")

    @property
    def _moves_all_rows(self) -> bool:  # type: ignore[override]
        return bool(self._slots) and read(self.momentum) > 0

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        momentum = read(self.momentum, self._given) if state else 0.0
        fused_sgd(
            weights,
            grads,
            state[0] if momentum else [],
            weight_decay=0.0,
            momentum=momentum,
            lr=lr,
            dampening=self.dampening if step > 1 else 0.0,
            nesterov=self._nesterov and momentum > 0,
            maximize=False,
            is_first_step=False,
        )


class SGD(Descent):
    """`a = momentum * a + (1 - dampening) * g`, undamped in the first step; `w -= lr * a`."""

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        require(self, dampening >= 0, "a dampening that is not negative")
        require(
            self,
            not nesterov or (momentum > 0 and not dampening),
            "momentum and no dampening for nesterov",
        )
        self._set_momentum(momentum)
        self.dampening = float(dampening)
        self.nesterov = self._nesterov = nesterov
        if momentum:
            self.accum = self._slot("accum")
