"""The transport for CPU ranks on one host. It has no thread: data moves while a rank is in it."""

import ctypes
import os
import select
import socket
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base import ParallelError, no_dispatch, user_line
from .hang_report import LOST, OUT_OF_STEP
from .ledger import MEMORY, Route
from .links import Lane, Link
from .pairwise import Messages, PairwiseTransport, Subject, combined
from .staging import through_host
from .transport import MAIN, Group, Pieces, Request, Wait
from .watchdog import Watchdog

_SPIN_SECONDS = 1e-3  # Waking a sleeping core takes longer than most peers do.
_ONE_ROUND_BYTES = 2**17  # Up to this traffic, an all-reduce saves a round and sends everything.


class _Transfer(ABC):
    """A contiguous tensor on its way through some lanes, a chunk at a time."""

    def __init__(self, lanes: list[Lane], tensor: Tensor, subject: Subject) -> None:
        if not tensor.is_cpu:
            raise ParallelError(f"At {user_line()}, a CPU rank has a tensor on {tensor.device}.")
        self.lanes, self.tensor, self.address = lanes, tensor, tensor.data_ptr()
        self.stamp = subject.stamp(tensor.dtype, tensor.numel())
        self.size, self.done = tensor.nbytes, 0
        self.posted: list[tuple[Route, int]] = []  # its messages in the ledger

    @abstractmethod
    def advance(self) -> bool:
        """Copy the chunks that can be copied now, and say whether there were any."""

    def _next_size(self) -> int:
        return min(self.size - self.done, self.lanes[0].link.slot)


class _Send(_Transfer):
    def __init__(self, lane: Lane, tensor: Tensor, subject: Subject) -> None:
        super().__init__([lane], tensor, subject)
        lane.sends.append(self)

    def advance(self) -> bool:
        (lane,) = self.lanes
        if not lane.free or lane.sends[0] is not self:
            return False
        while lane.free and (size := self._next_size()):
            lane.put(self.address + self.done, size, self.stamp)
            self.done += size
        lane.link.flush()
        if self.done == self.size:
            lane.sends.popleft()
        return True


class _OtherCollective(Exception):
    """A peer has sent a message that belongs to another collective."""


class _Receive(_Transfer):
    def __init__(self, lanes: list[Lane], tensor: Tensor, subject: Subject) -> None:
        super().__init__(lanes, tensor, subject)
        for lane in lanes:
            lane.receives.append(self)

    def advance(self) -> bool:
        if not self._is_ready():
            return False
        while (size := self._next_size()) and self._is_ready():
            self._take(size)
            self.done += size
            for lane in self.lanes:
                lane.release()
        for lane in self.lanes:
            lane.link.flush(urgent=False)
            if self.done == self.size:
                lane.receives.popleft()
        return True

    def _is_ready(self) -> bool:
        for lane in self.lanes:
            if not lane.stamps or lane.receives[0] is not self:
                return False
            if lane.stamps[0] != self.stamp:
                raise _OtherCollective
        return True

    def _take(self, size: int) -> None:
        (lane,) = self.lanes
        ctypes.memmove(self.address + self.done, lane.link.address + lane.offset, size)


class _ReceiveAndReduce(_Receive):
    """Combines the peers' chunks, straight from their slots, with this rank's own term."""

    def __init__(
        self, lanes: list[Lane], out: Tensor, subject: Subject, op: str, own: Tensor, position: int
    ) -> None:
        super().__init__(lanes, out, subject)
        self.op, self.own, self.position = op, own, position
        self.readers: list[_Send] = []  # They must have passed a chunk before it is overwritten.

    def _is_ready(self) -> bool:
        return super()._is_ready() and all(send.done > self.done for send in self.readers)

    def _take(self, size: int) -> None:
        with no_dispatch():
            own, out = self.own, self.tensor
            start, count = self.done // out.itemsize, size // out.itemsize
            if size < self.size:
                own, out = own[start : start + count], out[start : start + count]
            terms = [
                torch.frombuffer(lane.link.memory, dtype=out.dtype, count=count, offset=lane.offset)
                for lane in self.lanes
            ]
            terms.insert(self.position, own)
            combined(terms, self.op, out)


class SharedMemoryTransport(PairwiseTransport):
    """Groups within the host use the links, and any other group uses the `network`."""

    watchdog: Watchdog

    def __init__(self, network: PairwiseTransport, links: dict[int, Link], dog: Watchdog) -> None:
        super().__init__(network.rank, network.world)
        self.network, self.links, self.watchdog = network, links, dog
        self.near = {self.rank, *links}
        self.transfers: list[_Transfer] = []  # the unfinished ones, oldest first
        self.sockets = {link.socket.fileno(): link for link in links.values()}
        self.poller = select.poll()
        for descriptor in self.sockets:
            self.poller.register(descriptor, select.POLLIN)
        self.spin = _SPIN_SECONDS * (len(self.near) <= len(os.sched_getaffinity(0)))
        self.error: ParallelError | None = None
        dog.wakers.append(self._wake)

    def prepare(self, group: Group, channel: int = MAIN) -> None:
        if not self.near.issuperset(group):
            self.network.prepare(group, channel)

    def process_group(self, group: Group) -> ProcessGroup | None:
        return self.network.process_group(group)

    def _wake(self) -> None:
        """Unlike closing, this ends a running wait, and works while a forked worker has a copy."""
        for link in list(self.links.values()):
            with suppress(OSError):
                link.socket.shutdown(socket.SHUT_RDWR)

    def drain(self) -> None:
        self.refuse_worker()
        self._finish(list(self.transfers))
        self.network.drain()

    def close(self) -> None:
        self._wake()
        self.network.close()
        for link in self.links.values():
            link.socket.close()
            link.lanes.clear()  # They point back at it, and would delay freeing its memory.
        self.near, self.links, self.sockets = {self.rank}, {}, {}

    def start(self, request: Request) -> Wait[Tensor]:
        kind, group, (x, *_) = request[:3]
        if x.is_cuda:
            return through_host(self.start, request)
        if len(group) == 1 or not self.near.issuperset(group):
            return self.network.start(request)
        if kind == "all_reduce" and (len(group) == 2 or x.nbytes * len(group) <= _ONE_ROUND_BYTES):
            x = x.detach().contiguous() if x.requires_grad else x.contiguous()
            return self._reduce(request, [x] * len(group), x if request.scratch else None)
        if kind == "reduce_scatter":
            return self._reduce(request, [piece.detach().contiguous() for piece in request.sends])
        return super().start(request)

    def _swap(self, subject: Subject, sends: Pieces, receives: Pieces, group: Group) -> Wait[None]:
        swap = super()._swap if self.near.issuperset(group) else self.network._swap
        return swap(subject, sends, receives, group)

    def _post(self, subject: Subject, sends: Messages, receives: Messages) -> Wait[None]:
        transfers: list[_Transfer] = [*self._sends(subject, sends)]
        for peer, buffer in receives:
            transfers.append(_Receive([self.links[peer].lanes[subject.channel]], buffer, subject))
        return self._begin(transfers)

    def _reduce(self, request: Request, pieces: Pieces, out: Tensor | None = None) -> Wait[Tensor]:
        """The pieces must be contiguous."""
        kind, group, _, _, channel, op, _, place, _ = request
        subject = Subject(f"{kind} {op} of {request.sends[0].numel()}", channel, place)
        position = group.index(self.rank)
        total = torch.empty_like(pieces[position]) if out is None else out
        messages = [pair for pair in zip(group, pieces) if pair[0] != self.rank and pair[1].numel()]
        sends, reduces = self._sends(subject, messages), []
        if total.numel():
            lanes = [self.links[peer].lanes[channel] for peer in group if peer != self.rank]
            reduce = _ReceiveAndReduce(
                lanes, total.view(-1), subject, op, pieces[position].view(-1), position
            )
            reduce.readers = [send for send in sends if send.address == reduce.address]
            reduces.append(reduce)
        arrived = self._begin([*sends, *reduces])
        return lambda: arrived() or total

    def _sends(self, subject: Subject, messages: Messages) -> list[_Send]:
        return [_Send(self.links[peer].lanes[subject.channel], x, subject) for peer, x in messages]

    def _begin(self, transfers: list[_Transfer]) -> Wait[None]:
        if self.error:
            raise self.error
        self.transfers += transfers
        post = self.watchdog.ledger.post
        for transfer in transfers:
            if is_send := isinstance(transfer, _Send):
                transfer.advance()  # A late peer then finds the first chunks waiting.
            for lane in transfer.lanes:
                ends = (self.rank, lane.link.peer) if is_send else (lane.link.peer, self.rank)
                route = MEMORY, lane.channel, *ends
                transfer.posted.append((route, post(route, transfer.stamp)))
        return lambda: self._finish(transfers)

    def _finish(self, transfers: list[_Transfer]) -> None:
        """Advance every transfer, also of other collectives, until these transfers are done."""
        if self.error:
            raise self.error
        self.watchdog.awaited = peers = [lane.link.peer for t in transfers for lane in t.lanes]
        try:
            while any(t.done < t.size for t in transfers):
                moved = [t.advance() for t in self.transfers if t.done < t.size]
                if not any(moved):
                    self._take_notes(transfers, peers)
        except _OtherCollective:
            self._give_up(OUT_OF_STEP, peers)
        finally:
            self.watchdog.awaited = self.watchdog.blocked_on = ()
            self.transfers = [t for t in self.transfers if t.done < t.size]

    def _take_notes(self, transfers: list[_Transfer], peers: list[int]) -> None:
        """Wait until some peer has sent or freed a chunk."""
        events = self.poller.poll(0)
        if not events:
            if any(_is_broken(transfer) for transfer in transfers):
                self._give_up(LOST, peers)
            self.watchdog.blocked_on = [m for t in transfers if t.done < t.size for m in t.posted]
            events = self._sleep() or self._give_up(self.watchdog.timed_out, peers)
        for descriptor, _ in events:
            link = self.sockets[descriptor]
            link.read()
            if link.closed:
                self.poller.unregister(descriptor)

    def _sleep(self) -> list[tuple[int, int]]:
        deadline = time.perf_counter() + self.spin
        while time.perf_counter() < deadline:
            if events := self.poller.poll(0):
                return events
            os.sched_yield()  # The peer may be waiting for this very core.
        return self.poller.poll(min(1000 * self.watchdog.limit, 2**31 - 1))

    def _give_up(self, trouble: str, peers: list[int]) -> NoReturn:
        self.error = self.watchdog.failure(trouble, peers)
        self._wake()  # Those who wait for this rank may stop too.
        raise self.error from None


def _is_broken(transfer: _Transfer) -> bool:
    """Whether it needs more from a peer that has gone than that peer has already sent."""
    return transfer.done < transfer.size and any(
        lane.link.closed and (isinstance(transfer, _Send) or not lane.stamps)
        for lane in transfer.lanes
    )
