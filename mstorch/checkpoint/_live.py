"""Copying between stored tensors and those of a running net. Dispatch must be off."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .._runtime.base import no_dispatch, user_line
from .._runtime.dispatch import after_write, before_write, resolve
from .._runtime.redistribute import redistribution
from .._runtime.state import Rank, position
from .._runtime.tensor import (
    DeferredInit,
    ShardedTensor,
    alias,
    allocate,
    deferred_tensor,
    held_layout,
    home,
    is_optimizer_state,
    is_sharded,
    replace_data,
)
from .._runtime.tensor.dtensor import adopt, open_groups
from .._sharding.layout import Layout, full_box
from ._stored import CheckpointError, Slice, StoredTensor

_WORTH_DEFERRING = 2**20  # bytes


def is_lazy(tensor: Any) -> bool:
    return isinstance(getattr(tensor, "_pending", None), DeferredInit)


def is_sliced(rank: Rank, value: object) -> bool:
    """Whether it is a tensor of which this rank holds only a shard."""
    with no_dispatch():
        return isinstance(value, torch.Tensor) and bool(held_layout(rank, adopt(rank, value)).axes)


def held_by(rank: Rank, tensor: Any) -> StoredTensor:
    """This rank's shard, with no copy. A lazy tensor is drawn as it is read, and stays lazy."""
    if is_lazy(tensor):
        twin, device = copy.deepcopy(tensor), home(rank, tensor)
        draw, origin = twin._pending.draw, twin._pending.origin or f"token {twin._state.token}"
        return StoredTensor(
            twin.dtype, tuple(twin.shape), lambda b: draw(twin, b, device), None, origin
        )
    tensor = resolve(rank, adopt(rank, tensor))
    if tensor.is_meta:
        raise CheckpointError(f"A tensor at {user_line()} is on the meta device, and has no data.")
    data = alias(torch.detach(tensor)).to_dense()
    slice_of = Slice(tensor._layout, rank.index) if is_sharded(tensor) else None
    return StoredTensor(data.dtype, tuple(data.shape), data.__getitem__, slice_of)


def global_shape_of(stored: StoredTensor) -> tuple[int, ...]:
    return stored.slice_of.layout.shape if stored.slice_of else stored.shape


def redistributed(rank: Rank, shard: StoredTensor, layout: Layout) -> torch.Tensor:
    """This rank's shard after redistributing to `layout`. All ranks must call this."""
    assert shard.slice_of is not None
    data = torch.empty(shard.shape, dtype=shard.dtype, device=rank.device)
    shard.read_into(data, full_box(shard.shape))
    return redistribution(rank, shard.slice_of.layout, layout)(data)


def new_tensor(rank: Rank, stored: StoredTensor, dtype: torch.dtype | None = None) -> Any:
    """An mstorch tensor with a file's value."""
    tensor = deferred_tensor(rank, stored.shape, dtype or stored.dtype, stored.read_into, None)
    assign(rank, tensor, stored, True)
    return tensor


def _with_room(rank: Rank, tensor: Any) -> Any:
    if tensor.is_meta:
        allocate(rank, tensor)
    return adopt(rank, tensor)


def assign(rank: Rank, tensor: Any, value: StoredTensor, durable: bool) -> None:
    """Give a tensor a global value, and read only this rank's shard of it.

    A large lazy tensor has no layout yet, so a `durable` value is read at its first use.
    """
    tensor = _with_room(rank, tensor)
    with torch.inference_mode(False), torch.no_grad():
        if is_lazy(tensor):
            tensor._pending = DeferredInit(value.read_into, value.origin)
            if not durable or value.nbytes < _WORTH_DEFERRING or position(rank)[1] == 1:
                resolve(rank, tensor)
            return
        before_write(rank, [tensor])
        value.read_into(alias(torch.detach(tensor)), held_layout(rank, tensor).box(rank.index))
        after_write(rank, [tensor])


def assign_shard(rank: Rank, tensor: Any, shard: StoredTensor) -> None:
    """Give a tensor a sharded value. A parameter without a layout takes the value's."""
    assert shard.slice_of is not None
    tensor, layout = _with_room(rank, tensor), shard.slice_of.layout
    with torch.inference_mode(False), torch.no_grad():
        free = isinstance(tensor, ShardedTensor) and tensor._is_param and tensor._layout is None
        if free and (rank.config.global_view or is_optimizer_state(tensor)):
            replace_data(tensor, redistributed(rank, shard, layout).to(tensor.dtype), layout)
            tensor._state.agreed = True
            open_groups(rank, layout)
            return
        data = redistributed(rank, shard, held_layout(rank, tensor))
        before_write(rank, [resolve(rank, tensor)])
        torch.detach(tensor).copy_(data)
        after_write(rank, [tensor])
