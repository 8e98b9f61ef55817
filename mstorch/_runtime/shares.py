"""Optimizer sharding where every rank has whole weights: each updates its share, and sends it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .buckets import bucket_bytes
from .fetcher import Need, Order
from .moves import move_between
from .rank import PER_RANK_MODES, Rank
from .shard import held_layout, layout_of, tag
from .storage import stored_layout
from .together import start_gathers


def own_shares(rank: Rank, weights: list[Any], gradients: Sequence[Any]) -> list[Any]:
    """The weights, or a view of this rank's share of each that is worth cutting.

    A table with a sparse gradient stays whole, since sending it would cost more than its update.
    """
    if rank.mode not in PER_RANK_MODES or not rank.options.get("enable_parallel_optimizer"):
        return weights
    dense = [isinstance(grad, torch.Tensor) and not grad.is_sparse for grad in gradients]
    return [_share(rank, weight) if cut else weight for weight, cut in zip(weights, dense)]


def _share(rank: Rank, weight: Any) -> Any:
    if layout_of(weight) or getattr(weight, "layerwise_parallel", False):
        return weight
    layout = stored_layout(rank, weight, held_layout(rank, weight))
    if not layout.axes:
        return weight
    return tag(torch.detach(weight)[layout.box(rank.index)], layout)


def send_shares(rank: Rank, weights: Sequence[Any], shares: Sequence[Any]) -> None:
    """Complete each weight with the other ranks' shares."""
    if shares is weights:
        return
    order = Order(bucket_bytes(rank, "allgather"))
    for weight, share in zip(weights, shares):
        if share is not weight:
            move = move_between(rank, share._layout, share._layout.in_use)
            move.prepare_buckets(False)
            order.add(Need(weight, move, weight.dtype, (), None))
    waits = []
    for bucket in order.buckets:
        wholes = [torch.detach(need.weight) for need in bucket]
        own = [whole[need.move.source.box(rank.index)] for whole, need in zip(wholes, bucket)]
        waits.append(start_gathers(rank.transport, [need.step for need in bucket], own, wholes))
    for wait in waits:
        wait()
