"""Many ranks in one process: threads that take turns, and hand over when one must wait."""

from __future__ import annotations

import copy
import os
import random
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .checked import Checked
from .distributed import Gloo
from .errors import ParallelError, user_line
from .links import Link, new_memory
from .process import CHECK_COLLECTIVES, switched_on
from .rank import Rank, acting_as, current
from .shared_memory import SharedMemory
from .torch_private import loopback_gloo, no_dispatch
from .transport import SIDE, Group, Messages, Pairwise, Transport, Wait
from .watch import Watch

T = TypeVar("T")
_Address = tuple[int, int, int]  # sender, receiver, channel
_Label = tuple[int, Any, str]  # a message's count, type and kind
_NOTHING = 0, "any type", "no message"
_MOST_REAL_RANKS = 8


class _Stopped(BaseException):
    """Unwinds a rank that can never go on."""


def _random_state() -> tuple[Any, ...]:
    """The global generators, of which each process would have its own."""
    with no_dispatch():
        return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _set_random_state(state: tuple[Any, ...]) -> None:
    with no_dispatch():
        torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])


class _Scheduler:
    """Runs one rank at a time, and notices when none can run."""

    def __init__(self, world: int) -> None:
        self.turns = [threading.Semaphore(0) for _ in range(world)]
        self.ready: dict[int, Callable[[], bool]] = dict.fromkeys(range(world), lambda: True)
        self.generators = [_random_state()] * world
        self.mail: dict[_Address, deque[Any]] = defaultdict(deque)
        self.expected: dict[_Address, deque[list[Any]]] = defaultdict(deque)
        self.stuck: dict[int, str] = {}
        self.stopping = False

    def send(self, address: _Address, item: Any) -> None:
        if self.expected[address]:
            self.expected[address].popleft().append(item)
        else:
            self.mail[address].append(item)

    def receive(self, addresses: list[_Address]) -> Callable[[int], list[Any]]:
        """Claim the next item from each address; the returned function waits for them."""
        slots = [[self.mail[a].popleft()] if self.mail[a] else [] for a in addresses]
        for address, slot in zip(addresses, slots):
            if not slot:
                self.expected[address].append(slot)

        def wait(rank: int) -> list[Any]:
            if not all(slots):
                self.pause(rank, lambda: all(slots))
            return [slot[0] for slot in slots]

        return wait

    def pause(self, rank: int, ready: Callable[[], bool]) -> None:
        self.ready[rank] = ready
        self.hand_over(rank)
        self.take_turn(rank)

    def hand_over(self, rank: int) -> None:
        self.generators[rank] = _random_state()
        waiting = sorted(self.ready, key=lambda r: (r - rank - 1) % len(self.turns))
        runnable = next((r for r in waiting if self.stopping or self.ready[r]()), None)
        if runnable is None and waiting:
            self.stopping, runnable = True, waiting[0]
        if runnable is not None:
            self.turns[runnable].release()

    def take_turn(self, rank: int) -> None:
        self.turns[rank].acquire()
        del self.ready[rank]
        if self.stopping:
            self.stuck[rank] = user_line()
            raise _Stopped
        _set_random_state(self.generators[rank])


class _Threads(Pairwise):
    def __init__(self, rank: int, world: int, scheduler: _Scheduler) -> None:
        super().__init__(rank, world)
        self.scheduler = scheduler

    def _post(self, kind: str, sends: Messages, receives: Messages, channel: int) -> Wait:
        for peer, piece in sends:
            self.scheduler.send((self.rank, peer, channel), (kind, piece.detach().clone()))
        arrived = self.scheduler.receive([(peer, self.rank, channel) for peer, _ in receives])

        def wait() -> None:
            for (peer, buffer), (sent, piece) in zip(receives, arrived(self.rank)):
                _check_message(self.rank, peer, _label(kind, buffer), _label(sent, piece))
                buffer.copy_(piece.view(buffer.shape))

        return wait

    def share(self, value: Any, group: Group | None = None) -> list[Any]:
        group, value = group or tuple(range(self.world)), copy.deepcopy(value)
        for peer in group:
            self.scheduler.send((self.rank, peer, SIDE), value)
        return self.scheduler.receive([(peer, self.rank, SIDE) for peer in group])(self.rank)


class _ThreadsOnGloo(Gloo):
    """Real gloo messages. A rank blocks in gloo only once its peers have posted their side."""

    def __init__(self, backend: Any, scheduler: _Scheduler) -> None:
        super().__init__(backend, registered=False)
        self.scheduler = scheduler

    def _post(self, kind: str, sends: Messages, receives: Messages, channel: int) -> Wait:
        done = super()._post(kind, sends, receives, channel)
        peers = sorted({peer for peer, _ in sends + receives})
        sent, expected = (
            dict.fromkeys(peers, _NOTHING) | {peer: _label(kind, x) for peer, x in messages}
            for messages in (sends, receives)
        )
        for peer in peers:
            self.scheduler.send((self.rank, peer, channel), (sent[peer], expected[peer]))
        posted = self.scheduler.receive([(peer, self.rank, channel) for peer in peers])

        def wait() -> None:
            for peer, (theirs, wanted) in zip(peers, posted(self.rank)):
                _check_message(self.rank, peer, expected[peer], theirs)
                _check_message(peer, self.rank, wanted, sent[peer])
            done()

        return wait

    def drain(self) -> None:
        """It would block every rank, and the buffers stay alive without it."""


class _ThreadsOnMemory(SharedMemory):
    """Real links. A rank that would sleep on them hands over."""

    def __init__(self, network: _Threads, links: dict[int, Link]) -> None:
        super().__init__(network, links, Watch(network.rank))
        self.scheduler = network.scheduler

    def _sleep(self) -> list[tuple[int, int]]:
        self.scheduler.pause(self.rank, lambda: bool(self.poller.poll(0)))
        return self.poller.poll(0)

    def _give_up(self, trouble: str, peers: list[int]) -> NoReturn:
        raise ParallelError(
            f"Rank {self.rank} at {user_line()} {trouble}. Every rank must take the same steps."
        )


def _label(kind: str, tensor: torch.Tensor) -> _Label:
    return tensor.numel(), tensor.dtype, kind


def _check_message(rank: int, peer: int, expected: _Label, got: _Label) -> None:
    if got != expected:
        wanted, found = ("{} values of {} ({})".format(*label) for label in (expected, got))
        raise ParallelError(
            f"Rank {rank} at {user_line()} expected {wanted} from rank {peer} and got {found}. "
            "Every rank must take the same steps."
        )


def _all_linked(world: int) -> list[dict[int, Link]]:
    links: list[dict[int, Link]] = [{} for _ in range(world)]
    for pair in combinations(range(world), 2):
        memory = new_memory(world)
        for rank, peer, end in zip(pair, reversed(pair), socket.socketpair()):
            links[rank][peer] = Link(rank, peer, end, memory)
        os.close(memory)
    return links


def _transports(kind: str, world: int, scheduler: _Scheduler) -> Sequence[Transport]:
    threads = [_Threads(rank, world, scheduler) for rank in range(world)]
    if kind == "threads":
        return threads
    if kind not in ("gloo", "shared_memory") or world > _MOST_REAL_RANKS:
        raise ValueError(
            f"simulate at {user_line()} takes transport='threads', or 'gloo' or 'shared_memory' "
            f"for up to {_MOST_REAL_RANKS} ranks, not {kind!r} for {world}."
        )
    if kind == "shared_memory":
        return [_ThreadsOnMemory(*pair) for pair in zip(threads, _all_linked(world))]
    store = dist.HashStore()
    with ThreadPoolExecutor(world) as pool:
        backends = list(pool.map(lambda rank: loopback_gloo(store, rank, world), range(world)))
    return [_ThreadsOnGloo(backend, scheduler) for backend in backends]


def simulate(fn: Callable[[], T], world_size: int, transport: str = "threads") -> list[T]:
    """Run `fn()` as every rank inside this process, and return the ranks' results.

    Each rank starts with a copy of the caller's context, grad mode, autocast and random state.
    The first failure of any rank is raised here, and so is a wait that could never end.
    """
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"simulate at {user_line()} needs a positive world_size: {world_size!r}.")
    parent, scheduler = current(), _Scheduler(world_size)
    checked = isinstance(parent.transport, Checked) or switched_on(CHECK_COLLECTIVES)
    ranks = [
        Rank(Checked(link) if checked else link, parent.options, parent.settings)
        for link in _transports(transport, world_size, scheduler)
    ]
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    results: list[Any] = [None] * world_size
    failures: list[BaseException] = []

    def run(rank: Rank) -> None:
        try:
            scheduler.take_turn(rank.index)
            with (
                acting_as(rank),
                torch.inference_mode(inference),
                torch.set_grad_enabled(grad),
                torch.autocast("cpu", enabled=autocast[0], dtype=autocast[1]),
                torch.autograd.set_multithreading_enabled(False),
            ):
                results[rank.index] = fn()
        except _Stopped:
            pass
        except BaseException as error:
            failures.append(error)
        finally:
            scheduler.hand_over(rank.index)

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in ranks]
    before = _random_state()
    for thread in threads:
        thread.start()
    scheduler.turns[0].release()
    try:
        for thread in threads:
            thread.join()
    finally:
        scheduler.stopping = True
        _set_random_state(before)
    for rank in ranks:
        rank.transport.close()
    if failures:
        raise failures[0]
    if scheduler.stuck:
        waits = "; ".join(f"rank {r} at {line}" for r, line in sorted(scheduler.stuck.items())[:8])
        raise ParallelError(
            f"Some ranks wait for others that will never come: {waits}. Every rank must take the "
            "same steps, and reading the whole value of a cut tensor is such a step."
        )
    return results
