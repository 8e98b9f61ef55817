"""The generator that all ranks draw from in a step, and that no other thread can reach.

It is a private copy of rank 0's global generator, taken when the step starts. While nothing else
draws, the global one moves along with it, so a program gets the numbers that torch would give it.

torch's checkpoint, `fork_rng` and `manual_seed` know only the global generator. So during a step
its record of its seed, which no draw reads or changes, holds a ticket for the private state.
Whoever saves and restores the global state brings the ticket back, and seeding overwrites it.
"""

import itertools
import secrets
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from ..base import Function, no_dispatch
from ..base.generators import DrawsFrom, State, get_state, set_state, state_of
from ..base.torch_private import in_backward
from ..state import BoundedCache, Rank, StepContext


class _Stream(NamedTuple):
    """What a ticket stands for."""

    state: State
    own_seeds: tuple[int, int]  # of this rank's global generators, on the host and on its GPU
    is_shared: bool = False  # whether it is known to be rank 0's


class Streams(threading.local):
    """A rank's, on one thread."""

    def __init__(self) -> None:
        self.by_ticket: BoundedCache[int, _Stream] = BoundedCache()
        self.serials = itertools.count(secrets.randbits(31) | 1)
        # Where to go on, if a step has left the global generator moved by another thread.
        self.detours: BoundedCache[int, State] = BoundedCache()
        self.in_use = self.has_ticket = False
        self.running: DrawsFrom | None = None

    def find(self, now: State) -> _Stream:
        stream = self.by_ticket.get(now.seed)
        if stream and stream.own_seeds[1] == now.gpu_seed:
            return stream
        now = now._replace(seed=stream.own_seeds[0]) if stream else now
        detour = self.detours.get(hash(now)) if self.detours else None
        if detour is None and not in_backward():
            self.detours.clear()
        return _Stream(detour or now, (now.seed, now.gpu_seed))

    def leave_ticket(self, rank: Rank, now: State, stream: _Stream) -> None:
        # torch seeds with the low half, so a generator seeded from `initial_seed()` stays the same.
        ticket = next(self.serials) % 2**32 << 32 | stream.own_seeds[0] % 2**32
        set_state(rank.device, now._replace(seed=ticket))
        self.by_ticket.put(ticket, stream)
        self.has_ticket = True


def begin_step(rank: Rank, step: StepContext) -> None:
    """Take the private copy, unless this program has never drawn."""
    streams = rank.caches[Streams]
    if (streams.in_use or step.first) and step.config.global_view and not rank.is_dry_run:
        now = get_state(rank.device)
        if now.seed not in streams.by_ticket:
            streams.leave_ticket(rank, now, streams.find(now))


def end_steps(rank: Rank) -> None:
    """Give the global generator its seed back, when the outermost step ends."""
    streams = rank.caches[Streams]
    if not streams.has_ticket:
        return
    streams.has_ticket, now = False, get_state(rank.device)
    if stream := streams.by_ticket.get(now.seed):
        set_state(rank.device, now := now._replace(seed=stream.own_seeds[0]))
        if rank.index == 0 and now.host != stream.state.host:
            streams.detours.put(hash(now), stream.state)


def lasting_state(rank: Rank) -> torch.Tensor:
    """In place of `torch.get_rng_state()`, for a run that is to go on with the same draws."""
    streams, now = rank.caches[Streams], get_state(rank.device)
    stream = streams.by_ticket.get(now.seed)
    if stream and rank.index:
        return now._replace(seed=stream.own_seeds[0]).host_tensor()
    return (stream.state if stream else streams.detours.get(hash(now), now)).host_tensor()


def _of_rank_0(rank: Rank, state: State) -> State:
    gather, why = rank.transport.all_gather_object, "draws random numbers"
    if len(set(gather(zlib.crc32(state.host + state.gpu), why=why))) == 1:
        return state
    return gather(state._replace(host=b"") if rank.index else state, why=why)[0]


def _moved_along(rank: Rank, now: State, before: State, after: State) -> State:
    """The global generator after a draw. One with numbers of its own keeps them."""
    gpu = after.gpu if rank.index == 0 or now.gpu == before.gpu else now.gpu
    if now.host == before.host:
        return now._replace(host=after.host, gpu=gpu)
    if rank.index == 0:  # Its state names the detour, and so must be a new one after every draw.
        torch.rand(1, generator=(moved := now.generator()), device="cpu")
        now = state_of(moved)
    return now._replace(gpu=gpu)


@contextmanager
def private_generator(rank: Rank, share: bool) -> Iterator[DrawsFrom]:
    """The step's generator for one operator. With `share`, it is rank 0's from then on."""
    streams = rank.caches[Streams]
    if streams.running:
        yield streams.running
        return
    with no_dispatch():
        stream, streams.in_use = streams.find(get_state(rank.device)), True
        if share and rank.world > 1 and not stream.is_shared:
            stream = stream._replace(state=_of_rank_0(rank, stream.state), is_shared=True)
        streams.running = source = DrawsFrom(stream.state, rank.device)
    try:
        yield source
    finally:
        streams.running, after = None, source.state()
        with no_dispatch():
            now = _moved_along(rank, get_state(rank.device), stream.state, after)
        seeds = stream.own_seeds[0], now.gpu_seed
        streams.leave_ticket(rank, now, _Stream(after, seeds, stream.is_shared))
        if rank.step is None:
            end_steps(rank)


@contextmanager
def shared_generator(rank: Rank, wanted: bool, func: Function | None = None) -> Iterator[None]:
    """Let an operator draw from rank 0's generator, so that all copies of its result agree."""
    if not wanted or rank.is_dry_run:
        yield
        return
    takes_tokens = str(getattr(func, "__module__", "")).startswith("mstorch.")
    with private_generator(rank, True) as source, nullcontext() if takes_tokens else source:
        yield
