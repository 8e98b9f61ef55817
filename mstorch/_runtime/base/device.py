"""Types, memory and time on a device."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod

import numpy as np
import torch

from .torch_private import autocast_enabled, has_dispatch_mode, no_python_kernels

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_MOST_PINNED = 2**28  # bytes of one tensor. torch never gives pinned memory back to the system.


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def autocast_type(kind: str) -> torch.dtype | None:
    """To which autocast narrows on a kind of device, if it is on there."""
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """The kinds of device on which autocast is on, each with its type."""
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda")) if autocast_enabled() else ()
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)


@contextmanager
def autocasting(casts: Iterable[tuple[str, torch.dtype]]) -> Iterator[None]:
    """Switch on again what `autocasts` has found, as on another thread or in backward."""
    with ExitStack() as stack:
        for kind, dtype in casts:
            stack.enter_context(torch.autocast(kind, dtype))
        yield


def clock() -> float:
    """The time at which the work that has been queued so far is done."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def upload(x: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`x.to(device, dtype)`. From the host to a GPU, it does not wait for the GPU.

    It goes through pinned memory of its own, so the caller may overwrite `x` at once.
    """
    is_small = x.layout is torch.strided and x.nbytes <= _MOST_PINNED
    if not (x.is_cpu and device.type == "cuda" and is_small):
        return x.to(device, dtype)
    return torch.empty_like(x, dtype=dtype, pin_memory=True).copy_(x).to(device, non_blocking=True)


def constant(
    values: object, device: torch.device, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """`torch.tensor`, which does not wait for a GPU."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=dtype, device=device)
    return upload(torch.tensor(values, dtype=dtype, device="cpu"), device)


def lasting(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor that will be kept. NumPy asks Linux for huge pages, and torch does not."""
    size = prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 2**22 or has_dispatch_mode():  # A tape must see it made.
        return torch.empty(shape, dtype=dtype, device=device)
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return torch.from_numpy(room[start : start + size]).view(dtype).view(shape).detach()


def lasting_like(model: torch.Tensor, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """`lasting`, with the type of `model` and its dimensions in the same order in memory."""
    strides = model.stride()
    if 0 in strides or list(strides) == sorted(strides, reverse=True):
        return lasting(shape, model.dtype, device)
    order = sorted(range(len(strides)), key=lambda dim: (-strides[dim], -model.shape[dim]))
    room = lasting([shape[dim] for dim in order], model.dtype, device)
    return room.permute([order.index(dim) for dim in range(len(order))]).detach()


def as_inference(x: torch.Tensor, wanted: bool = True) -> torch.Tensor:
    """`x`, or the same memory as a tensor that is, or is not, one of inference mode."""
    if x.is_inference() == wanted or x.layout is not torch.strided:
        return x
    # Recorders know a tensor by its memory, and need not see this.
    with torch.inference_mode(wanted), no_python_kernels():
        return x.new_empty(0).set_(x)  # type: ignore[call-overload]


def counting_writes(x: torch.Tensor) -> torch.Tensor:
    """With a version counter, which inference mode's tensors lack."""
    return as_inference(x, False)


def strided_like(value: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """`value`, or else a copy of it, with the strides that torch gives the gradient of `model`."""
    if value.stride() == model.stride() or value.is_sparse:
        return value
    room = torch.empty_like(model, dtype=value.dtype, device=value.device)
    return value if room.stride() == value.stride() else room.copy_(value)
