"""THOR's converters. Programs import them whichever optimizer they use; calling them raises."""

from .._missing import Absent

__all__ = ["ConvertModelUtils", "ConvertNetUtils"]


class ConvertModelUtils(Absent):
    """Not offered."""


class ConvertNetUtils(Absent):
    """Not offered."""
