"""Summing parameters' partial gradients in flat buckets while backward goes on.

A use reads its parameter through two nodes. The inner one puts the partial gradient into a
bucket, and the outer one, which autograd runs last, hands on the sum. So autograd only ever adds
finished gradients, whatever other uses the parameter has.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._sharding.layout import Axes, members
from .linear import Map, charge, linear, source_line
from .rank import Rank
from .torch_private import foreach_op, no_dispatch, run_last
from .transport import MIRROR, Group, Wait

DEFAULT_BUCKET_BYTES = 6 * 2**20

_CHEAP_NODES = {"ToCopyBackward0", "TBackward0", "TransposeBackward0", "PermuteBackward0"}


class Bucket:
    """Gradients of one type that are summed over one group in one collective."""

    def __init__(self, rank: Rank, group: Group, line: str | None, channel: int = MIRROR) -> None:
        self.rank, self.group, self.line, self.channel = rank, group, line, channel
        self.gradients: list[Tensor] = []
        self.size = 0
        self.wait: Wait | None = None
        self.sums: list[Tensor | None] = []

    def add(self, gradient: Tensor) -> int:
        self.gradients.append(gradient)
        self.size += gradient.numel() * gradient.element_size()
        return len(self.gradients) - 1

    def start(self) -> None:
        self.shapes = [g.shape for g in self.gradients]
        if len(self.gradients) == 1:
            flat, scratch = self.gradients[0], False
        else:
            flat, scratch = self.gradients[0].new_empty(sum(s.numel() for s in self.shapes)), True
            if not flat.is_meta:
                foreach_op("copy_")(_views(flat, self.shapes), self.gradients)
        self.gradients = []
        charge(self.rank, self.line)
        self.wait = self.rank.transport.all_reduce(flat, self.group, "sum", self.channel, scratch)

    def finish(self) -> None:
        if self.wait is not None:
            self.sums, self.wait = list(_views(self.wait().reshape(-1), self.shapes)), None

    def take(self, index: int) -> Tensor | None:
        self.finish()
        result, self.sums[index] = self.sums[index], None
        return result


def _views(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    return [part.view(s) for part, s in zip(flat.split([s.numel() for s in shapes]), shapes)]


class BucketLimits:
    """Where buckets end: at a size, or after given numbers of gradients, as the context says."""

    def __init__(self, rank: Rank) -> None:
        fusion = rank.options.get("comm_fusion", {}).get("allreduce", {})
        mode, config = fusion.get("mode"), fusion.get("config")
        self.ends = set(
            config if mode == "index" else rank.options.get("all_reduce_fusion_config", ())
        )
        self.size = float("inf") if self.ends else DEFAULT_BUCKET_BYTES
        if mode == "size":
            self.ends, self.size = set(), config * 2**20
        if not rank.options.get("comm_fusion", {}).get("openstate", True):
            self.size = 0
        self.count = 0

    def is_full(self, size: int) -> bool:
        """Whether the bucket that has just got a gradient, and now has `size` bytes, ends here."""
        self.count += 1
        return size >= self.size or self.count in self.ends


class Mirror:
    """The buckets of one backward pass. They fill and start in the same order on every rank."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.limits = rank, BucketLimits(rank)
        self.open: dict[tuple[Group, torch.dtype], Bucket] = {}
        self.started: list[Bucket] = []

    def put(self, gradient: Tensor, group: Group, line: str | None) -> tuple[Bucket, int]:
        key = group, gradient.dtype
        bucket = self.open.get(key)
        if bucket is None:
            bucket = self.open[key] = Bucket(self.rank, group, line)
        index = bucket.add(gradient)
        if self.limits.is_full(bucket.size):
            self._start(key)
        return bucket, index

    def _start(self, key: tuple[Group, torch.dtype]) -> None:
        self.started.append(self.open.pop(key))
        self.started[-1].start()

    def finish(self) -> None:
        for key in list(self.open):
            self._start(key)
        for bucket in self.started:
            bucket.finish()
        self.started.clear()


def mirror_of(rank: Rank) -> Mirror:
    if rank.mirror is None:
        rank.mirror = Mirror(rank)
    return rank.mirror


class _Use:
    """What the two nodes of one use share."""

    def __init__(self, rank: Rank, axes: Axes, there: Map, back: Map) -> None:
        self.rank, self.there, self.back = rank, there, back
        self.group, self.line = members(axes, rank.index), source_line(rank)
        self.ticket: tuple[Bucket, int] | None = None


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, use: _Use) -> Tensor:
        ctx.use = use
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        use = ctx.use
        with no_dispatch():
            if torch.is_grad_enabled() or grad.is_sparse:
                charge(use.rank, use.line)
                return linear(use.rank, grad, use.back, use.there), None
            use.ticket = mirror_of(use.rank).put(grad, use.group, use.line)
        return None, None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, use: _Use) -> Tensor:
        ctx.use = use
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        use = ctx.use
        if use.ticket is None:
            return grad, None
        (bucket, index), use.ticket = use.ticket, None
        with no_dispatch():
            mirror_of(use.rank).finish()
            return bucket.take(index), None


def suits(x: Tensor) -> bool:
    """Whether nothing else in backward waits for `x`'s gradient: a leaf, or its cast or transpose."""
    node: Any = x.grad_fn
    while node is not None and node.name() in _CHEAP_NODES:
        node = node.next_functions[0][0]
    return node is None or hasattr(node, "variable")


def mirrored(rank: Rank, x: Tensor, axes: Axes, there: Map, back: Map) -> Tensor:
    """`x`, for a consumer whose gradient is a partial sum along `axes`."""
    use = _Use(rank, axes, there, back)
    outer = _Finish.apply(x, use)
    run_last(outer.grad_fn)
    return _Start.apply(outer, use)
