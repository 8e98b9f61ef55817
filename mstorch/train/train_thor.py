"""THOR's converters, which programs import whichever optimizer they use."""

from .._missing import Absent
from .model import Model

__all__ = ["ConvertModelUtils", "ConvertNetUtils"]


class ConvertModelUtils:
    """Converts a Model whose optimizer is THOR, which mstorch does not have."""

    @staticmethod
    def convert_to_thor_model(model: Model, *args: object, **kwargs: object) -> Model:
        """The model itself, as in MindSpore for every other optimizer."""
        return model


class ConvertNetUtils(Absent):
    """Not offered."""
