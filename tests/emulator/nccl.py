"""Importing this makes the backend "nccl" gloo behind NCCL's restrictions."""

import ctypes
import functools
from typing import NamedTuple

import torch
import torch.distributed as dist

from .device import library

_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_COLLECTIVES = "all_reduce broadcast all_to_all_single all_gather_single reduce_scatter_single"
if not hasattr(dist, "all_gather_single"):  # before torch 2.13
    _COLLECTIVES += " all_gather_into_tensor reduce_scatter_tensor"


class Handed(NamedTuple):
    collective: str
    dtype: torch.dtype
    sent: float  # bytes to other ranks, by the usual algorithms


handed: list[Handed] = []
_open, _backend, _on_nccl = dist.init_process_group, dist.get_backend, []


def _init_process_group(backend=None, *args, device_id=None, **kwargs):
    _on_nccl[:] = [True] * (backend is None or "nccl" in backend)
    if device_id is not None:
        torch.cuda.set_device(device_id)
    return _open("gloo", *args, **kwargs)


def _check(name, x):
    assert x.is_cuda and not x.is_sparse and x.is_contiguous(), f"NCCL refuses this {name}"
    assert x.device.index == library.current_device(), "another rank's GPU"
    assert x.is_complex() or x.is_floating_point() or x.dtype in _TYPES, x.dtype


def _drop_nan(x, op):
    """NCCL's maximum and minimum are C's fmax and fmin."""
    if x.is_floating_point() and op in (dist.ReduceOp.MAX, dist.ReduceOp.MIN):
        library.begin_launch(None)
        x.masked_fill_(x.isnan(), -torch.inf if op == dist.ReduceOp.MAX else torch.inf)
        library.end_launch()


def _sent(name, x, args, group):
    members, own = dist.get_world_size(group), dist.get_rank(group)
    if name == "all_to_all_single" and len(args) > 3:
        return (sum(args[3]) - args[3][own]) * x.itemsize
    if name.startswith("all_gather") or name == "broadcast":
        return x.nbytes * (members - 1) * (name != "broadcast" or args[1] == dist.get_rank())
    return x.nbytes * (members - 1) / members * (2 if name == "all_reduce" else 1)


def _on_host(x):
    """The same memory, which the emulator then does not see."""
    if not x.numel():
        return torch.empty(0, dtype=x.dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * x.nbytes).from_address(x.data_ptr()), dtype=x.dtype)


class _OneWay:
    """Other collectives end before they return here, but a send must not wait for its peer."""

    def __init__(self, collective, received, sent, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            self.tensors, work = (
                (received, sent),
                collective(_on_host(received), _on_host(sent), *args, **kwargs),
            )
        self.wait, self.is_completed = work.wait, work.is_completed


def _strict(name):
    collective = getattr(dist, name)

    @functools.wraps(collective)
    def checked(*args, **kwargs):
        if _on_nccl:
            tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
            with torch._C.DisableTorchFunction():
                for x in tensors:
                    _check(name, x)
                if "reduce" in name and len(args) > len(tensors):
                    _drop_nan(x, args[len(tensors)])
                handed.append(Handed(name, x.dtype, _sent(name, x, args, kwargs.get("group"))))
            is_one_way = name == "all_to_all_single" and not all(x.numel() for x in tensors)
            if is_one_way and kwargs.get("async_op"):
                return _OneWay(collective, *args, **kwargs)
        return collective(*args, **kwargs)

    return checked


torch.cuda.nccl.version = lambda: (2, 0, 0)  # torch.profiler writes it into a trace.
dist.init_process_group = _init_process_group
dist.get_backend = lambda group=None: "nccl" if _on_nccl and not group else _backend(group)
for _name in filter(functools.partial(hasattr, dist), _COLLECTIVES.split()):
    setattr(dist, _name, _strict(_name))
