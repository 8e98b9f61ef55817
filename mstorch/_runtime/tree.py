"""Finding and replacing the tensors in nested arguments and results."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (tuple, list)):
        return []
    found = []
    for item in value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list, dict)):
            found += tensors_in(item)
    return found


def map_tensors(fn: Callable[[Any], Any], value: Any) -> Any:
    """Apply `fn` to each tensor. A container in which nothing changes is returned itself."""
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(fn, item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        kind: Any = type(value)
        if hasattr(kind, "_fields"):
            return kind(*items)
        # torch's named results take a sequence; other subclasses of tuple check their items.
        return kind(items) if kind is list or hasattr(kind, "n_fields") else tuple(items)
    if isinstance(value, dict):
        values = list(value.values())
        items = map_tensors(fn, values)
        if items is values:
            return value
        result = value.copy()
        for key, item in zip(value, items):
            result[key] = item
        return result
    return value


def map_distinct(fn: Callable[[Any], Any], value: Any) -> Any:
    """Like `map_tensors`, but a tensor that occurs twice gets one replacement."""
    replacements = {id(t): t for t in tensors_in(value)}
    replacements = {key: fn(t) for key, t in replacements.items()}
    return map_tensors(lambda t: replacements[id(t)], value)


def with_tensors(value: Any, replacements: Iterable[Any]) -> Any:
    """`value` with its tensors replaced, in the order of `tensors_in`."""
    supply = iter(replacements)
    return map_tensors(lambda _: next(supply), value)
