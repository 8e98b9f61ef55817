"""Learning rate schedules as lists, with one rate for each step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from .._runtime.base import user_line

__all__ = [
    "cosine_decay_lr",
    "exponential_decay_lr",
    "inverse_decay_lr",
    "natural_exp_decay_lr",
    "piecewise_constant_lr",
    "polynomial_decay_lr",
    "warmup_lr",
]


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"The schedule at {user_line()} needs {name} > 0, not {value!r}.")


def check_range(min_lr: float, max_lr: float) -> None:
    if not 0 <= min_lr < max_lr:
        raise ValueError(
            f"The schedule at {user_line()} needs 0 <= min_lr < max_lr, not {min_lr} and {max_lr}."
        )


def _periods(
    total_step: int, step_per_epoch: int, epochs: int, is_stair: bool = False
) -> list[float]:
    """For each step, how many periods of `epochs` have passed."""
    check_positive(total_step=total_step, step_per_epoch=step_per_epoch, epochs=epochs)
    passed = [step // step_per_epoch for step in range(total_step)]
    return [epoch // epochs if is_stair else epoch / epochs for epoch in passed]


def piecewise_constant_lr(milestone: Sequence[int], learning_rates: Sequence[float]) -> list[float]:
    """A rate for each step: `learning_rates[i]` holds until step `milestone[i]`."""
    lengths = [end - start for start, end in pairwise([0, *milestone])]
    if len(lengths) != len(learning_rates) or min(lengths, default=0) < 0:
        raise ValueError(
            f"piecewise_constant_lr at {user_line()} needs rising milestones, one for each rate."
        )
    return [rate for rate, length in zip(learning_rates, lengths) for _ in range(length)]


def exponential_decay_lr(
    learning_rate: float,
    decay_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    is_stair: bool = False,
) -> list[float]:
    """`learning_rate * decay_rate ** (epoch / decay_epoch)` for each step.

    With `is_stair` the quotient is rounded down.
    """
    check_positive(learning_rate=learning_rate, decay_rate=decay_rate)
    periods = _periods(total_step, step_per_epoch, decay_epoch, is_stair)
    return [learning_rate * decay_rate**p for p in periods]


def natural_exp_decay_lr(
    learning_rate: float,
    decay_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    is_stair: bool = False,
) -> list[float]:
    """`learning_rate * exp(-decay_rate * epoch)` for each step.

    With `is_stair` the epoch is rounded down to a multiple of `decay_epoch`.
    """
    check_positive(learning_rate=learning_rate, decay_rate=decay_rate)
    periods = _periods(total_step, step_per_epoch, decay_epoch, is_stair)
    return [learning_rate * math.exp(-decay_rate * decay_epoch * p) for p in periods]


def inverse_decay_lr(
    learning_rate: float,
    decay_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    is_stair: bool = False,
) -> list[float]:
    """`learning_rate / (1 + decay_rate * epoch / decay_epoch)` for each step.

    With `is_stair`, `epoch / decay_epoch` is rounded down.
    """
    check_positive(learning_rate=learning_rate, decay_rate=decay_rate)
    periods = _periods(total_step, step_per_epoch, decay_epoch, is_stair)
    return [learning_rate / (1 + decay_rate * p) for p in periods]


def cosine_decay_lr(
    min_lr: float, max_lr: float, total_step: int, step_per_epoch: int, decay_epoch: int
) -> list[float]:
    """Rates that fall from `max_lr` to `min_lr` on a half cosine, over `decay_epoch` epochs."""
    check_range(min_lr, max_lr)
    periods = _periods(total_step, step_per_epoch, decay_epoch)
    return [min_lr + (max_lr - min_lr) * (1 + math.cos(math.pi * min(p, 1))) / 2 for p in periods]


def polynomial_decay_lr(
    learning_rate: float,
    end_learning_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    power: float,
    update_decay_epoch: bool = False,
) -> list[float]:
    """Rates that fall to `end_learning_rate` as `(1 - epoch / decay_epoch) ** power` does.

    With `update_decay_epoch`, the end is put off by `decay_epoch` whenever it is passed.
    """
    check_positive(learning_rate=learning_rate, power=power)
    periods = _periods(total_step, step_per_epoch, decay_epoch)
    done = [p / max(math.ceil(p), 1) if update_decay_epoch else min(p, 1) for p in periods]
    span = learning_rate - end_learning_rate
    return [span * (1 - share) ** power + end_learning_rate for share in done]


def warmup_lr(
    learning_rate: float, total_step: int, step_per_epoch: int, warmup_epoch: int
) -> list[float]:
    """Rates that rise linearly from 0 to `learning_rate` over `warmup_epoch` epochs."""
    return [learning_rate * min(p, 1) for p in _periods(total_step, step_per_epoch, warmup_epoch)]
