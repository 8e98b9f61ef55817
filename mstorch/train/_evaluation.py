"""Metrics over the rows of all ranks."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from .._runtime.base import ParallelError, map_tensors, tensors_in, user_line
from .._runtime.state import Rank
from .._runtime.tensor import is_sharded
from ..common.tensor import Tensor
from ._team import Point, Team
from .metrics import Loss, Metric, get_metric_fn


def by_name(metrics: Any) -> dict[str, Metric]:
    if isinstance(metrics, (set, list, tuple)):
        metrics = {name: get_metric_fn(name) for name in sorted(metrics)}
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(isinstance(m, Metric) for m in metrics.values()):
        raise TypeError(
            f"Model at {user_line()} takes a set of names or a dict of Metrics, not {metrics!r}."
        )
    return dict(metrics)


def evaluators(rank: Rank) -> Team:
    """The ranks that evaluate. In MindSpore's local-view programs, rank 0 often does so alone."""
    try:
        team = Team(rank, tuple(Team(rank).meet(Point.EVAL)))
    except ParallelError as error:
        if rank.config.global_view:
            raise
        warnings.warn(f"Rank {rank.index} evaluates its own rows alone. {error}", stacklevel=3)
        return Team(rank, (rank.index,))
    if rank.config.global_view and len(team.members) < rank.world:
        raise ParallelError(
            f"Only the ranks {list(team.members)} call Model.eval at {user_line()}. In "
            f"{rank.config.mode} mode every rank must."
        )
    return team


def unsharded(outputs: Any) -> Any:
    """The outputs with sharded tensors gathered, so that one rank can read them alone."""
    return map_tensors(
        lambda t: Tensor(cast(Tensor, t).full_tensor()) if is_sharded(t) else t, outputs
    )


def joined(team: Team, batch: Any, outputs: tuple[Any, ...] | None, sums: bool) -> tuple[Any, ...]:
    """The outputs of a local-view program, as if one device had taken all the ranks' rows.

    Single numbers are averaged by rows, or with `sums` added.
    """
    own = None
    if outputs is not None:
        rows = next((len(t) for t in tensors_in(batch) if t.ndim), 1)
        own = rows, [Tensor(v).asnumpy() if isinstance(v, torch.Tensor) else v for v in outputs]
    counts, parts = zip(*filter(None, team.gather(Point.OUTPUTS, own)))

    def join(values: Sequence[Any]) -> Any:
        if not isinstance(values[0], np.ndarray):
            return values[0]
        if values[0].ndim:
            if len({value.shape[1:] for value in values}) > 1:
                raise ValueError(
                    f"Model.eval at {user_line()} cannot join the ranks' outputs, of shapes "
                    f"{[value.shape for value in values]}. They may differ only in their rows."
                )
            return Tensor(np.concatenate(values))
        total = np.sum(values) if sums else np.average(values, weights=counts)
        return Tensor(total.astype(np.result_type(values[0], np.float32)))

    return tuple(map(join, zip(*parts)))


def update(metric: Metric, outputs: Sequence[Any], indexes: Sequence[int] | None) -> None:
    """`indexes` are the positions of the loss, the predictions and the labels."""
    if indexes is None:
        metric.update(*outputs)
        return
    if max(indexes) >= len(outputs):
        raise ValueError(
            f"At {user_line()}, eval_indexes is {indexes}, and there are {len(outputs)} outputs."
        )
    metric.update(*(outputs[i] for i in (indexes[:1] if isinstance(metric, Loss) else indexes[1:])))
