"""Writing MindRecord files, and reading them without a data set."""

from .._missing import explain_missing
from ._reader import FileReader
from ._writer import FileWriter

__all__ = ["FileReader", "FileWriter"]

explain_missing(__name__)
