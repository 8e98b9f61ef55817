"""MindSpore's per-operator parallelism for PyTorch.

The public names are those in a module's `__all__`, where its path has no leading underscore.
Everything else may change in any release.
"""

from . import common, communication, compat, context, nn, ops
from ._planning.dry_run import explain
from ._planning.verification import verify
from ._runtime.errors import ParallelError, StrategyError
from ._runtime.simulation import simulate
from .common import Parameter, ParameterTuple, RowTensor, Tensor, dtype, get_seed, set_seed
from .common.dtype import (
    bfloat16,
    bool_,
    complex64,
    complex128,
    double,
    dtype_to_nptype,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    pytype_to_dtype,
    single,
    uint8,
    uint16,
    uint32,
    uint64,
)
from .context import (
    GRAPH_MODE,
    PYNATIVE_MODE,
    ParallelMode,
    get_auto_parallel_context,
    get_context,
    reset_auto_parallel_context,
    set_auto_parallel_context,
    set_context,
)
from .ops.composite import grad, value_and_grad

__version__ = "0.1.0"

__all__ = [
    "GRAPH_MODE",
    "PYNATIVE_MODE",
    "ParallelError",
    "ParallelMode",
    "Parameter",
    "ParameterTuple",
    "RowTensor",
    "StrategyError",
    "Tensor",
    "bfloat16",
    "bool_",
    "common",
    "communication",
    "compat",
    "complex64",
    "complex128",
    "context",
    "double",
    "dtype",
    "dtype_to_nptype",
    "explain",
    "float16",
    "float32",
    "float64",
    "get_auto_parallel_context",
    "get_context",
    "get_seed",
    "grad",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "nn",
    "ops",
    "pytype_to_dtype",
    "reset_auto_parallel_context",
    "set_auto_parallel_context",
    "set_context",
    "set_seed",
    "simulate",
    "single",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "verify",
]
