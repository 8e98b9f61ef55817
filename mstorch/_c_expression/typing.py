"""The kinds of data types, for `isinstance`."""

from .._missing import explain_missing
from ..common.dtype import BFloat, Float, Int, Type

__all__ = ["BFloat", "Float", "Int", "Type"]

explain_missing(__name__)
