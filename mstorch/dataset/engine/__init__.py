"""MindSpore's other path to the names of `dataset`."""

from ... import dataset
from ..._missing import explain_missing
from .. import Dataset

__all__ = ["Dataset"]

explain_missing(__name__, lambda name: getattr(dataset, name) if name in dataset.__all__ else None)
