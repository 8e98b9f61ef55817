"""Finding and replacing the tensors in nested arguments and results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# An operator or a network, and its arguments: they are the user's, and may be anything.
Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Inputs = tuple[Args, Kwargs]
Map = Callable[[Tensor], Tensor]

# Asking whether these are tensors would be slow, since torch's class has a metaclass.
SCALARS = {bool, int, str, range, type(None), type(...), torch.dtype}
_CONTAINERS = tuple, list, dict


def tensors_in(value: object) -> list[Tensor]:
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, Tensor) else []
    found: list[Tensor] = []
    for item in value.values() if isinstance(value, dict) else value:
        if type(item) in _CONTAINERS:
            found += item and tensors_in(item)
        elif type(item) not in SCALARS:
            found += [item] if isinstance(item, Tensor) else tensors_in(item)
    return found


def map_tensors(fn: Callable[[Tensor], object], value: Any) -> Any:
    """Apply `fn` to each tensor. A container in which nothing changes is returned itself."""
    if not (isinstance(value, _CONTAINERS) and value):
        return fn(value) if isinstance(value, Tensor) else value
    before = value.values() if isinstance(value, dict) else value
    items = [map_tensors(fn, item) for item in before]
    if all(map(is_, items, before)):
        return value
    if isinstance(value, dict):
        result = value.copy()
        for key, item in zip(value, items):  # Hugging Face's outputs refuse `update`.
            result[key] = item
        return result
    kind = type(value)
    if hasattr(kind, "_fields"):
        return kind(*items)
    # torch's named results take a sequence; other subclasses of tuple check their items.
    return kind(items) if kind is list or hasattr(kind, "n_fields") else tuple(items)


def map_distinct(fn: Callable[[Tensor], object], value: T) -> T:
    """Like `map_tensors`, but a tensor that occurs twice gets one replacement."""
    distinct = {id(t): t for t in tensors_in(value)}
    replacements = {key: fn(t) for key, t in distinct.items()}
    return map_tensors(lambda t: replacements[id(t)], value)


def with_tensors(value: T, replacements: Iterable[object]) -> T:
    """`value` with its tensors replaced, in the order of `tensors_in`."""
    supply = iter(replacements)
    return map_tensors(lambda _: next(supply), value)
