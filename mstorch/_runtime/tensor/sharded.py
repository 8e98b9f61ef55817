"""The engine's side of a tensor: this rank's shard, tagged with the layout of the global value.

Everything in the engine runs with dispatch off, where a tensor is just its shard.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._sharding.layout import Layout, Shape
from ..base import as_inference
from ..state import ByClass, Rank

# torch's own descriptors, which the surface overrides.
raw_shape = torch.Tensor.shape.__get__  # type: ignore[attr-defined]
raw_data: Any = torch.Tensor.data
raw_grad: Any = torch.Tensor.grad


class Pending(ABC):
    """Work that a tensor still needs. Its first consumer chooses the layout of the result."""

    layout: Layout | None = None  # of the tensor as it stands, if it has one
    result: Tensor | None = None  # once it is resolved
    shows_value = False  # whether the tensor's own data is the global value
    outlives_step = False  # whether it may still be pending when it leaves a root call

    @abstractmethod
    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        """The finished tensor. `wanted` is None for a use that does not place a parameter."""

    def require_gradient(self) -> None:  # noqa: B027
        """Raise if the finished tensor's gradient would miss some uses of this one."""


class Geometry(NamedTuple):
    """Where a tensor's elements would lie in the memory of one device."""

    strides: Shape
    offset: int = 0
    is_copy: bool = False  # it is a view there, but has memory of its own here


class Role(Enum):
    ORDINARY = "a weight, a buffer or an activation"
    OPTIMIZER_STATE = "it takes the layout of its weight"
    HOST_COUNTER = "optimizer state that stays on the CPU"
    LIKE_PARAMETER = "made like a parameter that had no layout yet, and it will follow that one"
    UNUSED_GRADIENT = "zeros that stand for the gradient of something that was not used"
    OFFLOADED = "a weight that stays on the host, and is copied to the GPU for each use"
    EXPORTED = "an entry of a state_dict, which pickles as a plain tensor"

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[str]]:
        return Role, (self.value,)  # Some versions of Python use getattr, which torch.load refuses.


@dataclass
class TensorState:
    """All that the engine knows of a parameter, or another lasting tensor, besides its layout."""

    role: Role = Role.ORDINARY
    agreed: bool = False  # whether the ranks have compared its value
    token: int | None = None  # what its initializer draws, or drew, from
    caches: ByClass = field(default_factory=ByClass)  # a copy starts without them
    bucket_bytes: int | None = None  # of its gathers and sums, if the usual is much for its model

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return TensorState, (self.role, self.agreed, self.token)


class ShardedTensor(Tensor):
    """Base of mstorch's tensors. One with no layout is this rank's own, or is replicated."""

    classes: ClassVar[set[type]] = set()
    result_class: ClassVar[type[ShardedTensor]]  # the subclass that has `result=True`
    _adopt_parameter: ClassVar[Callable[[Tensor, str], None]]  # makes torch's own one of ours

    name: str | None  # a parameter's
    _layout: Layout | None = None
    _pending: Pending | None = None
    _geometry: Geometry | None = None  # None if it is contiguous, or if its own strides are true
    _lineage = 0
    _is_param = False  # also what torch.nn.Module looks for

    def __init_subclass__(cls, result: bool = False) -> None:
        ShardedTensor.classes.add(cls)
        if result:
            ShardedTensor.result_class = cls

    @cached_property
    def _state(self) -> TensorState:
        return TensorState()


def layout_of(tensor: object) -> Layout | None:
    return tensor._layout if isinstance(tensor, ShardedTensor) else None


def pending_of(tensor: object) -> Pending | None:
    return tensor._pending if isinstance(tensor, ShardedTensor) else None


def role_of(tensor: Tensor) -> Role:
    return vars(tensor).get("_state", TensorState).role


def is_optimizer_state(tensor: Tensor) -> bool:
    return role_of(tensor) in (Role.OPTIMIZER_STATE, Role.HOST_COUNTER)


def is_offloaded(tensor: Tensor) -> bool:
    return role_of(tensor) is Role.OFFLOADED


def bucket_bytes_of(tensor: Tensor) -> int | None:
    return vars(tensor).get("_state", TensorState).bucket_bytes


def held_layout(rank: Rank, tensor: Tensor) -> Layout:
    """The layout that planning sees: a pending sum counts as summed, and none as replicated."""
    if isinstance(tensor, ShardedTensor):
        layout, pending = tensor._layout, tensor._pending
        if layout is not None and (layout.axes or layout.world == rank.world):
            return layout
        if pending is not None and pending.layout is not None:
            return pending.layout.summed
    return Layout.replicated(tuple(raw_shape(tensor)), rank.world)


def global_shape(tensor: Tensor) -> Shape:
    if isinstance(tensor, ShardedTensor):
        layout = tensor._layout if tensor._pending is None else tensor._pending.layout
        if layout is not None:
            return layout.shape
    return tuple(raw_shape(tensor))


def is_global(tensor: object) -> bool:
    """Whether a tensor is known to be one value for the mesh, sharded or not."""
    return isinstance(tensor, ShardedTensor) and bool(
        tensor._layout or (tensor._pending and tensor._pending.layout)
    )


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, ShardedTensor) and bool(tensor._layout and tensor._layout.axes)


def is_unplaced(tensor: object) -> bool:
    """Whether it is a parameter that no use has given a layout yet."""
    return isinstance(tensor, ShardedTensor) and tensor._is_param and tensor._layout is None


def tag(fresh: Any, layout: Layout | None) -> Any:
    """Give a tensor that nobody else holds the `result_class`. It keeps its place in the graph."""
    fresh.__class__ = ShardedTensor.result_class
    fresh._layout = layout
    return fresh


def bare(tensor: Tensor) -> Tensor:
    """A plain tensor with the same data and gradient."""
    return tensor if type(tensor) is Tensor else alias(tensor)


def alias(tensor: Tensor) -> Tensor:
    """A new plain tensor with the same data and gradient, which is ours to tag."""
    if tensor.layout is not torch.strided:
        return torch.clone(tensor) if tensor.requires_grad else torch.detach(tensor)
    return Tensor.as_subclass(tensor, Tensor)


def home(rank: Rank, tensor: Tensor) -> torch.device:
    """Where a tensor belongs: on the rank's GPU if it has one, and otherwise where it is."""
    if rank.device.type == "cpu" or tensor.is_meta or role_of(tensor) is Role.HOST_COUNTER:
        return tensor.device
    return torch.device("cpu") if is_offloaded(tensor) else rank.device


def replace_data(tensor: Tensor, data: Tensor, layout: Layout | None) -> None:
    """Give a leaf other data, of any shape, and keep its identity and hooks."""
    if tensor.is_inference():  # It would pass for an ordinary one, and have no version counter.
        data = as_inference(data)
    elif tensor.requires_grad:
        # Autograd keeps the old accumulator, with the old shape, unless the type changes.
        other = torch.float64 if tensor.dtype == torch.float32 else torch.float32
        raw_data.__set__(tensor, data.new_empty(0, dtype=other))
    raw_data.__set__(tensor, data)
    if isinstance(tensor, ShardedTensor):
        tensor._layout, tensor._pending, tensor._geometry = layout, None, None
