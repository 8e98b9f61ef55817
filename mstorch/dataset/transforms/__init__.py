"""Transforms for any column."""

# ruff: noqa: F403, F405

from ..._missing import explain_missing
from . import c_transforms, py_transforms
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
    "c_transforms",
    "py_transforms",
]


explain_missing(__name__)
