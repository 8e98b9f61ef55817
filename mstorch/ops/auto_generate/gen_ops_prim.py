"""The primitives behind `mint`, which take their attributes in the call, as torch does."""

from __future__ import annotations

import torch

from ..._rules.indexing.entries import put
from ...common import _methods
from .._arguments import choice
from .._paths import offer_operators
from .._types import Result
from ..primitive import Primitive


class Scatter(Primitive):
    """A copy with `src` written, added or multiplied at `index` along a dimension."""

    def __call__(
        self,
        input: torch.Tensor,
        dim: int,
        index: torch.Tensor,
        src: torch.Tensor,
        reduce: str = "none",
    ) -> Result:
        ways = {"none": "update", "add": "add", "multiply": "mul"}
        way = ways[choice(self, "reduce", reduce, list(ways))]
        src = src[tuple(map(slice, index.shape))] if src.shape != index.shape else src
        return self._run(put, input, index, src, _methods.slabs(input, dim, elements=True), way)


offer_operators(__name__)
