"""Data sets: sources of rows, and steps that transform, shuffle and batch them."""

from .._missing import explain_missing
from . import config, samplers, transforms, vision
from ._files import (
    Cifar10Dataset,
    Cifar100Dataset,
    FashionMnistDataset,
    ImageFolderDataset,
    MnistDataset,
)
from ._pipeline import Dataset
from ._pipeline import zipped as zip
from ._sources import GeneratorDataset, NumpySlicesDataset
from .samplers import *  # noqa: F403

__all__ = [
    "Cifar10Dataset",
    "Cifar100Dataset",
    "Dataset",
    "FashionMnistDataset",
    "GeneratorDataset",
    "ImageFolderDataset",
    "MnistDataset",
    "NumpySlicesDataset",
    "config",
    "transforms",
    "vision",
    "zip",
]
__all__ += samplers.__all__

explain_missing(__name__)
