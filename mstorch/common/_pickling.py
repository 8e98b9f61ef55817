"""Pickles and deep copies of mstorch's tensors."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .._runtime.base import ParallelError, no_dispatch, user_line
from .._runtime.dispatch import resolve
from .._runtime.state import current, position
from .._runtime.tensor import DeferredInit, Role, is_sharded, placeholder, raw_grad, role_of

_TRANSIENT = ("_copy_of", "_indexed")


def _contents(tensor: Any) -> tuple[torch.Tensor | None, dict[str, Any]]:
    """The shard, or None while its initializer is pending, and the attributes."""
    if not isinstance(tensor._pending, DeferredInit):
        tensor = resolve(current(), tensor)
    attributes = {k: v for k, v in vars(tensor).items() if k not in _TRANSIENT}
    return None if tensor._pending else torch.detach(tensor), attributes


def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
    with no_dispatch():
        shard, attributes = _contents(self)
        data = placeholder(self.shape, self.dtype, self.device) if shard is None else shard.clone()
        result = rebuild(type(self), data, self.requires_grad, {}, None)
        memo[id(self)] = result
        shared = {k: attributes.pop(k) for k in ("_layout", "_pending") if k in attributes}
        vars(result).update(copy.deepcopy(attributes, memo), **shared)
        if self.is_leaf and self.grad is not None:
            raw_grad.__set__(result, torch.clone(self.grad))
        return result


def reduce(self: Any, protocol: Any) -> Any:
    with no_dispatch():
        shard, attributes = _contents(resolve(current(), self))
        assert shard is not None
        if role_of(self) is Role.EXPORTED and not is_sharded(self):
            return shard.__reduce_ex__(protocol)
        sharded = attributes.get("_layout") and attributes["_layout"].axes
        owner = current().index if sharded else None
        return rebuild, (type(self), shard, self.requires_grad, attributes, owner)


def rebuild(
    kind: type, shard: Any, requires_grad: bool, attributes: dict[str, Any], owner: int | None
) -> Any:
    here = position(current())[0]
    if owner is not None and attributes["_layout"].box(owner) != attributes["_layout"].box(here):
        raise ParallelError(
            f"At {user_line()}, rank {here} unpickles the shard of rank {owner}. "
            "Save full_tensor() to pass a value between ranks."
        )
    with no_dispatch():
        result = torch.detach(shard).requires_grad_(requires_grad)
    result.__class__ = kind
    vars(result).update(attributes)
    return result
