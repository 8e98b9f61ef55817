"""What stands for an argument in a cache key.

A constant counts with its type and its value, so `False` is not `0` and `(2.0,)` is not `(2,)`.
The value of a float is left out only where the plan is declared not to depend on it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..._sharding.layout import Shape
from ..base import SCALARS, Function
from ..base.torch_private import in_transform
from ..state import Rank
from ..tensor import ShardedTensor
from .pending import PartialSum
from .rule import REWRITES, RULES

GeometryKey = tuple[Shape, bool, bool] | None

# In a key, a tensor that must first be prepared. A list cannot be hashed, so the key is refused.
_UNPREPARED: list[object] = []


def argument_key(value: object, func: Function, rank: Rank | None = None) -> object:
    """Without a `rank`, all tensors are alike."""
    kind = type(value)
    if kind in SCALARS:
        return kind, value
    if isinstance(value, slice):
        return kind, *_keys((value.start, value.stop, value.step), func, rank)
    if isinstance(value, (tuple, list)):
        return kind, *_keys(value, func, rank)
    if isinstance(value, dict):
        return kind, *value, *_keys(value.values(), func, rank)
    if isinstance(value, float):
        return (float, value) if _reads_floats(func) else float
    if isinstance(value, Tensor):
        return tensor_key(rank, value) if rank else Tensor
    return kind, value


def _keys(items: Iterable[object], func: Function, rank: Rank | None) -> list[object]:
    keys: list[object] = []
    for item in items:
        if (kind := type(item)) in SCALARS:
            keys += kind, item
        else:
            keys.append(argument_key(item, func, rank))
    return keys


def _reads_floats(func: Function) -> bool:
    if rule := RULES.get(func):
        return not (rule.ignores_floats or isinstance(rule.signature, str))
    return func in REWRITES and REWRITES[func].steady


def geometry_key(tensor: Tensor) -> GeometryKey:
    """The size of an offset stays out, or every row of a matrix would need plans of its own."""
    where = getattr(tensor, "_geometry", None)
    return where and (where.strides, where.offset > 0, where.is_copy)


def tensor_key(rank: Rank, tensor: Tensor) -> object:
    """For the dispatch cache: all that decides how a call treats a tensor."""
    if not isinstance(tensor, ShardedTensor):
        if type(tensor) not in (Tensor, torch.nn.Parameter) or in_transform():
            return _UNPREPARED
    elif pending := tensor._pending:
        return (PartialSum, pending.layout) if type(pending) is PartialSum else _UNPREPARED
    elif tensor._layout:
        return (tensor._layout, geometry_key(tensor)) if tensor._geometry else tensor._layout
    if not rank.config.global_view:
        return Tensor
    return _UNPREPARED if getattr(tensor, "_is_param", False) else (tensor.shape, rank.step is None)
