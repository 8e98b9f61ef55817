"""Callbacks that control training: they change the learning rate, or stop."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._runtime.base import user_line
from ...nn.optim.adasum import AdaSum
from .._team import Point
from ._base import Callback, RunContext, loss_in, require_count, show

_LOWER_IS_BETTER = (
    "eval_loss hausdorff_distance loss mae mean_surface_distance mse perplexity "
    "root_mean_square_distance"
)


def _rates(callback: Callback, run_context: RunContext) -> list[Any]:
    """The optimizer's learning rate, and those of its groups."""
    optimizer = run_context.original_args().get("optimizer")
    optimizer = optimizer.optimizer if isinstance(optimizer, AdaSum) else optimizer
    held = optimizer.get_parameters(False) if optimizer is not None else ()
    rates = [p for p in held if p.name.startswith("learning_rate") and p.numel() == 1]
    if not rates:
        raise ValueError(
            f"{type(callback).__name__} at {user_line()} needs a Model whose optimizer has a "
            "number as its learning rate."
        )
    return rates


def _value(rate: Any) -> float:
    return float(str(rate.asnumpy().reshape(-1)[0]))  # 0.1, and not float32's nearest number


class LearningRateScheduler(Callback):
    """After each step, the rate becomes `learning_rate_function(rate, cur_step_num)`.

    In a run that resumes from a checkpoint, the steps before that count too.
    """

    def __init__(self, learning_rate_function: Callable[[float, int], Any]) -> None:
        self.learning_rate_function = learning_rate_function

    def step_end(self, run_context: RunContext) -> None:
        """Set the next step's learning rate, in every parameter group."""
        step = run_context._earlier + run_context.original_args()["cur_step_num"]
        for rate in _rates(self, run_context):
            rate.set_data(float(self.learning_rate_function(_value(rate), step)))


class _Watcher(Callback):
    """Follows "loss", "eval_loss" or a metric from epoch to epoch."""

    def __init__(
        self, monitor: str, min_delta: float, patience: int, verbose: bool, mode: str
    ) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(
                f"{type(self).__name__} at {user_line()} takes the mode 'auto', 'min' or 'max', "
                f"not {mode!r}."
            )
        self.monitor, self.verbose, self.mode = monitor, verbose, mode
        self.min_delta = abs(min_delta)
        self.patience = require_count(self, "patience", patience)
        falls = monitor in _LOWER_IS_BETTER.split() if mode == "auto" else mode == "min"
        self._sign = -1 if falls else 1
        self.on_train_begin(None)

    def on_train_begin(self, run_context: RunContext | None) -> None:
        """Forget the best value of an earlier run."""
        self.wait, self.best = 0, -self._sign * math.inf

    def _beats(self, value: float, other: float) -> bool:
        return self._sign * (value - other) > self.min_delta

    def _current(self, run_context: RunContext) -> float | None:
        """The same on every rank, so that all decide alike."""
        args = run_context.original_args()
        if self.monitor == "loss":
            loss = loss_in(args["net_outputs"])
            losses = run_context._team.gather(Point.MONITOR, loss)
            return None if loss is None else float(np.mean(losses))
        results = args.get("eval_results", {})
        if self.monitor not in results:
            warnings.warn(
                f"{type(self).__name__} at {user_line()} finds no {self.monitor!r} after an epoch, "
                f"only {['loss', *results]}. Model.fit gives the metrics and 'eval_loss'.",
                stacklevel=2,
            )
            return None
        if np.size(results[self.monitor]) != 1:
            raise ValueError(f"At {user_line()}, the monitor {self.monitor!r} is not one number.")
        return np.asarray(results[self.monitor]).item()


class EarlyStopping(_Watcher):
    """Stops once `patience` epochs have passed since the best."""

    def __init__(
        self,
        monitor: str = "eval_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: bool = False,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
    ) -> None:
        super().__init__(monitor, min_delta, patience, verbose, mode)
        self.baseline, self.restore_best_weights = baseline, restore_best_weights

    def on_train_begin(self, run_context: RunContext | None) -> None:
        """Forget the best value and weights of an earlier run."""
        super().on_train_begin(run_context)
        self.stopped_epoch = 0
        self._kept: dict[str, Any] = {}

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        """Compare the monitored value with the best, and stop if patience has run out."""
        args, value = run_context.original_args(), self._current(run_context)
        if value is None:
            return
        self.wait += 1
        improved = self._beats(value, self.best)
        if improved:
            self.best = value
            if self.baseline is None or self._beats(value, self.baseline):
                self.wait = 0
        state = args["train_network"].state_dict(keep_vars=True)
        if self.restore_best_weights and (improved or not self._kept):
            self._kept = {name: tensor.detach().clone() for name, tensor in state.items()}
        if self.wait >= self.patience:
            self.stopped_epoch = args["cur_epoch_num"]
            run_context.request_stop()
            with torch.no_grad():
                for name, kept in self._kept.items():
                    state[name].copy_(kept)
            if self.verbose:
                restored = ", with the weights of the best epoch" * self.restore_best_weights
                show(f"Epoch {self.stopped_epoch:05d}: early stopping{restored}")


class ReduceLROnPlateau(_Watcher):
    """Multiplies the learning rate by `factor` once `patience` epochs bring no new best."""

    def __init__(
        self,
        monitor: str = "eval_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: bool = False,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0,
    ) -> None:
        super().__init__(monitor, min_delta, patience, verbose, mode)
        if not 0 < factor < 1:
            raise ValueError(f"ReduceLROnPlateau at {user_line()} needs a factor between 0 and 1.")
        self.factor, self.min_lr = factor, min_lr
        self.cooldown = require_count(self, "cooldown", cooldown)

    def on_train_begin(self, run_context: RunContext | None) -> None:
        """Forget the best value and the cooldown of an earlier run."""
        super().on_train_begin(run_context)
        self.cooldown_counter = 0

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        """Compare the monitored value with the best, and lower the rate if patience has run out."""
        rates, value = _rates(self, run_context), self._current(run_context)
        if value is None:
            return
        self.cooldown_counter = max(0, self.cooldown_counter - 1)
        if self._beats(value, self.best):
            self.best, self.wait = value, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience:
                self.cooldown_counter, self.wait = self.cooldown, 0
                self._reduce(rates, run_context.original_args()["cur_epoch_num"])

    def _reduce(self, rates: list[Any], epoch: int) -> None:
        for rate in rates:
            if _value(rate) > self.min_lr:
                rate.set_data(float(max(_value(rate) * self.factor, self.min_lr)))
                if self.verbose:
                    show(f"Epoch {epoch:05d}: {rate.name} is now {_value(rate)}")
