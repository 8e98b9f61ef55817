"""What stands for an argument in a cache key.

A constant counts with its type and its value, so `False` is not `0` and `(2.0,)` is not `(2,)`.
The value of a float is left out only where the plan is declared not to depend on it.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..base import Function
from ..state import Rank
from ..tensor import ShardedTensor
from .pending import PartialSum
from .rule import RULES

# In a key, a tensor that must first be prepared. A list cannot be hashed, so the key is refused.
_UNPREPARED: list[object] = []


def argument_key(value: object, func: Function, of_tensor: Callable[[Tensor], object]) -> object:
    if isinstance(value, Tensor):
        return of_tensor(value)
    if isinstance(value, float):
        rule = RULES.get(func)
        unread = rule is None or rule.ignores_floats or isinstance(rule.signature, str)
        return float if unread else (float, value)
    if isinstance(value, (tuple, list)):
        return type(value), *[argument_key(item, func, of_tensor) for item in value]
    if isinstance(value, dict):
        return dict, *[(name, argument_key(item, func, of_tensor)) for name, item in value.items()]
    if isinstance(value, slice):
        return slice, argument_key((value.start, value.stop, value.step), func, of_tensor)
    return type(value), value


def tensor_key(rank: Rank, tensor: Tensor) -> object:
    """For the dispatch cache: all that decides how a call treats a tensor."""
    global_view = rank.config.global_view
    if isinstance(tensor, ShardedTensor):
        pending = tensor._pending
        if type(pending) is PartialSum:
            return PartialSum, pending.layout
        if tensor._layout and not tensor._copy_of:
            return tensor._layout
        if pending or tensor._copy_of or (tensor._is_param and global_view):
            return _UNPREPARED
    elif type(tensor) not in (Tensor, torch.nn.Parameter):
        return _UNPREPARED
    return (tensor.shape, rank.step is None) if global_view else Tensor
