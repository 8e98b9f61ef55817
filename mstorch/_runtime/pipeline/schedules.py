"""Schedules: for each stage, the order of its forward and backward passes.

A chunk is a run of the model that one stage computes without a break. Chunk `c` is on stage
`c % stages`, so there are more chunks than stages if the model comes back to a stage.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from ..base.torch_private import pipeline_order

SCHEDULES = "1f1b", "gpipe", "interleaved", "zero_bubble"
FORWARD, BACKWARD, WEIGHTS = "FBW"  # Where a table has WEIGHTS, BACKWARD leaves the products'.


class Action(NamedTuple):
    kind: str
    chunk: int
    part: int  # which micro-batch


class Schedule:
    def __init__(self, name: str, table: list[list[Action]]) -> None:
        self.name, self.table = name, table
        self.postpones = any(action.kind == WEIGHTS for row in table for action in row)

    def only(self, kind: str) -> "Schedule":
        return Schedule(self.name, [[a for a in row if a.kind == kind] for row in self.table])

    @cached_property
    def times(self) -> dict[Action, tuple[int, int]]:
        """When each action starts and ends, if chunks are equal and messages take no time."""
        listed = {action for row in self.table for action in row}
        lengths = {FORWARD: 1, BACKWARD: 1 if self.postpones else 2, WEIGHTS: 1}
        times: dict[Action, tuple[int, int]] = {}
        done, free = [0] * len(self.table), [0] * len(self.table)
        while (before := len(times)) < len(listed):
            for stage, row in enumerate(self.table):
                for action in row[done[stage] :]:
                    needed = _source(action)
                    if needed in listed and needed not in times:
                        break
                    start = max(free[stage], times.get(needed, (0, 0))[1])
                    times[action] = start, start + lengths[action.kind]
                    done[stage], free[stage] = done[stage] + 1, times[action][1]
            assert len(times) > before, f"the schedule {self.name} would never end"
        return times

    @property
    def bubble(self) -> float:
        """The share of their time in which the stages wait."""
        busy = sum(end - start for start, end in self.times.values())
        return 1 - busy / (len(self.table) * max(end for _, end in self.times.values()))

    def most_held(self, stage: int) -> int:
        """Of how many forward passes a stage keeps the activations at a time."""
        last = WEIGHTS if self.postpones else BACKWARD
        changes = ((a.kind == FORWARD) - (a.kind == last) for a in self.table[stage])
        return max(accumulate(changes), default=0)


def _source(action: Action) -> Action:
    """The action whose message this one waits for."""
    step = {FORWARD: -1, BACKWARD: 1, WEIGHTS: 0}[action.kind]
    return Action(action.kind if step else BACKWARD, action.chunk + step, action.part)


def _gpipe(stage: int, stages: int, rounds: int, parts: int) -> list[Action]:
    chunks = range(stage, stages * rounds, stages)
    there = [Action(FORWARD, chunk, part) for chunk in chunks for part in range(parts)]
    return there + [Action(BACKWARD, c, part) for c in reversed(chunks) for part in range(parts)]


def _one_f_one_b(stage: int, stages: int, rounds: int, parts: int) -> list[Action]:
    ahead = stages - 1 - stage
    steps = ((Action(FORWARD, stage, i), Action(BACKWARD, stage, i - ahead)) for i in range(parts))
    tail = (Action(BACKWARD, stage, part) for part in range(parts - ahead, parts))
    return [*(action for pair in steps for action in pair), *tail]


def _from_torch(name: str, stages: int, rounds: int, parts: int) -> list[list[Action]]:
    """torch wants a multiple of the stages. Leaving micro-batches out cannot block a schedule."""
    order = pipeline_order(name, stages, rounds, -(-parts // stages) * stages)
    return [[Action(BACKWARD if k == "I" else k, *rest) for k, *rest in row] for row in order]


@lru_cache(maxsize=64)
def schedule_for(name: str, stages: int, chunks: int, parts: int) -> Schedule:
    """A model that comes back to a stage has its 1F1B interleaved, and only such a one."""
    rounds = max(1, -(-chunks // stages))
    if name == "zero_bubble":
        table = _from_torch("ScheduleInterleavedZeroBubble", stages, rounds, parts)
    elif name != "gpipe" and rounds > 1:
        name, table = "interleaved", _from_torch("ScheduleInterleaved1F1B", stages, rounds, parts)
    else:
        name = "gpipe" if name == "gpipe" else "1f1b"
        make: Callable[..., list[Action]] = _gpipe if name == "gpipe" else _one_f_one_b
        table = [make(stage, stages, rounds, parts) for stage in range(stages)]
    used = max(chunks, stages)
    return Schedule(name, [[a for a in r if 0 <= a.part < parts and a.chunk < used] for r in table])
