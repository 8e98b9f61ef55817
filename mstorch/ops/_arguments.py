"""Checks of arguments. `owner` is an operator, a layer or a function's name."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from .._runtime.base import ShapeError, user_line


def at(owner: Any) -> str:
    """How an error begins."""
    return f"{owner if isinstance(owner, str) else type(owner).__name__} at {user_line()}"


def choice(owner: Any, name: str, value: Any, options: Sequence[Any]) -> Any:
    """The option that `value` names, in either case."""
    for option in options:
        if value == option or (isinstance(value, str) and value.lower() == str(option).lower()):
            return option
    raise ValueError(f"{at(owner)}: {name} must be one of {tuple(options)}, not {value!r}.")


def ints(owner: Any, name: str, value: Any, count: int, least: float = 1) -> tuple[int, ...]:
    """`count` ints from as many, or from one."""
    items = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    wanted = "an int" if count == 1 else f"an int or {count} ints"
    if not all(isinstance(item, Integral) and not isinstance(item, bool) for item in items):
        raise TypeError(f"{at(owner)}: {name} must be {wanted}, not {value!r}.")
    if len(items) not in (1, count):
        raise ValueError(f"{at(owner)}: {name} must be {wanted}, not {value!r}.")
    if min(items) < least:
        raise ValueError(f"{at(owner)}: {name} must be at least {least}, not {value!r}.")
    return tuple(map(int, items)) * (count // len(items))


def within(owner: Any, name: str, value: Any, low: float, high: float = float("inf")) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{at(owner)}: {name} must be a number, not {value!r}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{at(owner)}: {name} must lie in [{low}, {high}], not {value!r}.")
    return float(value)


def shape_of(owner: Any, x: Any, *ranks: int) -> tuple[int, ...]:
    """The shape of an input that must have one of these numbers of dimensions."""
    shape = tuple(x.shape)
    if len(shape) not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ShapeError(f"{at(owner)} takes {wanted} dimensions, not shape {shape}.")
    return shape


def listed(value: Any) -> Any:
    """Sizes as Python values, also if they are given as a tensor."""
    return value.tolist() if hasattr(value, "tolist") else value
