"""Values that a net notes for a `SummaryRecord`."""

from __future__ import annotations

import torch

from ..._runtime.state import current
from ...common.tensor import Tensor
from .._arguments import at
from ..primitive import Primitive

__all__ = ["HistogramSummary", "ImageSummary", "ScalarSummary", "TensorSummary"]


class _Noted(dict[tuple[str, str], torch.Tensor]):
    """The latest value of each kind and name."""


def noted_values() -> list[tuple[str, str, torch.Tensor]]:
    """What this rank's summary operators have noted since the last call, with kind and name."""
    noted = current().caches[_Noted]
    values = [(*key, value) for key, value in noted.items()]
    noted.clear()
    return values


class TensorSummary(Primitive):
    """Notes a tensor for the next `SummaryRecord.record`. A sharded one is gathered."""

    _kind = "tensor"

    def __call__(self, name: str, value: torch.Tensor) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"{at(self)} needs a name, not {name!r}.")
        if not current().config.is_trial:
            # Perhaps only one rank records, so the value must be whole now.
            current().caches[_Noted][self._kind, name] = Tensor(value).full_tensor()


class ScalarSummary(TensorSummary):
    """Notes a tensor of one element for the next `SummaryRecord.record`."""

    _kind = "scalar"


class ImageSummary(TensorSummary):
    """Notes pictures of shape (N, C, H, W) for the next `SummaryRecord.record`."""

    _kind = "image"


class HistogramSummary(TensorSummary):
    """Notes a tensor, of which the next `SummaryRecord.record` writes a histogram."""

    _kind = "histogram"
