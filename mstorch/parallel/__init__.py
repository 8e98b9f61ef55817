"""Layouts, and wrappers that make a network parallel."""

# ruff: noqa: F403, F405

from typing import TYPE_CHECKING, Any

from .._missing import explain_missing
from . import auto_parallel, nn
from ._local_batches import data_shard
from ._local_map import local_map
from ._modules import parallelize
from ._shared_parameters import sync_pipeline_shared_parameters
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

if TYPE_CHECKING:
    from ..train.serialization import *

__all__ = [
    "AutoParallel",
    "Layout",
    "async_ckpt_thread_status",
    "auto_parallel",
    "build_searched_strategy",
    "convert_checkpoint_by_rank",
    "convert_checkpoints",
    "data_shard",
    "export",
    "full_state_dict",
    "get_algo_parameters",
    "get_cost_model_context",
    "load_checkpoint",
    "load_distributed_checkpoint",
    "load_param_into_net",
    "local_map",
    "merge_pipeline_strategys",
    "merge_sliced_parameter",
    "nn",
    "parallelize",
    "rank_list_for_convert",
    "rank_list_for_transform",
    "reset_algo_parameters",
    "reset_cost_model_context",
    "reshard",
    "restore_group_info_list",
    "save_checkpoint",
    "set_algo_parameters",
    "set_cost_model_context",
    "shard",
    "sync_pipeline_shared_parameters",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
]


def _checkpoint_tool(name: str) -> Any:
    """MindSpore 2 also offers the checkpoint functions here. They are imported on first use."""
    from ..train import serialization

    return getattr(serialization, name) if name in serialization.__all__ else None


explain_missing(__name__, _checkpoint_tool)
