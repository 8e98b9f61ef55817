"""Dry runs for `Model`: when no launcher has started the ranks, and to shard parameters early."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._planning.dry_run import compile_net, planned_position
from .._runtime import options
from .._runtime.errors import ParallelError, user_line
from .._runtime.inputs import input_strategy
from .._runtime.pending import settle
from .._runtime.process import position, require_world
from .._runtime.rank import Rank, current
from .._runtime.torch_private import no_dispatch
from ._batches import Batch, Reader
from ._team import Team


@contextmanager
def context_of(net: Any) -> Iterator[Rank]:
    """Apply the options of an `AutoParallel` in the net to its data and callbacks too."""
    rank = current()
    with options.under(rank, options.options_of(net)):
        yield rank


def _lacks_launcher(rank: Rank) -> bool:
    return planned_position(rank)[1] > position(rank)[1] == 1


def only_plans(rank: Rank, outcome: str) -> bool:
    if not _lacks_launcher(rank):
        if rank.mode != "stand_alone":
            require_world(rank)
        return False
    world = planned_position(rank)[1]
    warnings.warn(
        f"Model at {user_line()} only plans and {outcome}, because device_num is {world} and this "
        f"is a single process. Start the script with `mstorch run -n {world}`.",
        stacklevel=3,
    )
    return True


def first_batch(data: Any) -> Batch:
    return Reader(data, Team(current())).first()


def plan(net: Any, batch: Batch) -> Any:
    """Plan for a Model's local batch. By default, `compile` would take it for the global one."""
    with context_of(net) as rank, options.under(rank, {"dataset_strategy": input_strategy(rank)}):
        return compile_net(net, batch, {})


def place(net: Any, batch: Batch) -> dict[str, Any]:
    with context_of(net) as rank:
        if not rank.spread:
            raise ParallelError(
                f"At {user_line()}, parameters have no layouts in {rank.mode} mode. "
                "Use semi_auto_parallel or auto_parallel."
            )
        placed = plan(net, batch)
        if not _lacks_launcher(rank):
            require_world(rank)
            with no_dispatch():
                for parameter, layout in placed:
                    settle(rank, parameter, layout)
    return getattr(net, "parameter_layout_dict", {})
