"""MindSpore keeps primitives because they are slow to make. These are not."""

from typing import TypeVar

T = TypeVar("T")


def _get_cache_prim(cls: T) -> T:
    return cls
