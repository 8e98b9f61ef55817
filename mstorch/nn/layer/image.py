"""Layers that pad and resize."""

from __future__ import annotations

from math import inf
from typing import Any

from ... import ops
from ...ops import operations as P
from ...ops._arguments import at, choice, ints
from ...ops.operations._table import defined_in
from ..cell import Cell


class Pad(Cell):
    """`paddings` has a pair for each dimension. Give a strategy to its primitive `pad`."""

    def __init__(self, paddings: Any, mode: str = "CONSTANT") -> None:
        super().__init__()
        self.mode = choice(self, "mode", mode, ("CONSTANT", "REFLECT", "SYMMETRIC"))
        self.pad: Any = P.Pad(paddings)
        self.paddings = self.pad.paddings
        if self.mode != "CONSTANT":
            self.pad = P.MirrorPad(self.mode)

    def construct(self, x: Any) -> Any:
        return self.pad(x) if self.mode == "CONSTANT" else self.pad(x, self.paddings)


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


class Upsample(Cell):
    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def construct(self, x: Any) -> Any:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return ops.interpolate(x, self.size, self.scale_factor, *options)


class PixelShuffle(Cell):
    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def construct(self, input: Any) -> Any:
        return ops.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Cell):
    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor

    def construct(self, input: Any) -> Any:
        return ops.pixel_unshuffle(input, self.downscale_factor)


__all__ = defined_in(globals())
