"""Types, memory and time on a device."""

import time
from collections.abc import Sequence
from math import prod

import numpy as np
import torch


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def clock() -> float:
    """The time at which the work that has been queued so far is done."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def lasting(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor that will be kept. NumPy asks Linux for huge pages, and torch does not."""
    size = prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 2**22:
        return torch.empty(shape, dtype=dtype, device=device)
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return torch.from_numpy(room[start : start + size]).view(dtype).view(shape).detach()
