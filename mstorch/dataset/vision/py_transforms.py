"""The path of these transforms in MindSpore 1.x, where two of them had other defaults."""

from collections.abc import Sequence

from . import transforms
from .transforms import (
    HWC2CHW,
    AutoContrast,
    Border,
    CenterCrop,
    Crop,
    CutOut,
    Equalize,
    Grayscale,
    HorizontalFlip,
    Inter,
    Invert,
    Pad,
    RandomAffine,
    RandomColor,
    RandomColorAdjust,
    RandomCrop,
    RandomCropDecodeResize,
    RandomErasing,
    RandomGrayscale,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomRotation,
    RandomSharpness,
    RandomVerticalFlip,
    Rescale,
    Resize,
    SlicePatches,
    ToNumpy,
    ToPIL,
    ToTensor,
    ToType,
    UniformAugment,
    VerticalFlip,
)

__all__ = [
    "HWC2CHW",
    "AutoContrast",
    "Border",
    "CenterCrop",
    "Crop",
    "CutOut",
    "Decode",
    "Equalize",
    "Grayscale",
    "HorizontalFlip",
    "Inter",
    "Invert",
    "Normalize",
    "Pad",
    "RandomAffine",
    "RandomColor",
    "RandomColorAdjust",
    "RandomCrop",
    "RandomCropDecodeResize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSharpness",
    "RandomVerticalFlip",
    "Rescale",
    "Resize",
    "SlicePatches",
    "ToNumpy",
    "ToPIL",
    "ToTensor",
    "ToType",
    "UniformAugment",
    "VerticalFlip",
]


class Decode(transforms.Decode):
    """Decodes a file's bytes to a Pillow image in RGB."""

    def __init__(self) -> None:
        super().__init__(to_pil=True)


class Normalize(transforms.Normalize):
    """`(image - mean) / std` for each channel of an image that has its channels first."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(mean, std, is_hwc=False)
