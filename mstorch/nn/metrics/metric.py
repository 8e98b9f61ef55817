"""MindSpore 1.x's path to the base class of metrics."""

from ._base import Metric, rearrange_inputs

__all__ = ["Metric", "rearrange_inputs"]
