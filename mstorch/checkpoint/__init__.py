"""The whole training state, written shard by shard and loaded under any strategy."""

from ._stored import CheckpointError

__all__ = ["CheckpointError"]
