"""Handing a global tensor from one sub-mesh to another. Dispatch must be off.

`part` is this rank in its own sub-mesh, and `other` lists the other one's ranks in the mesh of
`rank`, which has both. Between meshes of one size a shard goes to the same position and keeps its
layout; otherwise the tensor arrives replicated. Gradients are sent back in the same way.
"""

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import ParallelError, user_line
from ..comm import Group, Wait, agree
from ..state import Rank
from ..tensor import held_layout, tag
from .plans import redistribution

_WHY = "sends a tensor to another sub-mesh"


def _describe(
    rank: Rank, peer: int, own: tuple[Layout, torch.dtype] | None
) -> tuple[Layout, torch.dtype]:
    pair = min(rank.index, peer), max(rank.index, peer)
    offers = [o for o in agree(rank.transport, "sends or receives", own, pair) if o]
    if len(offers) != 1:
        raise ParallelError(
            f"At {user_line()}, ranks {pair[0]} and {pair[1]} both {'send' if own else 'receive'}. "
            "One must receive while the other sends."
        )
    return offers[0]


def send(rank: Rank, part: Rank, tensor: Tensor, other: Group) -> Wait[object]:
    """Start sending a tensor that has nothing pending. It must not change before the wait."""
    layout, shard = held_layout(part, tensor), torch.detach(tensor)
    if len(other) != part.world:
        shard = redistribution(part, layout, Layout.replicated(layout.shape, part.world))(shard)
        layout = Layout.replicated(layout.shape, len(other))
    waits = []
    for peer in other[part.index :: part.world]:
        _describe(rank, peer, (layout, shard.dtype))
        waits.append(rank.transport.send(shard, peer, rank.cause(_WHY)))
    return lambda: [wait() for wait in waits]


def receive(rank: Rank, part: Rank, other: Group) -> Tensor:
    """The tensor that the other sub-mesh sends, as a leaf."""
    peer = other[part.index % len(other)]
    layout, dtype = _describe(rank, peer, None)
    shard = torch.empty(layout.local_shape(part.index), dtype=dtype, device=rank.device)
    rank.transport.receive(shard, peer, rank.cause(_WHY))()
    return tag(shard, layout)
