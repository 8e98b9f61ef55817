"""Transports for ranks that are threads of one process. They take turns, so a deadlock is seen."""

import copy
import os
import random
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from ..base import ParallelError, user_line
from ..base.generators import get_state, set_state
from ..base.torch_private import loopback_gloo
from .gloo import GlooTransport
from .hang_report import OUT_OF_STEP, SAME_STEPS
from .links import Link, new_memory
from .pairwise import Messages, PairwiseTransport, Subject
from .shared_memory import SharedMemoryTransport
from .transport import SIDE, Group, T, Transport, Wait
from .watchdog import Watchdog

_Address = tuple[int, int, int]  # sender, receiver, channel
_MOST_REAL_RANKS = 8


class Stopped(BaseException):
    """Unwinds a rank that can never go on."""


def _saved_generators() -> Callable[[], None]:
    """A function that restores the global generators. Each process would have its own."""
    device = torch.device("cpu")  # The current GPU's counts too, once it is in use.
    of_torch, of_numpy, own = get_state(device), np.random.get_state(), random.getstate()

    def restore() -> None:
        set_state(device, of_torch)
        np.random.set_state(of_numpy)
        random.setstate(own)

    return restore


class Scheduler:
    """Runs one rank at a time, and notices when none can run."""

    def __init__(self, world: int) -> None:
        self.turns = [threading.Semaphore(0) for _ in range(world)]
        self.ready: dict[int, Callable[[], bool]] = dict.fromkeys(range(world), lambda: True)
        self.restore_generators = _saved_generators()
        self.generators = [self.restore_generators] * world
        # An item and its receiver meet in a list, which whoever comes first has put in a queue.
        self.unread: dict[_Address, deque[list[object]]] = defaultdict(deque)
        self.expected: dict[_Address, deque[list[object]]] = defaultdict(deque)
        self.stuck: dict[int, str] = {}
        self.stopping = False
        self.out_of_step = False  # Once one rank has found that, those that wait for it raise too.

    def run(self, threads: list[threading.Thread]) -> None:
        for thread in threads:
            thread.start()
        self.turns[0].release()
        try:
            for thread in threads:
                thread.join()
        finally:
            self.stopping = True
            self.restore_generators()

    def send(self, address: _Address, item: object) -> None:
        if self.expected[address]:
            self.expected[address].popleft().append(item)
        else:
            self.unread[address].append([item])

    def receive(self, rank: int, peers: Sequence[int], channel: int) -> Wait[list[Any]]:
        """Claim the next item from each peer; the returned function waits for them."""
        slots = []
        for address in ((peer, rank, channel) for peer in peers):
            slots.append(self.unread[address].popleft() if self.unread[address] else [])
            if not slots[-1]:
                self.expected[address].append(slots[-1])

        def wait() -> list[object]:
            if not all(slots):
                self.pause(rank, lambda: all(slots))
            return [slot[0] for slot in slots]

        return wait

    def pause(self, rank: int, ready: Callable[[], bool]) -> None:
        self.ready[rank] = ready
        self.hand_over(rank)
        self.take_turn(rank)

    def hand_over(self, rank: int) -> None:
        self.generators[rank] = _saved_generators()
        waiting = sorted(self.ready, key=lambda r: (r - rank - 1) % len(self.turns))
        runnable = next((r for r in waiting if self.stopping or self.ready[r]()), None)
        if runnable is None and waiting:
            self.stopping, runnable = True, waiting[0]
        if runnable is not None:
            self.turns[runnable].release()

    def take_turn(self, rank: int) -> None:
        self.turns[rank].acquire()
        del self.ready[rank]
        if self.stopping and self.out_of_step:
            raise self.drift(rank)
        if self.stopping:
            self.stuck[rank] = user_line()
            raise Stopped
        self.generators[rank]()

    def drift(self, rank: int, trouble: str = OUT_OF_STEP) -> ParallelError:
        self.out_of_step = True
        return ParallelError(f"Rank {rank} at {user_line()} {trouble}. {SAME_STEPS}")

    def check(self, rank: int, peer: int, expected: str, got: str) -> None:
        if got != expected:
            detail = f"it expected {expected} from rank {peer} and got {got}"
            raise self.drift(rank, f"{OUT_OF_STEP}: {detail}")


class _Threads(PairwiseTransport):
    def __init__(self, rank: int, world: int, scheduler: Scheduler) -> None:
        super().__init__(rank, world)
        self.scheduler = scheduler

    def _post(self, subject: Subject, sends: Messages, receives: Messages) -> Wait[None]:
        channel = subject.channel
        for peer, piece in sends:
            self.scheduler.send((self.rank, peer, channel), (subject, piece.detach().clone()))
        arrived = self.scheduler.receive(self.rank, [peer for peer, _ in receives], channel)

        def wait() -> None:
            for (peer, buffer), (sent, piece) in zip(receives, arrived()):
                self.scheduler.check(self.rank, peer, _label(subject, buffer), _label(sent, piece))
                buffer.copy_(piece.view(buffer.shape))

        return wait

    def _gather_objects(self, value: T, group: Group) -> list[T]:
        value = copy.deepcopy(value)
        for peer in group:
            self.scheduler.send((self.rank, peer, SIDE), value)
        return self.scheduler.receive(self.rank, group, SIDE)()


class _ThreadsOnGloo(GlooTransport):
    """Real gloo messages. A rank blocks in gloo only once its peers have posted their side."""

    def __init__(self, backend: dist.ProcessGroup, scheduler: Scheduler) -> None:
        super().__init__(backend, registered=False)
        self.scheduler = scheduler

    def _post(self, subject: Subject, sends: Messages, receives: Messages) -> Wait[None]:
        done, channel = super()._post(subject, sends, receives), subject.channel
        peers = sorted({peer for peer, _ in sends + receives})
        sent, expected = (
            dict.fromkeys(peers, "no message") | {peer: _label(subject, x) for peer, x in messages}
            for messages in (sends, receives)
        )
        for peer in peers:
            self.scheduler.send((self.rank, peer, channel), (sent[peer], expected[peer]))
        posted = self.scheduler.receive(self.rank, peers, channel)

        def wait() -> None:
            for peer, (theirs, wanted) in zip(peers, posted()):
                self.scheduler.check(self.rank, peer, expected[peer], theirs)
                self.scheduler.check(peer, self.rank, wanted, sent[peer])
            done()

        return wait

    def drain(self) -> None:
        """It would block every rank, and the buffers stay alive without it."""


class _ThreadsOnMemory(SharedMemoryTransport):
    """Real links. A rank that would sleep on them hands over."""

    def __init__(self, network: _Threads, links: dict[int, Link]) -> None:
        super().__init__(network, links, Watchdog(network.rank))
        self.scheduler = network.scheduler

    def _sleep(self) -> list[tuple[int, int]]:
        self.scheduler.pause(self.rank, lambda: bool(self.poller.poll(0)))
        return self.poller.poll(0)

    def _give_up(self, trouble: str, peers: list[int]) -> NoReturn:
        raise self.scheduler.drift(self.rank, trouble)


def _label(subject: Subject, tensor: torch.Tensor) -> str:
    place = f", for place {subject.place:x} in the program" * bool(subject.place)
    return f"{tensor.numel()} values of {tensor.dtype} ({subject.kind}{place})"


def simulated_transports(kind: str, world: int, scheduler: Scheduler) -> Sequence[Transport]:
    threads = [_Threads(rank, world, scheduler) for rank in range(world)]
    if kind == "threads":
        return threads
    if kind not in ("gloo", "shared_memory") or world > _MOST_REAL_RANKS:
        raise ValueError(
            f"simulate at {user_line()} takes transport='threads', or 'gloo' or 'shared_memory' "
            f"for up to {_MOST_REAL_RANKS} ranks, not {kind!r} for {world}."
        )
    if kind == "gloo":
        store = dist.HashStore()
        with ThreadPoolExecutor(world) as pool:
            backends = pool.map(lambda r: loopback_gloo(store, r, world), range(world))
            return [_ThreadsOnGloo(backend, scheduler) for backend in backends]
    links: list[dict[int, Link]] = [{} for _ in range(world)]
    for pair in combinations(range(world), 2):
        memory = new_memory(world)
        for rank, peer, end in zip(pair, reversed(pair), socket.socketpair()):
            links[rank][peer] = Link(rank, peer, end, memory)
        os.close(memory)
    return [_ThreadsOnMemory(*pair) for pair in zip(threads, links)]
