"""Checks that the functions for checkpoint files share."""

from __future__ import annotations

from typing import Any

from .._runtime.base import user_line
from ..checkpoint._files import FORMATS


def check_types(function: str, **arguments: tuple[Any, Any]) -> None:
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind):
            raise TypeError(f"{function} at {user_line()} cannot take {value!r:.80} as {name}.")


def check_format(function: str, format: str) -> None:
    if format not in FORMATS:
        raise ValueError(
            f"{function} at {user_line()} takes the format 'ckpt' or 'safetensors', not {format!r}."
        )


def check_async_save(async_save: object) -> None:
    if async_save not in (False, True, "process", "thread"):
        raise ValueError(f"async_save at {user_line()} is a bool, 'process' or 'thread'.")
