"""Tensors, parameters, data types and initializers."""

from . import api, dtype, initializer
from .parameter import Parameter, ParameterTuple
from .seed import get_seed, set_seed
from .sparse_tensor import RowTensor
from .tensor import Tensor

__all__ = [
    "Parameter",
    "ParameterTuple",
    "RowTensor",
    "Tensor",
    "api",
    "dtype",
    "get_seed",
    "initializer",
    "set_seed",
]
