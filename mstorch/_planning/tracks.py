"""What one rank did over time under `record`, and how that reaches the other ranks.

A rank may record alone, and may write its page alone, so neither can be a collective. Each rank
leaves its track on the job's board, and whoever draws a timeline takes those that are there.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._runtime.comm import Board, CollectiveEvent
from .._runtime.state import Rank, current

Span = tuple[float, float]

MOST_RANKS, MOST_COLLECTIVES = 32, 10_000
_SAMPLES = 1000
_KEPT = 4  # runs of one `with` statement
_PATIENCE, _TRIES = 5.0, 100  # for a rank that is still recording


class Call(NamedTuple):
    """What many runs of a collective have in common."""

    kind: str
    source: str
    why: str
    channel: int
    members: Sequence[int]
    senders: Sequence[int]


class Pass(NamedTuple):
    stage: int
    label: str  # as in F3, the forward pass of the fourth micro-batch
    start: int
    end: int


class Track(NamedTuple):
    """Times are microseconds since `began`."""

    host: str
    began: int  # by the host's wall clock
    length: int
    # At even steps: the time spent so far in operators or collectives, and in collectives alone.
    busy: list[int]
    talking: list[int]
    calls: list[Call]
    collectives: list[list[int]]  # its call, when it was started, and when its wait began and ended
    passes: list[Pass]


def covered(spans: Iterable[Span], times: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each time, how much of all time before it lies within some span."""
    starts, ends = np.array(sorted(spans) or [(0.0, 0.0)], np.float64).T
    ends = np.maximum.accumulate(ends)
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    totals = np.cumsum(ends - starts)
    edges, heights = np.c_[starts, ends].ravel(), np.c_[totals - (ends - starts), totals].ravel()
    return np.interp(times, edges, heights)


def track_of(
    block: Span,
    operators: Sequence[Span],
    events: Sequence[CollectiveEvent],
    passes: Sequence[tuple[int, str, float, float]],
) -> Track:
    """The times that it is given are by `clock`."""

    def since(moment: float) -> int:
        return round((moment - block[0]) * 1e6)

    events = [event for event in events if event.spans]
    talking, times = [s for event in events for s in event.spans], np.linspace(*block, _SAMPLES + 1)
    sums = [
        (covered(spans, times) * 1e6).round().astype(int).tolist()
        for spans in ([*operators, *talking], talking)
    ]
    calls: dict[Call, int] = {}
    collectives = []
    for e in events[:MOST_COLLECTIVES]:
        has_waited = len(e.spans) > 1 or e.kind == "all_gather_object"
        started, senders = e.spans[0][0], e.senders if has_waited else ()
        call = Call(e.kind, e.cause.line, e.cause.why, e.channel, e.members, senders)
        times_of = map(since, (started, *(e.spans[-1] if has_waited else (started, started))))
        collectives.append([calls.setdefault(call, len(calls)), *times_of])
    # The thread may be put to sleep between two readings.
    began = round((max(time.time() - time.perf_counter() for _ in range(3)) + block[0]) * 1e6)
    own = [Pass(stage, label, since(start), since(end)) for stage, label, start, end in passes]
    length = max(since(block[1]), 1)
    return Track(socket.gethostname(), began, length, sums[0], sums[1], [*calls], collectives, own)


class _Runs(Counter[str]):
    """How often a rank has entered each `with record()`."""


class Recording:
    """One run of a `with record()`. Ranks know it by its line, and how often that has run."""

    def __init__(self, rank: Rank, line: str) -> None:
        runs = rank.caches[_Runs]
        runs[line] += 1
        self.line, self.run = line, runs[line]
        self.found: dict[int, Track] = {}
        self.overhead = 0.0  # the seconds that writing down the steps took
        self._post(rank, None)

    def __getstate__(self) -> dict[str, object]:
        self._read(self.sharing)
        return {**vars(self), "board": None}

    def _key(self, rank: int) -> str:
        return f"record/{self.line}/{self.run % _KEPT}/{rank}"

    def _post(self, rank: Rank, track: Track | None) -> None:
        """The block may be where the rank joins the others."""
        self.rank, self.is_simulated = rank.index, not rank.mesh.is_process and rank.world > 1
        self.board: Board | None = rank.mesh.board if rank.world > 1 else None
        self.sharing = range(0, rank.world, -(-rank.world // MOST_RANKS))
        if self.board and self.rank in self.sharing and rank.transport.pid == os.getpid():
            self.board.post(self._key(self.rank), json.dumps([self.run, track]))

    def end(self, rank: Rank, track: Track, overhead: float) -> None:
        self.found[rank.index], self.overhead = track, overhead
        self._post(rank, track)

    def _read(self, ranks: Iterable[int]) -> list[int]:
        """Returns the ranks that are still recording."""
        running = []
        for rank in (rank for rank in ranks if rank not in self.found):
            text = self.board and self.board.read(self._key(rank))
            run, fields = json.loads(text) if text else (0, None)
            if run != self.run:
                continue
            if fields is None:
                running.append(rank)
            else:
                track = Track(*fields)
                calls, passes = [Call(*c) for c in track.calls], [Pass(*p) for p in track.passes]
                self.found[rank] = track._replace(calls=calls, passes=passes)
        return running

    def tracks(self) -> dict[int, Track]:
        """Of the ranks that have recorded this run too. It waits a little for the last."""
        board, limit = current().mesh.board, time.monotonic() + _PATIENCE
        self._read(self.sharing)
        waited = [rank for rank in self.sharing if rank not in self.found]
        for _ in range(_TRIES):
            if not (board and self.board and waited) or time.monotonic() > limit:
                break
            board.give_way()
            waited = self._read(waited)
        return dict(sorted(self.found.items()))
