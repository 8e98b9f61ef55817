"""Values that a net notes for a `SummaryRecord`, or writes to files."""

from __future__ import annotations

import os
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..._runtime.base import Effect, host_call
from ..._runtime.state import Shared, current, routed
from ...common.tensor import Tensor
from .._arguments import at, choice
from ..primitive import Primitive

__all__ = ["HistogramSummary", "ImageSummary", "ScalarSummary", "TensorDump", "TensorSummary"]


class _Noted(dict[tuple[str, str], torch.Tensor]):
    """The latest value of each kind and name."""


def noted_values() -> list[tuple[str, str, torch.Tensor]]:
    """What this rank's summary operators have noted since the last call, with kind and name."""
    noted = current().caches[Shared][_Noted]
    values = [(*key, value) for key, value in noted.items()]
    noted.clear()
    return values


@routed
@host_call(Effect.KEEPS)
def _note(value: torch.Tensor, kind: str, name: str) -> None:
    """Perhaps only one rank records, so the value must be whole now."""
    if not current().config.is_trial:
        current().caches[Shared][_Noted][kind, name] = Tensor(value).full_tensor()


class TensorSummary(Primitive):
    """Notes a tensor for the next `SummaryRecord.record`. A sharded one is gathered."""

    _kind = "tensor"

    def __call__(self, name: str, value: torch.Tensor) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"{at(self)} needs a name, not {name!r}.")
        _note(value, self._kind, name)


class ScalarSummary(TensorSummary):
    """Notes a tensor of one element for the next `SummaryRecord.record`."""

    _kind = "scalar"


class ImageSummary(TensorSummary):
    """Notes pictures of shape (N, C, H, W) for the next `SummaryRecord.record`."""

    _kind = "image"


class HistogramSummary(TensorSummary):
    """Notes a tensor, of which the next `SummaryRecord.record` writes a histogram."""

    _kind = "histogram"


@dataclass
class _Dumps:
    count: int = 0


@routed
def _dump(value: torch.Tensor, stem: str) -> None:
    if (rank := current()).config.is_trial:
        return
    kind, dumps = str(value.dtype).removeprefix("torch."), rank.caches[Shared][_Dumps]
    array = Tensor(value.float() if value.dtype == torch.bfloat16 else value).asnumpy()
    path = Path(f"{stem}_{kind}_{dumps.count}.npy")
    dumps.count += 1
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.npy")  # Several ranks may name one file.
    np.save(draft, array)
    draft.replace(path)


class TensorDump(Primitive):
    """Writes a tensor's global value to `FILE_TYPE_N.npy`, where N counts this rank's dumps.

    With "in", the name is `FILE_in_TYPE_N.npy`.
    """

    def __init__(self, input_output: str = "out") -> None:
        super().__init__()
        self.input_output = choice(self, "input_output", input_output, ("in", "out"))

    def __call__(self, file: str, input_x: torch.Tensor) -> None:
        if not isinstance(input_x, torch.Tensor):
            raise TypeError(f"{at(self)} takes a Tensor, not a {type(input_x).__name__}.")
        stem = os.fspath(file).removesuffix(".npy")
        _dump(input_x, f"{stem}_in" if self.input_output == "in" else stem)
