"""Layers that pad."""

from __future__ import annotations

from math import inf
from typing import Any

import torch

from ... import ops
from ...ops._arguments import at, ints
from .._types import Sizes
from ..cell import Cell

__all__ = [
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad2d",
]


class _Padding(Cell):
    """`padding` is one number, or two for each dimension from the last one on."""

    _dims, _mode = 2, "constant"
    value: Any = None

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        count = len(padding) if isinstance(padding, (tuple, list)) else 2 * self._dims
        if count % 2 or count > 2 * self._dims:
            raise ValueError(f"{at(self)} takes up to {self._dims} pairs, not {padding}.")
        self.padding = ints(self, "padding", padding, count, -inf)

    def construct(self, x: torch.Tensor) -> Any:
        return ops.pad(x, self.padding, self._mode, self.value)


class ZeroPad2d(_Padding):
    """Pads the last two dimensions with zeros: by one width, or (left, right, top, bottom)."""


class ConstantPad2d(_Padding):
    """Pads the last two dimensions with `value`: by one width, or (left, right, top, bottom)."""

    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(ConstantPad2d):
    """Pads the last dimension with `value`: by one width, or (left, right)."""

    _dims = 1


class ConstantPad3d(ConstantPad2d):
    """Pads the last three dimensions with `value`: by one width, or a pair each, last first."""

    _dims = 3


class ReflectionPad1d(_Padding):
    """Pads the last dimension with its reflection, without repeating the edge."""

    _dims, _mode = 1, "reflect"


class ReflectionPad2d(_Padding):
    """Pads the last two dimensions with their reflection, without repeating the edge."""

    _dims, _mode = 2, "reflect"


class ReflectionPad3d(_Padding):
    """Pads the last three dimensions with their reflection, without repeating the edge."""

    _dims, _mode = 3, "reflect"


class ReplicationPad1d(_Padding):
    """Pads the last dimension by repeating its edges."""

    _dims, _mode = 1, "replicate"


class ReplicationPad2d(_Padding):
    """Pads the last two dimensions by repeating their edges."""

    _dims, _mode = 2, "replicate"


class ReplicationPad3d(_Padding):
    """Pads the last three dimensions by repeating their edges."""

    _dims, _mode = 3, "replicate"
