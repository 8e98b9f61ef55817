"""A plan: the operators and collectives of one call, as one rank sees them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from .._released import rename
from .._runtime.dispatch import OpKey
from .._sharding.arrange import Arrangement
from .._sharding.layout import Layout
from .tracks import Recording


@dataclass
class Op:
    name: str
    source: str  # file:line
    inputs: tuple[str, ...]  # as in f32[64/4, 32]: the first dimension is split 4 ways
    outputs: tuple[str, ...]
    strategy: tuple[tuple[int, ...], ...] | None = None
    flops: int = 0  # on this rank, backward included if the call runs it
    fallback: bool = False  # it has no rule for its sharded inputs, and runs replicated
    layouts: Arrangement | None = field(default=None, repr=False, compare=False)
    key: OpKey | None = field(default=None, repr=False, compare=False)  # if a plan may shard it
    seconds: float = field(default=0.0, compare=False)  # under `record`: forward and backward

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(rename(state))


@dataclass(frozen=True)
class Collective:
    kind: str  # all_reduce, all_gather, reduce_scatter, all_to_all, broadcast or send
    phase: str  # forward or backward
    bytes: int  # that this rank sends to others
    source: str  # file:line of the operator that needs it
    group_size: int
    cause: str = ""
    seconds: float = field(default=0.0, compare=False)  # under `record`: starting and waiting


class Stored(NamedTuple):
    name: str
    layout: Layout
    itemsize: int
    is_state: bool  # an optimizer's


def parameter_bytes(parameters: Sequence[Stored], rank: int) -> int:
    """That a rank holds, without the optimizer's state."""
    return sum(prod(p.layout.local_shape(rank)) * p.itemsize for p in parameters if not p.is_state)


def amount(value: float, unit: str = "B", base: int = 1024) -> str:
    prefixes = ["", "Ki", "Mi", "Gi", "Ti"] if base == 1024 else ["", "k", "M", "G", "T"]
    while value >= base and len(prefixes) > 1:
        value, prefixes = value / base, prefixes[1:]
    return f"{value:.{1 if prefixes[0] else 0}f} {prefixes[0]}{unit}"


@dataclass(repr=False)
class Plan:
    """What `explain` and `record` give. Printed, it is a table in the order of execution."""

    device_num: int
    rank: int
    steps: list[Op | Collective] = field(default_factory=list)
    parameter_bytes_per_rank: int = 0  # without the optimizer's state
    # The cost model's estimates, with backward and an update if the net is training. Under
    # `record`, the time is measured and the memory is left at 0.
    seconds: float = 0.0
    memory_per_rank: int = 0  # parameters, gradients, optimizer state and saved activations
    parameters: list[Stored] = field(default_factory=list)
    code: dict[str, str] = field(default_factory=dict)  # the text of each step's source line
    # For a pipeline: the share of their time in which equal stages wait under its schedule, and
    # from `explain` the plan of the rank at this one's position in each stage.
    schedule: str = ""
    bubble: float = 0.0
    stages: Sequence[Plan] = ()
    _notes: Sequence[str] = field(default=(), init=False, compare=False)
    _stage_count: int = field(default=1, init=False, compare=False)
    _recording: Recording | None = field(default=None, init=False, compare=False)

    @property
    def ops(self) -> list[Op]:
        return [step for step in self.steps if isinstance(step, Op)]

    @property
    def collectives(self) -> list[Collective]:
        return [step for step in self.steps if isinstance(step, Collective)]

    @property
    def bytes_per_rank(self) -> int:
        """Sent in one call. Sizes that depend on the data count with an upper bound."""
        return sum(collective.bytes for collective in self.collectives)

    @property
    def flops_per_rank(self) -> int:
        return sum(op.flops for op in self.ops)

    @property
    def summary(self) -> str:
        count = len(self.collectives)
        sending = "1 collective sends" if count == 1 else f"{count} collectives send"
        return (
            f"Per rank: {sending} {amount(self.bytes_per_rank)}, "
            f"{amount(self.flops_per_rank, 'FLOP', 1000)}, "
            f"{amount(self.parameter_bytes_per_rank)} of parameters"
        )

    def __repr__(self) -> str:
        rows = [("source", "step", ""), *map(_timed_row, self.steps)]
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        lines = [f"{a:<{widths[0]}}  {b:<{widths[1]}}  {c}".rstrip() for a, b, c in rows]
        title = f"Plan for rank {self.rank} of {self.device_num}"
        return "\n".join([title, *lines, self.summary, *self._stage_lines(), *self._notes])

    def _stage_lines(self) -> list[str]:
        lines = [
            f"Stage {i}: {amount(stage.memory_per_rank)} of memory, "
            f"{amount(stage.parameter_bytes_per_rank)} of parameters, "
            f"{amount(stage.flops_per_rank, 'FLOP', 1000)}, sends {amount(stage.bytes_per_rank)}"
            for i, stage in enumerate(self.stages)
        ]
        return lines + [f"Schedule {self.schedule}: bubble {self.bubble:.0%}"] * bool(self.schedule)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page that shows the plan. It is also written to `path`, if given.

        After `record`, it has the measured times, and a timeline of every rank that has run the
        same `with` statement. One rank may call it alone.
        """
        from .page import render

        text = render(self)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def _repr_html_(self) -> str:
        """For notebooks, in a frame that keeps the page's styles to itself."""
        from html import escape

        style = "width: 100%; height: 36em; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.to_html())}"></iframe>'


def _timed_row(step: Op | Collective) -> tuple[str, str, str]:
    source, name, detail = _row(step)
    return source, name, f"{detail}  {step.seconds * 1e3:.3f} ms" if step.seconds else detail


def _row(step: Op | Collective) -> tuple[str, str, str]:
    if isinstance(step, Collective):
        detail = f"{amount(step.bytes)} among {step.group_size} ranks, {step.phase}"
        return step.source, f"  {step.kind}", detail
    note = "  (no rule for this layout: runs replicated)" if step.fallback else ""
    return step.source, step.name, f"{', '.join(step.inputs)} -> {', '.join(step.outputs)}{note}"
