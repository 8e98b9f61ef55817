"""Callbacks that report. Only rank 0 prints."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter, time
from typing import Any

from ..._missing import Absent
from ..._runtime.base import user_line
from ._base import Callback, RunContext, loss_in, require_count, show

Handler = Callable[[RunContext], object]


class LossMonitor(Callback):
    """Prints the loss every `per_print_times` steps, and raises if it is not finite."""

    def __init__(self, per_print_times: int = 1) -> None:
        self._per_print_times = require_count(self, "per_print_times", per_print_times)

    def step_end(self, run_context: RunContext) -> None:
        """Check the step's loss, and print it if that is due."""
        args = run_context.original_args()
        outputs, epoch = args["net_outputs"], args.get("cur_epoch_num", 1)
        loss, step = loss_in(outputs), run_context._step_in_epoch()
        # A step with a loss scale returns a tuple, and recovers from an overflow.
        if isinstance(loss, float) and not math.isfinite(loss) and not isinstance(outputs, tuple):
            raise ValueError(f"At {user_line()}, the loss of epoch {epoch}, step {step} is {loss}.")
        if self._per_print_times and args["cur_step_num"] % self._per_print_times == 0:
            show(f"epoch: {epoch} step: {step}, loss is {loss}")

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        """Print the metrics, if `Model.fit` has evaluated after this epoch."""
        args = run_context.original_args()
        if args.get("metrics"):
            show(f"Eval result: epoch {args['cur_epoch_num']}, metrics: {args['metrics']}")


class TimeMonitor(Callback):
    """Prints the time of each epoch, and with `data_time` how much of a step went to reading."""

    def __init__(self, data_size: int | None = None, data_time: bool = False) -> None:
        self.data_size, self.data_time = data_size, data_time
        self._started: dict[str, float] = {}  # by mode, as validation runs within an epoch
        self._reading = self._stepped = 0.0
        self.epoch_time = time()  # when the epoch began, for subclasses

    def epoch_begin(self, run_context: RunContext) -> None:
        """Start the epoch's clock."""
        mode = run_context.original_args().get("mode", "")
        self._started[mode] = self._stepped = perf_counter()
        self.epoch_time = time()

    def on_train_step_begin(self, run_context: RunContext) -> None:
        """Count the time since the last step as time spent reading data."""
        self._reading += perf_counter() - self._stepped

    def on_train_step_end(self, run_context: RunContext) -> None:
        """Note when the step ended."""
        self._stepped = perf_counter()

    def epoch_end(self, run_context: RunContext) -> None:
        """Print the epoch's time and the mean time of a step."""
        args = run_context.original_args()
        mode = args.get("mode", "")
        steps = run_context._step or args.get("batch_num") or self.data_size or 1
        total = 1000 * (perf_counter() - self._started[mode])
        text = f"{mode.title()} epoch time: {total:.3f} ms, per step time: {total / steps:.3f} ms"
        if self.data_time and mode != "eval":
            text += f" (data time: {1000 * self._reading / steps:.3f} ms)"
            self._reading = 0.0
        show(text)

    def on_eval_epoch_begin(self, run_context: RunContext) -> None:
        """Start the clock, also for validation within `Model.fit`."""
        self.epoch_begin(run_context)

    def on_eval_epoch_end(self, run_context: RunContext) -> None:
        """Print the times, also for validation within `Model.fit`."""
        self.epoch_end(run_context)


class FlopsUtilizationCollector(Absent):
    """Not offered. `TimeMonitor` and `mstorch.record` measure a step."""


class History(Callback):
    """`history` lists each epoch's last loss, as "net_output", and its metrics."""

    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: Any = None

    def begin(self, run_context: RunContext) -> None:
        """Start a new list of epoch numbers."""
        self.epoch = {"epoch": []}

    def epoch_end(self, run_context: RunContext) -> None:
        """Record the epoch's number, last loss and metrics."""
        args = run_context.original_args()
        self.epoch["epoch"].append(args.get("cur_epoch_num", 1))
        found = {"net_output": loss_in(args["net_outputs"]), **args.get("metrics", {})}
        for name, value in found.items():
            self.history.setdefault(name, []).append(value)


class LambdaCallback(Callback):
    """A callback from functions, each of which takes the RunContext."""

    def __init__(
        self,
        on_train_epoch_begin: Handler | None = None,
        on_train_epoch_end: Handler | None = None,
        on_train_step_begin: Handler | None = None,
        on_train_step_end: Handler | None = None,
        on_train_begin: Handler | None = None,
        on_train_end: Handler | None = None,
        on_eval_epoch_begin: Handler | None = None,
        on_eval_epoch_end: Handler | None = None,
        on_eval_step_begin: Handler | None = None,
        on_eval_step_end: Handler | None = None,
        on_eval_begin: Handler | None = None,
        on_eval_end: Handler | None = None,
    ) -> None:
        vars(self).update({k: v for k, v in locals().items() if k.startswith("on_") and v})
