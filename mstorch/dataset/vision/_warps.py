"""Affine maps and blurs of images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._checks import count, pillow, require
from .._random import draws
from ._geometry import ImageTransform, Resize, _like, _resized
from ._pictures import KERNELS, OnPicture, RandomRotation, fill_for
from .utils import Inter

if TYPE_CHECKING:
    from PIL.Image import Image

Fill = int | tuple[int, int, int]


class Rotate(RandomRotation):
    """Turns an image anticlockwise by `degrees`."""

    def __init__(
        self,
        degrees: float,
        resample: Inter = Inter.NEAREST,
        expand: bool = False,
        center: tuple[float, float] | None = None,
        fill_value: Fill = 0,
    ) -> None:
        super().__init__((degrees, degrees), resample, expand, center, fill_value)


class Affine(OnPicture):
    """Shears, turns clockwise and scales an image about its centre, then shifts it.

    Angles are in degrees, and `translate` gives shares of the width and of the height.
    """

    def __init__(
        self,
        degrees: float,
        translate: Sequence[float],
        scale: float,
        shear: float | Sequence[float],
        resample: Inter = Inter.NEAREST,
        fill_value: Fill = 0,
    ) -> None:
        require(self, resample in KERNELS, f"NEAREST, BILINEAR or BICUBIC, not {resample!r}")
        shears = shear if isinstance(shear, Sequence) else (shear, 0.0)
        usable = len(translate) == len(shears) == 2 and scale > 0
        require(self, usable, "two shifts, one or two shears, and a positive scale")
        self._settings = degrees, *translate, scale, *shears
        self.resample, self.fill_value = resample, fill_value

    def _drawn(self) -> Sequence[float]:
        return self._settings

    def _change(self, picture: Image) -> Image:
        angle, right, down, scale, *shears = self._drawn()
        cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
        along_x, along_y = np.tan(np.radians(shears))
        forward = np.array([[cos, -sin], [sin, cos]]) @ [[1, 0], [-along_y, 1]]
        back = np.linalg.inv(scale * forward @ [[1, -along_x], [0, 1]])
        centre = np.array(picture.size) / 2
        origin = centre - back @ (centre + np.multiply(picture.size, (right, down)))
        return picture.transform(
            picture.size,
            pillow().Transform.AFFINE,
            np.column_stack([back, origin]).ravel().tolist(),
            pillow().Resampling[KERNELS[self.resample]],
            fillcolor=fill_for(picture, self.fill_value),
        )


class RandomAffine(Affine):
    """Affine, with each setting drawn from a range. A number stands for that far from 0.

    `translate` and `shear` give a range for x, and then perhaps one for y. But for a Pillow image,
    as in MindSpore, `translate` gives the largest shifts along x and along y.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        resample: Inter = Inter.NEAREST,
        fill_value: Fill = 0,
    ) -> None:
        super().__init__(0, (0, 0), 1, 0, resample, fill_value)
        self._arguments = degrees, scale, shear, resample, fill_value
        shifts, shears = ([*_ends(ends or 0), 0, 0] for ends in (translate, shear))
        require(self, {len(shifts), len(shears)} <= {4, 6}, "2 or 4 ends for translate and shear")
        self._ranges = [_ends(degrees), shifts[:2], shifts[2:4], scale or (1, 1)]
        self._ranges += [shears[:2], shears[2:4]]
        for i, ends in enumerate(self._ranges):
            # Only an array makes a range of `translate`, so it is checked then.
            self._range(sorted(ends) if i == 1 else ends, 1e-9 if i == 3 else -np.inf, np.inf)

    def __call__(self, image: Any) -> Any:
        right, down = self._ranges[1]
        if not hasattr(image, "getbands"):
            self._range((right, down), -1, 1)
            return super().__call__(image)
        shifts = -abs(right), abs(right), -abs(down), abs(down)
        return RandomAffine(self._arguments[0], shifts, *self._arguments[1:])._change(image)

    def _drawn(self) -> Sequence[float]:
        return [draws().uniform(*ends) for ends in self._ranges]


def _ends(given: float | Sequence[float]) -> Sequence[float]:
    return given if isinstance(given, Sequence) else (-given, given)


class RandomResize(Resize):
    """Resize, with an interpolation that is chosen at random."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__(size)

    def _apply(self, image: np.ndarray) -> np.ndarray:
        mode = (Inter.NEAREST, Inter.LINEAR, Inter.CUBIC, Inter.AREA)[draws().integers(4)]
        return _resized(image, self._size_for(image), mode)


class GaussianBlur(ImageTransform):
    """Blurs an image, mirrored at its edges. Each argument is one number, or (width, height)."""

    def __init__(
        self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] | None = None
    ) -> None:
        self._weights = []
        for size, deviation in zip(self._pair(kernel_size), np.resize(sigma or 0, 2)):
            usable = count(self, "kernel_size", size) % 2 and deviation >= 0
            require(self, usable, "odd sizes, and a sigma that is not negative")
            steps = (np.arange(size) - size // 2) / (deviation or 0.15 * size + 0.35)
            self._weights.append((bell := np.exp(-(steps**2) / 2)) / bell.sum())

    def _apply(self, image: np.ndarray) -> np.ndarray:
        values = image
        for axis, weights in zip((1, 0), self._weights):
            widths = [(len(weights) // 2 * (i == axis),) * 2 for i in range(image.ndim)]
            padded = np.pad(values, widths, "reflect")
            values = np.lib.stride_tricks.sliding_window_view(padded, len(weights), axis) @ weights
        return _like(values, image)
