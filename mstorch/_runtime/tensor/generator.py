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
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from ..base import Effect, Function, ParallelError, host_call, no_dispatch, user_line
from ..base.generators import DrawsFrom, State, get_state, set_state, state_of
from ..base.torch_private import in_backward
from ..comm import Notes, Wait, post_note, relaying
from ..state import BoundedCache, Rank, StepContext


class _Stream(NamedTuple):
    """What a ticket stands for."""

    state: State
    own_seeds: tuple[int, int]  # of this rank's global generators, on the host and on its GPU
    is_shared: bool = False  # whether it is known to be rank 0's


class Streams(threading.local):
    """The private generators of a rank, on one thread."""

    def __init__(self) -> None:
        self.by_ticket: BoundedCache[int, _Stream] = BoundedCache()
        self.serials = itertools.count(secrets.randbits(31) | 1)
        # Where to go on, if a step has left the global generator moved by another thread.
        self.detours: BoundedCache[int, State] = BoundedCache()
        self.in_use = self.has_ticket = False
        self.tokens = 0  # how many the operators have taken
        self.running: DrawsFrom | None = None
        self.opened: _Stream | None = None  # from which that one started
        self.left: State | None = None  # where the last step that drew has left the shared stream
        self.unread: Wait[Notes] | None = None  # the notes of a step that did not wait for them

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
        _take_copy(rank)


@host_call(Effect.DRAWS)
def _take_copy(rank: Rank) -> None:
    streams, now = rank.caches[Streams], get_state(rank.device)
    if now.seed not in streams.by_ticket:
        streams.leave_ticket(rank, now, streams.find(now))


def end_steps(rank: Rank) -> None:
    """Give the global generator its seed back, when the outermost step ends."""
    if rank.caches[Streams].has_ticket:
        _take_ticket_back(rank)


@host_call(Effect.DRAWS)
def _take_ticket_back(rank: Rank) -> None:
    streams = rank.caches[Streams]
    streams.has_ticket, now = False, get_state(rank.device)
    if stream := streams.by_ticket.get(now.seed):
        set_state(rank.device, now := now._replace(seed=stream.own_seeds[0]))
        streams.left = stream.state if stream.is_shared else streams.left
        if rank.index == 0 and now.host != stream.state.host:
            streams.detours.put(hash(now), stream.state)


def lasting_state(rank: Rank) -> torch.Tensor:
    """In place of `torch.get_rng_state()`, for a run that is to go on with the same draws."""
    streams, now = rank.caches[Streams], get_state(rank.device)
    stream = streams.by_ticket.get(now.seed)
    if stream and rank.index:
        return now._replace(seed=stream.own_seeds[0]).host_tensor()
    return (stream.state if stream else streams.detours.get(hash(now), now)).host_tensor()


def state_in_step(rank: Rank) -> State:
    """The state of the step's private generator."""
    return rank.caches[Streams].find(get_state(rank.device)).state


def _digest(state: State) -> int:
    return zlib.crc32(state.host + state.gpu)


def digest_of_step(rank: Rank) -> int | None:
    """For an exchange that the step makes anyway. Give the ranks' digests to `compare_digests`."""
    streams = rank.caches[Streams]
    if relaying.relay or not streams.in_use:  # A tape holds the answers, and these would vary.
        return None
    return _digest(streams.find(get_state(rank.device)).state)


def compare_digests(rank: Rank, digests: Sequence[int | None]) -> None:
    """Generators that are known to be equal need no exchange at the step's first draw."""
    if None not in digests and len(set(digests)) == 1:
        streams, now = rank.caches[Streams], get_state(rank.device)
        if now.seed in streams.by_ticket:
            stream = streams.find(now)
            if _digest(stream.state) == digests[0]:
                streams.leave_ticket(rank, now, stream._replace(is_shared=True))


def _of_rank_0(rank: Rank, streams: Streams, state: State) -> State:
    gather, why = rank.transport.all_gather_object, "draws random numbers"
    if rank.transport.runs_ahead and streams.left:
        notes = _notes(rank, streams, _digest(state), _digest(streams.left))
        if notes is None or any(now == left for now, left in notes):
            return streams.left
        digests = [now for now, _ in notes]
    else:
        digests = gather(_digest(state), why=why)
    if len(set(digests)) == 1:
        return state
    return gather(state._replace(host=b"") if rank.index else state, why=why)[0]


def _notes(rank: Rank, streams: Streams, now: int, left: int) -> Notes | None:
    """Each rank's generator, and where it left the stream; None if this rank need not know.

    On GPUs, a rank that has drawn nothing since the last step goes on with the stream, and waits
    for nobody. So if any rank does that, all must.
    """
    earlier, streams.unread = streams.unread, None
    arrived = post_note(rank.transport, (now, left), rank.transport.everyone)
    notes = None if now == left else arrived()
    streams.unread = None if notes else arrived
    for each in filter(None, (earlier and earlier(), notes)):
        goes_on = [theirs == kept for theirs, kept in each]
        if any(goes_on) and len({kept for _, kept in each}) > 1:
            raise ParallelError(
                f"Before {user_line()}, only some ranks have seeded the generator within a step, "
                "so their random numbers differ. Seed it on every rank."
            )
        if any(goes_on) and not goes_on[0] and rank.index == 0:
            warnings.warn(
                f"Before {user_line()}, rank 0 has drawn or seeded between steps, and others have "
                "not. On GPUs, a step's random numbers follow that only if every rank does it.",
                stacklevel=1,
            )
    return notes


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
    source = start_drawing(rank, share)
    try:
        yield source
    finally:
        stop_drawing(rank)
        if rank.step is None:
            end_steps(rank)


@host_call(Effect.DRAWS)
def start_drawing(rank: Rank, share: bool) -> DrawsFrom:
    streams = rank.caches[Streams]
    with no_dispatch():
        stream, streams.in_use = streams.find(get_state(rank.device)), True
        if share and rank.world > 1 and not stream.is_shared:
            stream = stream._replace(state=_of_rank_0(rank, streams, stream.state), is_shared=True)
        streams.running, streams.opened = DrawsFrom(stream.state, rank.device), stream
    return streams.running


@host_call(Effect.DRAWS)
def stop_drawing(rank: Rank) -> None:
    streams = rank.caches[Streams]
    source, stream, streams.running = streams.running, streams.opened, None
    assert source and stream
    with no_dispatch():
        now = _moved_along(rank, get_state(rank.device), stream.state, after := source.state())
    seeds = stream.own_seeds[0], now.gpu_seed
    streams.leave_ticket(rank, now, _Stream(after, seeds, stream.is_shared))


@contextmanager
def undoing_draws(rank: Rank, failure: type[BaseException]) -> Iterator[None]:
    """Put the generator back after this failure, and end the draws after any."""
    streams, before = rank.caches[Streams], get_state(rank.device)
    had_ticket, left = streams.has_ticket, streams.left
    try:
        yield
    except failure:
        streams.running, streams.has_ticket, streams.left = None, had_ticket, left
        set_state(rank.device, before)
        raise
    except BaseException:
        if streams.running:
            stop_drawing(rank)
        end_steps(rank)
        raise


@contextmanager
def shared_generator(rank: Rank, wanted: bool, func: Function | None = None) -> Iterator[None]:
    """Let an operator draw from rank 0's generator, so that all copies of its result agree."""
    if not wanted or rank.is_dry_run:
        yield
        return
    takes_tokens = str(getattr(func, "__module__", "")).startswith("mstorch.")
    with private_generator(rank, True) as source, nullcontext() if takes_tokens else source:
        yield
