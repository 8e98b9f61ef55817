"""Adam with MindSpore's formula, in which `eps` is added before the bias is corrected."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from ..._runtime.base.torch_private import foreach_op, fused_adam
from ...common._checks import require
from ...common.tensor import Tensor
from .._types import LearningRate, WeightDecay
from ._groups import host_scalar
from .optimizer import Optimizer, Shards

__all__ = ["Adam", "AdamWeightDecay"]


class Adam(Optimizer):
    """`w -= lr * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)`.

    A RowTensor counts as a dense gradient with zeros elsewhere, so every row changes, unless
    `use_lazy` makes this LazyAdam.
    """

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
        use_amsgrad: bool = False,
        *,
        use_lazy: bool = False,
        use_offload: bool = False,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.beta1, self.beta2, self.eps = checked_betas(self, beta1, beta2, eps)
        require(self, not (use_amsgrad and use_nesterov), "use_amsgrad or use_nesterov, not both")
        self.use_nesterov = use_nesterov
        self._moves_all_rows = not use_lazy
        self.beta1_power = host_scalar(1.0, "beta1_power")
        self.beta2_power = host_scalar(1.0, "beta2_power")
        self.moment1, self.moment2 = self._slot("moment1"), self._slot("moment2")
        if use_amsgrad:
            self.vhat = self._slot("vhat")

    def _stepped(self, step: int) -> None:
        self.beta1_power.fill_(float(self.beta1) ** step)
        self.beta2_power.fill_(float(self.beta2) ** step)

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        (first, second), beta1, beta2 = state[:2], float(self.beta1), float(self.beta2)
        lr *= math.sqrt(1 - beta2**step) / (1 - beta1**step)
        if self.use_nesterov:
            foreach_op("lerp_")(first, grads, 1 - beta1)
            foreach_op("lerp_")(second, foreach_op("mul")(grads, grads), 1 - beta2)
            ahead = foreach_op("lerp")(first, grads, 1 - beta1)
            roots = foreach_op("add")(foreach_op("sqrt")(second), float(self.eps))
            foreach_op("addcdiv_")(weights, ahead, roots, -lr)
            return
        _uncorrected(self, lr, weights, grads, *state)


class AdamWeightDecay(Optimizer):
    """`w -= lr * (m / (sqrt(v) + eps) + weight_decay * w)`, with no correction of the bias."""

    _dense_only = True
    _slot_names = "moments1", "moments2"

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: WeightDecay = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        self.beta1, self.beta2, self.eps = checked_betas(self, beta1, beta2, eps)
        self.moments1, self.moments2 = self._slot("adam_m"), self._slot("adam_v")

    def _decay(self, lr: float, decay: float, weights: Shards, grads: Shards) -> Shards:
        foreach_op("mul_")(weights, 1 - lr * decay)
        return grads

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        _uncorrected(self, lr, weights, grads, *state)


def checked_betas(cell: Optimizer, beta1: float, beta2: float, eps: float) -> tuple[Any, ...]:
    """A subclass of Adam that takes its own steps gets tensors, as it does in MindSpore."""
    require(cell, 0 < beta1 < 1 and 0 < beta2 < 1, "beta1 and beta2 between 0 and 1")
    require(cell, eps > 0, "eps > 0")
    if type(cell).construct is Optimizer.construct or not isinstance(cell, (Adam, AdamWeightDecay)):
        return beta1, beta2, eps
    return tuple(Tensor(value, torch.float32) for value in (beta1, beta2, eps))


def _uncorrected(
    adam: Adam | AdamWeightDecay, lr: float, weights: Shards, grads: Shards, *state: Shards
) -> None:
    """Adam with no bias correction: torch's kernel gets a step so large that it applies none."""
    first, second, *largest = state
    late = [torch.full((), 1e30, device=weights[0].device)] * len(weights)
    fused_adam(
        weights,
        grads,
        first,
        second,
        largest[0] if largest else [],
        late,
        lr=lr,
        beta1=float(adam.beta1),
        beta2=float(adam.beta2),
        weight_decay=0.0,
        eps=float(adam.eps),
        amsgrad=bool(largest),
        maximize=False,
    )
