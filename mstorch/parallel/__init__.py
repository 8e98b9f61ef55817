"""Layouts, and wrappers that make a network parallel."""

from typing import Any

from .._missing import explain_missing
from . import auto_parallel, nn
from ._modules import parallelize
from ._state import full_state_dict
from .algo_parameter_config import (
    get_algo_parameters,
    get_cost_model_context,
    reset_algo_parameters,
    reset_cost_model_context,
    set_algo_parameters,
    set_cost_model_context,
)
from .auto_parallel import AutoParallel
from .shard import Layout, reshard, shard

__all__ = [
    "AutoParallel",
    "Layout",
    "auto_parallel",
    "full_state_dict",
    "get_algo_parameters",
    "get_cost_model_context",
    "nn",
    "parallelize",
    "reset_algo_parameters",
    "reset_cost_model_context",
    "reshard",
    "set_algo_parameters",
    "set_cost_model_context",
    "shard",
]


def _checkpoint_tool(name: str) -> Any:
    """MindSpore 2 also offers these here."""
    from ..train import serialization

    return getattr(serialization, name) if name in serialization.__all__ else None


explain_missing(__name__, _checkpoint_tool)
