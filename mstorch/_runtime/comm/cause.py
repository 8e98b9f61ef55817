"""Telling observers and torch's profiler of a collective. Whoever starts one passes its cause."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ..base import clock, user_line
from ..base.torch_private import in_backward, is_profiling, profiler_range

T = TypeVar("T")

# It is told of events, which each room declares for itself. It never changes what runs.
Observer = Callable[[object], None]


class Cause(NamedTuple):
    """Why a collective runs, and who wants to know. With no observer or profiler, it is None."""

    why: str
    line: str  # of the operator that needs it, which may have run long before
    backward: bool
    observers: tuple[Observer, ...]


@dataclass(eq=False)
class CollectiveEvent:
    """Observers get the same event again whenever its figures grow."""

    cause: Cause
    kind: str
    group_size: int
    # Its members by their global ranks, which start their collectives on a channel in one order.
    members: tuple[int, ...] = ()
    channel: int = 0
    senders: tuple[int, ...] = ()  # the members whose data this rank needs
    sent: int = 0  # bytes from this rank to others
    spans: list[tuple[float, float]] = field(default_factory=list)  # starting it, then waiting

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.spans)

    def add(self, sent: int = 0) -> None:
        self.sent += sent
        for observer in self.cause.observers:
            observer(self)

    def timed(self, work: Callable[[], T], verb: str = "wait for") -> T:
        why, line, _, observers = self.cause
        with profiler_range(f"mstorch: {verb} {self.kind} at {line} ({why})"):
            if not observers:  # The clock waits for the GPU, which would distort a profile.
                return work()
            began, result = clock(), work()
            self.spans.append((began, clock()))
        self.add()
        return result


class _Side(threading.local):
    observers: tuple[Observer, ...] = ()


_side = _Side()


def side_cause(why: str) -> Cause | None:
    """For the small messages in which ranks compare notes. They are no part of a plan."""
    if not (_side.observers or is_profiling()):
        return None
    return Cause(why, user_line(), in_backward(), _side.observers)


@contextmanager
def observing_side_messages(observer: Observer) -> Iterator[None]:
    before, _side.observers = _side.observers, (*_side.observers, observer)
    try:
        yield
    finally:
        _side.observers = before
