"""Gathering sharded weights in buckets, each started while the one before it is in use.

A pass, forward or backward, notes the order in which it needs the weights. The next such pass that
starts with the same weight follows that order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ..base import upload
from ..comm import CollectiveEvent, Wait
from ..redistribute import ALONE_BYTES, Redistribution, start_gathers
from ..state import Config, current
from ..tensor import ShardedTensor, bucket_bytes_of, consistency, layout_of, lineage

BUCKET_BYTES = 2**23
_WHY = "gathers sharded parameters for use"


class UnshardRequest:
    """A weight, perhaps cast, moved or transposed as `like` is, and the plan that gathers it."""

    def __init__(self, weight: Tensor, like: Tensor, plan: Redistribution) -> None:
        self.weight, self.plan, self.step = weight, plan, plan.forward[0]
        self.dtype, self.device, self.strides = like.dtype, like.device, like.stride()
        self.layout, self.config = layout_of(weight), plan.rank.config
        self.key = id(weight), plan.source, plan.target, like.dtype
        # The bytes of the largest gathered block: the same on every rank.
        self.size = prod(plan.target.local_shape(0)) * like.itemsize

    def copy(self) -> Tensor:
        """The weight's own shard, in the type and on the device of its use."""
        return upload(torch.detach(self.weight), self.device, self.dtype)

    def shard(self, copy: Tensor | None = None) -> Tensor:
        shape = self.plan.source.local_shape(self.plan.rank.index)
        return (self.copy() if copy is None else copy).as_strided(shape, self.strides)


Requests = list[UnshardRequest]


class UnshardSchedule:
    """Requests grouped into buckets. A bucket comes where its first request came."""

    def __init__(self, config: Config | None = None) -> None:
        self.buckets: list[Requests] = []
        self.open: dict[object, tuple[int, set[object], int]] = {}  # index, keys and bytes, by kind
        self.limit = config.bucket_bytes("allgather") if config else None

    def add(self, request: UnshardRequest) -> int:
        """The index of the bucket that takes it."""
        limit = alone = self.limit
        if limit is None or alone is None:
            limit = bucket_bytes_of(request.weight) or BUCKET_BYTES
            alone = min(limit, ALONE_BYTES)
        kind = (request.step.step.axes, request.dtype) if request.size < alone else None
        index, keys, size = self.open.pop(kind, (0, {request.key}, 0))
        if request.key in keys:
            index, keys, size = len(self.buckets), set(), 0
            self.buckets.append([])
        self.buckets[index].append(request)
        if kind and size + request.size < limit:
            self.open[kind] = index, keys | {request.key}, size + request.size
        return index


def start_bucket(
    bucket: Requests, shards: Sequence[Tensor] = (), into: list[Tensor] | None = None
) -> Wait[list[Tensor]]:
    shards, cause = shards or [r.shard() for r in bucket], bucket[0].plan.rank.cause(_WHY)
    place = bucket[0].plan.rank.place(lineage.of_all(r.weight for r in bucket))
    return start_gathers([request.step for request in bucket], shards, cause, place, into)


class _Orders(dict[bool, UnshardSchedule]):
    """The latest schedules that started with a weight, by whether their pass went backward."""


class Prefetcher:
    """The gathers of one step, or of one backward pass."""

    def __init__(self) -> None:
        self.rank = current()
        self.schedule: UnshardSchedule | None = None  # as this pass finds it
        # It keeps its weights alive, since keys have their ids and a pipeline's loans come and go.
        self.followed = UnshardSchedule()
        self.ahead: deque[Requests] = deque()
        self.flying: deque[tuple[Requests, Wait[list[Tensor]]]] = deque()
        self.ready: dict[object, Tensor] = {}
        self.kept: set[object] = set()  # the keys of those that stay ready
        self.storages: set[int] = set()  # the ids of those that have been read
        self.copies: dict[int, Tensor] = {}  # by a weight's id: its shard, uploaded to be gathered
        self.reported: dict[int, CollectiveEvent] = {}  # in a dry run, for each bucket

    def get(self, request: UnshardRequest, shard: Tensor | None, keep: bool) -> Tensor:
        """The gathered weight. Unless one request says to `keep` it, the next gathers it again."""
        key = request.key
        if key not in self.kept:
            self._follow(request)
        if key not in self.ready:
            self._wait_for(request, shard)
        self.copies.pop(id(request.weight), None)
        if keep:
            self.kept.add(key)
        return self.ready[key] if key in self.kept else self.ready.pop(key)

    def _follow(self, request: UnshardRequest) -> None:
        """Note a request for the next pass. The first one says which schedule this pass follows."""
        if consistency.is_first_call(self.rank):
            consistency.same_step(self.rank, f"gathers {request.dtype} {request.plan.source}")
        if self.schedule is None:
            assert isinstance(request.weight, ShardedTensor) and self.rank.step
            orders, backward = request.weight._state.caches[_Orders], self.rank.step.backward
            self.followed = known = orders.get(backward, self.followed)
            self.schedule = orders[backward] = UnshardSchedule(request.config)
            self.ahead.extend(b for b in known.buckets if all(map(self._is_current, b)))
        self._report(self.schedule.add(request), request)

    def _is_current(self, request: UnshardRequest) -> bool:
        return request.plan.rank is self.rank and layout_of(request.weight) is request.layout

    def _wait_for(self, request: UnshardRequest, shard: Tensor | None) -> None:
        key = request.key
        if self.rank.is_dry_run:
            self.ready[key] = request.weight.new_empty(request.step.shape, dtype=request.dtype)
            return
        if not any(r.key == key for bucket, _ in self.flying for r in bucket):
            self._start_up_to(request, shard)
        if self.ahead:
            self._start(self.ahead.popleft())
        while key not in self.ready:
            self._land()

    def _start_up_to(self, request: UnshardRequest, shard: Tensor | None) -> None:
        due = (i for i, b in enumerate(self.ahead, 1) if any(r.key == request.key for r in b))
        count = next(due, 0)
        if not count:
            self._start([request], () if shard is None else [shard])
        for _ in range(count):
            self._start(self.ahead.popleft())

    def _start(self, bucket: Requests, shards: Sequence[Tensor] = ()) -> None:
        self.storages.update(id(request.weight.untyped_storage()) for request in bucket)
        self.flying.append((bucket, start_bucket(bucket, shards or [*map(self._shard, bucket)])))

    def _shard(self, request: UnshardRequest) -> Tensor:
        copy = request.copy()
        if request.device != request.weight.device:
            self.copies[id(request.weight)] = copy
        return request.shard(copy)

    def _land(self) -> None:
        bucket, wait = self.flying.popleft()
        self.ready.update(zip((request.key for request in bucket), wait()))

    def land_all(self) -> None:
        while self.flying:
            self._land()

    def _report(self, bucket: int, request: UnshardRequest) -> None:
        """A dry run shows the buckets that later steps will send."""
        if self.rank.is_dry_run and (cause := self.rank.cause(_WHY)):
            event = CollectiveEvent(cause, "all_gather", len(request.step.group))
            self.reported.setdefault(bucket, event).add(request.step.sent(request.dtype.itemsize))
