"""MindSpore's other path to the classes of `dataset`."""

from ..._missing import explain_missing
from .. import Dataset, engine

__all__ = ["Dataset"]

explain_missing(__name__, lambda name: getattr(engine, name, None))
