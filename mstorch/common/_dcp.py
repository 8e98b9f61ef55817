"""The methods by which torch.distributed.checkpoint saves and loads a tensor shard by shard.

Without them it takes any tensor but a DTensor for replicated, and keeps one rank's shard of it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .._runtime.state import current

if TYPE_CHECKING:
    from torch.distributed.checkpoint import ChunkStorageMetadata, WriteItem

    from ._global import GlobalTensor


def chunks(self: GlobalTensor) -> list[ChunkStorageMetadata]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    box = self.sharding.box(current().index)
    starts, sizes = [span.start for span in box], [span.stop - span.start for span in box]
    return [ChunkStorageMetadata(torch.Size(starts), torch.Size(sizes))]


def write_items(self: GlobalTensor, name: str, _: object) -> list[WriteItem]:
    from torch.distributed.checkpoint import metadata, planner

    (chunk,), kind = chunks(self), planner.WriteItemType.SHARD
    properties = metadata.TensorProperties(self.dtype)
    data = planner.TensorWriteData(chunk, properties, torch.Size(self.shape))
    return [planner.WriteItem(metadata.MetadataIndex(name, chunk.offsets), kind, tensor_data=data)]


def shard(self: GlobalTensor, _: object) -> torch.Tensor:
    with torch.no_grad():
        return self.to_local()
