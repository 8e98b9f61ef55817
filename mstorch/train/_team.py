"""Keeping the ranks of a loop together, although their callbacks may differ."""

from __future__ import annotations

from enum import IntEnum, auto
from typing import Any

from .._runtime.base import ParallelError, user_line
from .._runtime.state import Rank


class Point(IntEnum):
    """Where ranks meet. Those at a later point wait until nobody is at an earlier one."""

    # Callbacks may reach these on only some of the ranks.
    EVAL = auto()
    CLOCK = auto()
    CHECKPOINT = auto()
    SIGNAL = auto()
    MONITOR = auto()
    # Every rank reaches these.
    START = auto()
    BATCH = auto()
    OUTPUTS = auto()
    PAUSE = auto()


class Team:
    """The ranks that run a loop. In stand-alone mode each is a team of its own."""

    def __init__(self, rank: Rank, members: tuple[int, ...] | None = None) -> None:
        self.rank = rank
        self.members = members or (
            (rank.index,) if rank.config.mode == "stand_alone" else rank.transport.everyone
        )

    def meet(self, point: Point, value: Any = None) -> dict[int, Any]:
        """The values of the members that come to this point, by rank."""
        if len(self.members) == 1:
            return {self.rank.index: value}
        while True:
            answers = self.rank.transport.all_gather_object((point, value), self.members)
            points = [a[0] if isinstance(a, tuple) and a else None for a in answers]
            known = [p for p in points if isinstance(p, Point)]
            first = min(known)
            if len(known) < len(points) or (first >= Point.START and first != max(known)):
                stray = next(r for r, p in zip(self.members, points) if p is not point)
                raise ParallelError(
                    f"Rank {self.rank.index} is in a Model's loop at {user_line()}, and rank "
                    f"{stray} is elsewhere. Call train and eval on every rank, for equal epochs."
                )
            if first == point:
                return {
                    r: answer[1] for r, answer in zip(self.members, answers) if answer[0] == point
                }

    def gather(self, point: Point, value: Any) -> list[Any]:
        return list(self.meet(point, value).values())
