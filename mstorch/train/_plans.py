"""Dry runs for `Model`: when no launcher has started the ranks, and to shard parameters early."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._planning.dry_run import planned_position
from .._planning.explanation import compile_net
from .._runtime.base import ParallelError, no_dispatch, user_line
from .._runtime.dispatch import resolve
from .._runtime.state import Rank, current, position, require_world
from .._runtime.step import options_of
from ._batches import Batch, Reader
from ._team import Team


@contextmanager
def context_of(net: Any) -> Iterator[Rank]:
    """Apply the options of an `AutoParallel` in the net to its data and callbacks too."""
    rank = current()
    with rank.under(options_of(net)):
        yield rank


def _lacks_launcher(rank: Rank) -> bool:
    return planned_position(rank)[1] > position(rank)[1] == 1


def only_plans(rank: Rank, outcome: str, what: str = "Model") -> bool:
    if not _lacks_launcher(rank):
        if rank.config.mode != "stand_alone":
            require_world(rank)
        return False
    world = planned_position(rank)[1]
    warnings.warn(
        f"{what} at {user_line()} only plans and {outcome}, because device_num is {world} and this "
        f"is a single process. Start the script with `mstorch run -n {world}`.",
        stacklevel=3,
    )
    return True


def first_batch(data: Any) -> Batch:
    return Reader(data, Team(current())).first()


def plan(net: Any, batch: Batch) -> Any:
    """Plan for a Model's local batch. By default, `compile` would take it for the global one."""
    with (
        context_of(net) as rank,
        rank.under({"dataset_strategy": rank.config.dataset_strategy}),
    ):
        return compile_net(net, batch, {})


def place(net: Any, batch: Batch) -> dict[str, Any]:
    with context_of(net) as rank:
        if not rank.config.global_view:
            raise ParallelError(
                f"At {user_line()}, parameters have no layouts in {rank.config.mode} mode. "
                "Use semi_auto_parallel or auto_parallel."
            )
        placed = plan(net, batch)
        if not _lacks_launcher(rank):
            require_world(rank)
            with no_dispatch():
                for parameter, layout in placed:
                    resolve(rank, parameter, layout)
    return getattr(net, "parameter_layout_dict", {})
