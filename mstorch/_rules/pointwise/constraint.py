"""The operator that only puts a tensor in a layout."""

from __future__ import annotations

from torch import Tensor

from ..._runtime.dispatch import Rule, Sample, declare, example


def constrain(x: Tensor) -> Tensor:
    return x


declare([constrain], Rule("... -> ...", [example(constrain, Sample("a b"))], view=True))
