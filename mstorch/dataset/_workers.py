"""What a data set needs in the worker processes of a torch DataLoader."""

from __future__ import annotations

import mmap
import os
import weakref

from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from .._runtime.base import ParallelError, user_line

_counters: weakref.WeakSet[EpochCounter] = weakref.WeakSet()


class EpochCounter:
    """A loader forks new workers for each epoch, so they must count in their parent's memory."""

    def __init__(self, value: int = 0) -> None:
        self.value, self.owner = value, 0  # the process whose count `shared` is
        self.shared = memoryview(bytearray(8)).cast("q")
        _counters.add(self)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return EpochCounter, (self.get(),)

    def get(self) -> int:
        return self.shared[0] if self.owner == os.getpid() else self.value

    def set(self, value: int) -> None:
        self.value = value
        if self.owner == (os.getppid() if get_worker_info() else os.getpid()):
            self.shared[0] = value

    def before_fork(self) -> None:
        self.value = self.get()
        if self.owner != os.getpid():
            self.shared, self.owner = memoryview(mmap.mmap(-1, 8)).cast("q"), os.getpid()
            self.shared[0] = self.value


def _before_fork() -> None:
    for counter in list(_counters):
        counter.before_fork()


os.register_at_fork(before=_before_fork)


def is_idle_worker(data: object) -> bool:
    """Whether this is a later worker of a loader over `data`, with no wrapper that deals rows."""
    info = get_worker_info()
    parts: list[object] = [info.dataset] if info and info.id else []
    for part in parts:
        parts += part.datasets if isinstance(part, ChainDataset) else ()
    return any(part is data for part in parts)


def refuse_dealing_source(caller: str, source: object) -> None:
    """An IterableDataset may give each worker a share of its rows, and only the first one reads."""
    info = get_worker_info()
    if info and info.num_workers > 1 and isinstance(source, IterableDataset):
        raise ParallelError(
            f"{caller} at {user_line()}, has a torch IterableDataset as its source, which could "
            "lose rows in a DataLoader with several workers. Use num_workers=1, or give the "
            "DataLoader the source itself."
        )
