"""The transport for CPU ranks on one host. It has no thread: data moves while a rank is in it."""

from __future__ import annotations

import ctypes
import os
import select
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._sharding.layout import Axes
from .errors import ParallelError, user_line
from .links import Lane, Link
from .roll_call import LOST
from .torch_private import no_dispatch
from .transport import MAIN, Group, Messages, Pairwise, Wait, combined, stamp
from .watch import Watch

_SPIN_SECONDS = 1e-3  # Waking a sleeping core takes longer than most peers do.
_ONE_ROUND_BYTES = 2**17  # Up to this traffic, an all-reduce saves a round and sends everything.


class _Transfer:
    """A contiguous tensor on its way through some lanes, a chunk at a time."""

    def __init__(self, lanes: list[Lane], tensor: Tensor, kind: str) -> None:
        if not tensor.is_cpu:
            raise ParallelError(f"At {user_line()}, a CPU rank has a tensor on {tensor.device}.")
        self.lanes, self.tensor, self.address = lanes, tensor, tensor.data_ptr()
        self.stamp = stamp(kind, lanes[0].channel, tensor.dtype, tensor.numel())
        self.size, self.done = tensor.nbytes, 0

    def advance(self) -> bool:
        """Move the chunks that can be moved now, and say whether there were any."""
        raise NotImplementedError

    def _next_size(self) -> int:
        return min(self.size - self.done, self.lanes[0].link.slot)


class _Send(_Transfer):
    def __init__(self, lane: Lane, tensor: Tensor, kind: str) -> None:
        super().__init__([lane], tensor, kind)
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


class _Mismatch(Exception):
    """A peer has sent a message that belongs to another collective."""


class _Receive(_Transfer):
    def __init__(self, lanes: list[Lane], tensor: Tensor, kind: str) -> None:
        super().__init__(lanes, tensor, kind)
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
                raise _Mismatch(lane.link.peer)
        return True

    def _take(self, size: int) -> None:
        (lane,) = self.lanes
        ctypes.memmove(self.address + self.done, lane.link.address + lane.offset, size)


class _Reduce(_Receive):
    """Combines the peers' chunks, straight from their slots, with this rank's own term."""

    def __init__(
        self, lanes: list[Lane], out: Tensor, kind: str, op: str, own: Tensor, position: int
    ) -> None:
        super().__init__(lanes, out, kind)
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


class SharedMemory(Pairwise):
    """Groups within the host use the links, and any other group uses the `network`."""

    def __init__(self, network: Pairwise, links: dict[int, Link], watch: Watch) -> None:
        super().__init__(network.rank, network.world)
        self.network, self.links, self.watch = network, links, watch
        self.near = {self.rank, *links}
        self.transfers: list[_Transfer] = []  # the unfinished ones, oldest first
        self.sockets = {link.socket.fileno(): link for link in links.values()}
        self.poller = select.poll()
        for descriptor in self.sockets:
            self.poller.register(descriptor, select.POLLIN)
        self.spin = _SPIN_SECONDS * (len(self.near) <= len(os.sched_getaffinity(0)))
        self.error: ParallelError | None = None

    def prepare(self, axes: Axes, channel: int = MAIN) -> None:
        if len(self.near) < self.world:
            self.network.prepare(axes, channel)

    def process_group(self, axes: Axes) -> Any:
        return self.network.process_group(axes)

    def drain(self) -> None:
        self._finish(list(self.transfers))
        self.network.drain()

    def close(self) -> None:
        for link in self.links.values():
            link.socket.close()
            link.lanes.clear()  # They point back at it, and would delay freeing its memory.
        self.near, self.links, self.sockets = {self.rank}, {}, {}

    def _swap(
        self,
        kind: str,
        sends: Sequence[Tensor],
        receives: Sequence[Tensor],
        group: Group,
        channel: int,
    ) -> Wait:
        swap = super()._swap if self.near.issuperset(group) else self.network._swap
        return swap(kind, sends, receives, group, channel)

    def _post(self, kind: str, sends: Messages, receives: Messages, channel: int) -> Wait:
        transfers: list[_Transfer] = [*self._sends(kind, sends, channel)]
        for peer, buffer in receives:
            transfers.append(_Receive([self.links[peer].lanes[channel]], buffer, kind))
        return self._start(transfers, None)

    def _reduce_scatter(
        self, pieces: Sequence[Tensor], group: Group, op: str, channel: int
    ) -> Wait:
        if len(group) == 1 or not self.near.issuperset(group):
            return self.network._reduce_scatter(pieces, group, op, channel)
        own = pieces[group.index(self.rank)]
        pieces = [piece.detach().contiguous() for piece in pieces]
        return self._reduce("reduce_scatter", pieces, own.new_empty(own.shape), group, op, channel)

    def _all_reduce(self, x: Tensor, group: Group, op: str, channel: int, scratch: bool) -> Wait:
        if not self.near.issuperset(group):
            return self.network._all_reduce(x, group, op, channel, scratch)
        size, x = len(group), x.detach().contiguous() if x.requires_grad else x.contiguous()
        result = x if scratch else torch.empty_like(x)
        if size == 2 or x.nbytes * size <= _ONE_ROUND_BYTES:
            return self._reduce("all_reduce", [x] * size, result, group, op, channel)
        places = result.view(-1).tensor_split(size)
        share = places[group.index(self.rank)]
        pieces = x.view(-1).tensor_split(size)
        summed = self._reduce("all_reduce's shares", pieces, share, group, op, channel)

        def wait() -> Tensor:
            summed()
            self._swap("all_reduce's sums", [share] * size, places, group, channel)()
            return result

        return wait

    def _reduce(
        self, kind: str, pieces: Sequence[Tensor], out: Tensor, group: Group, op: str, channel: int
    ) -> Wait:
        """Send each member its contiguous piece, and combine those for this rank in `out`."""
        kind, position = f"{kind} {op}", group.index(self.rank)
        messages = [pair for pair in zip(group, pieces) if pair[0] != self.rank and pair[1].numel()]
        sends = self._sends(kind, messages, channel)
        if not out.numel():
            return self._start([*sends], out)
        lanes = [self.links[peer].lanes[channel] for peer in group if peer != self.rank]
        reduce = _Reduce(lanes, out.view(-1), kind, op, pieces[position].view(-1), position)
        reduce.readers = [send for send in sends if send.address == reduce.address]
        return self._start([*sends, reduce], out)

    def _sends(self, kind: str, messages: Messages, channel: int) -> list[_Send]:
        return [_Send(self.links[peer].lanes[channel], piece, kind) for peer, piece in messages]

    def _start(self, transfers: list[_Transfer], result: Tensor | None) -> Wait:
        if self.error:
            raise self.error
        self.transfers += transfers
        for transfer in transfers:  # A late peer then finds the first chunks waiting.
            if isinstance(transfer, _Send):
                transfer.advance()
        return lambda: self._finish(transfers) or result

    def _finish(self, transfers: list[_Transfer]) -> Any:
        """Move whatever can move, also of other collectives, until these transfers are done."""
        if self.error:
            raise self.error
        watch = self.watch
        watch.awaited = peers = [lane.link.peer for t in transfers for lane in t.lanes]
        try:
            while any(t.done < t.size for t in transfers):
                moved = [t.advance() for t in self.transfers if t.done < t.size]
                if not any(moved):
                    self._take_notes(transfers, peers)
        except _Mismatch as mismatch:
            self._give_up(f"got a message of another collective from rank {mismatch}", peers)
        finally:
            watch.awaited = ()
            self.transfers = [t for t in self.transfers if t.done < t.size]

    def _take_notes(self, transfers: list[_Transfer], peers: list[int]) -> None:
        """Wait until some peer has sent or freed a chunk."""
        events = self.poller.poll(0)
        if not events:
            if any(_is_cut(transfer) for transfer in transfers):
                self._give_up(LOST, peers)
            events = self._sleep() or self._give_up(self.watch.timed_out, peers)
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
        return self.poller.poll(min(1000 * self.watch.limit, 2**31 - 1))

    def _give_up(self, trouble: str, peers: list[int]) -> NoReturn:
        self.error = self.watch.failure(trouble, peers)
        for link in self.links.values():  # Those who wait for this rank may stop too.
            link.socket.close()
        raise self.error from None


def _is_cut(transfer: _Transfer) -> bool:
    """Whether it needs more from a peer that has gone than that peer has already sent."""
    return transfer.done < transfer.size and any(
        lane.link.closed and (isinstance(transfer, _Send) or not lane.stamps)
        for lane in transfer.lanes
    )
