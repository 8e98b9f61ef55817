"""Pickles and deep copies of mstorch's tensors."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .._runtime.base import ParallelError, map_tensors, no_dispatch, user_line
from .._runtime.dispatch import inherit, link, resolve
from .._runtime.state import current, position
from .._runtime.tensor import (
    DeferredInit,
    Geometry,
    Role,
    TensorState,
    geometry,
    is_copy,
    is_sharded,
    layout_of,
    placeholder,
    raw_grad,
    role_of,
    tag,
)
from .._sharding.layout import Axis, Cut, Layout

_STATE = TensorState, Role, Geometry
_TORCH_SAVE = 2  # its protocol, and the only one that `torch.load` reads by default


def _contents(tensor: Any) -> tuple[torch.Tensor | None, dict[str, Any]]:
    """The shard, or None while its initializer is pending, and the attributes."""
    if not isinstance(tensor._pending, DeferredInit):
        tensor = resolve(current(), tensor)
    attributes = {k: v for k, v in vars(tensor).items() if k != "_source"}
    if is_copy(tensor):  # Without its base it is no view, but it keeps the order of dimensions.
        attributes["_geometry"] = geometry.preserved(tensor) if is_sharded(tensor) else None
    return None if tensor._pending else torch.detach(tensor), attributes


def shallow_copy(self: Any) -> Any:
    with no_dispatch():
        tensor = resolve(current(), self)
        shard, attributes = _contents(tensor)
        result = rebuild(type(self), shard, self.requires_grad, attributes, None)
        with torch.no_grad():
            inherit(current(), result, tensor, torch.detach)
        return result


def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
    """As in torch, tensors that share memory do so in the copy too, unless they are parameters."""
    with no_dispatch():
        shard, attributes = _contents(self)
        if shard is None:
            data = placeholder(self.shape, self.dtype, self.device)
        else:
            data = shard.clone() if self._is_param else copy.deepcopy(shard, memo)
        result = rebuild(type(self), data, self.requires_grad, {}, None)
        memo[id(self)] = result
        shared = {k: attributes.pop(k) for k in ("_layout", "_pending") if k in attributes}
        vars(result).update(copy.deepcopy(attributes, memo), **shared)
        if self._is_param and is_sharded(self):
            result._geometry = geometry.preserved(self)
        elif shard is not None and not self._is_param:
            _link_like(result, resolve(current(), self), memo)
        if self.is_leaf and self.grad is not None:
            raw_grad.__set__(result, torch.clone(self.grad))
        return result


def _link_like(twin: torch.Tensor, view: Any, memo: dict[int, Any]) -> None:
    """If a view came from other ranks, make its twin the same view of the copy of its base."""
    if not (is_copy(view) and (source := view._source).is_current()):
        return
    base = resolve(current(), source.base)
    new_base = tag(copy.deepcopy(torch.detach(base), memo), layout_of(base))
    new_base._geometry = None if is_copy(base) else getattr(base, "_geometry", None)
    _link_like(new_base, base, memo)
    call = map_tensors(lambda t: new_base if t is source.base else t, (source.args, source.kwargs))
    with torch.no_grad():
        link(current(), twin, new_base, view._geometry, (source.func, *call, source.index))


def reduce(self: Any, protocol: Any) -> Any:
    """`torch.save` writes a replicated result as a plain tensor, which opens without mstorch."""
    with no_dispatch():
        shard, attributes = _contents(resolve(current(), self))
        assert shard is not None
        layout = attributes.get("_layout")
        is_result = layout is not None and not self._is_param and protocol == _TORCH_SAVE
        if (is_result or role_of(self) is Role.EXPORTED) and not (layout and layout.axes):
            return shard.requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        owner = current().index if layout and layout.axes else None
        return rebuild, (type(self), shard, self.requires_grad, attributes, owner)


def _check_owner(layout: Layout, owner: int) -> None:
    here, world = position(current())
    if layout.world != world or layout.box(owner) != layout.box(here):
        raise ParallelError(
            f"At {user_line()}, rank {here} of {world} unpickles the shard of rank {owner} of "
            f"{layout.world}. Save full_tensor() to pass a value between ranks."
        )


def rebuild(
    kind: type, shard: Any, requires_grad: bool, attributes: dict[str, Any], owner: int | None
) -> Any:
    if owner is not None:
        _check_owner(attributes["_layout"], owner)
    with no_dispatch():
        result = torch.detach(shard).requires_grad_(requires_grad)
    result.__class__ = kind
    vars(result).update(attributes)
    return result


def allow_loading(*kinds: type[torch.Tensor]) -> None:
    """Let `torch.load` open these classes with `weights_only`. Rebuilding them only stores data."""
    torch.serialization.add_safe_globals([*kinds, rebuild, Layout, Cut, Axis, *_STATE])
