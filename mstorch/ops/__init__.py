"""Operators: primitives, which take strategies, their functional forms, and gradient functions."""

from . import composite, functional, operations, primitive
from .composite import GradOperation, clip_by_global_norm, clip_by_value
from .functional import *  # noqa: F403
from .operations import *  # noqa: F403
from .primitive import Primitive

__all__ = [
    "GradOperation",
    "Primitive",
    "clip_by_global_norm",
    "clip_by_value",
    "composite",
    "functional",
    "operations",
    "primitive",
]
__all__ += functional.__all__
__all__ += operations.__all__
