"""Writing values, step by step, for TensorBoard."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..._missing import NotOffered
from ..._runtime.base import listing, user_line
from ..._runtime.state import current, position
from ...common.tensor import Tensor
from ...ops.operations.debug_ops import noted_values

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["SummaryRecord"]

_PLUGINS = "scalar", "image", "histogram", "tensor"


class SummaryRecord:
    """Keeps what `add_value` is given until `record` writes it. Each rank has a file of its own.

    A tensor is written as its histogram, and an image is of shape (N, C, H, W).
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        file_prefix: str = "events",
        file_suffix: str = "_MS",
        network: object = None,
    ) -> None:
        try:
            from torch.utils.tensorboard.writer import SummaryWriter
        except ImportError as error:
            raise ImportError(
                f"SummaryRecord at {user_line()} needs TensorBoard: pip install tensorboard"
            ) from error
        prefix = "" if file_prefix == "events" else f".{file_prefix}"
        suffix = f"{prefix}.rank_{position(current())[0]}{file_suffix}"
        self.log_dir, self._mode = os.path.realpath(log_dir), "train"
        self._writer = SummaryWriter(self.log_dir, filename_suffix=suffix)
        self._values: list[tuple[str, str, np.ndarray]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def set_mode(self, mode: str) -> None:
        """In the mode "eval", names start with `eval/`."""
        if mode not in ("train", "eval"):
            raise ValueError(f"set_mode at {user_line()} takes 'train' or 'eval', not {mode!r}.")
        self._mode = mode

    def add_value(self, plugin: str, name: str, value: torch.Tensor) -> None:
        """Note a value for the next `record`. For a sharded one, every rank must call this."""
        if plugin not in _PLUGINS:
            raise NotOffered(f"add_value at {user_line()} takes {listing(_PLUGINS)}: {plugin!r}.")
        array = Tensor(value).float().asnumpy()
        if (plugin == "scalar" and array.size != 1) or (plugin == "image" and array.ndim != 4):
            raise ValueError(f"At {user_line()}, {name} of shape {array.shape} is no {plugin}.")
        self._values.append((plugin, "eval/" * (self._mode == "eval") + name, array))

    def record(self, step: int, train_network: object = None) -> bool:
        """Write the values that have been added since the last call. There is no graph to write."""
        for kind, name, value in noted_values():  # by ScalarSummary and its kin
            self.add_value(kind, name, value)
        values, self._values = self._values, []
        for plugin, name, array in values:
            if plugin == "scalar":
                self._writer.add_scalar(name, array.item(), int(step))
            elif plugin == "image":
                scaled = array / 255 if array.max(initial=0) > 1 else array
                self._writer.add_images(name, scaled, int(step))
            elif (finite := array[np.isfinite(array)]).size:
                self._writer.add_histogram(name, finite, int(step))
        return True

    def flush(self) -> None:
        """Bring the file up to date."""
        self._writer.flush()

    def close(self) -> None:
        """Flush, and close the file."""
        self._writer.close()
