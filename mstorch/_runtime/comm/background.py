"""Exchanging objects between the ranks' background threads, which must not use a transport."""

import os
import pickle
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import cast
from weakref import WeakValueDictionary, finalize

import torch
import torch.distributed as dist

from ..base import ParallelError
from ..base.torch_private import unregistered_gloo
from .transport import Group, T, Transport
from .watchdog import DEFAULT_LIMIT


class _Meeting:
    """The threads of simulated ranks, which run freely and not in the scheduler's turns."""

    def __init__(self, size: int) -> None:
        self.barrier, self.values = threading.Barrier(size), list[object]([None] * size)

    def gather(self, index: int, value: T) -> list[T]:
        self.values[index] = value
        self.barrier.wait(DEFAULT_LIMIT)
        values = cast(list[T], list(self.values))
        self.barrier.wait(DEFAULT_LIMIT)
        return values


_meetings = WeakValueDictionary[str, _Meeting]()


class _OverGloo:
    """The threads of processes, on a group of their own.

    A kept error keeps this object, but not its group past the exit: see `ProcessGroups.close`.
    """

    def __init__(self, backend: dist.ProcessGroup) -> None:
        self.held, self.size = [backend], backend.size()
        finalize(self, _let_go, self.held, os.getpid())

    def _gather_bytes(self, data: bytes) -> list[bytearray]:
        buffers = [bytearray(data) for _ in range(self.size + 1)]
        own, *views = (torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers)
        self.held[0].allgather([views], [own]).wait()
        return buffers[1:]

    def gather(self, value: T) -> list[T]:
        data = pickle.dumps(value)
        try:
            sizes = self._gather_bytes(len(data).to_bytes(8, "big"))
            longest = max(int.from_bytes(size, "big") for size in sizes)
            letters = self._gather_bytes(data.ljust(longest, b"\0"))
        except RuntimeError as error:
            raise ParallelError(f"Another rank has ended, or does not answer: {error}") from error
        return [pickle.loads(letter) for letter in letters]


def _let_go(held: list[dist.ProcessGroup], owner: int) -> None:
    if os.getpid() == owner:  # A forked worker does not have gloo's threads.
        held.clear()


def background_gather(
    transport: Transport, group: Group, name: str, simulated: bool
) -> Callable[[T], list[T]]:
    """An `all_gather_object` for one other thread of each member. It outlasts the process group.

    The members open it together, on their own threads, under a name that was never used before.
    """
    index = group.index(transport.rank)
    if len(group) == 1:
        return lambda value: [value]
    if simulated:
        return partial(_meetings.setdefault(name, _Meeting(len(group))).gather, index)
    limit = timedelta(seconds=transport.watchdog.limit if transport.watchdog else DEFAULT_LIMIT)
    return _OverGloo(unregistered_gloo(name, index, len(group), limit)).gather
