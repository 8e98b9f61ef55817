"""What the engine asks of a network."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..._sharding.redistribution import all_reduce_sent
from ..base import ParallelError, accumulator, packing, user_line
from .cause import Cause, CollectiveEvent
from .relay import exchange, finish_message, relaying, start_message
from .watchdog import Watchdog

T = TypeVar("T")
Group = tuple[int, ...]
Wait = Callable[[], T]
Pieces = packing.Pieces

# Messages keep their order only within a channel. Mirrors run behind the other collectives, sends
# go ahead of them, and SIDE carries Python objects. Between stages, each direction has its own.
MAIN, MIRROR, P2P, SIDE, UP, DOWN = CHANNELS = range(6)

VALUES = "exchanges values"


def in_worker() -> ParallelError:
    return ParallelError(
        f"The line {user_line()} needs the other ranks, but runs in a worker process, which has no "
        "connection to them. Read global values in the rank itself, with asnumpy() or "
        "full_tensor(), and give the worker those."
    )


class Request(NamedTuple):
    """One collective. Pieces follow the order of the group; a reduction has no `receives`."""

    kind: str  # all_reduce, reduce_scatter, all_gather, all_to_all, broadcast or send
    group: Group
    sends: Pieces
    receives: Pieces = ()
    channel: int = MAIN
    op: str = "sum"
    scratch: bool = False  # whether an all-reduce may overwrite its input
    place: int = 0  # in the program. Members that name different places raise, and never mix.
    wide: bool = False  # whether a sum of halves travels as float32


def travels_as(dtype: torch.dtype, op: str, wide: bool) -> torch.dtype:
    """The type of a reduction on every transport, so that a plan's bytes hold on all of them.

    NCCL reduces neither int16 nor float8, and the extremes of floats reach it as int32 or int64.
    """
    if dtype == torch.int16:
        return torch.int32
    return accumulator(dtype) if wide or dtype.itemsize == 1 or op in ("max", "min") else dtype


class Transport(ABC):
    """Collectives on plain tensors. Each returns a function that waits for its result.

    Nobody may write to a tensor that is being sent. Several collectives may be in flight on a
    channel, if all members start them and wait for them in one order.
    """

    watchdog: Watchdog | None = None  # keeps the time limit, where ranks are processes
    runs_ahead = False  # whether a wait returns at once, and leaves the waiting to a GPU

    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.everyone: Group = tuple(range(world))
        self.global_ranks = self.everyone  # the members' numbers in torch.distributed
        self.pid = os.getpid()

    def refuse_worker(self) -> None:
        """A forked process shares its parent's connections, and would take its messages."""
        if os.getpid() != self.pid:
            raise in_worker()

    def all_reduce(
        self,
        x: Tensor,
        group: Group,
        cause: Cause | None,
        op: str = "sum",
        channel: int = MAIN,
        scratch: bool = False,
        place: int = 0,
        wide: bool = False,
    ) -> Wait[Tensor]:
        if len(group) == 1:
            return x.clone
        terms = [x] * len(group)
        request = Request("all_reduce", group, terms, (), channel, op, scratch, place, wide)
        return self.run(request, cause)

    def broadcast(self, x: Tensor, root: int, group: Group, cause: Cause | None) -> Tensor:
        result, nothing = x.new_empty(x.shape), x.new_empty(0)
        sends = [x if self.rank == root else nothing] * len(group)
        receives = [result if peer == root else nothing for peer in group]
        self.run(Request("broadcast", group, sends, receives), cause)()
        return result

    def send(self, x: Tensor, peer: int, cause: Cause | None, channel: int = P2P) -> Wait[Tensor]:
        """Two ranks must post their sends and receives to each other in matching order."""
        return self._one_way(x, self.rank, peer, cause, channel)

    def receive(
        self, buffer: Tensor, peer: int, cause: Cause | None, channel: int = P2P
    ) -> Wait[Tensor]:
        return self._one_way(buffer, peer, self.rank, cause, channel)

    def _one_way(
        self, x: Tensor, sender: int, receiver: int, cause: Cause | None, channel: int
    ) -> Wait[Tensor]:
        pair, nothing = (min(sender, receiver), max(sender, receiver)), x.new_empty(0)
        sends = [x if self.rank == sender != peer else nothing for peer in pair]
        receives = [x if self.rank == receiver != peer else nothing for peer in pair]
        self.prepare(pair, channel)
        return self.run(Request("send", pair, sends, receives, channel), cause)

    def run(self, request: Request, cause: Cause | None) -> Wait[Tensor]:
        """Start any collective. One with `receives` fills them, and its result means nothing."""
        kind, group, sends, receives = request[:4]
        if not receives and sends[0].itemsize < 4:
            dtype = travels_as(sends[0].dtype, request.op, request.wide)
            if dtype != sends[0].dtype:
                return self._run_as(dtype, request, cause)
        if len(group) > 1:
            self.refuse_worker()
        start = self._relayed if relaying.relay else self.start
        if cause is None or len(group) == 1:
            return start(request)
        event = self.event(cause, kind, group, request.channel, receives)
        own = group.index(self.rank)
        if kind == "all_reduce":
            event.add(all_reduce_sent(sends[0].numel(), len(group), own) * sends[0].itemsize)
        else:
            event.add(sum(x.numel() * x.itemsize for i, x in enumerate(sends) if i != own))
        return partial(event.timed, event.timed(partial(start, request), "start"))

    def _relayed(self, request: Request) -> Wait[Tensor]:
        return partial(finish_message, start_message(self, request))

    def event(
        self, cause: Cause, kind: str, group: Group, channel: int, receives: Pieces = ()
    ) -> CollectiveEvent:
        members = tuple(self.global_ranks[peer] for peer in group)
        senders = tuple(
            members[i]
            for i, peer in enumerate(group)
            if peer != self.rank and (not receives or receives[i].numel())
        )
        return CollectiveEvent(cause, kind, len(group), members, channel, senders)

    def _run_as(self, dtype: torch.dtype, request: Request, cause: Cause | None) -> Wait[Tensor]:
        pieces, narrow = request.sends, request.sends[0].dtype
        if request.kind == "all_reduce":
            pieces = [pieces[0].to(dtype)] * len(pieces)
        else:
            pieces = packing.views_like(packing.packed(pieces).to(dtype), pieces)
        total = self.run(request._replace(sends=pieces, scratch=True), cause)
        return lambda: total().to(narrow)

    @abstractmethod
    def start(self, request: Request) -> Wait[Tensor]:
        """What a transport implements. The engine calls `run`."""

    def all_gather_object(self, value: T, group: Group | None = None, why: str = VALUES) -> list[T]:
        """Every member's small Python value, by way of the host and never of a GPU.

        All members raise unless they give the same reason.
        """
        if relaying.relay and len(group or self.everyone) > 1:
            return exchange(self, value, group, why)
        return self.gather_objects(value, group, why)

    @abstractmethod
    def gather_objects(self, value: T, group: Group | None, why: str) -> list[T]:
        """What a transport implements. The engine calls `all_gather_object`."""

    def prepare(self, group: Group, channel: int = MAIN) -> None:  # noqa: B027
        """The members call this, in one order and never in backward, before they use a group."""

    def process_group(self, group: Group) -> ProcessGroup | None:
        """torch's own group, where there is one. The members make the first call together."""
        return None

    def drain(self) -> None:  # noqa: B027
        """Wait for the collectives that a failed step has started, which still use its buffers."""

    def close(self) -> None:  # noqa: B027
        """Free what the transport holds. Its peers then know that this rank has gone."""


class SubTransport(Transport):
    """Some of another transport's ranks, numbered from 0. The others take no part."""

    def __init__(self, parent: Transport, ranks: Group) -> None:
        super().__init__(ranks.index(parent.rank), len(ranks))
        self.parent, self.ranks, self.watchdog = parent, ranks, parent.watchdog
        self.pid, self.runs_ahead = parent.pid, parent.runs_ahead
        self.global_ranks = tuple(parent.global_ranks[rank] for rank in ranks)

    def _in_parent(self, group: Group) -> Group:
        return tuple(self.ranks[rank] for rank in group)

    def start(self, request: Request) -> Wait[Tensor]:
        return self.parent.start(request._replace(group=self._in_parent(request.group)))

    def gather_objects(self, value: T, group: Group | None, why: str) -> list[T]:
        return self.parent.gather_objects(value, self._in_parent(group or self.everyone), why)

    def prepare(self, group: Group, channel: int = MAIN) -> None:
        self.parent.prepare(self._in_parent(group), channel)

    def process_group(self, group: Group) -> ProcessGroup | None:
        return self.parent.process_group(self._in_parent(group))

    def drain(self) -> None:
        self.parent.drain()


class DryRunTransport(Transport):
    """Sends nothing and answers with shapes, as if every rank were like this one."""

    def event(
        self, cause: Cause, kind: str, group: Group, channel: int, receives: Pieces = ()
    ) -> CollectiveEvent:
        """Its groups may be huge, and nobody waits in them."""
        return CollectiveEvent(cause, kind, len(group))

    def gather_objects(self, value: T, group: Group | None, why: str) -> list[T]:
        return [value] * len(group or self.everyone)

    def start(self, request: Request) -> Wait[Tensor]:
        own = request.sends[request.group.index(self.rank)]
        return lambda: own.new_empty(own.shape, device="meta")
