"""Refusing a bad option."""

from .._runtime.base import user_line


def require(owner: object, holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{type(owner).__name__} at {user_line()} needs {what}.")
