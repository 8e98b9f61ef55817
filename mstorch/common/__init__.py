"""Tensors, parameters, data types and initializers."""

from . import (
    _torch_parameter,  # noqa: F401  It tells the engine how to adopt parameters.
    api,
    dtype,
    initializer,
)
from ._decorators import JitConfig, jit, jit_class, mutable, recompute
from .lazy_inline import lazy_inline
from .parameter import Parameter, ParameterTuple
from .seed import get_seed, manual_seed, set_seed
from .sparse_tensor import RowTensor
from .symbol import Symbol
from .tensor import Tensor

__all__ = [
    "JitConfig",
    "Parameter",
    "ParameterTuple",
    "RowTensor",
    "Symbol",
    "Tensor",
    "api",
    "dtype",
    "get_seed",
    "initializer",
    "jit",
    "jit_class",
    "lazy_inline",
    "manual_seed",
    "mutable",
    "recompute",
    "set_seed",
]
