"""Running a module again in backward, in place of keeping what it computed."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..base import no_dispatch
from ..dispatch import resolved
from ..state import Rank, current
from ..tensor import global_shape, held_layout, layout_of, raw_data, tag
from .tensor_gradients import shard_like

T = TypeVar("T")
_LARGEST_STATISTIC = 2**16  # elements; a larger tensor without a gradient is a frozen weight


def recomputed(
    module: torch.nn.Module | None, fn: Callable[..., T], /, *args: object, **kwargs: object
) -> T:
    """`fn(*args, **kwargs)`. Its second run draws the same masks and leaves no trace.

    Statistics of `module`, such as BatchNorm's, are wound back for that run and then restored.
    """
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    rank = current()
    if rank.router:
        with rank.router.recomputing(module):
            return fn(*args, **kwargs)
    with no_dispatch():
        held = (*module.parameters(), *module.buffers()) if module and not rank.is_dry_run else ()
        frozen = (t for t in held if not t.requires_grad)
        statistics = [t for t in frozen if prod(global_shape(t)) <= _LARGEST_STATISTIC]
    contexts = nullcontext(), _WoundBack(rank, statistics, _values(rank, statistics))
    run = partial(fn, **kwargs)
    return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: contexts)


class _WoundBack:
    """A context in which tensors have earlier values. Every backward pass enters it anew."""

    def __init__(self, rank: Rank, tensors: list[Tensor], earlier: list[Tensor]) -> None:
        self.rank, self.tensors, self.earlier = rank, tensors, earlier

    def __enter__(self) -> None:
        self.present = _values(self.rank, self.tensors)
        self._write(self.earlier)

    def __exit__(self, *_: object) -> None:
        self._write(self.present)

    def _write(self, values: list[Tensor]) -> None:
        with no_dispatch():
            for tensor, value in zip(self.tensors, values):
                shard = shard_like(self.rank, value, held_layout(self.rank, tensor), "A statistic")
                raw_data.__get__(tensor).copy_(shard)  # Autograd may have saved it: bump nothing.
        if values and self.rank.step:
            self.rank.step.copies.clear()


def _values(rank: Rank, tensors: list[Tensor]) -> list[Tensor]:
    with no_dispatch():
        return [tag(torch.clone(resolved(rank, t)), layout_of(t)) for t in tensors]
