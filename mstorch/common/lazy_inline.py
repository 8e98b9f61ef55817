"""MindSpore's directive to compile a repeated cell once. Nothing is compiled here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

__all__ = ["lazy_inline"]

F = TypeVar("F", bound=Callable[..., Any])


@overload
def lazy_inline(fn: F, attrs: Any = None, policy: Any = None) -> F: ...
@overload
def lazy_inline(fn: None = None, attrs: Any = None, policy: Any = None) -> Callable[[F], F]: ...
def lazy_inline(fn: Any = None, attrs: Any = None, policy: Any = None) -> Any:
    """A decorator, with or without arguments, that leaves the function unchanged."""
    return (lambda function: function) if fn is None else fn
