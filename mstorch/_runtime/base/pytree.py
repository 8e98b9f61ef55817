"""Finding and replacing the tensors in nested arguments and results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")

# An operator or a network, and its arguments: they are the user's, and may be anything.
Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, (tuple, list, dict)):
        return []
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list, dict)):
            found += tensors_in(item)
    return found


def map_tensors(fn: Callable[[Tensor], object], value: Any) -> Any:
    """Apply `fn` to each tensor. A container in which nothing changes is returned itself."""
    if isinstance(value, Tensor):
        return fn(value)
    if not isinstance(value, (tuple, list, dict)):
        return value
    before = value.values() if isinstance(value, dict) else value
    items = [map_tensors(fn, item) for item in before]
    if all(new is old for new, old in zip(items, before)):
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
