"""Operators: primitives, which take strategies, their functional forms, and gradient functions."""

from typing import TYPE_CHECKING, Any

from .._missing import explain_missing
from . import composite, functional, operations, primitive
from .composite import (
    GradOperation,
    HyperMap,
    Map,
    MultitypeFuncGraph,
    clip_by_global_norm,
    clip_by_value,
)
from .functional import *  # noqa: F403
from .operations import *  # noqa: F403
from .primitive import Primitive, constexpr, prim_attr_register

__all__ = [
    "GradOperation",
    "HyperMap",
    "Map",
    "MultitypeFuncGraph",
    "Primitive",
    "clip_by_global_norm",
    "clip_by_value",
    "composite",
    "constexpr",
    "functional",
    "operations",
    "prim_attr_register",
    "primitive",
]
__all__ += functional.__all__
__all__ += operations.__all__

for _module in (composite, functional, operations):
    explain_missing(_module.__name__)
explain_missing(__name__)

if TYPE_CHECKING:  # It cannot read an `__all__` that `defined_in` computes.

    def __getattr__(name: str) -> Any: ...
