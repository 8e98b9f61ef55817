"""What a MindSpore program's callbacks find as `train_network` in sink mode."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .._runtime.state import Rank
from ..nn.cell import Cell


class _Fed(Cell):
    """MindSpore wraps the step in a cell that feeds it, so programs find it at `.network`."""

    _is_never_root = True

    def __init__(self, step: torch.nn.Module) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.training = step, True

    def __call__(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    def __getattr__(self, name: str) -> Any:
        step = self._cells.get("network") if not name.startswith("_") else None
        if step is None:
            return super().__getattr__(name)
        return step if name == "network" else getattr(step, name)


def shown_in_sink_mode(rank: Rank, step: torch.nn.Module) -> torch.nn.Module:
    """MindSpore does not sink on a CPU, so a program that asks for one expects the step itself."""
    on_cpu = rank.context.settings.get("device_target") == "CPU"
    return _Fed(step) if "mindspore" in sys.modules and not on_cpu else step


def step_in(shown: Any) -> Any:
    return shown.network if isinstance(shown, _Fed) else shown
