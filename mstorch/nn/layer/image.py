"""Layers that resize, crop and compare images, or trade channels for space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ... import ops
from ..._runtime.base import ShapeError, user_line
from ...ops._arguments import at, choice, shape_of, within
from ..cell import Cell
from .basic import check_positive
from .conv import Conv2d

__all__ = [
    "PSNR",
    "SSIM",
    "CentralCrop",
    "ChannelShuffle",
    "PixelShuffle",
    "PixelUnshuffle",
    "ResizeBilinear",
    "Unfold",
]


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


class ChannelShuffle(Cell):
    """Interleaves the channels of `groups` consecutive groups."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        check_positive(self, groups=groups)
        self.groups = groups

    def construct(self, x: torch.Tensor) -> Any:
        if x.ndim < 3 or x.shape[1] % self.groups:
            raise ShapeError(f"{at(self)} cannot make {self.groups} groups of {tuple(x.shape)}.")
        return torch.unflatten(x, 1, (self.groups, -1)).swapaxes(1, 2).reshape(x.shape)


class CentralCrop(Cell):
    """Keeps the central share `central_fraction` of the height and of the width."""

    def __init__(self, central_fraction: float) -> None:
        super().__init__()
        self.central_fraction = within(self, "central_fraction", central_fraction, 0, 1)

    def construct(self, image: torch.Tensor) -> Any:
        height, width = shape_of(self, image, 3, 4)[-2:]
        top, left = (int((n - n * self.central_fraction) / 2) for n in (height, width))
        return image[..., top : height - top, left : width - left]


class Unfold(Cell):
    """Puts each window's pixels, row by row, into the channels. Sizes are (1, rows, columns, 1)."""

    def __init__(
        self,
        ksizes: Sequence[int],
        strides: Sequence[int],
        rates: Sequence[int],
        padding: str = "valid",
    ) -> None:
        super().__init__()
        for sizes in (ksizes, strides, rates):
            if len(sizes) != 4 or (sizes[0], sizes[3]) != (1, 1) or min(sizes) < 1:
                raise ValueError(f"{at(self)} takes sizes (1, rows, columns, 1), not {sizes}.")
        self._axes = list(zip(ksizes, strides, rates))[1:3]
        self.padding = choice(self, "padding", padding.lower(), ("valid", "same"))

    def construct(self, input_x: torch.Tensor) -> Any:
        x, places = input_x, []
        for axis, length in enumerate(shape_of(self, x, 4)[2:]):
            size, stride, rate = self._axes[axis]
            span = (size - 1) * rate + 1
            lacking = max(0, span - (length - 1) % stride - 1) * (self.padding == "same")
            if lacking:
                x = F.pad(x, [0, 0] * (1 - axis) + [lacking // 2, lacking - lacking // 2])
            if (starts := length + lacking - span + 1) < 1:
                raise ShapeError(f"{at(self)} has no room for a window in {tuple(x.shape)}.")
            places.append([slice(i, i + starts, stride) for i in range(0, span, rate)])
        return torch.cat([x[..., rows, columns] for rows in places[0] for columns in places[1]], 1)


class _Comparison(Cell):
    def __init__(self, max_val: float = 1.0) -> None:
        super().__init__()
        self.max_val = within(self, "max_val", max_val, 0, float("inf"))

    def _floats(self, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if shape_of(self, a, 4) != shape_of(self, b, 4):
            raise ShapeError(f"{at(self)} cannot compare {tuple(a.shape)} with {tuple(b.shape)}.")
        return a.float(), b.float()


class PSNR(_Comparison):
    """The peak signal-to-noise ratio of each pair of images, in decibels."""

    def construct(self, img1: torch.Tensor, img2: torch.Tensor) -> Any:
        a, b = self._floats(img1, img2)
        return 10 * torch.log10(self.max_val**2 / torch.mean((a - b) ** 2, (1, 2, 3)))


class SSIM(_Comparison):
    """The structural similarity of each pair of images, in a Gaussian window."""

    def __init__(
        self,
        max_val: float = 1.0,
        filter_size: int = 11,
        filter_sigma: float = 1.5,
        k1: float = 0.01,
        k2: float = 0.03,
    ) -> None:
        super().__init__(max_val)
        self.k1, self.k2 = k1, k2
        bell = np.exp(
            -(((np.arange(filter_size) - (filter_size - 1) // 2) / filter_sigma) ** 2) / 2
        )
        window = (np.outer(bell, bell) / bell.sum() ** 2).astype(np.float32)[None, None]
        self.conv = Conv2d(1, 1, filter_size, pad_mode="valid", weight_init=window)
        self.conv.weight.requires_grad = False

    def construct(self, img1: torch.Tensor, img2: torch.Tensor) -> Any:
        a, b = (x.reshape(-1, 1, *x.shape[2:]) for x in self._floats(img1, img2))
        mean_a, mean_b = self.conv(a), self.conv(b)
        product, squares = 2 * mean_a * mean_b, mean_a**2 + mean_b**2
        c1, c2 = (self.k1 * self.max_val) ** 2, (self.k2 * self.max_val) ** 2
        contrast = (2 * self.conv(a * b) - product + c2) / (self.conv(a**2 + b**2) - squares + c2)
        return torch.mean(((product + c1) / (squares + c1) * contrast).reshape(len(img1), -1), 1)
