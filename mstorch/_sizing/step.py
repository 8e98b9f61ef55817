"""A trace under one choice: its stages, its rows, and how each weight is held.

Weights, gradients and AdamW's two moments are float32.
"""

from __future__ import annotations

from collections import Counter
from functools import cache
from itertools import groupby
from typing import NamedTuple

from .._runtime.data_parallel import DEFAULT_BUCKET_BYTES, nearest
from .._sharding.layout import Axis, count_of
from ..parallel._fully_sharded import bucket_bytes
from ..parallel._micro_batches import balancing_loss_of
from .request import Combination, Question
from .skeleton import Skeleton
from .trace import Amount, Segment, Trace

STATES = 2  # of the optimizer, for each weight
_STORED = 4  # bytes of a weight's element


class Stage(NamedTuple):
    runs: list[tuple[Segment, int]]  # with how often each repeats
    stored: Counter[str]  # how many weights it has like each traced one
    entering: Amount  # the bytes that it gets from the stage before
    leaving: Amount
    number: int


class HeldWeight(NamedTuple):
    """A weight, on one rank."""

    used: float  # bytes, in the form in which operators get it
    stored: float
    shards: int  # among how many ranks it is divided between its uses
    copies: int  # how many have each of those shards
    stride: int  # between the ranks of either kind
    is_trained: bool

    @property
    def is_summed(self) -> bool:
        """Whether its gradient is all-reduced once in a step."""
        return self.is_trained and self.shards == 1 and self.copies > 1


class TracedModel:
    """What all choices with one trace share."""

    def __init__(self, skeleton: Skeleton, trace: Trace) -> None:
        self.skeleton, self.trace = skeleton, trace
        self.bucket = bucket_bytes(skeleton.full)  # of sharded weights
        self.segments = list(dict.fromkeys(segment for _, segment in trace.order))
        spans = [(segment, span) for segment in self.segments for span in segment.spans]
        self.last_reads = {read.name: span for _, span in spans for read in span.reads}
        homes = {(read.name, segment) for segment, span in spans for read in span.reads}
        self.tied = {name for name, n in Counter(name for name, _ in homes).items() if n > 1}
        # The routers' balancing loss makes a pipeline run all forward passes first.
        self.follows_gpipe = bool(balancing_loss_of(skeleton.full, {}))
        self.known: dict[int, list[Stage]] = {}

    def stages(self, count: int) -> list[Stage]:
        if count not in self.known:
            of_blocks, stored = self.skeleton.stages(count)
            stage, members = 0, [list[Segment]() for _ in range(count)]
            for name, segment in self.trace.order:
                stage = of_blocks[name] if name else stage
                members[stage].append(segment)
            entering = [next((s.entering for s in own if s.is_block), Amount()) for own in members]
            ends = [Amount(), *entering[1:], Amount()]
            runs = ([(segment, len([*run])) for segment, run in groupby(own)] for own in members)
            self.known[count] = [*map(Stage, runs, stored, ends, ends[1:], range(count))]
        return self.known[count]


@cache
def _shards(copies: int, fsdp_size: int) -> int:
    return count_of(nearest((Axis(1, copies),), fsdp_size))


class Step:
    def __init__(self, request: Question, traced: TracedModel, choice: Combination) -> None:
        self.traced, self.choice, self.width = traced, choice, request.dtype.itemsize
        self.casts = self.width != _STORED
        part = -(-request.batch // choice.micro_batches)
        self.rows = -(-part // choice.dp)  # of a micro-batch, on the busiest replica
        self.held = {name: self._held(name) for name in traced.trace.weights}
        self.lent = traced.tied if choice.pp > 1 else set()
        counts = traced.stages(1)[0].stored
        summed = (w.used * counts[name] for name, w in self.held.items() if w.is_summed)
        self.sum_bucket = min(DEFAULT_BUCKET_BYTES, sum(summed))

    def _held(self, name: str) -> HeldWeight:
        elements, parts, is_trained, _ = self.traced.trace.weights[name]
        copies = self.choice.stage_ranks // parts
        shards = _shards(copies, self.choice.fsdp)
        sizes = elements * self.width, elements * _STORED / shards
        return HeldWeight(*sizes, shards, copies // shards, parts, is_trained)

    def recomputes(self, segment: Segment) -> bool:
        return self.choice.recomputes and segment.is_block
