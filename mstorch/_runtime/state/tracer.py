"""What the engine asks of a tracer, while that records operators for torch.compile."""

from typing import Protocol

import torch
from torch import Tensor

from ..._sharding.layout import Box, Shape
from ..base import Map
from ..comm import Transport


class Tracer(Protocol):
    transport: Transport  # in place of the rank's. It sends nothing.

    def linear(self, x: Tensor, there: Map, back: Map) -> Tensor:
        """Stands for `there(x)`, whose adjoint is `back`."""

    def is_weight(self, x: Tensor, gathers: bool) -> bool:
        """Whether the graph gets `x` from outside, as a weight or as a shard that it `gathers`."""

    def outside(self, x: Tensor, make: Map, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Stands for `make(x)` of a weight, which is to run before the graph."""

    def mask(self, like: Tensor, box: Box, shape: Shape, keep: float, kept: float) -> Tensor:
        """Stands for a dropout mask from the next token."""
