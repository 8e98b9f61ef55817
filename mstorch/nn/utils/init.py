"""Delaying the parameters' values."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

__all__ = ["no_init_parameters"]


def no_init_parameters() -> AbstractContextManager[None]:
    """Changes nothing: an initializer always waits for the first use, and draws only a shard."""
    return nullcontext()
