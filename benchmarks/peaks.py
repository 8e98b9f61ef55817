"""The most memory that tensors hold, as torch's allocator counts it."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from workloads import device


def peak_bytes(work: Callable[[], object]) -> int:
    """`work` must make all its tensors itself."""
    if device().type == "cuda":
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
    events = (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
