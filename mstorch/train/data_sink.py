"""Feeding a function from a data set."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

from .._runtime.base import user_line
from .._runtime.state import current
from ..common import JitConfig, jit
from ._batches import Reader
from ._plans import context_of, first_batch, only_plans, plan
from ._team import Team
from .callback._base import require_count

__all__ = ["data_sink"]

T = TypeVar("T")


def data_sink(
    fn: Callable[..., T],
    dataset: Any,
    sink_size: int = 1,
    jit_config: JitConfig | None = None,
    input_signature: object = None,
) -> Callable[[], T | None]:
    """A function that calls `fn` on the next `sink_size` batches, and returns the last result.

    The data set starts again where it ends. With a `jit_config`, each call of `fn` is one root
    call. Like `Model`, it only plans where no launcher has started the ranks.
    """
    require_count("data_sink", "sink_size", sink_size, 1)
    step, rank = fn if jit_config is None else jit(fn), current()
    stream = Reader(dataset, Team(rank, (rank.index,))).for_ever(0)

    def run() -> T | None:
        with context_of(fn) as rank:
            if only_plans(rank, "returns None", "data_sink"):
                plan(step, first_batch(dataset))
                return None
            count, result = 0, None
            for read in islice(stream, sink_size):
                count, result = count + 1, step(*read.batch)
        if count < sink_size:
            raise ValueError(f"The data set of data_sink at {user_line()} has no more batches.")
        return result

    return run
