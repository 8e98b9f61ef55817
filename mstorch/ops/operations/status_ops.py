"""Checks for overflow."""

from __future__ import annotations

import torch

from ..._missing import NotOffered
from ..._runtime.base import user_line
from ..._runtime.state import current
from ...common.tensor import Tensor
from .._overflow import Register, as_status
from .._types import Result
from ..primitive import Primitive

__all__ = ["FloatStatus", "NPUAllocFloatStatus", "NPUClearFloatStatus", "NPUGetFloatStatus"]


class FloatStatus(Primitive):
    """A float32 of shape (1,): 1 if a tensor holds an infinity or a NaN, and otherwise 0."""

    def __call__(self, x: torch.Tensor) -> Result:
        return (~torch.all(self._run(torch.isfinite, x))).float().reshape(1)


class NPUAllocFloatStatus(Primitive):
    """Eight zeros, which `NPUGetFloatStatus` fills."""

    def __call__(self) -> Result:
        return Tensor([0.0] * 8)


class NPUClearFloatStatus(Primitive):
    """Forgets earlier overflows, and starts to watch the gradient functions."""

    def __call__(self, x: torch.Tensor) -> Result:
        current().caches[Register] = Register(is_watching=True)
        x.zero_()
        return torch.zeros_like(x)


class NPUGetFloatStatus(Primitive):
    """Fills `x` with ones if a gradient function has overflowed on any rank since the clearing."""

    def __call__(self, x: torch.Tensor) -> Result:
        if (flag := current().caches[Register].flag) is None:
            raise NotOffered(
                f"NPUGetFloatStatus at {user_line()} sees only the overflows of gradient "
                "functions, and none has run since NPUClearFloatStatus. For other values, use "
                "FloatStatus or amp.all_finite."
            )
        as_status(x).copy_(flag)
        return torch.zeros_like(x)
