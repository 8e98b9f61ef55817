"""MindSpore's private conversions between tensors and Python values."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...common.tensor import Tensor
from .._paths import offer_operators
from .._types import DTypeLike, Result
from ..primitive import Primitive


class TensorToScalar(Primitive):
    """The value of a tensor of one element."""

    def __call__(self, x: torch.Tensor) -> float:
        return x.item()


class TensorToTuple(Primitive):
    """The values of a vector."""

    def __call__(self, x: torch.Tensor) -> tuple[float, ...]:
        return tuple(x.tolist())


class TupleToTensor(Primitive):
    """A vector of these values."""

    def __call__(self, x: Sequence[float], dtype: DTypeLike | None = None) -> Result:
        return Tensor(x, dtype)


offer_operators(__name__)
