"""The names that real programs import from MindSpore's compiled module."""

from .._missing import absent, explain_missing
from ..common.tensor import Tensor as Tensor
from . import typing as typing

swap_cache = absent("swap_cache", __name__)


class MSContext:
    """Libraries ask it which of Ascend's chips they run on."""

    @classmethod
    def get_instance(cls) -> "MSContext":
        return cls()

    def get_ascend_soc_version(self) -> str:
        return ""


explain_missing(__name__)
