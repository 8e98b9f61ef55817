"""Starting communication, and asking about ranks and groups."""

# ruff: noqa: F403, F405

from . import management as management
from .management import *

__all__ = [
    "HCCL_WORLD_COMM_GROUP",
    "MCCL_WORLD_COMM_GROUP",
    "NCCL_WORLD_COMM_GROUP",
    "GlobalComm",
    "create_group",
    "destroy_group",
    "get_group_size",
    "get_local_rank",
    "get_rank",
    "init",
    "release",
]
