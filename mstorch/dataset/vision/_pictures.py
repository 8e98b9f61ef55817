"""Transforms that Pillow carries out, on images of uint8 with one channel or three."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._checks import pillow, require
from .._random import draws
from ._geometry import ImageTransform
from .utils import Inter

if TYPE_CHECKING:
    from PIL.Image import Image

_KERNELS = {Inter.NEAREST: "NEAREST", Inter.LINEAR: "BILINEAR", Inter.CUBIC: "BICUBIC"}


class _OnPicture(ImageTransform):
    def _apply(self, image: np.ndarray) -> np.ndarray:
        usable = image.dtype == np.uint8 and image.shape[2:] in ((), (1,), (3,))
        require(self, usable, f"a grey or RGB image of uint8, not {image.shape} of {image.dtype}")
        is_one_plane = image.shape[2:] == (1,)
        result = np.array(
            self._change(pillow().fromarray(image[..., 0] if is_one_plane else image))
        )
        return np.atleast_3d(result) if is_one_plane else result

    def _change(self, picture: Image) -> Image:
        raise NotImplementedError

    def _range(self, ends: Sequence[float], low: float, high: float) -> tuple[float, float]:
        is_range = len(ends) == 2 and low <= ends[0] <= ends[1] <= high
        require(self, is_range, f"a range within {low} and {high}, not {ends}")
        return ends[0], ends[1]


class AutoContrast(_OnPicture):
    """Stretches each channel to the full range, leaving out `cutoff` percent at each end."""

    def __init__(self, cutoff: float = 0.0, ignore: int | Sequence[int] | None = None) -> None:
        require(self, 0 <= cutoff < 50, f"a cutoff from 0 to below 50, not {cutoff}")
        self.cutoff, self.ignore = cutoff, ignore

    def _change(self, picture: Image) -> Image:
        return pillow("ImageOps").autocontrast(picture, self.cutoff, self.ignore)


class Equalize(_OnPicture):
    """Flattens each channel's histogram: an array's as OpenCV does, and a picture's as Pillow."""

    def __call__(self, image: object) -> object:
        is_picture = hasattr(image, "getbands")
        return pillow("ImageOps").equalize(image) if is_picture else super().__call__(image)

    def _change(self, picture: Image) -> Image:
        table: list[int] = []
        for counts in np.reshape(picture.histogram(), (-1, 256)):
            above = np.maximum(counts.cumsum() - counts[counts > 0][0], 0)
            table += (
                np.rint(above * 255 / above[-1]).astype(int).tolist() if above[-1] else range(256)
            )
        return picture.point(table)


class Invert(_OnPicture):
    """Replaces each value by 255 less that value."""

    def _change(self, picture: Image) -> Image:
        return pillow("ImageOps").invert(picture)


class RandomGrayscale(_OnPicture):
    """Makes an image grey with probability `prob`. It keeps its number of channels."""

    def __init__(self, prob: float = 0.1) -> None:
        require(self, 0 <= prob <= 1, f"a prob from 0 to 1, not {prob}")
        self.prob = prob

    def _change(self, picture: Image) -> Image:
        is_chosen = draws().random() < self.prob
        return picture.convert("L").convert(picture.mode) if is_chosen else picture


class RandomColor(_OnPicture):
    """Scales the saturation by a factor from the range `degrees`."""

    _quality = "Color"

    def __init__(self, degrees: Sequence[float] = (0.1, 1.9)) -> None:
        self.degrees = self._range(degrees, 0, np.inf)

    def _change(self, picture: Image) -> Image:
        enhancer = getattr(pillow("ImageEnhance"), self._quality)
        return enhancer(picture).enhance(draws().uniform(*self.degrees))


class RandomSharpness(RandomColor):
    """Blurs or sharpens by a factor from the range `degrees`, in which 1 is no change."""

    _quality = "Sharpness"


class RandomPosterize(_OnPicture):
    """Keeps each value's highest bits: as many as `bits`, or a number from that range."""

    def __init__(self, bits: int | Sequence[int] = (8, 8)) -> None:
        self.bits = self._range((bits, bits) if isinstance(bits, int) else bits, 1, 8)

    def _change(self, picture: Image) -> Image:
        kept = draws().integers(int(self.bits[0]), int(self.bits[1]), endpoint=True)
        return pillow("ImageOps").posterize(picture, int(kept))


class RandomRotation(_OnPicture):
    """Turns an image anticlockwise by an angle from the range `degrees`, or within that of 0."""

    def __init__(
        self,
        degrees: float | Sequence[float],
        resample: Inter = Inter.NEAREST,
        expand: bool = False,
        center: tuple[float, float] | None = None,
        fill_value: int | tuple[int, int, int] = 0,
    ) -> None:
        ends = degrees if isinstance(degrees, Sequence) else (-degrees, degrees)
        require(self, resample in _KERNELS, f"NEAREST, BILINEAR or BICUBIC, not {resample!r}")
        self.degrees, self.resample = self._range(ends, -np.inf, np.inf), resample
        self.expand, self.center, self.fill_value = expand, center, fill_value

    def _change(self, picture: Image) -> Image:
        kernel, angle = pillow().Resampling[_KERNELS[self.resample]], draws().uniform(*self.degrees)
        fill = tuple(np.resize(self.fill_value, len(picture.getbands())).tolist())
        return picture.rotate(angle, kernel, self.expand, self.center, fillcolor=fill)
