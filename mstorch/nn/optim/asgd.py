"""Averaged stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..._runtime.base.torch_private import foreach_op
from ...common.parameter import ParameterTuple, named_after
from .._types import LearningRate, WeightDecay
from ._groups import host_scalar, read
from .optimizer import Optimizer, Shards

__all__ = ["ASGD"]


class ASGD(Optimizer):
    """`w = w * (1 - lambd * eta) - eta * g`, where `eta` falls from `lr` by the power `alpha`.

    `ax` is the mean of the weights since step `t0`.
    """

    _moves_all_rows = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate = 0.1,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: WeightDecay = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        self.lambd, self.alpha, self.t0 = lambd, alpha, t0
        self.mu, self.eta = self._scalars("mu", 1.0), self._scalars("eta", 0.0)
        self.ax = self._slot("ax_")

    def _scalars(self, prefix: str, value: float) -> ParameterTuple:
        return ParameterTuple(
            named_after(weight, host_scalar(value, f"{prefix}_{weight.name or i}"))
            for i, weight in enumerate(self._weights)
        )

    def _share(self, step: int) -> float:
        """How much the next weights count in the mean, after so many steps."""
        return 1 / max(1, step - self.t0)

    def _update_all(self, step: int, rates: list[float], *rest: Any) -> None:
        self._latest_rates = rates
        super()._update_all(step, rates if step == 1 else list(map(read, self.eta)), *rest)

    def _stepped(self, step: int) -> None:
        for lr, eta, mu in zip(self._latest_rates, self.eta, self.mu):
            eta.fill_(lr / (1 + self.lambd * lr * step) ** self.alpha)
            mu.fill_(self._share(step))

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        foreach_op("mul_")(weights, 1 - self.lambd * lr)
        foreach_op("add_")(weights, grads, alpha=-lr)
        foreach_op("lerp_")(state[0], weights, self._share(step - 1))
