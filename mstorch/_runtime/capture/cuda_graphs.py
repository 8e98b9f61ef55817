"""Runs of a replay's kernels as CUDA graphs. No real GPU has run this, so it is off by default.

Messages and host calls stay between the graphs, and so does any kernel on a tensor that each call
brings or returns.
"""

import os
from collections.abc import Callable

import torch

from ..base.torch_private import Overload
from .tape import Entry, Memory

SWITCH = "MSTORCH_CUDA_GRAPHS"
SHORTEST = 3  # kernels. A graph of fewer would cost more than their launches.


def are_wanted(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get(SWITCH) == "1"


def may_join(entry: Entry, memories: list[Memory]) -> bool:
    """A graph would keep a number that it has read from the host, and the generator's state."""
    is_kernel = entry.effect is None and isinstance(entry.func, Overload) and not entry.is_random
    on_gpu = all(memories[view.memory].device.type == "cuda" for view in entry.views)
    return is_kernel and on_gpu and getattr(entry.func, "namespace", "") == "aten"


class Graphs:
    """A replay's CUDA graphs. They keep nothing in their own memory, and so can share it."""

    def __init__(self) -> None:
        self.memory, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, kernels: Callable[[], None]) -> Callable[[], None]:
        graphs: list[torch.cuda.CUDAGraph] = []

        def run() -> None:
            if graphs:
                graphs[0].replay()
                return
            # The libraries allocate their workspaces for a stream when they first meet it.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                kernels()
                graph = torch.cuda.CUDAGraph()
                # NCCL's watchdog goes on asking for events meanwhile, on its own thread.
                graph.capture_begin(self.memory, capture_error_mode="thread_local")
                try:
                    kernels()
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(self.stream)
            graphs.append(graph)

        return run
