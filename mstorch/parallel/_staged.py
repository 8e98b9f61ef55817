"""A root call that runs a Module as a pipeline."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._runtime.base import Args, Function, Inputs, Kwargs, no_dispatch
from .._runtime.pipeline import (
    Job,
    Joining,
    Loans,
    joined_parts,
    make_unit,
    members_of,
    run_pipeline,
)
from .._runtime.state import current
from .._runtime.tensor import ShardedTensor, global_shape
from .._sharding.layout import Layout, count_of
from .._sharding.stages import on_stage
from ..common._torch_parameter import TorchParameter
from . import _stage_marks
from ._forward import Layouts
from ._micro_batches import Division, collected_outputs
from ._planned import Planned
from ._sizes import Pipelining, Sizes, Storage
from ._styles import Style, copy_axes

_PARTS_PER_STAGE = 4  # by default. The stages then wait for less than a fifth of their time.


class Staged(Planned):
    """The plan is for the ranks of one stage."""

    def __init__(
        self,
        module: Any,
        styles: dict[str, Style],
        sizes: Sizes,
        storage: Storage,
        how: Pipelining,
        world: int,
    ) -> None:
        super().__init__(module, styles, sizes, storage)
        self.pp_size, self.how = sizes.pp, how
        self.options["pipeline_stages"] = sizes.pp
        self.replicas = count_of(copy_axes(self.replica_size, world // sizes.pp))  # of a stage
        self.loans: Loans | None = None
        if how.stages is not None:
            self.marks = _stage_marks.named_marks(module, how.stages, sizes.pp)
        elif sizes.pp > 1:
            self.marks = _stage_marks.balanced_marks(
                module, sizes.pp, how.schedule == "interleaved"
            )
        else:
            self.marks = {}

    def layouts(self, world: int) -> Layouts:
        if world % self.pp_size:  # as on verify's one device
            return super().layouts(world)
        size = world // self.pp_size
        within = {id(weight): layout for weight, layout in super().layouts(size)}
        found: Layouts = []
        for key, (tensor, stage) in _stage_marks.homes(self.module, self.marks).items():
            if key in within or not _waits_for_first_use(tensor):
                layout = within.get(key) or Layout.replicated(global_shape(tensor), size)
                found.append((tensor, on_stage(layout, stage, self.pp_size)))
        return found

    def guard(self) -> None:
        """A module with buffers stays with them. Others beside the blocks go where they are fed."""
        for module, stage, is_unit in _stage_marks.regions(self.module, self.marks):
            members = [member.tensor for member in members_of(module.modules())] if is_unit else []
            stays = any(not isinstance(tensor, nn.Parameter) for tensor in members)
            if members or module in self.marks:
                make_unit(module, stage if stays or module in self.marks else None)
        super().guard()

    @contextmanager
    def generating(self) -> Iterator[None]:
        """No weight changes meanwhile, so a tied one is lent once."""
        with super().generating():
            self.loans = {}
            try:
                yield
            finally:
                self.loans = None

    def inside(self, module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        rank = current()
        if rank.is_stage:
            return self.compute(module, forward, args, kwargs)
        with no_dispatch():
            self.shard_at_first_call(rank)
        return self._in_parts(module, forward, *self.entering(args, kwargs))

    def _in_parts(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        rank, run = current(), partial(self._run, module, forward)
        division = Division.of(module, forward, args, kwargs)
        is_staged = bool(rank.step and rank.config.global_view) and not rank.world % self.pp_size
        if module is self.module and not self.gathers:
            division.choose(
                self.how.micro_batches, self._usual_count(division.rows), self.how.reduction
            )
        if not is_staged:
            results = [run(*a, **k) for a, k in division.parts((args, division.kwargs))]
            return division.completed(joined_parts(results, division.joining))
        job = Job(module, run, self.pp_size, partial(self._split, division), self.how.schedule)
        job = job._replace(drops_weights=self.storage.drops_weights, watched=collected_outputs)
        job = job._replace(loans=self.loans, prepays=not division.balancing_loss)
        job = job._replace(is_whole=module is self.module)
        return division.completed(run_pipeline(job, args, division.kwargs))

    def _usual_count(self, rows: int) -> int:
        """Each replica is to get a row of each part."""
        most = _PARTS_PER_STAGE * self.pp_size if self.pp_size > 1 else 1
        return min(most, rows // self.replicas)

    def _split(self, division: Division, inputs: Inputs) -> tuple[list[Inputs], Joining]:
        rank, parts = current(), division.parts(inputs)
        with no_dispatch():
            return [self.among_replicas(rank, part) for part in parts], division.joining

    def _run(self, module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self.experts.watching(current()) if self.experts else nullcontext():
            return self.compute(module, forward, args, kwargs)


def _waits_for_first_use(tensor: Tensor) -> bool:
    """That of a Cell's parameter may have a strategy."""
    is_ours = isinstance(tensor, ShardedTensor) and not isinstance(tensor, TorchParameter)
    return is_ours and isinstance(tensor, nn.Parameter)
