"""Summing parameters' partial gradients in flat buckets while backward goes on.

An operator reads a parameter through a node that puts the partial gradient into a bucket, and
passes nothing on. The sums are added to the parameter's other gradients when backward ends, so
only finished gradients are ever added. Where that cannot be (a hook on the parameter,
`create_graph`, a backward that mstorch does not see), the node sums at once.
"""

from __future__ import annotations

from functools import cached_property
from math import inf
from typing import Any

import torch
from torch import Tensor

from .buckets import (
    DEFAULT_BUCKET_BYTES,
    Bucket,
    BucketLimits,
    ScatterBucket,
    Store,
    bucket_bytes,
    largest_size,
)
from .linear import charge, linear, source_line
from .rank import Rank
from .storage import level
from .together import ALONE_BYTES
from .torch_private import has_hooks, no_dispatch, quick_apply
from .transport import Group

_CHEAP_NODES = {"ToCopyBackward0", "TBackward0", "TransposeBackward0", "PermuteBackward0"}


class Use:
    """The reads of a parameter, or its cast or transpose, whose gradients one group sums."""

    def __init__(self, rank: Rank, source: Tensor, leaf: Tensor, move: Any) -> None:
        self.rank, self.source, self.leaf, self.move = rank, source, leaf, move
        self.group: Group = move.backward[0].group if move.backward else ()
        self.line, self.readers = source_line(rank), 0

    def mirror(self) -> Mirror | None:
        """The mirror that may take these gradients round autograd."""
        call = self.rank.call
        if call is None or torch.is_grad_enabled() or has_hooks(self.leaf):
            return None
        if not (self.move.mirrors or self.move.scatters):
            return None
        return None if self.source is not self.leaf and has_hooks(self.source) else call.mirror

    def hand_over(self, grad: Tensor, mirror: Mirror | None) -> Tensor | None:
        """Take one reader's partial gradient. Returns what autograd is to pass on."""
        if mirror is None or grad.is_sparse:
            charge(self.rank, self.line)
            return linear(self.rank, grad, self.move.back, self.move.there)
        mirror.add(self, grad)
        return None


class Mirror:
    """The buckets of one backward pass. They fill and start in the same order on every rank."""

    def __init__(self, rank: Rank, store: Store | None, carry: Carry | None = None) -> None:
        self.rank, self.store, self.carry = rank, store, carry
        self.expected = len(rank.call.uses) if rank.call else 0  # if forward ran in this call
        self.waiting: dict[Use, tuple[Tensor, int]] = {}  # a running sum, and how many it holds
        self.open: dict[Any, Any] = {}
        self.tickets: list[tuple[Tensor, Bucket | ScatterBucket, int]] = []
        self.scattering: ScatterBucket | None = None
        self.asked: set[int] = set()  # the ids of the leaves; asking torch about them is slow

    @cached_property
    def limits(self) -> BucketLimits:
        return BucketLimits(self.rank)

    def landing(self, use: Use, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
        """The place in a bucket that the next gradient had last step, to compute it there."""
        if self.store is None or use.readers > 1:
            return None
        return self.store.views.get((len(self.tickets), shape, dtype, use.group))

    def add(self, use: Use, gradient: Tensor) -> None:
        if use.readers > 1:
            before, count = self.waiting.pop(use, (None, 0))
            gradient = gradient if before is None else before + gradient
            if count + 1 < use.readers:
                self.waiting[use] = gradient, count + 1
                return
        self._put(use, gradient)

    def _put(self, use: Use, gradient: Tensor) -> None:
        if self.carry and self.carry.takes(use, gradient):
            return
        (self._put_scattered if use.move.scatters else self._put_summed)(use, gradient)
        if len(self.tickets) == self.expected:  # What is left of backward hides the last sums.
            self._start_all()

    def _put_summed(self, use: Use, gradient: Tensor) -> None:
        key = use.group, gradient.dtype
        bucket = self.open.get(key)
        if bucket is None:
            bucket = self.open[key] = Bucket(self.rank, use.group, use.line, self.store)
        self.tickets.append((use.source, bucket, bucket.add(gradient, len(self.tickets))))
        if self.limits.is_full(bucket.size):
            self._start(key)

    def _put_scattered(self, use: Use, gradient: Tensor) -> None:
        limit = bucket_bytes(self.rank, "reducescatter")
        alone = limit is None and largest_size(use.move, gradient) >= ALONE_BYTES
        key = *(step.group for step in use.move.backward), gradient.dtype, alone
        bucket = self.open.get(key)
        if bucket is None:
            bucket = self.open[key] = ScatterBucket(self.rank, use.line)
        self.tickets.append((use.source, bucket, bucket.add(gradient, use.move)))
        if alone or bucket.size >= (DEFAULT_BUCKET_BYTES if limit is None else limit):
            self._start(key)

    def _start(self, key: Any) -> None:
        bucket = self.open.pop(key)
        bucket.start()
        if isinstance(
            bucket, ScatterBucket
        ):  # Whole gradients live only until the next one starts.
            before, self.scattering = self.scattering, bucket
            if before:
                before.finish()

    def _start_all(self) -> None:
        for key in list(self.open):
            self._start(key)

    def finish(self) -> list[tuple[Tensor, Tensor]]:
        """Each use's source with its summed gradient."""
        for use, (gradient, _) in self.waiting.items():  # Some of its readers led nowhere.
            self._put(use, gradient)
        self._start_all()
        return [(source, bucket.take(index)) for source, bucket, index in self.tickets]


class Carry:
    """Partial gradients that wait, over several backward passes, to be summed once."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.held: dict[Any, tuple[Use, Tensor]] = {}

    def takes(self, use: Use, gradient: Tensor) -> bool:
        if use.move.scatters and level(self.rank) > 1:
            return False
        key = id(use.leaf), use.move.source, use.move.gradient, use.source.stride()
        if key in self.held:
            self.held[key][1].add_(gradient)
        else:
            self.held[key] = use, gradient.to(use.leaf.dtype, copy=True)
        return True

    def finish(self) -> list[tuple[Tensor, Tensor]]:
        """Each leaf with a summed gradient."""
        mirror, uses = Mirror(self.rank, None), [use for use, _ in self.held.values()]
        for key in list(self.held):
            mirror._put(*self.held.pop(key))
        sums = [total for _, total in mirror.finish()]
        charge(self.rank, None)
        return [(use.leaf, _untransposed(use, total)) for use, total in zip(uses, sums)]


def _untransposed(use: Use, gradient: Tensor) -> Tensor:
    source, leaf = use.source, use.leaf
    if (source.shape, source.stride()) == (leaf.shape, leaf.stride()):
        return gradient
    result = torch.empty_like(leaf)
    result.as_strided(source.shape, source.stride()).copy_(gradient)
    return result


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, use: Use) -> Tensor:
        ctx.use = use
        return torch.detach(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        with no_dispatch():
            return ctx.use.hand_over(grad, ctx.use.mirror()), None


read = quick_apply(_Read)


def leaf_behind(x: Tensor, casts: float = inf) -> Any:
    """The leaf that `x` is, or is a cast or transpose of. Nothing else waits for its gradient."""
    node: Any = x.grad_fn
    if node is None:
        return x
    while (name := node.name()) in _CHEAP_NODES:
        node, casts = node.next_functions[0][0], casts - (name == "ToCopyBackward0")
    return getattr(node, "variable", None) if casts >= 0 else None
