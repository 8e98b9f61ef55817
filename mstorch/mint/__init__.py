"""MindSpore's torch-like functions. Most are torch's own, which reach the same sharding rules."""

from __future__ import annotations

from typing import Any

import torch
from torch import (
    abs,
    acos,
    acosh,
    add,
    addbmm,
    addcdiv,
    addcmul,
    addmm,
    addmv,
    all,
    allclose,
    amax,
    amin,
    any,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    argmax,
    argmin,
    argsort,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    baddbmm,
    bincount,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    bmm,
    broadcast_to,
    cat,
    cdist,
    ceil,
    chunk,
    clamp,
    clone,
    concat,
    cos,
    cosh,
    count_nonzero,
    cross,
    cummax,
    cummin,
    cumprod,
    cumsum,
    diag,
    diff,
    div,
    divide,
    dot,
    dstack,
    einsum,
    empty_like,
    eq,
    equal,
    erf,
    erfc,
    erfinv,
    exp,
    exp2,
    expm1,
    flatten,
    flip,
    float_power,
    floor,
    floor_divide,
    fmod,
    frac,
    full_like,
    gather,
    gcd,
    ge,
    greater,
    greater_equal,
    gt,
    histc,
    hstack,
    imag,
    index_add,
    index_select,
    inverse,
    isclose,
    isfinite,
    isinf,
    isnan,
    isneginf,
    kthvalue,
    le,
    lerp,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logaddexp2,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    logsumexp,
    lt,
    masked_select,
    matmul,
    max,
    maximum,
    mean,
    median,
    meshgrid,
    min,
    minimum,
    mm,
    mul,
    mv,
    nan_to_num,
    nansum,
    narrow,
    ne,
    neg,
    negative,
    nonzero,
    norm,
    not_equal,
    ones_like,
    outer,
    permute,
    polar,
    pow,
    prod,
    ravel,
    real,
    reciprocal,
    remainder,
    repeat_interleave,
    reshape,
    roll,
    round,
    rsqrt,
    scatter,
    scatter_add,
    searchsorted,
    select,
    sigmoid,
    sign,
    sin,
    sinc,
    sinh,
    softmax,
    sort,
    split,
    sqrt,
    square,
    squeeze,
    stack,
    std,
    std_mean,
    sub,
    sum,
    swapaxes,
    t,
    take,
    tan,
    tanh,
    tile,
    trace,
    transpose,
    tril,
    triu,
    unbind,
    unsqueeze,
    var,
    var_mean,
    where,
    xlogy,
    zeros_like,
)

from .. import ops
from .._missing import NotOffered, explain_missing
from .._rules.reduction.ordering import top
from .._runtime.base import user_line
from .._runtime.dispatch import dispatch
from .._runtime.state import current
from ..ops._types import Ints, Result, Scalar, Sizes
from . import distributed as distributed
from . import nn
from . import optim as optim

arange = ops.arange


def _made(factory: Any, args: tuple[Any, ...], dtype: Any, options: dict[str, Any]) -> Any:
    """Call one of torch's factories. The result is on the rank's device, whatever `device` is."""
    return dispatch(factory, args, {**options, "dtype": dtype, "device": current().device})


def zeros(*size: Ints, dtype: torch.dtype | None = None, **options: Any) -> Result:
    """A tensor of zeros, on the rank's device."""
    return _made(torch.zeros, size, dtype, options)


def ones(*size: Ints, dtype: torch.dtype | None = None, **options: Any) -> Result:
    """A tensor of ones, on the rank's device."""
    return _made(torch.ones, size, dtype, options)


def empty(*size: Ints, dtype: torch.dtype | None = None, **options: Any) -> Result:
    """An uninitialized tensor, on the rank's device."""
    return _made(torch.empty, size, dtype, options)


def full(
    size: Ints, fill_value: Scalar, *, dtype: torch.dtype | None = None, **options: Any
) -> Result:
    """A tensor filled with one value, and by default of its type, on the rank's device."""
    return _made(torch.full, (size, fill_value), dtype, options)


def eye(
    n: int, m: int | None = None, *, dtype: torch.dtype | None = None, **options: Any
) -> Result:
    """An `n` by `m` identity matrix, square by default, on the rank's device."""
    return _made(torch.eye, (n,) if m is None else (n, m), dtype, options)


# torch's own `unique` and `unique_consecutive` are closures, which cannot be pickled.
def unique(
    input: torch.Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values, and on request each element's position among them and their counts."""
    return torch.unique(
        input, sorted, return_inverse=return_inverse, return_counts=return_counts, dim=dim
    )


def unique_consecutive(
    input: torch.Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Like `unique`, but it merges only equal values that are adjacent."""
    return torch.unique_consecutive(
        input, return_inverse=return_inverse, return_counts=return_counts, dim=dim
    )


def linspace(start: Scalar, end: Scalar, steps: int, *, dtype: torch.dtype | None = None) -> Result:
    """`steps` evenly spaced values from `start` to `end`, float32 by default."""
    return ops.linspace(start, end, steps).to(dtype or torch.float32)


def topk(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Result, Result]:
    """The `k` largest or smallest elements and their indices. Always sorted, with ties by index."""
    return dispatch(top, (input, k, dim, largest))


def _no_generator(generator: Any) -> None:
    if generator is not None:
        raise NotOffered(f"The draw at {user_line()} cannot use a generator. Call set_seed.")


def rand(
    *size: Sizes,
    generator: None = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
) -> Result:
    """Samples that are uniform in `[0, 1)`, on the rank's device."""
    _no_generator(generator)
    return ops.rand(*size, dtype=dtype)


def randn(
    *size: Sizes,
    generator: None = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
) -> Result:
    """Standard normal samples, on the rank's device."""
    _no_generator(generator)
    return ops.randn(*size, dtype=dtype)


def _bounds(
    names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of a function whose first, `low`, may be left out."""
    wanted = [name for name in names if name not in kwargs]
    return {"low": 0, **dict(zip(wanted[::-1], args[::-1])), **kwargs}


def randint(
    *args: Ints,
    generator: None = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    **kwargs: Any,
) -> Result:
    """Uniform integers in `[low, high)`. The arguments are `(low=0, high, size)`."""
    _no_generator(generator)
    return ops.randint(**_bounds(("low", "high", "size"), args, kwargs), dtype=dtype)


def rand_like(
    input: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
) -> Result:
    """Uniform samples in `[0, 1)`, with the shape and by default the type of `input`."""
    return ops.rand_like(input, dtype=dtype)


def randn_like(
    input: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
) -> Result:
    """Standard normal samples with the shape, and by default the type, of `input`."""
    return ops.randn_like(input, dtype=dtype or input.dtype)


def randint_like(
    input: torch.Tensor,
    *args: int,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    **kwargs: Any,
) -> Result:
    """Uniform integers in the shape of `input`. The arguments are `(input, low=0, high)`."""
    draws = ops.randint_like(input, **_bounds(("low", "high"), args, kwargs), dtype=torch.int64)
    return draws.to(dtype or input.dtype)


def randperm(n: int, *, generator: None = None, dtype: torch.dtype = torch.int64) -> Result:
    """A random permutation of the integers below `n`."""
    _no_generator(generator)
    return ops.randperm(n, dtype=dtype)


def normal(
    mean: Any = 0.0, std: Any = 1.0, size: Sizes | None = None, generator: None = None
) -> Result:
    """Normal samples. Without `size`, the shape is that of `mean` and `std` broadcast."""
    _no_generator(generator)
    if size is None:
        size = torch.broadcast_shapes(*(getattr(item, "shape", ()) for item in (mean, std)))
    return ops.normal(size, mean, std)


def bernoulli(input: torch.Tensor, *, generator: None = None) -> Result:
    """1 with the probability in each element of `input`, and otherwise 0."""
    _no_generator(generator)
    return ops.bernoulli(input, input)


def multinomial(
    input: torch.Tensor, num_samples: int, replacement: bool = False, *, generator: None = None
) -> Result:
    """For each row of weights, the int64 indices of `num_samples` draws."""
    _no_generator(generator)
    return ops.multinomial(input, num_samples, replacement).long()


__all__ = [
    "abs", "acos", "acosh", "add", "addbmm", "addcdiv", "addcmul", "addmm", "addmv", "all",
    "allclose", "amax", "amin", "any", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "argmax", "argmin", "argsort", "asin", "asinh", "atan", "atan2", "atanh",
    "baddbmm", "bernoulli", "bincount", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor",
    "bmm", "broadcast_to", "cat", "cdist", "ceil", "chunk", "clamp", "clone", "concat", "cos",
    "cosh", "count_nonzero", "cross", "cummax", "cummin", "cumprod", "cumsum", "diag", "diff",
    "div", "divide", "dot", "dstack", "einsum", "empty", "empty_like", "eq", "equal", "erf", "erfc",
    "erfinv", "exp", "exp2", "expm1", "eye", "flatten", "flip", "float_power", "floor",
    "floor_divide", "fmod", "frac", "full", "full_like", "gather", "gcd", "ge", "greater",
    "greater_equal", "gt", "histc", "hstack", "imag", "index_add", "index_select", "inverse",
    "isclose", "isfinite", "isinf", "isnan", "isneginf", "kthvalue", "le", "lerp", "less",
    "less_equal", "linspace", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "lt", "masked_select",
    "matmul", "max", "maximum", "mean", "median", "meshgrid", "min", "minimum", "mm", "mul",
    "multinomial", "mv", "nan_to_num", "nansum", "narrow", "ne", "neg", "negative", "nn", "nonzero",
    "norm", "normal", "not_equal", "ones", "ones_like", "outer", "permute", "polar", "pow", "prod",
    "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "randperm", "ravel",
    "real", "reciprocal", "remainder", "repeat_interleave", "reshape", "roll", "round", "rsqrt",
    "scatter", "scatter_add", "searchsorted", "select", "sigmoid", "sign", "sin", "sinc", "sinh",
    "softmax", "sort", "split", "sqrt", "square", "squeeze", "stack", "std", "std_mean", "sub",
    "sum", "swapaxes", "t", "take", "tan", "tanh", "tile", "topk", "trace", "transpose", "tril",
    "triu", "unbind", "unique", "unique_consecutive", "unsqueeze", "var", "var_mean", "where",
    "xlogy", "zeros", "zeros_like",
]  # fmt: skip

explain_missing(__name__)
