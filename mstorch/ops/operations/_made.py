"""Primitives that create a tensor, whose strategy therefore describes the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime.base import ShapeError, StrategyError, no_dispatch, user_line
from ..._runtime.state import current
from ..._runtime.tensor import placeholder
from ..primitive import Primitive


def sizes(shape: Any) -> tuple[int, ...]:
    """A shape that was given as an int, a sequence or a tensor."""
    shape = shape.tolist() if isinstance(shape, torch.Tensor) else shape
    items = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(hasattr(n, "__index__") and int(n) >= 0 for n in items):
        raise ShapeError(f"At {user_line()}, {shape!r} is not a shape of sizes.")
    return tuple(map(int, items))


class Maker(Primitive):
    """The strategy's first entry is the result's. Those of other inputs are not needed."""

    _inputs = 1

    def _shard(self, counts: Any, out_counts: Any = None, line: str = "") -> Any:
        listed = isinstance(counts, tuple)
        if listed and len(counts) > self._inputs:
            raise StrategyError(
                f"{self.name}.shard at {user_line()} cannot use {counts}.\n"
                "It needs one tuple, which shards the result."
            )
        super()._shard(counts[:1] if listed else counts, out_counts, line)
        self.in_strategy = counts
        return self

    def _blank(self, shape: Sequence[int], dtype: torch.dtype) -> Any:
        """Zeros in the layout that the result will have. Each rank allocates only its shard."""
        with no_dispatch():
            lazy = placeholder(tuple(shape), dtype, current().device)
        return self._run(torch.zeros_like, lazy)
