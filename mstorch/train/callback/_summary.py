"""A callback that writes a run's losses and metrics for TensorBoard."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping

import numpy as np

from ..._runtime.base import listing, tensors_in, user_line
from ...common.tensor import Tensor
from ..summary import SummaryRecord
from ._base import Callback, RunContext, require_count


class SummaryCollector(Callback):
    """Records the loss of the first step and of every `collect_freq`-th, and the metrics."""

    def __init__(
        self,
        summary_dir: str | os.PathLike[str],
        collect_freq: int = 10,
        collect_specified_data: Mapping[str, object] | None = None,
        **others: object,
    ) -> None:
        asked = {**(collect_specified_data or {}), **others}
        self._has_metrics = bool(asked.pop("collect_metric", True))
        if ignored := [name for name, value in asked.items() if value]:
            message = f"SummaryCollector at {user_line()} records losses and metrics, and ignores"
            warnings.warn(f"{message} {listing(ignored)}.", stacklevel=2)
        self._every = require_count("SummaryCollector", "collect_freq", collect_freq, 1)
        self._record, self._step = SummaryRecord(summary_dir), 0

    def __exit__(self, *_: object) -> None:
        self._record.close()

    def on_train_step_end(self, run_context: RunContext) -> None:
        args, is_first = run_context.original_args(), not self._step
        self._step, losses = args.cur_step_num, tensors_in(args.net_outputs)
        if losses and self._has_metrics and (is_first or self._step % self._every == 0):
            self._record.add_value("scalar", "loss/auto", losses[0].detach().float().mean())
            self._record.record(self._step)

    def on_eval_end(self, run_context: RunContext) -> None:
        for name, value in run_context.original_args().metrics.items():
            if self._has_metrics and isinstance(value, (int, float, np.number)):
                self._record.add_value("scalar", f"eval/{name}", Tensor(value))
        self._record.record(self._step)
