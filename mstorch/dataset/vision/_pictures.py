"""Transforms that Pillow carries out, on images of uint8 with one channel or three."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._checks import pillow, require
from .._random import draws
from ._geometry import ImageTransform, _Sometimes
from .utils import Inter

if TYPE_CHECKING:
    from PIL.Image import Image

KERNELS = {Inter.NEAREST: "NEAREST", Inter.LINEAR: "BILINEAR", Inter.CUBIC: "BICUBIC"}


def fill_for(picture: Image, value: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(np.resize(value, len(picture.getbands())).tolist())


class OnPicture(ImageTransform):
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


class AutoContrast(OnPicture):
    """Stretches each channel to the full range, leaving out `cutoff` percent at each end."""

    def __init__(self, cutoff: float = 0.0, ignore: int | Sequence[int] | None = None) -> None:
        require(self, 0 <= cutoff < 50, f"a cutoff from 0 to below 50, not {cutoff}")
        self.cutoff, self.ignore = cutoff, ignore

    def _change(self, picture: Image) -> Image:
        return pillow("ImageOps").autocontrast(picture, self.cutoff, self.ignore)


class Equalize(OnPicture):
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


class Invert(OnPicture):
    """Replaces each value by 255 less that value."""

    def _change(self, picture: Image) -> Image:
        return pillow("ImageOps").invert(picture)


class RandomGrayscale(OnPicture):
    """Makes an image grey with probability `prob`. It keeps its number of channels."""

    def __init__(self, prob: float = 0.1) -> None:
        require(self, 0 <= prob <= 1, f"a prob from 0 to 1, not {prob}")
        self.prob = prob

    def _change(self, picture: Image) -> Image:
        is_chosen = draws().random() < self.prob
        return picture.convert("L").convert(picture.mode) if is_chosen else picture


class RandomColor(OnPicture):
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


class RandomPosterize(OnPicture):
    """Keeps each value's highest bits: as many as `bits`, or a number from that range."""

    def __init__(self, bits: int | Sequence[int] = (8, 8)) -> None:
        self.bits = self._range((bits, bits) if isinstance(bits, int) else bits, 1, 8)

    def _change(self, picture: Image) -> Image:
        kept = draws().integers(int(self.bits[0]), int(self.bits[1]), endpoint=True)
        return pillow("ImageOps").posterize(picture, int(kept))


class RandomRotation(OnPicture):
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
        require(self, resample in KERNELS, f"NEAREST, BILINEAR or BICUBIC, not {resample!r}")
        self.degrees, self.resample = self._range(ends, -np.inf, np.inf), resample
        self.expand, self.center, self.fill_value = expand, center, fill_value

    def _change(self, picture: Image) -> Image:
        kernel, angle = pillow().Resampling[KERNELS[self.resample]], draws().uniform(*self.degrees)
        fill = fill_for(picture, self.fill_value)
        return picture.rotate(angle, kernel, self.expand, self.center, fillcolor=fill)


class Grayscale(OnPicture):
    """Makes an image grey, with one channel or with three equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        require(self, num_output_channels in (1, 3), f"1 or 3 channels, not {num_output_channels}")
        self.num_output_channels = num_output_channels

    def _change(self, picture: Image) -> Image:
        return picture.convert("L").convert("L" if self.num_output_channels == 1 else "RGB")


class Posterize(RandomPosterize):
    """Keeps each value's highest `bits`."""

    def __init__(self, bits: int) -> None:
        self.bits = self._range((bits, bits), 0, 8)


class Solarize(OnPicture):
    """Inverts the values from `threshold` up, or those in that range."""

    def __init__(self, threshold: float | Sequence[float]) -> None:
        ends = threshold if isinstance(threshold, Sequence) else (threshold, threshold)
        self.threshold = self._range(ends, 0, 255)

    def _ends(self) -> Sequence[float]:
        return self.threshold

    def _change(self, picture: Image) -> Image:
        low, high = self._ends()
        top = 255 if low == high else high
        return picture.point(lambda value: 255 - value if low <= value <= top else value)


class RandomSolarize(Solarize):
    """Inverts the values between two that are drawn from the range `threshold`."""

    def __init__(self, threshold: Sequence[int] = (0, 255)) -> None:
        super().__init__(threshold)

    def _ends(self) -> Sequence[float]:
        low, high = map(int, self.threshold)
        return sorted(draws().integers(low, high, 2, endpoint=True).tolist())


class AdjustSaturation(RandomColor):
    """Scales the saturation: 0 makes an image grey, and 1 is no change."""

    def __init__(self, saturation_factor: float) -> None:
        super().__init__((saturation_factor, saturation_factor))


class AdjustBrightness(RandomColor):
    """Scales the brightness: 0 makes an image black, and 1 is no change."""

    _quality = "Brightness"

    def __init__(self, brightness_factor: float) -> None:
        super().__init__((brightness_factor, brightness_factor))


class AdjustContrast(RandomColor):
    """Scales each value's distance from the image's mean grey."""

    _quality = "Contrast"

    def __init__(self, contrast_factor: float) -> None:
        super().__init__((contrast_factor, contrast_factor))


class AdjustSharpness(RandomSharpness):
    """Blurs or sharpens by a factor, in which 1 is no change."""

    def __init__(self, sharpness_factor: float) -> None:
        super().__init__((sharpness_factor, sharpness_factor))


class RandomInvert(_Sometimes, Invert):
    """Invert, with probability `prob`."""


class RandomAutoContrast(_Sometimes, AutoContrast):
    """AutoContrast, with probability `prob`."""

    def __init__(
        self, cutoff: float = 0.0, ignore: int | Sequence[int] | None = None, prob: float = 0.5
    ) -> None:
        super().__init__(prob)
        AutoContrast.__init__(self, cutoff, ignore)


class RandomAdjustSharpness(_Sometimes, AdjustSharpness):
    """AdjustSharpness, with probability `prob`."""

    def __init__(self, degree: float, prob: float = 0.5) -> None:
        super().__init__(prob)
        AdjustSharpness.__init__(self, degree)


class RandomEqualize(_Sometimes):
    """Equalize of an array, with probability `prob`."""

    def _apply(self, image: np.ndarray) -> np.ndarray:
        return Equalize()._apply(image) if draws().random() < self.prob else image
