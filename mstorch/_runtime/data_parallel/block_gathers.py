"""Gathering blocks of weights for replicas, one block ahead of its use."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import upload
from ..comm import Wait
from ..redistribute import Redistribution
from ..state import Rank
from ..tensor import bucket_bytes_of, layout_of
from .prefetch import BUCKET_BYTES, UnshardRequest, UnshardSchedule, start_bucket
from .replicas import Block, Errand


class Fetch(NamedTuple):
    """How a weight gets from its storage to its use."""

    weight: Tensor
    plan: Redistribution
    device: torch.device
    dtype: torch.dtype

    @property
    def copies(self) -> bool:
        return bool(self.plan.forward) or self[2:] != (self.weight.device, self.weight.dtype)


Fetches = Callable[[Block], list[Fetch]]


def start_block(fetches: Sequence[Fetch]) -> Wait[list[Tensor]]:
    shards = {id(f.weight): upload(torch.detach(f.weight), f.device, f.dtype) for f in fetches}
    schedule = UnshardSchedule(fetches[0].plan.rank.config)
    for weight, plan, *_ in fetches:
        if plan.forward:
            schedule.add(UnshardRequest(weight, shards[id(weight)], plan))
    flights = [(b, start_bucket(b, [shards[id(r.weight)] for r in b])) for b in schedule.buckets]

    def wait() -> list[Tensor]:
        for bucket, arrived in flights:
            shards.update(zip((id(request.weight) for request in bucket), arrived()))
        return list(shards.values())

    return wait


class InOrder:
    """For a pass in which all replicas need the same blocks in the same order."""

    def __init__(self, fetches: Fetches, expected: Sequence[Block]) -> None:
        self.fetches, self.expected = fetches, deque(expected)
        self.order: list[Block] = []  # as this pass finds it
        self.flying: deque[tuple[Block, Wait[list[Tensor]]]] = deque()

    def get(self, block: Block) -> list[Tensor]:
        self.order.append(block)
        while self.flying and self.flying[0][0] is not block:
            self.flying.popleft()[1]()
        if not self.flying:
            while self.expected and self.expected.popleft() is not block:
                pass
            self.flying.append((block, start_block(self.fetches(block))))
        _, wait = self.flying.popleft()
        # A small block, such as a last norm, must not keep the next large one from starting.
        while self.expected and all(_is_small(ahead) for ahead, _ in self.flying):
            ahead = self.expected.popleft()
            self.flying.append((ahead, start_block(self.fetches(ahead))))
            if len(self.flying) == 2:
                break
        return wait()

    def finish(self) -> None:
        while self.flying:
            self.flying.popleft()[1]()


def shard_bytes(weights: Iterable[Tensor]) -> int:
    """The bytes of rank 0's shards: the ranks must decide alike, also if theirs are uneven."""
    pairs = ((weight, layout_of(weight)) for weight in weights)
    return sum(prod(held.local_shape(0)) * w.itemsize if held else w.nbytes for w, held in pairs)


def _is_small(block: Block) -> bool:
    limit = bucket_bytes_of(block.weights[0]) or BUCKET_BYTES
    return 8 * shard_bytes(block.weights) < limit


class OnRequest:
    """For replicas that go their own ways. Each says what it needs, and all gather all of that.

    They also run each other's errands, such as lending their experts.
    """

    def __init__(
        self, fetches: Fetches, world: Rank, blocks: Sequence[Block], errands: Sequence[Errand]
    ) -> None:
        self.fetches, self.blocks, self.errands = fetches, blocks, errands
        self.ask = partial(world.transport.all_gather_object, why="generates with sharded weights")

    def _round(
        self, own: dict[int, object], work: Callable[[], list[Tensor]]
    ) -> list[Tensor] | None:
        """The result of this rank's own request, or None if nobody has asked for anything."""
        wanted = {number: facts for asked in self.ask(own) for number, facts in asked.items()}
        mine: list[Tensor] = []
        for number in sorted(wanted):
            if number in own:
                mine = work()
            elif number < 0:
                self.errands[~number](wanted[number])
            else:
                self._gather(self.blocks[number])
        return mine if wanted else None

    def _gather(self, block: Block) -> list[Tensor]:
        return start_block(self.fetches(block))()

    def get(self, block: Block) -> list[Tensor]:
        return self._round({self.blocks.index(block): None}, partial(self._gather, block)) or []

    def with_help(self, errand: Errand, facts: object, work: Callable[[], Tensor]) -> Tensor:
        """Do `work` while the replicas that have none of their own run `errand(facts)`."""
        (result,) = self._round({~self.errands.index(errand): facts}, lambda: [work()]) or []
        return result

    def finish(self) -> None:
        """Go on lending this rank's shards until every replica is done."""
        while self._round({}, list) is not None:
            pass
