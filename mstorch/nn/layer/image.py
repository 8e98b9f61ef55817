"""Layers that resize images, or trade channels for space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ... import ops
from ..._runtime.base import user_line
from ..cell import Cell

__all__ = ["PixelShuffle", "PixelUnshuffle", "ResizeBilinear"]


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


class ResizeBilinear(Cell):
    """Resizes (N, C, H, W) images to `size`, or by a whole `scale_factor`."""

    def __init__(self, half_pixel_centers: bool = False) -> None:
        super().__init__()
        self.half_pixel_centers = half_pixel_centers

    def construct(
        self,
        x: torch.Tensor,
        size: Sequence[int] | None = None,
        scale_factor: int | None = None,
        align_corners: bool = False,
    ) -> Any:
        if (size is None) == (scale_factor is None):
            raise ValueError(f"ResizeBilinear at {user_line()} takes a size or a scale_factor.")
        size = size or [n * (scale_factor or 1) for n in x.shape[2:]]
        return ops.ResizeBilinearV2(align_corners, self.half_pixel_centers)(x, tuple(size))
