"""The most memory that tensors hold, as torch's allocator counts it."""

from __future__ import annotations

import gc
from collections.abc import Callable
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile, record_function

_START = "start of the measurement"


def measure_from_here() -> None:
    """On a CPU, within `peak_bytes`: earlier peaks do not count."""
    gc.collect()
    with record_function(_START):
        pass


def peak_bytes(work: Callable[[], object], device: str = "cpu") -> int:
    """`work` must make all its tensors itself."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, _ = torch.cuda.memory_allocated(), work()
        return torch.cuda.max_memory_allocated() - before
    # mstorch takes large buffers from NumPy, where the profiler would miss them.
    in_torch = SimpleNamespace(
        uint8=torch.uint8, empty=lambda n, t: torch.empty(n, dtype=t).numpy()
    )
    profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with patch("mstorch._runtime.base.device.np", in_torch), profiler:
        work()
    events = list(profiler.profiler.kineto_results.experimental_event_tree())
    for event in events:
        events += event.children
    sizes: dict[int, int] = {}  # by address. An earlier model's tensors may be freed meanwhile.
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if event.name == "[memory]":
            address, size = event.extra_fields.ptr, max(event.extra_fields.alloc_size, 0)
            level, sizes[address] = level + size - sizes.get(address, 0), size
        peak = level if event.name == _START else max(peak, level)
    return peak
