"""What one choice is expected to take."""

from __future__ import annotations

from dataclasses import dataclass

from .memory import Memory
from .request import Combination, Question
from .step import Step, TracedModel
from .timing import StepTime


@dataclass(frozen=True)
class Estimate:
    choice: Combination
    seconds: float
    communication: float  # seconds that computing does not hide
    bubble: float  # seconds in which the slowest stage waits for the others
    sent: int  # by the rank that sends most
    memory: int  # at the peak of the fullest rank
    state: int  # of that: weights and the optimizer's state


def estimate(request: Question, traced: TracedModel, choice: Combination) -> Estimate:
    step, stages = Step(request, traced, choice), traced.stages(choice.pp)
    duration, bubble, sent = StepTime(step, request.machine).of(stages)
    memory, state = max(map(Memory(step).of, stages))
    return Estimate(choice, *duration, bubble, round(sent), round(memory), round(state))
