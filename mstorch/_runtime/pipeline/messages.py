"""Tensors on their way between stages.

NCCL has no tags and shared memory has few lanes, so messages from one rank to another keep their
order, on a channel for each direction. The receiver knows the sender's order, and takes early
messages in before the one that it needs. A send never blocks.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import Effect, host_call
from ..comm import DOWN, UP, CollectiveEvent, Wait
from .ghosts import Slot
from .schedules import BACKWARD, FORWARD, Action
from .stages import Stages

_WHY = {FORWARD: "sends a tensor to a later stage", BACKWARD: "sends a gradient back to its stage"}


class Edge(NamedTuple):
    """A tensor that one chunk hands to a later one."""

    source: int
    target: int
    slot: Slot
    layout: Layout


class EdgeMessage(NamedTuple):
    kind: str
    part: int
    number: int  # of its edge in the walk
    edge: Edge

    @property
    def ends(self) -> tuple[int, int]:
        """The sending chunk, and the receiving one."""
        source, target = self.edge[:2]
        return (source, target) if self.kind == FORWARD else (target, source)

    @property
    def writer(self) -> Action:
        return Action(self.kind, self.ends[0], self.part)

    @property
    def reader(self) -> Action:
        return Action(self.kind, self.ends[1], self.part)


def messages_of(kind: str, part: int, edges: list[Edge]) -> list[EdgeMessage]:
    """The messages of a pass through the whole model, in the order in which they are sent."""
    found = [EdgeMessage(kind, part, *pair) for pair in enumerate(edges)]
    if kind != BACKWARD:
        return found if kind == FORWARD else []
    return sorted((m for m in found if m.edge.slot.is_tracked), key=lambda m: -m.edge.target)


@host_call(Effect.READS)
def _is_set(flag: Tensor) -> bool:
    return bool(flag.item())


class _Opened(set[int]):
    """The peers with which a rank has its channels open."""


class Mailbox:
    """A gradient comes with a flag from host to host, which says whether there is any."""

    def __init__(self, stages: Stages) -> None:
        self.stages, self.transport = stages, stages.world.transport
        self.expected: dict[int, deque[EdgeMessage]] = defaultdict(deque)  # by the sending rank
        self.posted: dict[EdgeMessage, Wait[Tensor | None]] = {}
        self.sending: list[tuple[EdgeMessage, list[Wait[Tensor]]]] = []

    def _peer(self, chunk: int) -> int:
        return self.stages.column[chunk % self.stages.count]

    def _is_local(self, message: EdgeMessage) -> bool:
        return all(map(self.stages.holds, message.ends))

    def open(self, edge: Edge) -> None:
        """Both ends call this at one point of a walk, since a group's first use blocks."""
        stages, opened = self.stages, self.stages.world.caches[_Opened]
        ends = sorted(map(self._peer, edge[:2]))
        if ends[0] == ends[1] or stages.world.index not in ends or stages.world.is_dry_run:
            return
        if (peer := sum(ends) - stages.world.index) not in opened:
            opened.add(peer)
            note = torch.zeros(1, device=stages.world.device)
            for sender, channel in zip(ends, (UP, DOWN)):
                start = self.transport.receive if sender == peer else self.transport.send
                start(note, peer, None, channel)()

    def send(self, message: EdgeMessage, tensor: Tensor | None) -> None:
        """The tensor must not change afterwards."""
        stages, (sender, receiver), edge = self.stages, message.ends, message.edge
        cause = stages.rank.cause(_WHY[message.kind], backward=message.kind == BACKWARD)
        shape = edge.layout.local_shape(stages.rank.index)
        if self._is_local(message):
            self.posted[message] = lambda: tensor
            if cause and (sender - receiver) % stages.count:
                size = torch.Size(shape).numel() * edge.slot.dtype.itemsize
                CollectiveEvent(cause, "send", 2).add(size)
            return
        peer = self._peer(receiver)
        channel = UP if stages.world.index < peer else DOWN
        data = edge.slot.room(stages.rank, shape).zero_() if tensor is None else tensor
        waits = [self.transport.send(data.contiguous(), peer, cause, channel)]
        if message.kind == BACKWARD:
            flag = torch.tensor([tensor is not None], device="cpu")
            waits.append(self.transport.send(flag, peer, None, channel))
        self.sending.append((message, waits))

    def expect(self, message: EdgeMessage) -> None:
        """Call this in the order in which each stage sends."""
        if self.stages.holds(message.ends[1]) and not self._is_local(message):
            self.expected[self._peer(message.ends[0])].append(message)

    def post(self, message: EdgeMessage) -> None:
        """Start receiving an expected message, and those that are sent before it."""
        stages, peer = self.stages, self._peer(message.ends[0])
        channel = UP if peer < stages.world.index else DOWN
        while message not in self.posted and not self._is_local(message):
            first = self.expected[peer].popleft()
            self.posted[first] = self._receive(first, peer, channel)

    def _receive(self, message: EdgeMessage, peer: int, channel: int) -> Wait[Tensor | None]:
        rank, edge = self.stages.rank, message.edge
        data = edge.slot.room(rank, edge.layout.local_shape(rank.index))
        flag = torch.ones(1, dtype=torch.bool, device="cpu")
        cause = rank.cause("waits for another stage", backward=message.kind == BACKWARD)
        waits = [self.transport.receive(data, peer, cause, channel)]
        if message.kind == BACKWARD:
            waits.append(self.transport.receive(flag, peer, None, channel))

        def wait() -> Tensor | None:
            for arrived in waits:
                arrived()
            return data if _is_set(flag) else None

        return wait

    def take(self, message: EdgeMessage) -> Tensor | None:
        self.post(message)
        return self.posted.pop(message)()

    def release(self, is_read: Callable[[EdgeMessage], bool] = bool) -> None:
        """Wait for the sends that `is_read` names, and so free their tensors."""
        sending, self.sending = self.sending, []
        for message, waits in sending:
            if not is_read(message):
                self.sending.append((message, waits))
                continue
            for wait in waits:
                wait()
