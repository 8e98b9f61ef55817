"""Layouts, and wrappers that make a network parallel."""

from .._missing import explain_missing
from . import auto_parallel, nn
from ._modules import parallelize
from ._state import full_state_dict
from .auto_parallel import AutoParallel
from .shard import Layout, reshard, shard

__all__ = [
    "AutoParallel",
    "Layout",
    "auto_parallel",
    "full_state_dict",
    "nn",
    "parallelize",
    "reshard",
    "shard",
]

explain_missing(__name__)
