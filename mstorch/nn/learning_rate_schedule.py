"""Learning rates as cells, which take the number of steps so far."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..common.tensor import Tensor
from .cell import Cell
from .dynamic_lr import check_positive, check_range

__all__ = [
    "CosineDecayLR",
    "ExponentialDecayLR",
    "InverseDecayLR",
    "LearningRateSchedule",
    "NaturalExpDecayLR",
    "PolynomialDecayLR",
    "WarmUpLR",
]


class LearningRateSchedule(Cell):
    """Base class of schedules. Define `construct(global_step)` to return that step's rate."""

    _is_never_root = True


def _periods(global_step: Any, steps: int) -> Any:
    step = global_step if isinstance(global_step, torch.Tensor) else Tensor(global_step)
    return step.to(torch.float32) / steps


class _Decay(LearningRateSchedule):
    def __init__(
        self, learning_rate: float, decay_rate: float, decay_steps: int, is_stair: bool = False
    ) -> None:
        super().__init__()
        check_positive(learning_rate=learning_rate, decay_rate=decay_rate, decay_steps=decay_steps)
        self.learning_rate, self.decay_rate = learning_rate, decay_rate
        self.decay_steps, self.is_stair = decay_steps, is_stair

    def _passed(self, global_step: Any) -> Any:
        periods = _periods(global_step, self.decay_steps)
        return periods.floor() if self.is_stair else periods


class ExponentialDecayLR(_Decay):
    """`learning_rate * decay_rate ** (step / decay_steps)`. `is_stair` rounds the quotient down."""

    def construct(self, global_step: int | torch.Tensor) -> Any:
        return self.learning_rate * self.decay_rate ** self._passed(global_step)


class NaturalExpDecayLR(_Decay):
    """`learning_rate * exp(-decay_rate * step)`. `decay_steps` is only the width of a stair."""

    def construct(self, global_step: int | torch.Tensor) -> Any:
        steps = self._passed(global_step) * self.decay_steps
        return self.learning_rate * torch.exp(-self.decay_rate * steps)


class InverseDecayLR(_Decay):
    """`learning_rate / (1 + decay_rate * step / decay_steps)`.

    With `is_stair`, `step / decay_steps` is rounded down.
    """

    def construct(self, global_step: int | torch.Tensor) -> Any:
        return self.learning_rate / (1 + self.decay_rate * self._passed(global_step))


class CosineDecayLR(LearningRateSchedule):
    """Falls from `max_lr` to `min_lr` on a half cosine over `decay_steps`, and stays there."""

    def __init__(self, min_lr: float, max_lr: float, decay_steps: int) -> None:
        super().__init__()
        check_range(min_lr, max_lr)
        check_positive(decay_steps=decay_steps)
        self.min_lr, self.max_lr, self.decay_steps = min_lr, max_lr, decay_steps

    def construct(self, global_step: int | torch.Tensor) -> Any:
        done = _periods(global_step, self.decay_steps).clamp(max=1)
        return self.min_lr + (self.max_lr - self.min_lr) / 2 * (1 + torch.cos(math.pi * done))


class PolynomialDecayLR(LearningRateSchedule):
    """Falls to `end_learning_rate` as `(1 - step / decay_steps) ** power` does.

    With `update_decay_steps`, the end is put off by `decay_steps` whenever it is passed.
    """

    def __init__(
        self,
        learning_rate: float,
        end_learning_rate: float,
        decay_steps: int,
        power: float,
        update_decay_steps: bool = False,
    ) -> None:
        super().__init__()
        check_positive(learning_rate=learning_rate, decay_steps=decay_steps, power=power)
        self.start_learning_rate, self.end_learning_rate = learning_rate, end_learning_rate
        self.decay_steps, self.power = decay_steps, power
        self.update_decay_steps = update_decay_steps

    def construct(self, global_step: int | torch.Tensor) -> Any:
        periods = _periods(global_step, self.decay_steps)
        done = periods / periods.ceil().clamp(min=1) if self.update_decay_steps else periods
        span = self.start_learning_rate - self.end_learning_rate
        return span * (1 - done.clamp(max=1)) ** self.power + self.end_learning_rate


class WarmUpLR(LearningRateSchedule):
    """Rises linearly from 0 to `learning_rate` over `warmup_steps`, and stays there."""

    def __init__(self, learning_rate: float, warmup_steps: int) -> None:
        super().__init__()
        check_positive(warmup_steps=warmup_steps)
        self.learning_rate, self.warmup_steps = learning_rate, warmup_steps

    def construct(self, global_step: int | torch.Tensor) -> Any:
        return self.learning_rate * _periods(global_step, self.warmup_steps).clamp(max=1)
