"""A private module of MindSpore's that real programs import."""

from ._progress import LossMonitor as LossMonitor
