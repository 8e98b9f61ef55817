"""New tensors."""

from __future__ import annotations

from numbers import Integral

import torch

from .. import mint, ops
from ..ops._arguments import choice
from ..ops._types import Operand, Result, Scalar, Sizes
from ._operands import DType, ints, tensor, type_of


def array(obj: Operand, dtype: DType = None, copy: bool = True, ndmin: int = 0) -> Result:
    """A tensor of at least `ndmin` dimensions. Python's numbers become int32 or float32."""
    x = tensor(obj, dtype)
    x = torch.clone(x) if copy and isinstance(obj, torch.Tensor) else x
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


def asarray(a: Operand, dtype: DType = None) -> Result:
    """Like `array`, but a tensor of the right type is not copied."""
    return tensor(a, dtype)


def copy(a: Operand) -> Result:
    """A copy through which gradients flow."""
    return array(a)


def full(shape: Sizes, fill_value: Operand, dtype: DType = None) -> Result:
    """`fill_value` repeated to fill `shape`, and by default of its own type."""
    return torch.clone(torch.broadcast_to(tensor(fill_value, dtype), ints(shape)))


def zeros(shape: Sizes, dtype: DType = torch.float32) -> Result:
    """A tensor of zeros."""
    return mint.zeros(ints(shape), dtype=type_of(dtype))


def ones(shape: Sizes, dtype: DType = torch.float32) -> Result:
    """A tensor of ones."""
    return mint.ones(ints(shape), dtype=type_of(dtype))


def empty(shape: Sizes, dtype: DType = torch.float32) -> Result:
    """A tensor to be filled later. It holds zeros, so that all ranks agree on it."""
    return zeros(shape, dtype)


def full_like(
    a: Operand, fill_value: Operand, dtype: DType = None, shape: Sizes | None = None
) -> Result:
    """`fill_value` repeated, by default in the type and shape of `a`."""
    x = tensor(a)
    dtype = type_of(dtype, x.dtype)
    if shape is None and isinstance(fill_value, (int, float)):
        return torch.full_like(x, fill_value, dtype=dtype)  # This stays sharded.
    return full(x.shape if shape is None else shape, fill_value, dtype)


def zeros_like(a: Operand, dtype: DType = None, shape: Sizes | None = None) -> Result:
    """Zeros, by default in the type and shape of `a`."""
    return full_like(a, 0, dtype, shape)


def ones_like(a: Operand, dtype: DType = None, shape: Sizes | None = None) -> Result:
    """Ones, by default in the type and shape of `a`."""
    return full_like(a, 1, dtype, shape)


def eye(N: int, M: int | None = None, k: int = 0, dtype: DType = torch.float32) -> Result:
    """An `N` by `M` matrix, square by default, with ones on the `k`-th diagonal."""
    return tensor(arange(N)[:, None] + k == arange(N if M is None else M), type_of(dtype))


def arange(
    start: Scalar, stop: Scalar | None = None, step: Scalar | None = None, dtype: DType = None
) -> Result:
    """Values in `[start, stop)`: int32 between ints, and float32 between floats or tensors."""
    step = 1 if step is None else step
    is_exact = all(v is None or isinstance(v, Integral) for v in (start, stop, step))
    default = torch.int32 if is_exact else torch.float32
    return ops.arange(start, stop, step, dtype=type_of(dtype, default))


def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DType = None,
    axis: int = 0,
) -> Result | tuple[Result, Result]:
    """`num` evenly spaced values along `axis`, and with `retstep` also their distance."""
    first, last = torch.broadcast_tensors(tensor(start, "float64"), tensor(stop, "float64"))
    gaps = num - 1 if endpoint else num
    step = (last - first) / (gaps or float("nan"))
    counts = arange(num)
    values = first[..., None] + (step if gaps else torch.zeros_like(step))[..., None] * counts
    if gaps:
        values = torch.where(counts == gaps, last[..., None], values)
    wanted = type_of(dtype)
    values = torch.movedim(values if wanted.is_floating_point else torch.floor(values), -1, axis)
    return (values.to(wanted), step.to(torch.float32)) if retstep else values.to(wanted)


def meshgrid(*xi: Operand, sparse: bool = False, indexing: str = "xy") -> list[Result]:
    """Coordinate grids from vectors. With "xy" indexing, the first two axes are swapped."""
    order = list(range(len(xi)))
    if choice("meshgrid", "indexing", indexing, ("xy", "ij")) == "xy":
        order[:2] = order[1::-1]
    shapes = [[-1 if i == axis else 1 for i in range(len(xi))] for axis in order]
    grids = [torch.reshape(tensor(x), shape) for x, shape in zip(xi, shapes)]
    return [torch.clone(g) for g in (grids if sparse else torch.broadcast_tensors(*grids))]


def rand(*shape: Sizes, dtype: DType = torch.float32) -> Result:
    """Samples that are uniform in `[0, 1)`. Without a shape, it is `(1,)`."""
    return ops.rand(*shape or (1,), dtype=type_of(dtype))


def randn(*shape: Sizes, dtype: DType = torch.float32) -> Result:
    """Standard normal samples. Without a shape, it is `(1,)`."""
    return ops.randn(*shape or (1,), dtype=type_of(dtype))


def randint(
    minval: int, maxval: int | None = None, shape: Sizes | None = None, dtype: DType = torch.int32
) -> Result:
    """Uniform integers in `[minval, maxval)`, or below a single bound. The default shape is 1."""
    low, high = (0, minval) if maxval is None else (minval, maxval)
    sizes = ints(1 if shape is None else shape)
    return ops.randint(low, high, sizes, dtype=type_of(dtype, torch.int32))
