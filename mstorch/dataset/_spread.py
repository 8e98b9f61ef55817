"""Reading a chain, in the worker processes of a torch DataLoader where that is of use.

Workers are forked for a pass, and get its items in chunks. Whatever goes wrong in one, the calling
thread makes that chunk's rows again, and all later ones. So an error is raised as it would be
without workers, and a function that keeps state finds it as the rows before have left it.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain as joined
from itertools import islice
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from .._launchers import seat
from .._runtime.state import current
from . import _random
from ._chain import Chain, Costs, Item, Pass, SourceEnded
from ._kept_state import holds_a_position, snapshot
from ._random import GlobalStates, Key

_START = 0.25  # seconds of work for which it pays to start workers
_ROW, _BYTE = 2e-4, 4e-9  # seconds that a row's way to a worker and back costs the calling thread
_SAMPLE = 256  # rows after which workers that cost more than they save are ended
_CHUNK_SECONDS, _CHUNK_BYTES, _CHUNK_ROWS, _CHUNKS_AHEAD = 0.05, 2**22, 256, 4
_DRAWS_LATE = "a function draws random numbers for some rows, but not for the first"
_KEEPS_STATE = "a function keeps state from row to row"


class _Thread(threading.local):
    is_peeking = False


_thread = _Thread()


@contextmanager
def peeking() -> Iterator[None]:
    """One row is not worth any workers."""
    before, _thread.is_peeking = _thread.is_peeking, True
    try:
        yield
    finally:
        _thread.is_peeking = before


def _cores() -> int:
    """Those of this rank, if the host's ranks share the machine equally."""
    total, found = os.cpu_count() or 1, seat()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    return min(allowed, total // ((found and found.local_size) or 1))


def _worker_count(chain: Chain) -> int:
    is_worker = multiprocessing.current_process().daemon
    if _thread.is_peeking or is_worker or chain.costs.obstacle or not current().mesh.is_process:
        return 1
    # A program's own function may wait more than it computes, so it gets all that it asks for.
    return chain.workers if chain.functions else min(chain.workers, _cores())


def _pays(costs: Costs) -> bool:
    return costs.seconds > costs.rows * _ROW + costs.size * _BYTE


def _size(item: Item) -> int:
    if isinstance(item, (tuple, list)):
        return sum(map(_size, item))
    return len(item) if isinstance(item, bytes) else getattr(item, "nbytes", 0)


def read(chain: Chain, key: Key, shard: tuple[int, int]) -> Iterator[Item]:
    """The rows of a pass, in the order of the items."""
    with suppress(SourceEnded):
        yield from _read(chain, key, shard)


def _read(chain: Chain, key: Key, shard: tuple[int, int]) -> Iterator[Item]:
    one, workers, last = Pass(chain, key, shard), _worker_count(chain), chain.costs
    items: Iterator[tuple[int, Item]] = enumerate(chain.items(key))
    is_light = last.is_whole and not (last.seconds > _START and _pays(last))
    if workers > 1 and (is_light or not (chain.functions or last.is_whole)):
        yield from _timed(chain, one, items)
    if workers > 1 and (first := _first(chain, items)):
        pool = _Pool(chain, one, joined(first, items))
        if not chain.costs.obstacle:
            yield from pool.rows(workers)
        items = pool.rest()
        if obstacle := chain.costs.obstacle:
            lines = dict.fromkeys(step.line for step in chain.steps if step.workers > 1)
            # An error that the worker has met comes here, and needs no warning before it.
            chain.costs.obstacle = ""
            yield from _here(one, islice(items, pool.failed))
            chain.costs.obstacle = obstacle
            warnings.warn(
                f"num_parallel_workers at {' and '.join(lines)} has no effect from here on, since "
                f"{obstacle}. The rows are made in the calling thread.",
                stacklevel=1,
            )
    yield from _here(one, items)


def _here(one: Pass, items: Iterator[tuple[int, Item]]) -> Iterator[Item]:
    for number, item in items:
        yield one.row(number, item) if number else one.first_row(item)


def _timed(chain: Chain, one: Pass, items: Iterator[tuple[int, Item]]) -> Iterator[Item]:
    """Rows from the calling thread, until it is clear that workers pay.

    Only the rows that would pay count, and they must be the most: on a busy machine, the wait for
    a core makes a few rows look slow.
    """
    seconds, paying = 0.0, 0
    for number, item in items:
        began = time.perf_counter()
        row = one.row(number, item) if number else one.first_row(item)
        own = Costs(1, time.perf_counter() - began, _size((item, row)))
        if number and _pays(own):  # The first row also pays for imports.
            seconds, paying = seconds + own.seconds, paying + 1
        yield row
        if 2 * paying > number and seconds > _START:
            return
        if 2 * paying <= number and number >= _SAMPLE:
            yield from _here(one, items)
    chain.costs = Costs(is_whole=True)


def _first(chain: Chain, items: Iterator[tuple[int, Item]]) -> list[tuple[int, Item]]:
    """The next item, if there is one. It notes what would keep workers from reading ahead."""
    before, advances = GlobalStates.now(), _random.row.advances
    first = [*islice(items, 1)]
    if GlobalStates.now() != before and _random.row.advances == advances and first:
        chain.costs.obstacle = "reading ahead would reorder an earlier step's random draws"
    elif holds_a_position(chain.functions):
        chain.costs.obstacle = "a function holds an open file or an iterator"
    return first


class _Made(NamedTuple):
    """A worker's answer. Pickling in a queue's own thread would lose an error, and hang."""

    rows: Sequence[bytes] = ()
    seconds: float = 0.0
    drawn: frozenset[int] = frozenset()
    obstacle: str = ""


class _Maker(Dataset[_Made]):
    def __init__(self, one: Pass, functions: list[object]) -> None:
        self.one, self.functions = one, functions

    def start(self, worker: int) -> None:
        gc.freeze()  # Or a worker would finalize the garbage that it has inherited.
        os.setpgid(0, 0)  # A rank that is told to stop still needs the rows of its step.
        parent = multiprocessing.parent_process()
        threading.Thread(target=_end_with, args=(parent and parent.pid,), daemon=True).start()
        self.state = snapshot(self.functions)

    def __getitem__(self, chunk: bytes) -> _Made:
        one, began, states = self.one, time.perf_counter(), GlobalStates.now()
        try:
            one.drawing, items = pickle.loads(chunk)
            drawn: set[int] = set()
            make = one.row if one.drawing is not None else partial(one.watched_row, drawn=drawn)
            # Each row is pickled at once, since a function may fill one buffer again and again.
            rows = [pickle.dumps(make(number, item), -1) for number, item in items]
            made = _Made(rows, time.perf_counter() - began, frozenset(drawn))
            if GlobalStates.now() != states:
                return _Made(obstacle=_DRAWS_LATE)
            return made if snapshot(self.functions) == self.state else _Made(obstacle=_KEEPS_STATE)
        except (Exception, SystemExit) as error:
            return _Made(obstacle=f"a worker has met {error!r:.200}")


def _end_with(parent: int | None) -> None:
    """A worker of a killed process would wait for ever to hand over its rows."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _unchanged(made: object) -> object:
    return made


class _Pool:
    def __init__(self, chain: Chain, one: Pass, items: Iterator[tuple[int, Item]]) -> None:
        self.chain, self.one, self.items = chain, one, items
        self.costs = Costs()
        self.sent: deque[list[tuple[int, Item]]] = deque()
        self.error: Exception | None = None  # from an earlier step, for after the rows before it
        self.lead = 0  # the rows that have paid for their way, less those that have not
        self.failed = 0  # how many rows the chunk has that a worker could not make

    def _chunk_rows(self) -> int:
        costs = self.costs
        shares = _CHUNK_SECONDS / (costs.seconds + 1e-9), _CHUNK_BYTES / (costs.size + 1)
        return max(1, min(_CHUNK_ROWS, costs.rows, int(costs.rows * min(shares))))

    def _chunks(self) -> Iterator[bytes]:
        while not self.error and self.lead > -_SAMPLE:
            chunk: list[tuple[int, Item]] = []
            try:
                for pair in islice(self.items, self._chunk_rows()):
                    chunk.append(pair)
            except Exception as error:
                self.error = error
            if not chunk:
                return
            self.sent.append(chunk)
            try:
                yield pickle.dumps((self.one.drawing, chunk), -1)
            except (pickle.PicklingError, TypeError, AttributeError):
                yield b""  # The worker reports it, in its turn.

    def rows(self, workers: int) -> Iterator[Item]:
        maker, costs, pid = _Maker(self.one, self.chain.functions), self.costs, os.getpid()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            answers = iter(
                DataLoader(
                    maker,
                    batch_size=None,
                    sampler=self._chunks(),
                    num_workers=workers,
                    collate_fn=_unchanged,
                    worker_init_fn=maker.start,
                    multiprocessing_context="fork",
                    generator=torch.Generator(),  # or it would draw from the program's
                    prefetch_factor=_CHUNKS_AHEAD,
                )
            )
        try:
            for made in answers:
                if not self._accepts(made):
                    self.failed = len(self.sent[0])
                    return
                chunk = self.sent.popleft()
                own = Costs(len(chunk), made.seconds, _size([made.rows, chunk]))
                costs.rows, costs.size = costs.rows + own.rows, costs.size + own.size
                costs.seconds += own.seconds
                self.lead += own.rows if _pays(own) else -own.rows
                yield from map(pickle.loads, made.rows)
            costs.is_whole, self.chain.costs = True, costs
        finally:
            if os.getpid() == pid:
                answers.__del__()  # type: ignore[attr-defined]  # It ends the workers.

    def _accepts(self, made: _Made) -> bool:
        obstacle, one = made.obstacle, self.one
        if not obstacle and one.drawing is None:
            one.note_first(set(made.drawn))
        elif not obstacle and not made.drawn <= (one.drawing or set()):
            obstacle = _DRAWS_LATE
        self.chain.costs.obstacle = obstacle
        return not obstacle

    def rest(self) -> Iterator[tuple[int, Item]]:
        """The items whose rows the workers have not given."""
        while self.sent:
            yield from self.sent.popleft()
        if self.error:
            raise self.error
        yield from self.items
