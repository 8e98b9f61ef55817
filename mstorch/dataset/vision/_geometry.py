"""Geometric transforms. An image is height x width, with or without channels after."""

from __future__ import annotations

from collections.abc import Sequence
from math import exp, log, sqrt
from typing import Any

import numpy as np
import torch

from .._checks import count, pillow, require
from .._random import draws
from .._rows import as_array
from .utils import Border, Inter, SliceMode

_TORCH_MODES = {Inter.NEAREST: "nearest", Inter.LINEAR: "bilinear", Inter.CUBIC: "bicubic"}


class ImageTransform:
    """Base class. It returns an array for an array, and a Pillow image for a Pillow image."""

    def __call__(self, image: Any) -> Any:
        array = as_array(image)
        if array.ndim not in (2, 3):
            require(self, False, f"a decoded image with 2 or 3 axes, not shape {array.shape}")
        result = self._apply(array)
        return pillow().fromarray(result) if hasattr(image, "getbands") else result

    def _apply(self, image: np.ndarray) -> Any:
        raise NotImplementedError

    def _pair(self, size: Any) -> tuple[int, int]:
        sizes = tuple(size) if isinstance(size, (list, tuple)) else (size,)
        require(self, len(sizes) in (1, 2), f"a size, or a height and a width, not {size}")
        return count(self, "size", sizes[0]), count(self, "size", sizes[-1])


def _like(values: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Computed values in an image's type."""
    if image.dtype.kind in "iu":
        limits = np.iinfo(image.dtype)
        values = np.clip(np.floor(values + 0.5), limits.min, limits.max)
    return values.astype(image.dtype)


def _area_weights(old: int, new: int) -> np.ndarray:
    """The share of each new pixel that each old one covers."""
    edges = np.arange(new + 1)[:, None] * old / new
    return np.diff(np.clip(edges - np.arange(old), 0, 1), axis=0) * new / old


def _resized(image: np.ndarray, size: tuple[int, int], mode: Inter) -> np.ndarray:
    if mode in (Inter.ANTIALIAS, Inter.PILCUBIC):
        kernel = pillow().LANCZOS if mode == Inter.ANTIALIAS else pillow().BICUBIC
        return np.asarray(pillow().fromarray(image).resize(size[::-1], kernel))
    planes = np.atleast_3d(image).transpose(2, 0, 1).astype(np.result_type(image, np.float32))
    if mode == Inter.AREA:
        rows, columns = map(_area_weights, image.shape[:2], size)
        planes = rows @ planes @ columns.T
    else:
        batch = torch.from_numpy(planes)[None]
        planes = torch.nn.functional.interpolate(batch, size, mode=_TORCH_MODES[mode])[0].numpy()
    return _like(planes.transpose(1, 2, 0).reshape(*size, *image.shape[2:]), image)


def _padded(image: np.ndarray, widths: Any, fill: Any = 0, mode: Any = "constant") -> np.ndarray:
    """`widths` is ((top, bottom), (left, right))."""
    if mode != Border.CONSTANT:
        return np.pad(image, [*widths, (0, 0)][: image.ndim], Border(mode).value)
    ((top, bottom), (left, right)), (height, width) = widths, image.shape[:2]
    shape = (top + height + bottom, left + width + right, *image.shape[2:])
    result = np.full(shape, fill, image.dtype)
    result[top : top + height, left : left + width] = image
    return result


class Resize(ImageTransform):
    """Resizes to (height, width), or with one number so that the shorter side has that length."""

    def __init__(self, size: int | Sequence[int], interpolation: Inter = Inter.LINEAR) -> None:
        self.size, self.interpolation = self._pair(size), Inter(interpolation)
        self._keeps_ratio = np.size(size) == 1

    def _size_for(self, image: np.ndarray) -> tuple[int, int]:
        (height, width), size = image.shape[:2], self.size
        if self._keeps_ratio:
            shorter = min(height, width)
            size = height * size[0] // shorter, width * size[0] // shorter
        return size

    def _apply(self, image: np.ndarray) -> np.ndarray:
        return _resized(image, self._size_for(image), self.interpolation)


class Pad(ImageTransform):
    """Adds a border to an image.

    `padding` is one number, (left and right, top and bottom), or (left, top, right, bottom).
    """

    def __init__(
        self,
        padding: int | Sequence[int],
        fill_value: float | Sequence[float] = 0,
        padding_mode: Border = Border.CONSTANT,
    ) -> None:
        require(self, np.size(padding) in (1, 2, 4), f"1, 2 or 4 widths, not {padding}")
        left, top, right, bottom = (count(self, "padding", n, 0) for n in np.resize(padding, 4))
        self._widths = (top, bottom), (left, right)
        self.fill_value, self.padding_mode = fill_value, Border(padding_mode)

    def _apply(self, image: np.ndarray) -> np.ndarray:
        return _padded(image, self._widths, self.fill_value, self.padding_mode)


class Crop(ImageTransform):
    """Crops a region of `size`, whose corner is at `coordinates`, given as (top, left)."""

    def __init__(self, coordinates: Sequence[int], size: int | Sequence[int]) -> None:
        self.coordinates = [count(self, "coordinates", n, 0) for n in coordinates]
        self.size = self._pair(size)

    def _apply(self, image: np.ndarray) -> np.ndarray:
        return _cropped(self, image, self.coordinates, self.size)


def _cropped(caller: Any, image: np.ndarray, corner: Any, size: tuple[int, int]) -> np.ndarray:
    part = image[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]
    if part.shape[:2] != size:
        require(caller, False, f"an image with room for {size}, not one of shape {image.shape}")
    return part


def _anywhere(image: np.ndarray, size: tuple[int, int]) -> list[Any]:
    return [draws().integers(max(0, have - want) + 1) for have, want in zip(image.shape, size)]


class CenterCrop(ImageTransform):
    """Crops a region of `size` from the centre. A smaller image is padded with zeros."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = self._pair(size)

    def _apply(self, image: np.ndarray) -> np.ndarray:
        lacking = [max(0, want - have) for have, want in zip(image.shape, self.size)]
        image = _padded(image, [(n - n // 2, n // 2) for n in lacking])
        corner = [(have - want) // 2 for have, want in zip(image.shape, self.size)]
        return _cropped(self, image, corner, self.size)


class RandomCrop(Pad):
    """Pads an image as Pad does, and crops a region of `size` at a random position."""

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill_value: float | Sequence[float] = 0,
        padding_mode: Border = Border.CONSTANT,
    ) -> None:
        super().__init__(padding or 0, fill_value, padding_mode)
        self.size, self.pad_if_needed = self._pair(size), pad_if_needed

    def _apply(self, image: np.ndarray) -> np.ndarray:
        image = super()._apply(image)
        if self.pad_if_needed:
            widths = [(max(0, want - have),) * 2 for have, want in zip(image.shape, self.size)]
            image = _padded(image, widths, self.fill_value, self.padding_mode)
        return _cropped(self, image, _anywhere(image, self.size), self.size)


class RandomResizedCrop(ImageTransform):
    """Crops a region with a random fraction of the area and aspect ratio, and resizes it."""

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Inter = Inter.LINEAR,
        max_attempts: int = 10,
    ) -> None:
        ordered = 0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]
        require(self, ordered, "scale and ratio as (least, most), both positive")
        self.size, self.scale, self.ratio = self._pair(size), scale, ratio
        self.interpolation = Inter(interpolation)
        self.max_attempts = count(self, "max_attempts", max_attempts)

    def _part_size(self, height: int, width: int) -> tuple[int, int]:
        for _ in range(self.max_attempts):
            area = height * width * draws().uniform(self.scale[0], self.scale[1])
            ratio = exp(draws().uniform(log(self.ratio[0]), log(self.ratio[1])))
            size = round(sqrt(area / ratio)), round(sqrt(area * ratio))
            if 0 < size[0] <= height and 0 < size[1] <= width:
                return size
        tallest, widest = round(width / self.ratio[0]), round(height * self.ratio[1])
        return max(1, min(height, tallest)), max(1, min(width, widest))

    def _apply(self, image: np.ndarray) -> np.ndarray:
        size = self._part_size(*image.shape[:2])
        part = _cropped(self, image, _anywhere(image, size), size)
        return _resized(part, self.size, self.interpolation)


class HorizontalFlip(ImageTransform):
    """Flips an image left to right."""

    def _apply(self, image: np.ndarray) -> np.ndarray:
        return image[:, ::-1].copy()


class VerticalFlip(ImageTransform):
    """Flips an image upside down."""

    def _apply(self, image: np.ndarray) -> np.ndarray:
        return image[::-1].copy()


class _Sometimes(ImageTransform):
    def __init__(self, prob: float = 0.5) -> None:
        require(self, 0 <= prob <= 1, f"a prob from 0 to 1, not {prob}")
        self.prob = prob

    def _apply(self, image: np.ndarray) -> np.ndarray:
        return super()._apply(image) if draws().random() < self.prob else image


class RandomHorizontalFlip(_Sometimes, HorizontalFlip):
    """Flips an image left to right with probability `prob`."""


class RandomVerticalFlip(_Sometimes, VerticalFlip):
    """Flips an image upside down with probability `prob`."""


class SlicePatches(ImageTransform):
    """Splits an image into a grid of patches, and returns them row by row."""

    def __init__(
        self,
        num_height: int = 1,
        num_width: int = 1,
        slice_mode: SliceMode = SliceMode.PAD,
        fill_value: int = 0,
    ) -> None:
        self.grid = count(self, "num_height", num_height), count(self, "num_width", num_width)
        self.slice_mode, self.fill_value = SliceMode(slice_mode), fill_value

    def _apply(self, image: np.ndarray) -> tuple[np.ndarray, ...]:
        rows, columns = self.grid
        if self.slice_mode == SliceMode.PAD:
            widths = [(0, -have % parts) for have, parts in zip(image.shape, self.grid)]
            image = _padded(image, widths, self.fill_value)
        image = image[: image.shape[0] // rows * rows, : image.shape[1] // columns * columns]
        require(self, image.size, f"an image of at least {rows} x {columns} pixels")
        return tuple(p for band in np.split(image, rows) for p in np.split(band, columns, 1))
