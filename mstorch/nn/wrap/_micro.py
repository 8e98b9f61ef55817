"""Cells that run a network on parts of the batch, and add the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from itertools import islice
from typing import Any

import torch

from ..._missing import NotOffered
from ..._runtime.base import user_line
from ..._runtime.step import added, micro_batches
from ...ops import StridedSlice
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
        if micro_size < 1:
            raise ValueError(
                f"{type(self).__name__} at {user_line()} needs 1 part or more, not {micro_size}."
            )
        self.network, self.micro_size = network, micro_size

    def _parts(self, args: Any, kwargs: Any) -> Iterator[Callable[[], Any]]:
        for part_args, part_kwargs in micro_batches((args, kwargs), self.micro_size):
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
    """A pipeline of one stage, which only runs micro-batches. More stages are not implemented."""

    def __init__(
        self,
        network: Network,
        micro_size: int,
        stage_config: Mapping[str, int] | None = None,
        segment_config: Any = None,
    ) -> None:
        super().__init__(network, micro_size)
        if any(stage_config.values() if stage_config else ()):
            raise NotOffered(
                f"{type(self).__name__} at {user_line()}: pipelines are not implemented."
            )


class _MicroBatch(Cell):
    """Given a number and inputs, returns that part of each. Real programs import this name."""

    def __init__(self, micro_size: int) -> None:
        super().__init__()
        self.micro_size, self.strided_slice = micro_size, StridedSlice()  # Programs mark it.

    def construct(self, i: int, *inputs: Any) -> tuple[Any, ...]:
        return next(islice(micro_batches(inputs, self.micro_size), i, None))


def accumulated_parts(network: object, pipelines: bool = False) -> int | None:
    """The `micro_size` of the first `GradAccumulationCell` in a network, if it has one.

    With `pipelines`, also that of a pipeline, or of a program's own cell that takes micro-batches.
    """
    for cell in network.modules() if isinstance(network, torch.nn.Module) else ():
        is_other = isinstance(cell, MicroBatchInterleaved) or (
            isinstance(cell, PipelineCell) and not pipelines
        )
        if isinstance(cell, GradAccumulationCell) and not is_other:
            return cell.micro_size
        if pipelines and isinstance(cell, _MicroBatch):
            return cell.micro_size
    return None
