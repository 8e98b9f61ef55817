"""The strides that a tensor would have on one device. They decide what is a view and what a copy.

A shard's own strides cannot tell: they differ between ranks, and one row of anything is contiguous.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._sharding.layout import Shape
from .sharded import Geometry, ShardedTensor, global_shape, is_sharded


def contiguous_strides(shape: Shape) -> Shape:
    return strides_in_order(shape, range(len(shape)))


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """Without gaps, for dimensions that lie in memory in this order, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def geometry_of(tensor: Tensor) -> Geometry:
    """A sharded tensor is contiguous unless it says otherwise. Any other has true strides."""
    if isinstance(tensor, ShardedTensor) and tensor._geometry:
        return tensor._geometry
    if is_sharded(tensor) or getattr(tensor, "_pending", None) or tensor.layout != torch.strided:
        return Geometry(contiguous_strides(global_shape(tensor)))
    return Geometry(tensor.stride(), int(tensor.storage_offset()))


def notable(shape: Shape, geometry: Geometry) -> Geometry | None:
    """What a sharded tensor must carry: nothing if it is ordinary, so that its calls are quick."""
    return None if geometry == (contiguous_strides(shape), 0, False) else geometry


def is_copy(tensor: object) -> bool:
    """Whether it is a view on one device, but has memory of its own here."""
    return isinstance(tensor, ShardedTensor) and bool(tensor._geometry and tensor._geometry.is_copy)


def base_storage(tensor: Tensor) -> torch.UntypedStorage:
    """The same for tensors that would share memory on one device."""
    return vars(tensor)["_source"].memory if is_copy(tensor) else tensor.untyped_storage()


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many places in memory lie from the first element to the last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides))


def _room(like: Tensor, shape: Shape, geometry: Geometry, device: torch.device) -> Tensor:
    strides, offset, _ = geometry
    room = torch.empty(offset + extent(shape, strides), dtype=like.dtype, device=device)
    return room.as_strided(shape, strides, offset)


def sketch(tensor: Tensor, geometry: Geometry | None = None) -> Tensor:
    """A meta tensor with the shape and strides that one device would have."""
    geometry = geometry or geometry_of(tensor)
    return _room(tensor, global_shape(tensor), geometry, torch.device("meta"))


def restrided(strides: Shape, value: Tensor) -> Tensor:
    """A full value with these strides: itself if it has them, and otherwise a copy."""
    if value.layout != torch.strided or value.stride() == strides:
        return value
    result = _room(value, tuple(value.shape), Geometry(strides), value.device)
    once = tuple(slice(None) if step else slice(1) for step in strides)
    result[once] = value[once]
    return result


def overlaps(shape: Shape, strides: Shape) -> bool:
    """Whether two elements may be one place in memory."""
    reach = 1
    for step, length in sorted((step, n) for step, n in zip(strides, shape) if n > 1):
        if step < reach:
            return 0 not in shape
        reach += (length - 1) * step
    return False


def _order(shape: Shape, strides: Shape) -> list[int]:
    return sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))


def miniature(shape: Shape, strides: Shape) -> Tensor:
    """A tiny real tensor with dimensions in the same order, to ask torch for a result's order."""
    small = tuple(min(max(n, 1), 2) for n in shape)
    order = _order(shape, strides)
    steps = [step and n for step, n in zip(strides, strides_in_order(small, order))]
    return torch.zeros(2 ** len(shape), dtype=torch.int8, device="cpu").as_strided(small, steps)


def dense_like(shape: Shape, model: Tensor) -> Geometry | None:
    """The geometry of a new tensor of `shape` whose dimensions are in the order of `model`'s."""
    order = _order(tuple(model.shape), model.stride())
    return notable(shape, Geometry(strides_in_order(shape, order)))


def preserved(tensor: Tensor) -> Geometry | None:
    """The geometry that a clone would have."""
    shape = global_shape(tensor)
    return dense_like(shape, torch.clone(miniature(shape, geometry_of(tensor).strides)))
