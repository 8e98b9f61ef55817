"""The names that programs take from MindSpore's private module."""

from .._runtime.state import current
from .management import (  # noqa: F401
    HCCL_WORLD_COMM_GROUP,
    MCCL_WORLD_COMM_GROUP,
    NCCL_WORLD_COMM_GROUP,
    GlobalComm,
)


def _is_initialized() -> bool:
    return GlobalComm.INITED or not current().mesh.is_process
