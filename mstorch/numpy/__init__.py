"""NumPy's functions on tensors. Python's numbers become int32 and float32, as in MindSpore."""

# ruff: noqa: I001

from math import inf, nan, pi

from .._missing import explain_missing
from ..common.dtype import (
    bool_, float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64,
)  # fmt: skip
from ._arrays import (
    array_split, broadcast_to, column_stack, concatenate, diag, expand_dims, flip, pad, ravel,
    repeat, reshape, roll, rot90, split, squeeze, stack, swapaxes, take_along_axis, tile, transpose,
    tril, triu, unravel_index, vstack,
)  # fmt: skip
from ._creation import (
    arange, array, asarray, copy, empty, eye, full, full_like, linspace, meshgrid, ones, ones_like,
    rand, randint, randn, zeros, zeros_like,
)  # fmt: skip
from ._elementwise import (
    abs, absolute, add, ceil, clip, cos, divide, equal, exp, floor, floor_divide, greater,
    greater_equal, isfinite, isinf, isnan, less, less_equal, log, logical_and, logical_or, maximum,
    minimum, mod, multiply, not_equal, power, reciprocal, remainder, round, sign, sin, sqrt, square,
    subtract, tanh, where,
)  # fmt: skip
from ._reductions import (
    amax, amin, argmax, argmin, matmul, max, mean, min, norm, outer, sum, tensordot,
)  # fmt: skip

int_, float_ = int32, float32

__all__ = [
    "abs", "absolute", "add", "amax", "amin", "arange", "argmax", "argmin", "array", "array_split",
    "asarray", "bool_", "broadcast_to", "ceil", "clip", "column_stack", "concatenate", "copy",
    "cos", "diag", "divide", "empty", "equal", "exp", "expand_dims", "eye", "flip", "float16",
    "float32", "float64", "float_", "floor", "floor_divide", "full", "full_like", "greater",
    "greater_equal", "inf", "int8", "int16", "int32", "int64", "int_", "isfinite", "isinf", "isnan",
    "less", "less_equal", "linspace", "log", "logical_and", "logical_or", "matmul", "max",
    "maximum", "mean", "meshgrid", "min", "minimum", "mod", "multiply", "nan", "norm", "not_equal",
    "ones", "ones_like", "outer", "pad", "pi", "power", "rand", "randint", "randn", "ravel",
    "reciprocal", "remainder", "repeat", "reshape", "roll", "rot90", "round", "sign", "sin",
    "split", "sqrt", "square", "squeeze", "stack", "subtract", "sum", "swapaxes", "take_along_axis",
    "tanh", "tensordot", "tile", "transpose", "tril", "triu", "uint8", "uint16", "uint32", "uint64",
    "unravel_index", "vstack", "where", "zeros", "zeros_like",
]  # fmt: skip

explain_missing(__name__)
