"""Telling observers of a collective. Whoever starts one passes its cause to the transport."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ..base import clock

T = TypeVar("T")

# It is told of events, which each room declares for itself. It never changes what runs.
Observer = Callable[[object], None]


class Cause(NamedTuple):
    """Why a collective runs, and who wants to know. While nobody does, the cause is None."""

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
    sent: int = 0  # bytes from this rank to others
    seconds: float = 0.0  # in starting it and waiting for it

    def add(self, sent: int = 0, seconds: float = 0.0) -> None:
        self.sent, self.seconds = self.sent + sent, self.seconds + seconds
        for observer in self.cause.observers:
            observer(self)

    def timed(self, work: Callable[[], T]) -> T:
        began, result = clock(), work()
        self.add(seconds=clock() - began)
        return result
