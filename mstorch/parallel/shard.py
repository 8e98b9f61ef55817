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
    """`fn` with the layouts of its inputs, outputs and named parameters fixed, as `Cell.shard`."""
    edges = Sharded.of(fn, in_strategy, out_strategy, parameter_plan)

    def sharded(*args: Any, **kwargs: Any) -> Any:
        return as_root_call(sharded, partial(edges.call, fn), args, kwargs)

    sharded._sharded = edges  # type: ignore[attr-defined]  # as a Cell has
    return sharded


def reshard(tensor: Any, layout: Layout) -> Any:
    """The same value in another layout."""
    if not isinstance(layout, Layout):
        raise TypeError(f"reshard at {user_line()} takes a Layout, not {layout!r}.")
    return Edge("reshard", layout)(tensor)
