"""Running a call on shapes alone, for any number of devices, in one process."""

from __future__ import annotations

from functools import partial
from typing import Generic, TypeVar

from .._runtime.base import Kwargs, ParallelError, map_tensors, no_dispatch, user_line
from .._runtime.base.torch_private import KernelsSeeShards
from .._runtime.comm import DryRunTransport
from .._runtime.state import LOCAL_VIEW_MODES, Rank, acting_as, current, new_rank, position
from .._runtime.step import reachable, root_call
from .._runtime.tensor import meta
from .observer import PlanWriter
from .saving import note_parameters
from .untouched import left_as_it_was, own_copy

W = TypeVar("W", bound=PlanWriter)


def planned_position(parent: Rank) -> tuple[int, int]:
    """The rank and the number of devices that the context asks a plan for."""
    config = parent.config
    if config.mode == "stand_alone" and config.device_num is None:
        return 0, 1
    index, world = position(parent)
    world = config.device_num or world
    index = config.options.get("global_rank", index if index < world else 0)
    if index >= world:
        raise ParallelError(
            f"At {user_line()}, global_rank {index} is not below device_num {world}."
        )
    if config.mode in LOCAL_VIEW_MODES and config.options.get("dataset_strategy") == "full_batch":
        raise ParallelError(
            f"At {user_line()}, full_batch is set in {config.mode} mode, where every tensor is a "
            "rank's own. Use semi_auto_parallel, or give each rank its rows."
        )
    return index, world


class DryRun(Generic[W]):
    """Runs a root call on meta tensors under `options`, and leaves the program as it was."""

    def __init__(
        self, call: root_call.RootCall, options: Kwargs, kind: type[W], planner: root_call.Planner
    ) -> None:
        parent, self.found, self.args = current(), reachable(call.owner), call.args
        transport = DryRunTransport(options["global_rank"], options["device_num"])
        options = {**options, "is_trial": True, "decomposes": True}
        self.rank = rank = new_rank(transport, options, parent.context.settings)
        rank.mesh.groups, self.observer = dict(parent.mesh.groups), kind(rank)
        with acting_as(rank), left_as_it_was(self.found):
            with no_dispatch():
                inputs = own_copy(call.args, call.kwargs, self.found)
                args, kwargs = map_tensors(partial(meta.input_twin, rank), inputs)
            with self.observer.observing() as plan, KernelsSeeShards():
                call = root_call.RootCall(call.owner, call.fn, args, dict(kwargs))
                self.result = root_call.run(call, planner)
        note_parameters(plan, rank, self.found.tensors)

    @property
    def has_hidden_strategy(self) -> bool:
        """Whether the net set a strategy only as it ran, which later calls know beforehand."""
        return any(self.rank.caches[root_call.KnownRoots].values()) and not self.found.has_strategy
