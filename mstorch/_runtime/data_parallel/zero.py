"""Optimizer sharding: a parameter is stored, and updated, in a finer layout than it is used in.

In the global view the parameter keeps that layout, and each use gathers it. In the local view it
stays replicated: the optimizer updates a view of this rank's shard, which is gathered at once.
"""

from collections.abc import Sequence
from math import gcd, prod

import torch
from torch import Tensor

from ..._sharding.layout import Axes, Axis, Layout, count_of, merged
from ..comm import MIRROR
from ..redistribute import redistribution
from ..state import LOCAL_VIEW_MODES, Rank
from ..tensor import held_layout, layout_of, tag
from .prefetch import UnshardRequest, UnshardSchedule, start_bucket

_WORTH_UNEVEN_SHARDS = 2**16  # bytes of a block


def stored_layout(rank: Rank, parameter: Tensor, used: Layout) -> Layout:
    """Where a parameter is kept between uses, and so where its optimizer state is."""
    if not rank.config.shards_optimizer or used.in_use or not used.shape:
        return used
    size = prod(used.shape) * parameter.element_size()
    if not (parameter.requires_grad and getattr(parameter, "parallel_optimizer", True)):
        return used
    if size < rank.config.zero_least_bytes:
        return used
    axes = nearest(used.copy_axes, rank.config.zero_group_size)
    block = [-(-length // count) for length, count in zip(used.shape, used.counts)]
    if block[0] % count_of(axes) == 0:
        return used.spread_over(axes)
    if size // count_of(used.axes) < _WORTH_UNEVEN_SHARDS:  # MindSpore never shards such a one.
        return used
    return used.spread_over(axes, max(range(len(block)), key=block.__getitem__))


def nearest(axes: Axes, count: int) -> Axes:
    """The axes that span `count` consecutive ones of the copies; all, if that does not divide."""
    if count < 1 or count_of(axes) % count:
        return axes
    chosen: Axes = ()
    for stride, size in reversed(axes):
        part = gcd(size, count)
        chosen, count = (Axis(stride, part), *chosen), count // part
    return merged(chosen)


def own_shards(rank: Rank, weights: list[Tensor], gradients: Sequence[object]) -> list[Tensor]:
    """What the optimizer updates. A sparse update of a table costs less than sending it."""
    if rank.config.mode not in LOCAL_VIEW_MODES or not rank.config.shards_optimizer:
        return weights
    shards = list(weights)
    for i, (weight, grad) in enumerate(zip(weights, gradients)):
        replica = not (layout_of(weight) or getattr(weight, "layerwise_parallel", False))
        if replica and isinstance(grad, Tensor) and not grad.is_sparse:
            layout = stored_layout(rank, weight, held_layout(rank, weight))
            if layout.axes:
                shards[i] = tag(torch.detach(weight)[layout.box(rank.index)], layout)
    return shards


def gather_updates(rank: Rank, weights: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
    """Complete each weight with the shards that the other ranks have updated."""
    if shards is weights:
        return
    schedule, places = UnshardSchedule(rank.config), {}
    for weight, shard in zip(weights, shards):
        if shard is not weight and (layout := layout_of(shard)) and layout.in_use:
            plan = redistribution(rank, layout, layout.in_use)
            places[id(shard)] = torch.detach(weight)
            plan.prepare(False, MIRROR)
            schedule.add(UnshardRequest(shard, shard, plan))
    waits = [start_bucket(b, into=[places[id(r.weight)] for r in b]) for b in schedule.buckets]
    for wait in waits:
        wait()
