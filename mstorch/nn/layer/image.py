"""Layers that trade channels for space."""

from __future__ import annotations

from typing import Any

from ... import ops
from ..cell import Cell

__all__ = ["PixelShuffle", "PixelUnshuffle"]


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
