"""The names that real programs import from MindSpore's compiled module."""

from .._missing import absent, explain_missing
from ..common.tensor import Tensor as Tensor
from . import typing as typing

swap_cache = absent("swap_cache", __name__)

explain_missing(__name__)
