"""Deferred initialization of parameters."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

__all__ = ["no_init_parameters"]


def no_init_parameters() -> AbstractContextManager[None]:
    """A context without effect: initializers always wait for the first use, and fill one shard."""
    return nullcontext()
