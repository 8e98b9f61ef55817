"""The path of `runtime` up to MindSpore 2.4."""

from ._missing import explain_missing
from .runtime import empty_cache, max_memory_allocated, memory_allocated, synchronize

__all__ = ["empty_cache", "max_memory_allocated", "memory_allocated", "synchronize"]

explain_missing(__name__)
