"""A private module of MindSpore's that real programs import."""

from ._progress import TimeMonitor as TimeMonitor
