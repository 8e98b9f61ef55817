"""Adam with a step for each parameter that is in proportion to its norm."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..._runtime.base.torch_private import foreach_op
from ...ops._updates import centralized, norms
from .._types import LearningRate, WeightDecay
from .adam import checked_betas
from .optimizer import Optimizer, Shards

__all__ = ["Lamb"]


class Lamb(Optimizer):
    """`w -= lr * u * norm(w) / norm(u)`, where `u` is Adam's direction plus `weight_decay * w`.

    The norms are those of the global parameter. Where one is 0, their ratio counts as 1.
    """

    _dense_only = _communicates = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: WeightDecay = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        self.beta1, self.beta2, self.eps = checked_betas(self, beta1, beta2, eps)
        self.moments1, self.moments2 = self._slot("lamb_m"), self._slot("lamb_v")

    def _update_dense(
        self,
        step: int,
        lr: float,
        decay: float,
        centralizes: bool,
        weights: Shards,
        grads: Shards,
        *state: Shards,
    ) -> None:
        first, second = state
        grads = list(map(centralized, grads, weights)) if centralizes else grads
        foreach_op("lerp_")(first, grads, 1 - self.beta1)
        foreach_op("mul_")(second, self.beta2)
        foreach_op("addcmul_")(second, grads, grads, 1 - self.beta2)
        roots = foreach_op("div")(second, 1 - self.beta2**step)
        foreach_op("sqrt_")(roots)
        foreach_op("add_")(roots, self.eps)
        updates = foreach_op("div")(first, 1 - self.beta1**step)
        foreach_op("div_")(updates, roots)
        if decay:
            foreach_op("add_")(updates, weights, alpha=decay)
        sizes, lengths = torch.stack(norms([*weights, *updates], weights * 2)).chunk(2)
        ratios = torch.where((sizes > 0) & (lengths > 0), sizes / lengths, 1)
        for weight, update, ratio in zip(weights, updates, ratios):
            weight.addcmul_(update, ratio, value=-lr)
