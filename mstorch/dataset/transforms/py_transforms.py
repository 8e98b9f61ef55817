"""The path of these transforms in MindSpore 1.x."""

# ruff: noqa: F403, F405

from .transforms import *

__all__ = [
    "Compose",
    "Duplicate",
    "Fill",
    "OneHot",
    "PadEnd",
    "PyTensorOperation",
    "RandomApply",
    "RandomChoice",
    "RandomOrder",
    "Slice",
    "TypeCast",
]
