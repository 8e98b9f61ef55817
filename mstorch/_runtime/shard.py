"""The engine's side of a tensor: this rank's shard, tagged with the layout of the whole.

Everything in the engine runs with dispatch off, where a tensor is just its shard.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any, ClassVar

import numpy as np
import torch

from .._sharding.layout import Layout, Shape
from .rank import Rank

raw_shape = torch.Tensor.shape.__get__  # type: ignore[attr-defined]
raw_data: Any = torch.Tensor.data
raw_grad: Any = torch.Tensor.grad


class Pending(ABC):
    """A step that a tensor still owes; its first consumer chooses where the result goes."""

    layout: Layout | None = None  # of the tensor as it stands, if it has one

    @abstractmethod
    def settle(self, rank: Rank, tensor: Any, wanted: Layout | None) -> Any:
        """The finished tensor. `wanted` is None for a use that does not place a parameter."""


class Shard(torch.Tensor):
    """Base of mstorch's tensors. One with no layout is this rank's own, or whole on every rank."""

    result_class: ClassVar[type[Shard]]  # what operators return

    _layout: Layout | None = None
    _pending: Pending | None = None
    _is_param = False  # also what torch.nn.Module looks for
    _agreed = False  # whether the ranks have compared it
    _token: int | None = None  # what a lazy initializer drew it from
    _stand_ins: tuple[Any, ...] = ()
    _copy_of: Any = None  # for a view that needed a move: weak reference to the viewed storage
    _follows = False  # made like a parameter that was not yet cut
    _unused = False  # zeros that stand for the gradient of something that was not used
    _is_state = False  # an optimizer's
    _on_host = False  # a counter that stays on the CPU


def layout_of(tensor: torch.Tensor) -> Layout | None:
    return tensor._layout if isinstance(tensor, Shard) else None


def held_layout(rank: Rank, tensor: torch.Tensor) -> Layout:
    """The layout that planning sees: a pending sum counts as summed, and no layout as whole."""
    if isinstance(tensor, Shard):
        if tensor._layout is not None and (
            tensor._layout.axes or tensor._layout.world == rank.world
        ):
            return tensor._layout
        if tensor._pending is not None and tensor._pending.layout is not None:
            return tensor._pending.layout.summed
    return Layout.whole(tuple(raw_shape(tensor)), rank.world)


def whole_shape(tensor: torch.Tensor) -> Shape:
    if isinstance(tensor, Shard):
        layout = tensor._layout if tensor._pending is None else tensor._pending.layout
        if layout is not None:
            return layout.shape
    return tuple(raw_shape(tensor))


def is_cut(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Shard) and tensor._layout is not None and bool(tensor._layout.axes)


def tag(fresh: Any, layout: Layout | None) -> Any:
    """Turn a tensor that nobody else holds into ours. It keeps its place in the autograd graph."""
    fresh.__class__ = Shard.result_class
    fresh._layout = layout
    return fresh


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the same data and gradient."""
    return tensor if type(tensor) is torch.Tensor else alias(tensor)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """A new plain tensor with the same data and gradient, which is ours to tag."""
    if tensor.is_sparse:
        return torch.clone(tensor) if tensor.requires_grad else torch.detach(tensor)
    return tensor.as_subclass(torch.Tensor)


def home(rank: Rank, tensor: torch.Tensor) -> torch.device:
    """Where a tensor belongs: on the rank's GPU if it has one, and otherwise where it is."""
    stays = rank.device.type == "cpu" or tensor.is_meta or getattr(tensor, "_on_host", False)
    return tensor.device if stays else rank.device


def lasting(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor that will be kept. NumPy asks Linux for huge pages, and torch does not."""
    size = prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 2**22:
        return torch.empty(shape, dtype=dtype, device=device)
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return torch.from_numpy(room[start : start + size]).view(dtype).view(shape).detach()


def replace_data(tensor: Any, data: torch.Tensor, layout: Layout | None) -> None:
    """Give a leaf other data, of any shape, and keep its identity and hooks."""
    if tensor.requires_grad:
        # Autograd keeps the old accumulator, with the old shape, unless the type changes.
        other = torch.float64 if tensor.dtype == torch.float32 else torch.float32
        raw_data.__set__(tensor, data.new_empty(0, dtype=other))
    raw_data.__set__(tensor, data)
    if isinstance(tensor, Shard):
        tensor._layout, tensor._pending = layout, None
