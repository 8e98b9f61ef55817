"""The epoch with which a data set goes on in a resumed job."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING
from weakref import WeakSet, ref

from .._runtime.state.resumable import Resumable, State

if TYPE_CHECKING:
    from ._stream import Stream


class EpochCount(Resumable):
    """An epoch that was saved before its last row is read again from its start."""

    may_come_late = True

    def __init__(self, data: Stream, label: str) -> None:
        super().__init__(label)
        self.data = ref(data)
        self.rows = 0  # that have been read of an unfinished epoch
        self.epoch = 0  # of those rows
        self.is_restored = False
        _counts.add(self)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return EpochCount, (self.data(), self.label)

    def get(self) -> State:
        data = self.data()
        if self.rows or self.is_restored or data is None:
            return [self.epoch, self.rows]
        return [data._epoch, 0]

    def set(self, state: State) -> None:
        self.epoch, self.rows = map(int, state)
        self.is_restored = True

    def go_to(self, data: Stream, epoch: int) -> None:
        """For a reader that counts the epochs itself, whatever a load has restored."""
        self.catch_up()
        data._epoch, self.rows, self.is_restored = epoch, 0, False

    def apply(self, data: Stream) -> None:
        """Call this before reading. Only now is the size asked for, which may take a pass."""
        self.catch_up()
        if self.is_restored:
            self.is_restored = False
            has_ended = self.rows and data._repeats > 0 and self.rows >= data.get_dataset_size()
            data._epoch, self.rows = self.epoch + bool(has_ended), 0


_counts = WeakSet[EpochCount]()


def _apply_all() -> None:
    """A loader's workers are forked for each epoch, and would each go back to the restored one."""
    for count in list(_counts):
        if (data := count.data()) is not None:
            count.apply(data)


os.register_at_fork(before=_apply_all)
