"""The ranks that take part in one save or load. What fails on one of them fails on all."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from .._runtime.base import ParallelError, user_line
from .._runtime.comm import Group, agree, background_gather
from .._runtime.state import Rank
from . import _background
from ._stored import CheckpointError

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]


class _BackgroundGathers(dict[Group, Gather]):
    """They are opened at the first save that needs one."""


class Participants:
    """Making it is the first exchange, which refuses a call that only some ranks make.

    It also waits for an earlier save in the background. `verb` is "Saving" or "Loading".
    """

    def __init__(self, rank: Rank, verb: str, target: object, group: Group | None = None) -> None:
        self.rank, self.group = rank, group or rank.transport.everyone
        self.what, self._claim = (
            f"{verb} {target} at {user_line()}",
            f"is {verb.lower()} a checkpoint",
        )
        self.index = rank.index  # The rank's own changes if it leaves while a thread still writes.
        self._in_background: Gather | None = None
        self.id = self.gather(uuid.uuid4().hex[:12])[0]
        self.together(lambda: _background.finish_saves(rank))

    def gather(self, value: T) -> list[T]:
        if len(self.group) == 1:
            return [value]
        if self._in_background is None:
            return agree(self.rank.transport, self._claim, value, self.group)
        try:
            return self._in_background(value)
        except ParallelError as error:
            raise CheckpointError(f"{self.what} was cut short. {error}") from error

    def together(self, work: Callable[[], T]) -> T:
        """Do some work on every rank, and go on only if it has succeeded on all."""
        try:
            result = work()
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for peer, failure in zip(self.group, self.gather("")):
            if failure:
                raise CheckpointError(f"{self.what} failed on rank {peer}. {failure}")
        return result

    def in_background(self, write: Callable[[], None]) -> Future[None]:
        """Run `write` in a thread. From then on, this object must be used only there."""
        rank, group = self.rank, self.group
        opened, simulated = rank.caches[_BackgroundGathers], rank.mesh.process_group is None
        if group not in opened:
            opened[group] = background_gather(rank.transport, group, self.id, simulated)
        self._in_background, save = opened[group], _background.BackgroundSave(rank, self.what)
        save.start(write)
        if simulated and len(group) > 1:  # A rank that waits for the save gives no other a turn.
            agree(rank.transport, self._claim, None, group)
        _background.started.append(save)
        return save
