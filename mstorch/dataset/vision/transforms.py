"""Transforms for images. Each is a function of arrays, and works outside a data set too."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._checks import count, pillow, require
from .._random import draws
from .._rows import as_array
from ..transforms import PyTensorOperation as PyTensorOperation
from ..transforms import TypeCast as ToType
from ._augmenting import (
    CutMixBatch,
    MixUpBatch,
    RandomErasing,
    RandomSelectSubpolicy,
    UniformAugment,
)
from ._geometry import (
    CenterCrop,
    Crop,
    HorizontalFlip,
    ImageTransform,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    SlicePatches,
    VerticalFlip,
)
from ._pictures import (
    AdjustBrightness,
    AdjustContrast,
    AdjustSaturation,
    AdjustSharpness,
    AutoContrast,
    Equalize,
    Grayscale,
    Invert,
    Posterize,
    RandomAdjustSharpness,
    RandomAutoContrast,
    RandomColor,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomRotation,
    RandomSharpness,
    RandomSolarize,
    Solarize,
)
from ._warps import Affine, GaussianBlur, RandomAffine, RandomResize, Rotate
from .utils import Border, ImageBatchFormat, Inter

__all__ = [
    "HWC2CHW",
    "AdjustBrightness",
    "AdjustContrast",
    "AdjustSaturation",
    "AdjustSharpness",
    "Affine",
    "AutoContrast",
    "Border",
    "CenterCrop",
    "Crop",
    "CutMixBatch",
    "CutOut",
    "Decode",
    "Equalize",
    "GaussianBlur",
    "Grayscale",
    "HorizontalFlip",
    "ImageBatchFormat",
    "Inter",
    "Invert",
    "MixUpBatch",
    "Normalize",
    "Pad",
    "Posterize",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomAutoContrast",
    "RandomColor",
    "RandomColorAdjust",
    "RandomCrop",
    "RandomCropDecodeResize",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomPosterize",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSelectSubpolicy",
    "RandomSharpness",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Rescale",
    "Resize",
    "Rotate",
    "SlicePatches",
    "Solarize",
    "ToNumpy",
    "ToPIL",
    "ToTensor",
    "ToType",
    "UniformAugment",
    "VerticalFlip",
]


class Rescale:
    """`image * rescale + shift`, as float32."""

    def __init__(self, rescale: float, shift: float) -> None:
        self.rescale, self.shift = np.float32(rescale), np.float32(shift)

    def __call__(self, image: Any) -> np.ndarray:
        return as_array(image).astype(np.float32) * self.rescale + self.shift


class Normalize:
    """`(image - mean) / std` for each channel, as float32."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], is_hwc: bool = True) -> None:
        self.mean, self.std = (np.array(v, np.float32).reshape(-1) for v in (mean, std))
        usable = len(self.mean) == len(self.std) and (self.std > 0).all()
        require(self, usable, "a positive std for each mean")
        self.is_hwc = is_hwc

    def __call__(self, image: Any) -> np.ndarray:
        image = as_array(image)
        channels = image.shape[-1 if self.is_hwc else -3] if image.ndim > 2 else 1
        if len(self.mean) not in (1, channels):
            require(self, False, f"{len(self.mean)} channels, not an image of shape {image.shape}")
        shape = (-1,) if self.is_hwc or image.ndim < 3 else (-1, 1, 1)
        return (image.astype(np.float32) - self.mean.reshape(shape)) / self.std.reshape(shape)


class HWC2CHW:
    """Transposes an image to have its channels first. One with two axes stays as it is."""

    def __call__(self, image: Any) -> np.ndarray:
        image = as_array(image)
        if image.ndim not in (2, 3):
            require(self, False, f"a decoded image with 2 or 3 axes, not shape {image.shape}")
        return image.transpose(2, 0, 1) if image.ndim == 3 else image


class ToTensor:
    """Puts the channels first and divides by 255. Despite the name, it returns a NumPy array."""

    def __init__(self, output_type: Any = np.float32) -> None:
        self._cast = ToType(output_type)

    def __call__(self, image: Any) -> np.ndarray:
        return self._cast(HWC2CHW()(np.atleast_3d(as_array(image))) / 255)


class ToNumpy:
    """Copies an image, such as one of Pillow, into a NumPy array."""

    def __call__(self, image: Any) -> np.ndarray:
        return np.array(image)


class ToPIL:
    """Makes a Pillow image from an array."""

    def __call__(self, image: Any) -> Any:
        image = as_array(image)
        return pillow().fromarray(image[..., 0] if image.shape[2:] == (1,) else image)


class Decode:
    """Decodes a file's bytes to an RGB array, or with `to_pil` to a Pillow image."""

    def __init__(self, to_pil: bool = False) -> None:
        self.to_pil = to_pil

    def __call__(self, image: Any) -> Any:
        return self._of(as_array(image), "the data")

    def _of(self, data: np.ndarray, origin: str) -> Any:
        try:
            image = pillow().open(io.BytesIO(data.tobytes())).convert("RGB")
        except OSError as error:
            require(self, False, f"an intact image, and {origin} is none ({type(error).__name__})")
        return image if self.to_pil else np.array(image)


class RandomCropDecodeResize(RandomResizedCrop):
    """Decode, followed by RandomResizedCrop."""

    def __call__(self, image: Any) -> Any:
        return super().__call__(Decode()(image))


class RandomColorAdjust(ImageTransform):
    """Changes an RGB image's brightness, contrast, saturation and hue, in a random order.

    Each argument is a range of factors, or how far from no change the factor may lie.
    """

    def __init__(
        self,
        brightness: Any = (1, 1),
        contrast: Any = (1, 1),
        saturation: Any = (1, 1),
        hue: Any = (0, 0),
    ) -> None:
        given = {"Brightness": brightness, "Contrast": contrast, "Color": saturation}
        self._factors = {
            k: (max(0, 1 - v), 1 + v) if np.ndim(v) == 0 else v for k, v in given.items()
        }
        self._hue = hue if np.ndim(hue) else (-hue, hue)
        usable = all(0 <= low <= high for low, high in self._factors.values())
        require(self, usable, "ranges of factors that are not negative")
        require(self, -0.5 <= self._hue[0] <= self._hue[1] <= 0.5, "a hue within 0.5 of 0")

    def _apply(self, image: np.ndarray) -> np.ndarray:
        is_rgb = image.shape[2:] == (3,) and image.dtype == np.uint8
        require(self, is_rgb, f"an RGB image of uint8, not {image.shape} of {image.dtype}")
        picture = pillow().fromarray(image)
        for name in draws().permutation([*self._factors, "Hue"]):
            if name != "Hue":
                factor = draws().uniform(*self._factors[name])
                picture = getattr(pillow("ImageEnhance"), name)(picture).enhance(factor)
            elif shift := round(255 * draws().uniform(*self._hue)):
                hue, *rest = picture.convert("HSV").split()
                hue = hue.point([(value + shift) % 256 for value in range(256)])
                picture = pillow().merge("HSV", (hue, *rest)).convert("RGB")
        return np.array(picture)


class CutOut(ImageTransform):
    """Sets random squares to zero."""

    def __init__(self, length: int, num_patches: int = 1, is_hwc: bool = True) -> None:
        self.length, self.is_hwc = count(self, "length", length), is_hwc
        self.num_patches = count(self, "num_patches", num_patches)

    def _apply(self, image: np.ndarray) -> np.ndarray:
        result = image.copy()
        view = result if self.is_hwc or result.ndim == 2 else result.transpose(1, 2, 0)
        for _ in range(self.num_patches):
            top, left = draws().integers(view.shape[:2]) - self.length // 2
            view[max(0, top) : top + self.length, max(0, left) : left + self.length] = 0
        return result
