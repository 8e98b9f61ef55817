"""Optimizer sharding: which parameters are stored in a finer layout than they are used in."""

from __future__ import annotations

from math import gcd, prod
from typing import Any

from .._sharding.layout import Axes, Axis, Layout, count_of, merged
from .rank import Rank

_WORTH_ANY_CUT = 2**16  # bytes of a block


def _setting(rank: Rank, name: str, default: Any) -> Any:
    return rank.options.get("parallel_optimizer_config", {}).get(name, default)


def level(rank: Rank) -> int:
    """1 cuts weights and state, 2 also accumulated gradients, and 3 gathers again for backward."""
    if "parallel_optimizer_config" not in rank.options:
        return 1
    least = 2 if _setting(rank, "gradient_accumulation_shard", False) else 1
    return max(least, int(_setting(rank, "optimizer_level", "level1")[-1]))


def stored_layout(rank: Rank, parameter: Any, used: Layout) -> Layout:
    """Where a parameter is kept between uses, and so where its optimizer state is."""
    if not rank.options.get("enable_parallel_optimizer") or used.in_use or not used.shape:
        return used
    size = prod(used.shape) * parameter.element_size()
    if not (parameter.requires_grad and getattr(parameter, "parallel_optimizer", True)):
        return used
    if size < _setting(rank, "parallel_optimizer_threshold", 64) * 1024:
        return used
    limit = rank.options.get("optimizer_weight_shard_size", -1)
    axes = _nearest(used.copy_axes, _setting(rank, "optimizer_weight_shard_size", limit))
    block = [-(-length // count) for length, count in zip(used.shape, used.counts)]
    if block[0] % count_of(axes) == 0:
        return used.spread_over(axes)
    if size // count_of(used.axes) < _WORTH_ANY_CUT:  # MindSpore never cuts such a one.
        return used
    return used.spread_over(axes, max(range(len(block)), key=block.__getitem__))


def _nearest(axes: Axes, count: int) -> Axes:
    """The axes that span `count` consecutive ones of the copies; all, if that does not divide."""
    if count < 1 or count_of(axes) % count:
        return axes
    chosen: Axes = ()
    for stride, size in reversed(axes):
        part = gcd(size, count)
        chosen, count = (Axis(stride, part), *chosen), count // part
    return merged(chosen)
