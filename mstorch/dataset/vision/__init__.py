"""Transforms for images."""

# ruff: noqa: F403, F405

from ..._missing import explain_missing
from . import c_transforms, py_transforms
from .transforms import *
from .utils import *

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
    "SliceMode",
    "SlicePatches",
    "ToNumpy",
    "ToPIL",
    "ToTensor",
    "ToType",
    "VerticalFlip",
    "c_transforms",
    "py_transforms",
]


explain_missing(__name__)
