"""Layers that pad."""

from __future__ import annotations

from math import inf
from typing import Any

from ... import ops
from ...ops._arguments import at, ints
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

    def __init__(self, padding: Any) -> None:
        super().__init__()
        count = len(padding) if isinstance(padding, (tuple, list)) else 2 * self._dims
        if count % 2 or count > 2 * self._dims:
            raise ValueError(f"{at(self)} takes up to {self._dims} pairs, not {padding}.")
        self.padding = ints(self, "padding", padding, count, -inf)

    def construct(self, x: Any) -> Any:
        return ops.pad(x, self.padding, self._mode, self.value)


class ZeroPad2d(_Padding):
    pass


class ConstantPad2d(_Padding):
    def __init__(self, padding: Any, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(ConstantPad2d):
    _dims = 1


class ConstantPad3d(ConstantPad2d):
    _dims = 3


class ReflectionPad1d(_Padding):
    _dims, _mode = 1, "reflect"


class ReflectionPad2d(_Padding):
    _dims, _mode = 2, "reflect"


class ReflectionPad3d(_Padding):
    _dims, _mode = 3, "reflect"


class ReplicationPad1d(_Padding):
    _dims, _mode = 1, "replicate"


class ReplicationPad2d(_Padding):
    _dims, _mode = 2, "replicate"


class ReplicationPad3d(_Padding):
    _dims, _mode = 3, "replicate"
