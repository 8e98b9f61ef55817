"""The complete training state, written shard by shard and loaded under any strategy."""

from ._folder import exists
from ._load import Progress, load
from ._preemption import preempted
from ._save import save
from ._stored import CheckpointError

__all__ = ["CheckpointError", "Progress", "exists", "load", "preempted", "save"]
