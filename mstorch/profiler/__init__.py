"""MindSpore's `Profiler`, on torch's."""

from .._missing import explain_missing
from .profiling import Profiler

__all__ = ["Profiler"]

explain_missing(__name__)
