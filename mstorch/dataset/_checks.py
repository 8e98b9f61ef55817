"""Checks of arguments."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

from .._runtime.base import user_line


class DataError(RuntimeError, ValueError):
    """A file, a row or a column is not what the data set needs."""


def require(caller: Any, holds: Any, what: str) -> None:
    """`caller` is a name, or an object whose class gives it."""
    if not holds:
        name = caller if isinstance(caller, str) else type(caller).__name__
        raise DataError(f"{name} at {user_line()} needs {what}.")


def count(caller: Any, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        caller = caller if isinstance(caller, str) else type(caller).__name__
        raise TypeError(f"{caller} at {user_line()} takes an int as {name}, not {value!r}.")
    require(caller, value >= least, f"{name} to be at least {least}, not {value}")
    return int(value)


def listed(value: Any) -> list[Any]:
    """One name or operation, or several, as a list."""
    return list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]


def pillow(module: str = "Image") -> Any:
    try:
        return import_module(f"PIL.{module}")
    except ImportError as error:
        raise ImportError(f"The line {user_line()} needs Pillow: pip install pillow") from error
