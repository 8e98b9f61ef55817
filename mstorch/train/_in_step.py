"""Keeping the ranks on one batch: all stop together, and full batches must be equal."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch

from .._runtime.base import ParallelError, map_tensors, no_dispatch, user_line
from .._runtime.comm import Notes, Wait, post_note
from .._runtime.step import exchanged, report_rows
from .._runtime.tensor import samples
from ._batches import Batch, ReadBatch, Reader
from ._team import Point, Team
from .callback import RunContext

_RUN_OUT = -1  # in place of a fingerprint
_NONE = None, _RUN_OUT


def in_step(
    reader: Reader, reads: Iterator[ReadBatch], context: RunContext, training: bool
) -> Iterator[Batch | None]:
    """Goes on while any rank has a batch and none has asked to stop.

    A rank that has run out gets empty shards, or None when it evaluates in a local-view mode.
    """
    team, rank = reader.team, reader.team.rank
    if reader.alike:
        _draw_alike(team)
    must_be_even = reader.alike or (training and not rank.config.global_view)
    runs_ahead = rank.transport.runs_ahead and len(team.members) > 1
    if runs_ahead and must_be_even and not context._watched:
        yield from _checked_later(team, reads)
    else:
        yield from _checked_first(reader, reads, context, must_be_even)
    if reader.is_compared and rank.device.type == "cuda":  # for batches that came on the GPU
        with no_dispatch():
            samples.compare_calls(rank, team.members)


def _checked_first(
    reader: Reader, reads: Iterator[ReadBatch], context: RunContext, must_be_even: bool
) -> Iterator[Batch | None]:
    """One exchange for each batch, which also tells the network's call the ranks' shapes."""
    team, rank = reader.team, reader.team.rank
    has_rows = rank.config.global_view and not reader.alike and len(team.members) == rank.world
    while True:
        batch, mark = _NONE if context.get_stop_requested() else next(reads, _NONE)
        report = report_rows(rank, batch) if has_rows and batch else None
        own = context.get_stop_requested(), mark, report
        stops, marks, reports = zip(*team.gather(Point.BATCH, own))
        if any(stops):
            context.request_stop()
        if any(stops) or set(marks) == {_RUN_OUT}:
            return
        _require_equal(team, marks if must_be_even else ())
        if _RUN_OUT in marks and rank.config.global_view:
            batch = _stand_in(team, batch)
        context._call = exchanged(rank, reports) if all(reports) else nullcontext()
        yield batch


def _checked_later(team: Team, reads: Iterator[ReadBatch]) -> Iterator[Batch]:
    """With no callback to stop a rank, a GPU's step waits for nobody: errors come a batch late."""
    unread: list[Wait[Notes]] = []
    for batch, mark in chain(reads, [_NONE]):
        unread.append(post_note(team.rank.transport, [mark], team.members))
        while len(unread) > (batch is not None):
            _require_equal(team, [theirs for (theirs,) in unread.pop(0)()])
        if batch is not None:
            yield batch


def _require_equal(team: Team, marks: Sequence[int]) -> None:
    if len(set(marks)) > 1 and _RUN_OUT in marks:
        raise ParallelError(
            f"At {user_line()}, rank {team.members[marks.index(_RUN_OUT)]} has run out of batches "
            "before the others. Give all ranks equally many, as num_shards and "
            "DistributedSampler do."
        )
    if len(set(marks)) > 1:
        raise ParallelError(
            f"At {user_line()}, the ranks have read different batches, and with full_batch each "
            "must read the same. Give the data set no shards, and seed what it draws."
        )


def _stand_in(team: Team, batch: Batch | None) -> Batch:
    with no_dispatch():
        own = batch and map_tensors(_no_rows, batch)
    empty = next(found for found in team.gather(Point.BATCH, own) if found)
    return batch or empty


def _no_rows(tensor: Any) -> torch.Tensor:
    if not tensor.ndim:
        return torch.tensor(tensor.item(), dtype=tensor.dtype)
    return torch.empty((0, *tensor.shape[1:]), dtype=tensor.dtype)


def _draw_alike(team: Team) -> None:
    """Give all ranks rank 0's global generators, from which loaders and functions draw."""
    if len(team.members) > 1:
        own = np.random.get_state(), random.getstate(), torch.get_rng_state().numpy()
        for_numpy, for_python, for_torch = team.gather(Point.START, own)[0]
        np.random.set_state(for_numpy)
        random.setstate(for_python)
        torch.set_rng_state(torch.tensor(for_torch))
