"""What each rank is doing, and the report that is made of it when a collective cannot finish."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from types import FrameType
from typing import NamedTuple

from ..base import frames, listing, package_of, user_line

LOST = "lost a connection"
OUT_OF_STEP = "found the ranks out of step"
SAME_STEPS = (
    "Every rank must make the same calls and reads in the same order, take the same branches, and "
    "pass the same full batch; no rank may skip a batch or save alone. For a Module whose ranks "
    "each have their own batch, give parallelize local_batches=True."
)

_MOST_CALLERS = 4
_MOST_LINES = 24


class Status(NamedTuple):
    doing: str
    place: str = ""
    trouble: str = ""  # why it gave up waiting
    final: bool = False

    @classmethod
    def at_exit(cls) -> Status:
        error = getattr(sys, "last_value", None)
        if error is None:
            return cls("ended its program", final=True)
        stack = reversed(list(traceback.walk_tb(error.__traceback__)))
        return cls(f"raised {type(error).__name__}", _users_lines(stack), final=True)

    @property
    def has_left(self) -> bool:
        return self.final and not self.trouble


def _users_lines(stack: Iterable[tuple[FrameType, int]]) -> str:
    folders = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    others = ("<frozen", *(folder + os.sep for folder in folders))
    lines = [
        f"{os.path.basename(path)}:{line}"
        for frame, line in stack
        if not (path := frame.f_code.co_filename).startswith(others)
        and package_of(frame) != "mstorch"
    ]
    return ", from ".join(lines[:_MOST_CALLERS])


def place(frame: FrameType | None) -> str:
    """The user's line and its callers: two branches may well reach one line of a model."""
    if frame is None:
        return ""
    return _users_lines((caller, caller.f_lineno) for caller in frames(frame)) or user_line(frame)


def _named(ranks: Sequence[int]) -> str:
    """'rank 3', or 'ranks 0 to 5 and 7'."""
    words: list[object] = []
    for _, pairs in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        words += run if len(run) < 3 else [f"{run[0]} to {run[-1]}"]
    return f"rank{'s' * (len(ranks) > 1)} {listing(words)}"


def _described(state: Status | None) -> str:
    if state is None:
        return "no answer (killed, stopped or cut off)"
    return f"{state.doing} at {state.place}" if state.place else state.doing


def _advice(trouble: str, missing: list[int], states: Mapping[int, Status], world: int) -> str:
    if trouble == OUT_OF_STEP:
        return f"{SAME_STEPS} MSTORCH_CHECK_COLLECTIVES=1 names the first step that differs."
    if any(state.doing.startswith("raised") for state in states.values()):
        return "The cause is in the traceback of the rank that raised."
    if len(states) < world:
        return "Check the network, and whether a host has run out of memory."
    if missing:
        return (
            "Every rank must take the same steps, and reading the global value of a sharded tensor "
            "is such a step. If a rank is only slow, raise init(timeout=...)."
        )
    return (
        "Its ranks are all at this line, so their tensors or earlier steps differ, or the network "
        "has failed. MSTORCH_CHECK_COLLECTIVES=1 names the first step that differs."
    )


def report(rank: int, peers: Sequence[int], states: Mapping[int, Status], world: int) -> str:
    """Why `rank` gave up on a collective with `peers`, and where every rank is."""
    own = states[rank]
    # A rank that gives up closes its connections, so its trouble is the cause of the others'.
    troubles = [state.trouble for state in (own, *states.values())]
    trouble = next((t for t in troubles if t and t != LOST), LOST)
    missing = sorted(p for p in set(peers) if _described(states.get(p)) != _described(own))
    head = f"The collective at {own.place.partition(',')[0]} on rank {rank} {trouble}."
    if missing and trouble != OUT_OF_STEP:
        head += f" {_named(missing).capitalize()} {'are' if missing[1:] else 'is'} missing."
    return "\n".join([head, *_places(states, world), _advice(trouble, missing, states, world)])


def _places(states: Mapping[int, Status], world: int) -> list[str]:
    alike: dict[str, list[int]] = {}
    for peer in range(world):
        alike.setdefault(_described(states.get(peer)), []).append(peer)
    lines = [f"  {_named(ranks)}: {text}" for text, ranks in alike.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} other places"]
    return lines
