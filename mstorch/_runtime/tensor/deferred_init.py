"""Tensors that hold no data until a rank knows which shard of them it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..._sharding.layout import Box, Layout, Shape, full_box
from ..base import lasting, lasting_like, no_dispatch
from ..state import Rank
from .sharded import (
    Pending,
    ShardedTensor,
    global_shape,
    home,
    is_offloaded,
    is_unplaced,
    layout_of,
    pending_of,
    raw_grad,
    replace_data,
    tag,
)

# Fills its first argument with one box of the global value: (out, box, global shape, token).
Fill = Callable[[Tensor, Box, Shape, int], object]


def placeholder(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One element that poses as a tensor. Unlike a meta tensor, it can become real in place."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape).detach()


@dataclass(frozen=True)
class DeferredInit(Pending):
    """An initializer that has not run, or a file that has not been read."""

    fill: Fill
    origin: str = ""  # of a stored value: the ranks compare origins as they would compare values

    def draw(self, tensor: ShardedTensor, box: Box, device: torch.device) -> Tensor:
        out = lasting([s.stop - s.start for s in box], tensor.dtype, device)
        if out.numel():
            self.fill(out, box, global_shape(tensor), tensor._state.token or 0)
        return out

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        box = full_box(global_shape(tensor))
        with torch.inference_mode(False), torch.no_grad():
            replace_data(tensor, self.draw(tensor, box, home(rank, tensor)), None)
        return tensor


def deferred_init_of(tensor: object) -> DeferredInit | None:
    return pending if isinstance(pending := pending_of(tensor), DeferredInit) else None


def deferred_tensor(
    rank: Rank, shape: Shape, dtype: torch.dtype, fill: Fill, token: int | None
) -> ShardedTensor:
    tensor = tag(placeholder(shape, dtype, rank.device), None)
    tensor._pending, tensor._state.token = DeferredInit(fill), token
    return tensor


def _read_host(values: Tensor, out: Tensor, box: Box, shape: Shape, token: int) -> None:
    out.copy_(values[box])


def bring_home(rank: Rank, tensor: Tensor, may_shard: bool = False) -> None:
    """Move a parameter or a buffer to the rank's GPU, in place, with its gradient.

    If its first use `may_shard` it, its values wait on the host, so that only a shard will move.
    """
    device, pending = home(rank, tensor), pending_of(tensor)
    if tensor.device == device or (pending and not deferred_init_of(tensor)):
        return
    grad = raw_grad.__get__(tensor) if tensor.is_leaf else None
    with torch.inference_mode(False), torch.no_grad():
        is_plain = tensor.layout is torch.strided and tensor.is_contiguous() and grad is None
        if may_shard and is_unplaced(tensor) and is_plain and not pending:
            pending = DeferredInit(partial(_read_host, torch.detach(tensor)))
        data = placeholder(tensor.shape, tensor.dtype, device) if pending else tensor.to(device)
        geometry = vars(tensor).get("_geometry")
        raw_grad.__set__(tensor, None)
        replace_data(tensor, data, layout_of(tensor))
        raw_grad.__set__(tensor, None if grad is None else grad.to(device))
        if isinstance(tensor, ShardedTensor):
            tensor._pending, tensor._geometry = pending, geometry


def allocate(rank: Rank, tensor: Tensor) -> None:
    """Give a meta tensor room for this rank's shard, not yet filled. It stays the same object."""
    with no_dispatch(), torch.inference_mode(False):
        device = torch.device("cpu") if is_offloaded(tensor) else rank.device
        room = lasting_like(tensor, tensor.shape, device).requires_grad_(tensor.requires_grad)
        room.__class__ = type(tensor)
        vars(room).update(vars(tensor))
        torch.utils.swap_tensors(tensor, room)
