"""A learning rate for each parameter, around another optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._runtime.base import no_dispatch, user_line
from ..._runtime.dispatch import resolved
from ..._runtime.redistribute import SparseGrad
from ..._runtime.state import current
from ...common._checks import require
from ...ops._updates import gradient_for, norms
from ._hooks import as_gradient
from .optimizer import Optimizer

__all__ = ["LARS"]


def _is_weight(parameter: Any) -> bool:
    return not any(word in (parameter.name or "") for word in ("LayerNorm", "bias"))


class LARS(Optimizer):
    """Hands `optimizer` the gradient `(g + weight_decay * w) * trust`, by the global norms.

    `trust = coefficient * norm(w) / (norm(g) + weight_decay * norm(w) + epsilon)`, and with
    `use_clip` it is `min(trust / lr, 1)`. LARS takes over the weight decay and loss scale of
    `optimizer`, so parameters that `lars_filter` leaves out do not decay.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        epsilon: float = 1e-5,
        coefficient: float = 0.001,
        use_clip: bool = False,
        lars_filter: Callable[[Any], bool] = _is_weight,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"LARS at {user_line()} wraps an optimizer, not {optimizer!r}.")
        super().__init__(0.0, optimizer.parameters, 0.0, optimizer.loss_scale)
        del self.learning_rate
        self.opt, self.global_step = optimizer, optimizer.global_step
        self.is_group, self.is_group_lr = optimizer.is_group, optimizer.is_group_lr
        self._rates, self._decays = optimizer._rates, optimizer._decays
        self._settings = optimizer._settings
        optimizer._settings = [setting._replace(decay=0) for setting in self._settings]
        optimizer.loss_scale, optimizer.need_scale = 1.0, False
        self.epsilon, self.coefficient, self.use_clip = epsilon, coefficient, use_clip
        self.lars_flag = tuple(map(lars_filter, self._weights))

    def construct(self, gradients: Any) -> Any:
        rank, grads, count = current(), list(self.scale_grad(gradients)), len(self._weights)
        require(self, len(grads) == count, f"{count} gradients, not {len(grads)}")
        rates, decays = self._rates_at(self._step), self._decays_at(self._step)
        chosen = [i for i, flag in enumerate(self.lars_flag) if flag and grads[i] is not None]
        with no_dispatch(), torch.no_grad():
            weights = [resolved(rank, self._weights[i]) for i in chosen]
            shards = [_dense(gradient_for(rank, grads[i], w), w) for i, w in zip(chosen, weights)]
            found = norms([*weights, *shards], weights * 2)
            for i, weight, grad, size, slope in zip(
                chosen, weights, shards, found, found[len(chosen) :]
            ):
                trust = self.coefficient * size / (slope + decays[i] * size + self.epsilon)
                if self.use_clip:
                    trust = (trust / rates[i]).nan_to_num(1.0).clamp(max=1)
                grads[i] = as_gradient(grad.add(weight, alpha=decays[i]).mul_(trust), weight)
        return self.opt(grads)


def _dense(grad: Any, weight: torch.Tensor) -> torch.Tensor:
    return (
        grad.dense(tuple(weight.shape)).to(weight.dtype) if isinstance(grad, SparseGrad) else grad
    )
