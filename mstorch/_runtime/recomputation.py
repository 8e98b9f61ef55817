"""Running a module again in backward, in place of keeping what it computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from .backward import shard_like
from .pending import finished
from .rank import Rank, current
from .shard import held_layout, layout_of, raw_data, tag, whole_shape
from .torch_private import no_dispatch

_LARGEST_STATISTIC = 2**16  # elements; a larger tensor without a gradient is a frozen weight


def recomputed(module: Any, fn: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`. Its second run draws the same masks and leaves no trace.

    Statistics of `module`, such as BatchNorm's, are wound back for that run and then restored.
    """
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    rank = current()
    with no_dispatch():
        held = (*module.parameters(), *module.buffers()) if module and not rank.shadows else ()
        statistics = [
            t for t in held if not t.requires_grad and prod(whole_shape(t)) <= _LARGEST_STATISTIC
        ]
    before = _values(rank, statistics)

    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _WoundBack(rank, statistics, before)

    return checkpoint(
        lambda *inputs: fn(*inputs, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=contexts,
    )


class _WoundBack:
    """A context in which tensors have earlier values. Every backward pass enters it anew."""

    def __init__(self, rank: Rank, tensors: list[Any], earlier: list[Any]) -> None:
        self.rank, self.tensors, self.earlier = rank, tensors, earlier

    def __enter__(self) -> None:
        self.present = _values(self.rank, self.tensors)
        self._write(self.earlier)

    def __exit__(self, *_: Any) -> None:
        self._write(self.present)

    def _write(self, values: list[Any]) -> None:
        with no_dispatch():
            for tensor, value in zip(self.tensors, values):
                shard = shard_like(self.rank, value, held_layout(self.rank, tensor), "A statistic")
                raw_data.__get__(tensor).copy_(shard)  # Autograd may have saved it: bump nothing.
        if values and self.rank.call:
            self.rank.call.moves.clear()


def _values(rank: Rank, tensors: list[Any]) -> list[Any]:
    with no_dispatch():
        return [tag(torch.clone(finished(rank, t)), layout_of(t)) for t in tensors]
