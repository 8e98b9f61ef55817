"""Fixed places for a replay's temporaries, in memory that all tapes of a rank share."""

import threading
from bisect import insort
from collections.abc import Callable
from itertools import accumulate
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import UntypedStorage

from ..base import lasting
from .cuda_graphs import may_join
from .optimizers import take_step
from .rewriting import Work
from .tape import Origin, views_in

_ALIGNMENT = 256  # bytes. A GPU's libraries choose their kernels by it.
_SIZE_LIMITS = inf, 2**22, 2**20, 2**18, 2**16, 2**14, 2**12
_SPARE = 0.05  # of a step's memory, by which the pool may raise its peak


class Life(NamedTuple):
    """The numbers of the entries that use a memory first and last."""

    first: int
    last: int


class Places(NamedTuple):
    starts: dict[int, int]  # by memory
    size: int


def lives_of(work: Work) -> dict[int, Life]:
    """A part's results count as used at the entry after its last."""
    lives: dict[int, Life] = {}
    number = 0
    for part, recorded in zip(work.parts, work.tape.parts):
        grads = [*work.tape.grads.values()] if part is work.parts[0] else []
        for views in (*(entry.views for entry in part), views_in((recorded.results, grads))):
            for memory in {work.placed(view).memory for view in views}:
                lives[memory] = Life(lives[memory].first if memory in lives else number, number)
            number += 1
    return lives


class _Gaps:
    """The free spans of a pool that grows at its end."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []  # in order
        self.end = 0

    def take(self, size: int) -> int:
        """The start of the smallest gap that will do, or else of the last."""
        spans, end = self.spans, self.end
        last = spans[-1] if spans and spans[-1][1] == end else (end, end)
        fitting = (span for span in spans if span[1] - span[0] >= size)
        start, stop = gap = min(fitting, key=lambda span: span[1] - span[0], default=last)
        if start < stop:
            spans.remove(gap)
        if start + size < stop:
            insort(spans, (start + size, stop))
        self.end = max(end, start + size)
        return start

    def give(self, start: int, stop: int) -> None:
        for gap in [span for span in self.spans if span[1] == start or span[0] == stop]:
            self.spans.remove(gap)
            start, stop = min(start, gap[0]), max(stop, gap[1])
        insort(self.spans, (start, stop))


def _packed(sizes: dict[int, int], lives: dict[int, Life]) -> Places:
    births = ((lives[memory].first, False, memory) for memory in sizes)
    deaths = ((lives[memory].last, True, memory) for memory in sizes)
    starts, gaps = dict[int, int](), _Gaps()
    for _, dies, memory in sorted([*births, *deaths]):
        if dies:
            gaps.give(starts[memory], starts[memory] + sizes[memory])
        else:
            starts[memory] = gaps.take(sizes[memory])
    return Places(starts, gaps.end)


def _peak(sizes: dict[int, int], lives: dict[int, Life], scratch: dict[int, int]) -> int:
    changes = [0] * (2 + max((life.last for life in lives.values()), default=0))
    for memory, size in sizes.items():
        changes[lives[memory].first] += size
        changes[lives[memory].last + 1] -= size
    return max(total + scratch.get(at, 0) for at, total in enumerate(accumulate(changes)))


def _movable(work: Work, lives: dict[int, Life]) -> set[int]:
    """The temporaries that a kernel can write to a given place, and that die within their part."""
    memories, split = work.tape.memories, len(work.parts[0])
    found = work.blanks | {entry.makes[0].memory for entry in work.entries if entry.into}
    for entry in work.entries if work.in_graphs else ():  # A graph copies any other to its place.
        if may_join(entry, memories):
            found |= {view.memory for view in entry.makes if view.is_all_of(memories[view.memory])}
    within = {n for n, life in lives.items() if (life.first <= split) == (life.last <= split)}
    return (found & within) - work.fresh


def _scratch(work: Work) -> dict[int, int]:
    """torch's optimizers need temporaries of their own, about as many bytes as the gradients."""
    steps = ((at, entry) for at, entry in enumerate(work.parts[0]) if entry.func is take_step)
    return {at: sum(len(view.span) for view in entry.reads) for at, entry in steps}


def places_for(work: Work, lives: dict[int, Life], device: torch.device) -> Places:
    """As many temporaries as fit into the step's peak, the smallest first.

    The others are allocated when they are made, so results can have their memory later.
    """
    memories, movable, scratch = work.tape.memories, _movable(work, lives), _scratch(work)
    made = (n for n in lives.keys() - work.folded if memories[n].origin is Origin.MADE)
    sizes = {n: memories[n].size for n in made if memories[n].device == device}
    rounded = {n: (sizes[n] // _ALIGNMENT + 1) * _ALIGNMENT for n in movable & sizes.keys()}
    peak = _peak(sizes, lives, scratch)
    most = inf if work.in_graphs else peak + _SPARE * (peak + work.tape.lasting_bytes)
    for limit in _SIZE_LIMITS:
        places = _packed({n: size for n, size in rounded.items() if sizes[n] <= limit}, lives)
        rest = {n: sizes[n] for n in sizes.keys() - places.starts.keys()}
        if places.size + _peak(rest, lives, scratch) <= most:
            return places
    return Places({}, 0)


class Pool:
    """It holds nothing between calls, so it is freed whenever a step runs eagerly."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.size, self.lock = device, 0, threading.RLock()
        self.storage: UntypedStorage | None = None
        self.bound: WeakKeyDictionary[object, Callable[..., object]] = WeakKeyDictionary()

    def release(self) -> None:
        self.storage, self.size = None, 0
        self.bound.clear()

    def reserve(self, size: int) -> tuple[UntypedStorage, int]:
        """The storage, and the first of its bytes that is aligned."""
        if self.storage is None or size > self.size:
            self.release()
            room = lasting([size + _ALIGNMENT], torch.uint8, self.device)
            self.storage, self.size = room.untyped_storage(), size
        return self.storage, -self.storage.data_ptr() % _ALIGNMENT
