"""Data sets: sources of rows, and steps that transform, shuffle and batch them."""

from importlib import import_module
from typing import TYPE_CHECKING

from .._missing import Absent, explain_missing
from . import config, transforms, vision
from ._files import (
    Cifar10Dataset,
    Cifar100Dataset,
    FashionMnistDataset,
    ImageFolderDataset,
    MnistDataset,
    VisionBaseDataset,
)
from ._pipeline import BatchDataset, Dataset, MapDataset, RepeatDataset, SourceDataset
from ._sources import GeneratorDataset, NumpySlicesDataset, PaddedDataset
from ._sources import Indexed as MappableDataset
from ._zip import zip
from .samplers import (
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    SubsetSampler,
    WeightedRandomSampler,
)

if TYPE_CHECKING:
    from ._records.mind_dataset import MindDataset
    from ._records.order import Shuffle
    from ._records.schema import Schema
    from ._records.tf_dataset import TFRecordDataset

__all__ = [
    "BatchDataset",
    "Cifar10Dataset",
    "Cifar100Dataset",
    "Dataset",
    "DatasetCache",
    "DistributedSampler",
    "FashionMnistDataset",
    "GeneratorDataset",
    "ImageFolderDataset",
    "MapDataset",
    "MappableDataset",
    "MindDataset",
    "MnistDataset",
    "NumpySlicesDataset",
    "PaddedDataset",
    "RandomSampler",
    "RepeatDataset",
    "Sampler",
    "Schema",
    "SequentialSampler",
    "Shuffle",
    "SourceDataset",
    "SubsetRandomSampler",
    "SubsetSampler",
    "TFRecordDataset",
    "VisionBaseDataset",
    "WeightedRandomSampler",
    "config",
    "transforms",
    "vision",
    "zip",
]


class DatasetCache(Absent):
    """MindSpore's cache server is not offered."""


_IN_RECORDS = {
    "MindDataset": "mind_dataset",
    "Schema": "schema",
    "Shuffle": "order",
    "TFRecordDataset": "tf_dataset",
}


def _on_first_use(name: str) -> object:
    """Only a program that reads record files loads their formats, and SQLite."""
    if name == "engine":
        return import_module(".engine", __name__)
    module = _IN_RECORDS.get(name)
    return module and getattr(import_module(f"._records.{module}", __name__), name)


explain_missing(__name__, _on_first_use)
