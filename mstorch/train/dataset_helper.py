"""Reading batches in a training loop of the user's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._missing import NotOffered, absent
from .._runtime.base import user_line
from .._runtime.state import current
from ._batches import Batch, Reader
from ._team import Team

__all__ = ["DatasetHelper", "connect_network_with_dataset"]

connect_network_with_dataset = absent("connect_network_with_dataset", __name__)


class DatasetHelper:
    """Each iteration is one pass over the data set, and gives its batches as tuples of tensors.

    MindSpore's sink mode feeds a network behind the loop's back. Here the loop always gets the
    batches, `sink_size` of them in each iteration if that is given with `dataset_sink_mode`.
    """

    def __init__(
        self, dataset: Any, dataset_sink_mode: bool = True, sink_size: int = -1, epoch_num: int = 1
    ) -> None:
        if type(sink_size) is not int or (sink_size < 1 and sink_size != -1):
            raise NotOffered(f"DatasetHelper at {user_line()} takes a sink_size of -1, or above 0.")
        rank = current()
        self._reader = Reader(dataset, Team(rank, (rank.index,)))
        self._steps = sink_size if dataset_sink_mode and sink_size > 0 else None
        self._stream = self._reader.for_ever(0)

    def __iter__(self) -> Iterator[Batch]:
        if self._steps is None:
            return (read.batch for read in self._reader.one_pass())
        return (read.batch for _, read in zip(range(self._steps), self._stream))

    def sink_size(self) -> int | None:
        """The number of batches in an iteration."""
        return self._steps or self._reader.size()
