"""Fixing the layouts of a function's inputs and outputs, or of a single tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .._runtime.base import user_line
from .._sharding.named import Layout
from ..ops._gradients import as_root_call
from ..ops._sharded import Edge, Sharded

__all__ = ["Layout", "reshard", "shard"]


def shard(
    fn: Callable[..., Any], in_strategy: Any, out_strategy: Any = None, parameter_plan: Any = None
) -> Callable[..., Any]:
    """Fix the layouts of a function's inputs, outputs and parameters. The operators inside follow.

    Args:
        fn: A function or a Cell.
        in_strategy: For each input, into how many blocks each dimension is split, or a `Layout`,
            or None to leave it as it is.
        out_strategy: The same for each output.
        parameter_plan: Maps names of the Cell's parameters to such entries.

    Returns:
        A function that calls `fn` so, in `semi_auto_parallel` and `auto_parallel` mode.

    Example:
        >>> import torch, mstorch as ms
        >>> ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
        >>> gate = ms.shard(lambda x: x * x.sigmoid(), ((2, 2),))
        >>> print(ms.simulate(lambda: gate(torch.ones(8, 6)).sharding, 4)[0])
        [8/2, 6/2]
    """
    edges = Sharded.of(fn, in_strategy, out_strategy, parameter_plan)

    def sharded(*args: Any, **kwargs: Any) -> Any:
        return as_root_call(sharded, partial(edges.call, fn), args, kwargs)

    sharded._sharded = edges  # type: ignore[attr-defined]  # as a Cell has
    return sharded


def reshard(tensor: Any, layout: Layout) -> Any:
    """The same value in another layout. Every rank must call this.

    Args:
        tensor: A global value, sharded or not.
        layout: A `Layout` that has been called with an axis for each dimension.

    Example:
        >>> import torch, mstorch as ms
        >>> ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
        >>> by_columns = ms.Layout((2,), ("tp",))("None", "tp")
        >>> ms.simulate(lambda: ms.reshard(torch.eye(2), by_columns).to_local().tolist(), 2)
        [[[1.0], [0.0]], [[0.0], [1.0]]]
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"reshard at {user_line()} takes a Layout, not {layout!r}.")
    return Edge("reshard", layout)(tensor)
