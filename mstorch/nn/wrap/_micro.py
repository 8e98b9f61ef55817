"""Cells that run a network on parts of the batch, and add the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import partial, reduce
from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..._runtime.base import Inputs, ParallelError, map_distinct, user_line
from ..._runtime.pipeline import Job, Joining, make_unit, run_pipeline
from ..._runtime.state import current
from ..._runtime.step import added, micro_batches
from ...common._checks import require
from ...common.parameter import checked_stage
from ...ops import StridedSlice
from ...ops._accumulators import note_micro_batches
from .._types import Network
from ..cell import Cell


class GradAccumulationCell(Cell):
    """Adds the results of `network` on `micro_size` consecutive parts of the batch.

    Nothing is averaged: where the loss is a mean, the result is the sum of the parts' means.
    Only `Model` divides the gradient by `micro_size`.
    Given straight to a gradient function, a training step or `Model`, it runs each part's backward
    before the next part's forward, which is what saves memory.
    """

    def __init__(self, network: Network, micro_size: int) -> None:
        super().__init__(auto_prefix=False)
        if not callable(network) or type(micro_size) is not int:
            raise TypeError(
                f"{type(self).__name__} at {user_line()} takes a Cell and a number of parts, "
                f"not a {type(network).__name__} and {micro_size!r}."
            )
        require(self, micro_size >= 1, f"1 part or more, not {micro_size}")
        self.network, self.micro_size = network, micro_size
        self.micro_inputs = [_MicroBatch(micro_size) for _ in range(micro_size)]

    def _inputs(self, inputs: Inputs) -> Iterator[Inputs]:
        slicers = getattr(self, "micro_inputs", ())  # An old pickle has none.
        for i, part in enumerate(micro_batches(inputs, self.micro_size)):
            yield slicers[i]._laid_out(part) if i < len(slicers) else part

    def _parts(self, args: Any, kwargs: Any) -> Iterator[Callable[[], Any]]:
        if not isinstance(self, MicroBatchInterleaved):
            note_micro_batches()
        for part_args, part_kwargs in self._inputs((args, kwargs)):
            yield partial(self.network, *part_args, **part_kwargs)

    def _summands(self, args: Any, kwargs: Any) -> Iterator[Callable[[], Any]] | None:
        """For gradient functions: calls whose results add up to this cell's."""
        as_written = type(self).construct is GradAccumulationCell.construct
        return self._parts(args, kwargs) if as_written and self._only_constructs() else None

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return reduce(added, (part() for part in self._parts(args, kwargs)))


class MicroBatchInterleaved(GradAccumulationCell):
    """The same parts and sum as `GradAccumulationCell`. The parts run one after another."""

    def __init__(self, network: Network, interleave_num: int = 2) -> None:
        super().__init__(network, interleave_num)
        self.interleave_num = interleave_num


class PipelineCell(GradAccumulationCell):
    """The same parts and sum as `GradAccumulationCell`, passed through the context's stages.

    `stage_config` gives the cells at some paths in `network` their `pipeline_stage`. Where the
    network comes back to a stage it starts a new segment, so `segment_config` has no effect.
    """

    def __init__(
        self,
        network: Network,
        micro_size: int,
        stage_config: Mapping[str, int] | None = None,
        segment_config: Any = None,
    ) -> None:
        super().__init__(network, micro_size)
        paths = (
            dict(network.named_modules(remove_duplicate=False))
            if isinstance(network, Module)
            else {}
        )
        if unknown := [path for path in stage_config or () if path not in paths]:
            near = get_close_matches(str(unknown[0]), paths, 3, 0.3)
            raise KeyError(
                f"{type(self).__name__} at {user_line()} finds no cell {unknown[0]!r} for "
                f"stage_config. The nearest paths are {near}."
            )
        for path, stage in (stage_config or {}).items():
            make_unit(paths[path], checked_stage(stage))

    def _summands(self, args: Any, kwargs: Any) -> Iterator[Callable[[], Any]] | None:
        return super()._summands(args, kwargs) if current().config.stages == 1 else None

    def _split(self, inputs: Inputs) -> tuple[list[Inputs], Joining]:
        return [*self._inputs(inputs)], Joining([1.0] * self.micro_size)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        if (config := current().config).stages == 1:
            if config.options.get("pipeline_stages", 1) > 1 and current().world > 1:
                raise ParallelError(
                    f"{type(self).__name__} at {user_line()} has no stages in {config.mode} mode. "
                    "Use semi_auto_parallel or auto_parallel."
                )
            return super().construct(*args, **kwargs)
        for module in self.modules():  # A torch Module takes any attribute, and tells nobody.
            if (stage := vars(module).get("pipeline_stage")) is not None:
                make_unit(module, checked_stage(stage))
        note_micro_batches()
        job = Job(self, self.network, config.stages, self._split, config.schedule)
        return run_pipeline(job._replace(shares_results=config.shares_results), args, kwargs)


class _MicroBatch(Cell):
    """Given a number and inputs, returns that part of each. Real programs import this name."""

    def __init__(self, micro_size: int) -> None:
        super().__init__()
        self.micro_size, self.strided_slice = micro_size, StridedSlice()

    def _laid_out(self, part: Any) -> Any:
        """As the strategy of `strided_slice` says, if it has one."""
        return map_distinct(self._sliced, part) if self.strided_slice.in_strategy else part

    def _sliced(self, x: Tensor) -> Tensor:
        return self.strided_slice(x, (0,) * x.ndim, tuple(x.shape), (1,) * x.ndim) if x.ndim else x

    def construct(self, i: int, *inputs: Any) -> tuple[Any, ...]:
        note_micro_batches()
        return self._laid_out(next(islice(micro_batches(inputs, self.micro_size), i, None)))


def accumulated_parts(network: object, pipelines: bool = False) -> int | None:
    """The `micro_size` of the first `GradAccumulationCell` in a network, if it has one.

    With `pipelines`, also that of a pipeline, or of a program's own cell that takes micro-batches.
    """
    for cell in network.modules() if isinstance(network, Module) else ():
        is_other = isinstance(cell, MicroBatchInterleaved) or (
            isinstance(cell, PipelineCell) and not pipelines
        )
        if isinstance(cell, GradAccumulationCell) and not is_other:
            return cell.micro_size
        if pipelines and isinstance(cell, _MicroBatch):
            return cell.micro_size
    return None
