"""MindSpore's executor, of which only planning is left: nothing is compiled."""

from __future__ import annotations

from typing import Any

import torch

from .._planning.explanation import compile_net
from .._runtime.state import current
from ._decorators import jit, ms_function

__all__ = ["_cell_graph_executor", "_executor", "jit", "ms_function"]


class _CellGraphExecutor:
    def compile(
        self, obj: Any, *args: Any, phase: str = "predict", **options: Any
    ) -> tuple[str, bool]:
        """Plan `obj` for these inputs without computing, and fill its `parameter_layout_dict`."""
        for name in ("do_convert", "auto_parallel_mode", "jit_config_dict"):
            options.pop(name, None)
        compile_net(obj, args, options)
        return phase, True


_cell_graph_executor = _executor = _CellGraphExecutor()


class _PyNativeExecutor:
    def sync(self) -> None:
        """Wait for the work that is queued on the GPU."""
        if current().device.type == "cuda":
            torch.cuda.synchronize()

    def set_async_for_graph(self, flag: bool) -> None:
        """Accepted and without effect: there is no graph."""


_pynative_executor = _PyNativeExecutor()
