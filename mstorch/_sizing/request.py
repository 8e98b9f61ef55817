"""What is to be planned, and one way to do it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._planning.machines import Machine

MOST_DEVICES = 2**14


class Refusal(Exception):
    """The command cannot answer. The message continues "mstorch plan: "."""


@dataclass(frozen=True)
class Question:
    devices: int
    memory: int  # bytes of each
    batch: int  # rows of a step, over all devices
    length: int
    dtype: torch.dtype  # in which the model computes
    machine: Machine


class Split(NamedTuple):
    """The sizes that change what happens within a block. Each such choice is traced."""

    tp: int = 1
    cp: int = 1
    ep: int = 1


class Combination(NamedTuple):
    split: Split
    pp: int
    dp: int  # replicas of a stage, which share the batch
    fsdp: int  # -1 for all copies
    micro_batches: int
    recomputes: bool

    @property
    def stage_ranks(self) -> int:
        return self.dp * self.split.cp * self.split.tp

    @property
    def is_staged(self) -> bool:
        return self.pp > 1 or self.micro_batches > 1
