"""How a Module's weights are divided among the ranks that would hold copies of them."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch
from torch import nn

from .._runtime.data_parallel import BUCKET_BYTES, nearest, shard_bytes
from .._runtime.state import Config
from .._sharding.layout import Axes, Layout, count_of, independent, split_off
from ._styles import LISTS

_LEAST_BUCKET_BYTES = 2**18


class WeightSharding(NamedTuple):
    size: int  # among how many of its copies a weight is divided, or -1 for all
    least_bytes: int

    @staticmethod
    def wanted(fsdp_size: int, config: Config) -> WeightSharding | None:
        """By `parallelize`'s keyword, or else by the context's optimizer sharding."""
        if fsdp_size != 1:
            return WeightSharding(fsdp_size, 0)
        if config.shards_optimizer:
            return WeightSharding(config.zero_group_size, config.zero_least_bytes)
        return None

    def stored(self, weight: torch.Tensor, used: Layout, replicas: Axes, by_column: bool) -> Layout:
        """A table that is stored `by_column` is read where it lies, and its rows are exchanged."""
        if not used.shape or prod(used.shape) * weight.element_size() < self.least_bytes:
            return used
        if not getattr(weight, "parallel_optimizer", True):
            return used
        if not independent(replicas + used.axes):  # Some replicas have other experts.
            replicas = split_off(replicas, used.axes)
        is_among_replicas = self.size > 0 and count_of(replicas) % self.size == 0
        axes = nearest(replicas if is_among_replicas else used.copy_axes, self.size)
        block = [-(-length // count) for length, count in zip(used.shape, used.counts)]

        # DTensor can describe only a dimension that the plan has left whole.
        def merit(dim: int) -> tuple[bool, bool, bool, int]:
            is_even = block[dim] % count_of(axes) == 0
            is_long = block[dim] >= 16 * count_of(axes)
            order = (dim if by_column else -dim) if is_even else block[dim]
            return is_even or is_long, not used.cuts[dim].axes, is_even, order

        return used.spread_over(axes, max(range(len(block)), key=merit))


def _bytes(module: nn.Module) -> int:
    return shard_bytes(module.parameters())


def bucket_bytes(model: nn.Module) -> int:
    """Two buckets are gathered at a time, which must stay a small part of the model."""
    return max(_LEAST_BUCKET_BYTES, min(BUCKET_BYTES, _bytes(model) // 32))


def blocks(model: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """The modules whose weights are gathered together, each with whether its children's are too.

    Those are the items of the outermost lists, such as a transformer's layers, and what lies beside
    the lists. An item that is most of the model is taken apart in turn.
    """
    half, stack = _bytes(model) / 2, [(model, False)]
    while stack:
        module, is_item = stack.pop()
        size, has_list = _bytes(module), any(isinstance(m, LISTS) for m in module.modules())
        is_callable = not isinstance(module, (nn.ModuleList, nn.ModuleDict))
        is_small = size <= _LEAST_BUCKET_BYTES or (size <= half and (is_item or not has_list))
        yield module, is_callable and is_small
        if not (is_callable and is_small):
            stack += [(child, isinstance(module, LISTS)) for child in module.children()][::-1]
