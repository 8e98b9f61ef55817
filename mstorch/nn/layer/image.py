"""Layers that trade channels for space."""

from __future__ import annotations

from typing import Any

import torch

from ... import ops
from ..cell import Cell

__all__ = ["PixelShuffle", "PixelUnshuffle"]


class PixelShuffle(Cell):
    """Rearranges (..., C * r * r, H, W) into (..., C, H * r, W * r), for a factor `r`."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def construct(self, input: torch.Tensor) -> Any:
        return ops.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Cell):
    """Rearranges (..., C, H * r, W * r) into (..., C * r * r, H, W), for a factor `r`."""

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor

    def construct(self, input: torch.Tensor) -> Any:
        return ops.pixel_unshuffle(input, self.downscale_factor)
