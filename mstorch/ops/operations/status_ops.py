"""Checks for overflow."""

from __future__ import annotations

import torch

from ..._missing import NotOffered
from ..._runtime.base import user_line
from .._types import Result
from ..primitive import Primitive

__all__ = ["FloatStatus", "NPUAllocFloatStatus", "NPUClearFloatStatus", "NPUGetFloatStatus"]


class FloatStatus(Primitive):
    """A float32 of shape (1,): 1 if a tensor holds an infinity or a NaN, and otherwise 0."""

    def __call__(self, x: torch.Tensor) -> Result:
        return (~torch.all(self._run(torch.isfinite, x))).float().reshape(1)


class NPUAllocFloatStatus(Primitive):
    """Programs make one for their Ascend branch. Calling it raises."""

    def __call__(self, *inputs: object) -> Result:
        raise NotOffered(
            f"{type(self).__name__} at {user_line()} reads a register of Ascend's, and would see "
            "no overflow here. Take the program's GPU branch, or use FloatStatus or amp.all_finite."
        )


class NPUClearFloatStatus(NPUAllocFloatStatus):
    """Programs make one for their Ascend branch. Calling it raises."""


class NPUGetFloatStatus(NPUAllocFloatStatus):
    """Programs make one for their Ascend branch. Calling it raises."""
