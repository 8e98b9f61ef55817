"""The path of these transforms in MindSpore 1.x, where two of them had other defaults."""

from collections.abc import Sequence

from . import transforms
from .transforms import (
    HWC2CHW,
    Border,
    CenterCrop,
    Crop,
    CutOut,
    HorizontalFlip,
    Inter,
    Pad,
    RandomColorAdjust,
    RandomCrop,
    RandomCropDecodeResize,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Rescale,
    Resize,
    SlicePatches,
    ToNumpy,
    ToPIL,
    ToTensor,
    ToType,
    VerticalFlip,
)

__all__ = [
    "HWC2CHW",
    "Border",
    "CenterCrop",
    "Crop",
    "CutOut",
    "Decode",
    "HorizontalFlip",
    "Inter",
    "Normalize",
    "Pad",
    "RandomColorAdjust",
    "RandomCrop",
    "RandomCropDecodeResize",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Rescale",
    "Resize",
    "SlicePatches",
    "ToNumpy",
    "ToPIL",
    "ToTensor",
    "ToType",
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
