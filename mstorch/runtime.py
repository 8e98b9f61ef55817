"""Device memory and streams, which torch manages."""

from __future__ import annotations

import torch

from ._missing import explain_missing
from ._runtime.state import current

__all__ = [
    "empty_cache",
    "launch_blocking",
    "max_memory_allocated",
    "memory_allocated",
    "set_memory",
    "synchronize",
]


def set_memory(
    init_size: str = "2GB",
    increase_size: str = "2GB",
    max_size: str = "1024GB",
    optimize_level: str = "O0",
    huge_page_reserve_size: str = "0GB",
) -> None:
    """`max_size` is the limit for a search of strategies. torch's allocator grows as needed."""
    current().context.settings["max_device_memory"] = max_size


def launch_blocking() -> None:
    """Accepted and without effect: set CUDA_LAUNCH_BLOCKING=1 instead."""


def _on_gpu() -> bool:
    return current().device.type == "cuda"


def synchronize() -> None:
    """Wait for the work that is queued on this rank's GPU, if it has one."""
    if _on_gpu():
        torch.cuda.synchronize()


def empty_cache() -> None:
    """Return the GPU memory that torch has cached and no tensor uses."""
    torch.cuda.empty_cache()


def memory_allocated() -> int:
    """The bytes that tensors take on this rank's GPU; 0 on a CPU."""
    return torch.cuda.memory_allocated() if _on_gpu() else 0


def max_memory_allocated() -> int:
    """The peak of `memory_allocated`."""
    return torch.cuda.max_memory_allocated() if _on_gpu() else 0


explain_missing(__name__)
