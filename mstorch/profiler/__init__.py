"""MindSpore's `Profiler`, on torch's."""

from .._missing import explain_missing
from .profiling import Profiler, ProfilerLevel

__all__ = ["Profiler", "ProfilerLevel"]

explain_missing(__name__)
