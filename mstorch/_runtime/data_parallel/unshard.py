"""Gathering sharded weights in buckets, each started while the one before it is in use.

A step notes the order in which it needs the weights, and the next step that starts with the same
weight follows that order. Backward, where it gathers again, follows the reverse.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import no_dispatch, torch_private, user_line
from ..comm import MIRROR, CollectiveEvent, Wait
from ..redistribute import ALONE_BYTES, Redistribution, start_gathers
from ..state import Config, Rank, current
from ..tensor import ShardedTensor, consistency, layout_of, lineage
from .mirror import count_reader, leaf_behind, read_weight

_BUCKET_BYTES = 2**23
_WHY = "gathers sharded parameters for use"


class UnshardRequest:
    """A weight, perhaps cast or transposed as `like` is, and the plan that gathers it."""

    def __init__(self, weight: Tensor, like: Tensor, plan: Redistribution) -> None:
        self.weight, self.plan, self.step = weight, plan, plan.forward[0]
        self.dtype, self.strides, self.layout = like.dtype, like.stride(), layout_of(weight)
        self.key = id(weight), plan.source, plan.target, like.dtype
        # The bytes of the largest gathered block: the same on every rank.
        self.size = prod(plan.target.local_shape(0)) * like.itemsize

    def shard(self) -> Tensor:
        cast = torch.detach(self.weight).to(self.dtype)
        return cast.as_strided(self.plan.source.local_shape(self.plan.rank.index), self.strides)


Requests = list[UnshardRequest]


class Schedule:
    """Requests grouped into buckets. A bucket comes where its first request came."""

    def __init__(self, config: Config | None = None) -> None:
        self.buckets: list[Requests] = []
        self.open: dict[object, tuple[int, set[object], int]] = {}  # index, keys and bytes, by kind
        limit = config.bucket_bytes("allgather") if config else None
        self.limit = _BUCKET_BYTES if limit is None else limit
        self.alone = ALONE_BYTES if limit is None else limit

    def add(self, request: UnshardRequest) -> int:
        """The index of the bucket that takes it."""
        kind = (request.step.step.axes, request.dtype) if request.size < self.alone else None
        index, keys, size = self.open.pop(kind, (0, {request.key}, 0))
        if request.key in keys:
            index, keys, size = len(self.buckets), set(), 0
            self.buckets.append([])
        self.buckets[index].append(request)
        if kind and size + request.size < self.limit:
            self.open[kind] = index, keys | {request.key}, size + request.size
        return index


def start_bucket(
    bucket: Requests, shards: Sequence[Tensor] = (), into: list[Tensor] | None = None
) -> Wait[list[Tensor]]:
    shards, cause = shards or [r.shard() for r in bucket], bucket[0].plan.rank.cause(_WHY)
    place = bucket[0].plan.rank.place(lineage.of_all(r.weight for r in bucket))
    return start_gathers([request.step for request in bucket], shards, cause, place, into)


class Unsharder:
    """The gathers of one step."""

    def __init__(self) -> None:
        self.rank = current()
        self.schedule: Schedule | None = None  # as this step finds it
        self.ahead: deque[Requests] = deque()
        self.flying: deque[tuple[Requests, Wait[list[Tensor]]]] = deque()
        self.ready: dict[object, Tensor] = {}
        self.kept: set[object] = set()  # the keys of those that stay ready
        self.storages: set[int] = set()  # the ids of those that have been read
        self.dropped: Requests = []  # what backward must gather again
        self.reported: dict[int, CollectiveEvent] = {}  # in a dry run, for each bucket

    def read(self, plan: Redistribution, x: Tensor, since: int) -> Tensor | None:
        """`x` gathered, or None if it is not a weight that can be gathered ahead.

        A cast whose node is older than `since` may have missed a write to its weight.
        """
        weight, node = leaf_behind(x, casts=1), x.grad_fn
        if not (isinstance(weight, ShardedTensor) and weight._is_param):
            return None
        if weight.device != x.device or (node and torch_private.node_number(node) < since):
            return None
        request = UnshardRequest(weight, x, plan)
        tracked = x.requires_grad and torch.is_grad_enabled()
        plan.prepare(tracked, MIRROR)
        if request.key not in self.kept:
            self._follow(request, weight)
        gathered = self._get(request, [torch.detach(x)])
        keep = tracked and self.rank.config.zero_level < 3
        if keep:
            self.kept.add(request.key)
        elif request.key not in self.kept:
            del self.ready[request.key]
        if not tracked:
            return gathered
        release = None if keep else self._drop(request, gathered)
        return read_weight(x, count_reader(x, weight, plan), (gathered, release))

    def _drop(self, request: UnshardRequest, gathered: Tensor) -> Wait[None] | None:
        if torch_private.in_checkpoint():  # It saves nothing, and gathers for itself.
            return None
        version = torch_private.version_of(request.weight)
        dropped = _Dropped(request, version, self.dropped, self.rank.config)
        self.dropped.append(request)
        vars(gathered.untyped_storage())["_dropped"] = dropped
        return dropped.release

    def _follow(self, request: UnshardRequest, weight: ShardedTensor) -> None:
        """Note a request for the next step. The first one says which schedule this step follows."""
        if consistency.is_first_call(self.rank):
            consistency.same_step(self.rank, f"gathers {request.dtype} {request.plan.source}")
        if self.schedule is None:
            known = weight._state.caches[Schedule]
            self.schedule = weight._state.caches[Schedule] = Schedule(self.rank.config)
            self.ahead.extend(b for b in known.buckets if all(map(self._is_current, b)))
        self._report(self.schedule.add(request), request)

    def _is_current(self, request: UnshardRequest) -> bool:
        return request.plan.rank is self.rank and layout_of(request.weight) is request.layout

    def _get(self, request: UnshardRequest, shards: Sequence[Tensor] = ()) -> Tensor:
        key = request.key
        if self.rank.is_dry_run and key not in self.ready:
            self.ready[key] = request.weight.new_empty(request.step.shape, dtype=request.dtype)
        if key not in self.ready:
            if not any(r.key == key for bucket, _ in self.flying for r in bucket):
                self._start_up_to(request, shards)
            if self.ahead:
                self._start(self.ahead.popleft())
            while key not in self.ready:
                self.land()
        return self.ready[key]

    def _start_up_to(self, request: UnshardRequest, shards: Sequence[Tensor]) -> None:
        due = (i for i, b in enumerate(self.ahead, 1) if any(r.key == request.key for r in b))
        count = next(due, 0)
        if not count:
            self._start([request], shards)
        for _ in range(count):
            self._start(self.ahead.popleft())

    def _start(self, bucket: Requests, shards: Sequence[Tensor] = ()) -> None:
        self.storages.update(id(request.weight.untyped_storage()) for request in bucket)
        self.flying.append((bucket, start_bucket(bucket, shards)))

    def land(self) -> None:
        bucket, wait = self.flying.popleft()
        self.ready.update(zip((request.key for request in bucket), wait()))

    def _report(self, bucket: int, request: UnshardRequest) -> None:
        """A dry run shows the buckets that later steps will send."""
        if self.rank.is_dry_run and (cause := self.rank.cause(_WHY)):
            event = CollectiveEvent(cause, "all_gather", len(request.step.group))
            self.reported.setdefault(bucket, event).add(request.step.sent(request.dtype.itemsize))

    def again(self, dropped: _Dropped) -> Tensor:
        """In backward: a weight that forward has dropped."""
        if dropped.others:
            schedule = Schedule(dropped.config)
            for request in reversed(dropped.others):
                self._report(schedule.add(request), request)
            dropped.others.clear()
            self.reported.clear()
            self.ahead.extend(schedule.buckets)
        return self._get(dropped.request)


def forget_gathered(rank: Rank, written: Sequence[Tensor] = ()) -> None:
    """Drop the gathered weights, unless only other tensors are about to be written."""
    step = rank.step
    if step and (not written or any(map(layout_of, written))):
        step.first_node = torch_private.next_node_number()
    if step is None or Unsharder not in step.parts:
        return
    storages = (id(t.untyped_storage()) for t in written if not t.is_sparse)
    if not written or not step.parts[Unsharder].storages.isdisjoint(storages):
        with no_dispatch():
            while step.parts[Unsharder].flying:
                step.parts[Unsharder].land()
        del step.parts[Unsharder]


class _Dropped(NamedTuple):
    """How to get a gathered weight back."""

    request: UnshardRequest
    version: int
    others: Requests  # all that its step has dropped, until a backward pass schedules them
    config: Config

    def _unsharder(self) -> Unsharder | None:
        step = self.request.plan.rank.step
        return step.parts[Unsharder] if step and step.backward else None

    def gather(self) -> Tensor:
        unsharder = self._unsharder()
        return unsharder.again(self) if unsharder else self.request.plan.there(self.request.shard())

    def release(self) -> None:
        if unsharder := self._unsharder():
            unsharder.again(self)  # Also on a rank whose empty shard has saved no weight.
            del unsharder.ready[self.request.key]


class SavedTensor(NamedTuple):
    """An event: autograd keeps a tensor for backward."""

    tensor: Tensor


def _pack(saved: Tensor) -> Wait[Tensor]:
    """A function that gives a saved tensor back, and holds no gathered weight meanwhile."""
    current().notify(SavedTensor(saved))
    with no_dispatch():
        dropped = None if saved.is_sparse else getattr(saved.untyped_storage(), "_dropped", None)
        kept = dropped.request.weight if dropped else torch.detach(saved)
        version = dropped.version if dropped else torch_private.version_of(saved)
        view = dropped and (saved.shape, saved.stride(), saved.storage_offset())

    def unpack() -> Tensor:
        with no_dispatch():
            if torch_private.version_of(kept) != version:  # Autograd leaves this check to hooks.
                raise RuntimeError(
                    f"The backward pass at {user_line()} needs a tensor that has been modified by "
                    "an in-place operation."
                )
            return dropped.gather().as_strided(*view) if dropped and view else kept

    return unpack


def dropping_weights(config: Config) -> AbstractContextManager[object]:
    """Around forward. At level 3, autograd keeps no gathered weight."""
    if config.global_view and config.zero_level == 3:
        return torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack())
    return nullcontext()
