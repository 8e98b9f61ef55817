"""Consecutive steps that each turn one item into one row, so that any process can take any item.

A row must not depend on the number of workers. So where a program names one, and its function draws
from the global generators for the first row of a pass, they are seeded for each call in that pass:
from the row's position, and from the state in which the pass has found them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._runtime.base import user_line
from . import _random, config
from ._checks import count
from ._random import GlobalStates, Key, global_tokens, seed_globals

Item = Any  # an index, a record, a row or a group of rows
Work = Callable[[Item], Item]
Run = Callable[[int, bool, Work, Item], Item]


class SourceEnded(Exception):
    """A source's `__getitem__` has raised StopIteration."""


class Step(NamedTuple):
    begin: Callable[[Key], Work]  # called once for each pass
    workers: int = 1
    functions: tuple[object, ...] = ()  # the program's own, which may keep state or draw
    depth: int = 0
    line: str = ""
    is_seeded: bool = False


def step(
    caller: object,
    begin: Callable[[Key], Work],
    workers: int | None,
    functions: tuple[object, ...] = (),
    depth: int = 0,
) -> Step:
    """Unless a program asks for workers, only a source without its functions has any."""
    is_asked = workers is not None or config._has_set_workers()
    if workers is None:
        workers = config.get_num_parallel_workers() if is_asked or not (functions or depth) else 1
    workers = count(caller, "num_parallel_workers", workers)
    return Step(begin, workers, functions, depth, user_line(), is_asked and bool(functions))


@dataclass
class Costs:
    """What the rows of a chain have taken, in the last pass that has measured it."""

    rows: int = 0
    seconds: float = 0.0
    size: int = 0  # the bytes that go to a worker and back
    is_whole: bool = False  # whether those were all the rows
    obstacle: str = ""  # why workers cannot make them


@dataclass
class Chain:
    items: Callable[[Key], Iterator[Item]]
    steps: tuple[Step, ...] = ()
    costs: Costs = field(default_factory=Costs)

    @property
    def workers(self) -> int:
        own = [step.workers for step in self.steps if step.functions]
        return max(own or [step.workers for step in self.steps])

    @property
    def functions(self) -> list[object]:
        return [function for step in self.steps for function in step.functions]

    def admits(self, new: Step) -> bool:
        """A function that must stay in the calling thread shares no chain with workers."""
        steps = *self.steps, new
        stays = any(step.functions and step.workers == 1 for step in steps)
        return not stays or all(step.workers == 1 for step in steps)


class Pass:
    """One reading of a chain."""

    def __init__(self, chain: Chain, key: Key, shard: tuple[int, int]) -> None:
        self.key, self.shard = key, shard
        self.works = [(step.depth, step.is_seeded, step.begin(key)) for step in chain.steps]
        self.drawing: set[int] | None = None  # the steps that have drawn for the first row
        self.tokens: Key = ()
        if any(step.is_seeded for step in chain.steps):
            states, self.tokens = GlobalStates.now(), global_tokens()
            states.restore()

    def row(self, number: int, item: Item, run: Run | None = None) -> Item:
        position, own = self.shard[0] + number * self.shard[1], _random.row
        outer = own.key, own.generator
        try:
            for depth, is_seeded, work in self.works:
                own.key, own.generator = self._key(depth, position), None
                if run:
                    item = run(depth, is_seeded, work, item)
                elif self.drawing and depth in self.drawing:
                    with self._seeded():
                        item = work(item)
                else:
                    item = work(item)
        except StopIteration as error:
            if depth:
                raise RuntimeError("A function of a data set has raised StopIteration.") from error
            raise SourceEnded from error
        finally:
            own.key, own.generator = outer
        return item

    def _key(self, depth: int, position: int) -> Key:
        """A step's key names the data set that it reads. A source's is longer, and so differs."""
        return (*self.key, depth - 1, position) if depth else (*self.key, 0, position, 0)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        states = GlobalStates.now()
        try:
            seed_globals(self.tokens, _random.row.key or ())
            yield
        finally:
            states.restore()

    def watched_row(self, number: int, item: Item, drawn: set[int]) -> Item:
        """It seeds all the steps that may draw, and notes those that do."""

        def run(depth: int, is_seeded: bool, work: Work, item: Item) -> Item:
            with self._seeded() if is_seeded else nullcontext():
                states, result = is_seeded and GlobalStates.now(), work(item)
                if states and states != GlobalStates.now():
                    drawn.add(depth)
                return result

        return self.row(number, item, run)

    def first_row(self, item: Item) -> Item:
        drawn: set[int] = set()
        row = self.watched_row(0, item, drawn)
        self.note_first(drawn)
        return row

    def note_first(self, drawn: set[int]) -> None:
        """Advance the global generators, so that the next pass, or data set, draws differently."""
        self.drawing = drawn
        for _ in drawn:
            global_tokens()
            _random.row.advances += 1
