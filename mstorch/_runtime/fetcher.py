"""Gathering sharded weights in buckets, each started while the one before it is in use.

A call notes the order in which it needs the weights, and the next call that starts with the same
weight follows that order. Backward, where it gathers again, follows the reverse.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from . import agreement
from .buckets import bucket_bytes
from .errors import user_line
from .mirror import Use, leaf_behind
from .rank import Call, Rank, current
from .shard import layout_of
from .storage import level
from .together import ALONE_BYTES, start_gathers
from .torch_private import (
    in_checkpoint,
    next_node_number,
    no_dispatch,
    node_number,
    quick_apply,
    version_of,
)
from .transport import Wait

_BUCKET_BYTES = 2**23


@dataclass(frozen=True, eq=False)
class Need:
    """A weight, perhaps cast or transposed, and the move that gathers it."""

    weight: Any
    move: Any
    dtype: torch.dtype
    strides: tuple[int, ...]
    layout: Any  # of the weight itself

    @property
    def key(self) -> tuple[Any, ...]:
        return id(self.weight), self.move.source, self.move.target, self.dtype

    @property
    def step(self) -> Any:
        return self.move.forward[0]

    @property
    def size(self) -> int:
        """The bytes of the largest gathered block: the same on every rank."""
        return prod(self.move.target.local_shape(0)) * self.dtype.itemsize

    def shard(self) -> Tensor:
        cast = torch.detach(self.weight).to(self.dtype)
        return cast.as_strided(self.move.source.local_shape(self.move.rank.index), self.strides)


class Order:
    """Needs in buckets, in the order of each bucket's first. It is not copied with its weight."""

    def __init__(self, limit: float | None = None) -> None:
        self.buckets: list[list[Need]] = []
        self.open: dict[Any, tuple[int, set[Any], int]] = {}  # index, keys and bytes, by kind
        self.limit: float = _BUCKET_BYTES if limit is None else limit
        self.alone: float = ALONE_BYTES if limit is None else limit

    def add(self, need: Need) -> int:
        """The index of the bucket that takes it."""
        kind = (need.step.step.axes, need.dtype) if need.size < self.alone else None
        index, keys, size = self.open.pop(kind, (0, {need.key}, 0))
        if need.key in keys:
            index, keys, size = len(self.buckets), set(), 0
            self.buckets.append([])
        self.buckets[index].append(need)
        if kind and size + need.size < self.limit:
            self.open[kind] = index, keys | {need.key}, size + need.size
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        return Order, ()


class Fetcher:
    """The gathers of one call, or of one backward pass."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.since = next_node_number()  # a cast that was made earlier may be stale
        self.order: Order | None = None  # as this call finds it
        self.ahead: deque[list[Need]] = deque()
        self.flying: deque[tuple[list[Need], Wait]] = deque()
        self.ready: dict[Any, Tensor] = {}
        self.kept: set[Any] = set()  # the keys of those that stay ready
        self.dropped: list[Need] = []  # what backward must gather again
        self.logged: dict[int, int] = {}  # in a dry run: where each bucket is in the plan

    def read(self, x: Tensor, move: Any) -> Tensor | None:
        """`x` after its move, or None if `x` is not a weight that can be fetched ahead."""
        need = self._need(x, move)
        if need is None:
            return None
        tracked = x.requires_grad and torch.is_grad_enabled()
        move.prepare_buckets(tracked)
        if need.key not in self.kept:
            self._follow(need)
        whole = self._get(need, x)
        drop = not tracked or level(self.rank) == 3
        if not drop:
            self.kept.add(need.key)
        elif need.key not in self.kept:
            del self.ready[need.key]
        if not tracked:
            return whole
        source = None
        if drop and not in_checkpoint():  # A checkpoint saves nothing, and gathers for itself.
            source = _Source(need, version_of(need.weight), self.dropped)
            self.dropped.append(need)
            whole.untyped_storage()._source = source  # type: ignore[attr-defined]
        return _read(x, ([whole], move.use_of(x, need.weight), source))

    def _need(self, x: Tensor, move: Any) -> Need | None:
        weight, node = leaf_behind(x, casts=1), x.grad_fn
        if not getattr(weight, "_is_param", False) or weight.device != x.device:
            return None
        if node is not None and node_number(node) < self.since:
            return None
        return Need(weight, move, x.dtype, x.stride(), layout_of(weight))

    def _follow(self, need: Need) -> None:
        """Note a need for the next call. The first one says which order this call follows."""
        rank = self.rank
        if rank.call and rank.call.first:
            agreement.same_step(rank, f"gathers {need.dtype} {need.move.source}")
        if self.order is None:
            known = getattr(need.weight, "_order", None)
            self.order = need.weight._order = Order(bucket_bytes(rank, "allgather"))
            if known and not rank.shadows:
                self.ahead.extend(b for b in known.buckets if all(map(self._is_current, b)))
        self._log(self.order.add(need), need)

    def _is_current(self, need: Need) -> bool:
        return need.move.rank is self.rank and layout_of(need.weight) is need.layout

    def _get(self, need: Need, x: Tensor | None = None) -> Tensor:
        key = need.key
        if self.rank.shadows:
            self.ready.setdefault(key, need.weight.new_empty(need.step.shape, dtype=need.dtype))
        if key not in self.ready:
            if not any(n.key == key for bucket, _ in self.flying for n in bucket):
                due = (i for i, b in enumerate(self.ahead) if any(n.key == key for n in b))
                if (last := next(due, None)) is None:
                    self._start([need], None if x is None else [torch.detach(x)])
                for _ in range(0 if last is None else last + 1):
                    self._start(self.ahead.popleft())
            if self.ahead:
                self._start(self.ahead.popleft())
            while key not in self.ready:
                self._land()
        return self.ready[key]

    def _start(self, bucket: list[Need], shards: list[Tensor] | None = None) -> None:
        for need in bucket:
            need.weight.untyped_storage()._is_fetched = True
        shards = shards or [need.shard() for need in bucket]
        steps = [need.step for need in bucket]
        self.flying.append((bucket, start_gathers(self.rank.transport, steps, shards)))

    def _land(self) -> None:
        bucket, wait = self.flying.popleft()
        self.ready.update(zip((need.key for need in bucket), wait()))

    def _log(self, bucket: int, need: Need) -> None:
        """A dry run shows the buckets that later calls will send."""
        rank = self.rank
        if rank.shadows and rank.observer:
            sent, steps = (
                need.step.step.sent(rank.index) * need.dtype.itemsize,
                rank.observer.plan.steps,
            )
            if bucket in self.logged:
                at = self.logged[bucket]
                steps[at] = replace(steps[at], bytes=steps[at].bytes + sent)
            else:
                self.logged[bucket] = len(steps)
                rank.observer.collective("all_gather", len(need.step.group), sent)

    def again(self, source: _Source) -> Tensor:
        """In backward: a weight that forward has dropped."""
        if source.dropped:
            order = Order(bucket_bytes(self.rank, "allgather"))
            for need in reversed(source.dropped):
                self._log(order.add(need), need)
            source.dropped.clear()
            self.logged.clear()
            self.ahead.extend(order.buckets)
        return self._get(source.need)

    def forget(self, written: Sequence[Tensor] = ()) -> None:
        """Drop what has been fetched, unless only other tensors are about to be written."""
        storages = (t.untyped_storage() for t in written if not t.is_sparse)
        if written and not any(hasattr(storage, "_is_fetched") for storage in storages):
            return
        with no_dispatch():
            while self.flying:
                self._land()
        self.ready.clear()
        self.kept.clear()
        self.ahead.clear()
        self.order, self.since = None, next_node_number()
        self.logged.clear()


class _Source(NamedTuple):
    """How to get a gathered weight back."""

    need: Need
    version: int
    dropped: list[Need]  # all that its call has dropped, until a backward pass takes their order


def _backward_fetcher(rank: Rank) -> Fetcher | None:
    return rank.call.fetcher if rank.call and rank.call.backward else None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, facts: tuple[list[Tensor], Use, _Source | None]) -> Tensor:
        ctx.facts = facts[1:]
        return torch.detach(facts[0].pop())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        use, source = ctx.facts
        with no_dispatch():
            if source and (fetcher := _backward_fetcher(use.rank)):
                fetcher.again(source)  # Also on a rank whose empty shard has saved no weight.
                del fetcher.ready[source.need.key]
            return use.hand_over(grad, use.mirror()), None


_read = quick_apply(_Read)


def _pack(saved: Tensor) -> Any:
    if observer := current().observer:
        observer.saves(saved)
    with no_dispatch():
        source = None if saved.is_sparse else getattr(saved.untyped_storage(), "_source", None)
        if source is None:
            return torch.detach(saved), version_of(saved)
        return source, (saved.shape, saved.stride(), saved.storage_offset())


def _unpack(packed: Any) -> Tensor:
    kept, detail = packed
    with no_dispatch():
        tensor, version = (kept.need.weight, kept.version) if type(kept) is _Source else packed
        if version_of(tensor) != version:  # With these hooks, autograd does not check.
            raise RuntimeError(
                f"The backward pass at {user_line()} needs a tensor that has been modified by an "
                "in-place operation."
            )
        if type(kept) is not _Source:
            return kept
        need = kept.need
        fetcher = _backward_fetcher(need.move.rank)
        whole = fetcher.again(kept) if fetcher else need.move.there(need.shard())
        return whole.as_strided(*detail)


@contextmanager
def fetching(rank: Rank, call: Call) -> Iterator[None]:
    """Give a call its fetcher. At level 3, autograd keeps no gathered weight meanwhile."""
    call.fetcher = Fetcher(rank)
    drops = not call.backward and level(rank) == 3
    with saved_tensors_hooks(_pack, _unpack) if drops else nullcontext():
        yield
    call.fetcher.forget()
