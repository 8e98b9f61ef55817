"""The names at the top of the package, which it loads when the first is asked for."""

from . import common, communication, compat, context, nn, ops, parallel, runtime
from ._planning.dry_run import explain
from ._planning.verification import verify
from ._runtime.errors import ParallelError, StrategyError
from ._runtime.simulation import simulate
from .common import Parameter, ParameterTuple, RowTensor, Tensor, dtype, get_seed, set_seed
from .common._decorators import JitConfig, jit, jit_class, lazy_inline, recompute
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
from .common.tensor import tensor
from .context import (
    GRAPH_MODE,
    PYNATIVE_MODE,
    ParallelMode,
    get_auto_parallel_context,
    get_context,
    reset_auto_parallel_context,
    set_auto_parallel_context,
    set_context,
    set_deterministic,
    set_device,
)
from .ops.composite import grad, value_and_grad
from .ops.primitive import constexpr
from .parallel import Layout, parallelize, reshard, shard

ms_function, ms_class = jit, jit_class


__all__ = [
    "GRAPH_MODE",
    "PYNATIVE_MODE",
    "JitConfig",
    "Layout",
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
    "constexpr",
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
    "jit",
    "jit_class",
    "lazy_inline",
    "ms_class",
    "ms_function",
    "nn",
    "ops",
    "parallel",
    "parallelize",
    "pytype_to_dtype",
    "recompute",
    "reset_auto_parallel_context",
    "reshard",
    "runtime",
    "set_auto_parallel_context",
    "set_context",
    "set_deterministic",
    "set_device",
    "set_seed",
    "shard",
    "simulate",
    "single",
    "tensor",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "verify",
]
