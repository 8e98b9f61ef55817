"""Functions that rearrange, join, cut and pick elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from .. import ops
from .._missing import NotOffered
from ..ops._arguments import at, choice, listed
from ..ops._types import Ints, Operand, Result, Scalar, Sizes
from ._operands import axes_of, ints, promoted, tensor


def _along(a: Operand, axis: int | None) -> tuple[Result, int]:
    """Without an axis, a function works on the flattened tensor."""
    return (ravel(a), 0) if axis is None else (tensor(a), axis)


def reshape(x: Operand, new_shape: Sizes) -> Result:
    """The elements in a new shape, of which one size may be -1."""
    return torch.reshape(tensor(x), ints(new_shape))


def ravel(x: Operand) -> Result:
    """The elements as a vector."""
    return reshape(x, -1)


def expand_dims(a: Operand, axis: Ints) -> Result:
    """The tensor with dimensions of size 1 at these axes of the result."""
    x = tensor(a)
    for position in sorted(axes_of("expand_dims", axis, x.ndim + len(ints(axis)))):
        x = torch.unsqueeze(x, position)
    return x


def squeeze(a: Operand, axis: Ints | None = None) -> Result:
    """The tensor without the given dimensions of size 1, by default all."""
    x = tensor(a)
    axes = axes_of("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"{at('squeeze')} needs size 1 at axis {axis} of shape {x.shape}.")
    return torch.squeeze(x, axes)


def transpose(a: Operand, axes: Ints | None = None) -> Result:
    """The tensor with its dimensions in the given order, by default reversed."""
    return tensor(a).T if axes is None else torch.permute(tensor(a), ints(axes))


def swapaxes(x: Operand, axis1: int, axis2: int) -> Result:
    """The tensor with two dimensions swapped."""
    return torch.transpose(tensor(x), axis1, axis2)


def broadcast_to(array: Operand, shape: Sizes) -> Result:
    """The tensor repeated to fill `shape`."""
    return ops.broadcast_to(tensor(array), ints(shape))


def tile(a: Operand, reps: Sizes) -> Result:
    """The whole tensor repeated along its last axes, and along new ones if `reps` is longer."""
    return torch.tile(tensor(a), ints(reps))


def repeat(a: Operand, repeats: Sizes, axis: int | None = None) -> Result:
    """Each element repeated, by one count or by its own."""
    (x, axis), counts = _along(a, axis), ints(repeats)
    return torch.repeat_interleave(x, counts[0] if len(counts) == 1 else tensor(counts), axis)


def flip(m: Operand, axis: Ints | None = None) -> Result:
    """The elements in reverse order along the given axes, by default all."""
    x = tensor(m)
    return torch.flip(x, axes_of("flip", axis, x.ndim))


def rot90(a: Operand, k: int = 1, axes: Sequence[int] = (0, 1)) -> Result:
    """The tensor after `k` quarter turns from the first of `axes` towards the second."""
    return torch.rot90(tensor(a), k, ints(axes))


def roll(a: Operand, shift: Sizes, axis: Ints | None = None) -> Result:
    """The elements moved `shift` places on. Those that pass the end come in at the start."""
    if axis is None:
        return torch.roll(tensor(a), sum(ints(shift)))
    return torch.roll(tensor(a), *map(ints, np.broadcast_arrays(ints(shift), ints(axis))))


def diag(v: Operand, k: int = 0) -> Result:
    """The `k`-th diagonal of a matrix, or the matrix that has a vector there."""
    return torch.diag(tensor(v), k)


def tril(m: Operand, k: int = 0) -> Result:
    """The matrices with zeros above the `k`-th diagonal."""
    return torch.tril(tensor(m), k)


def triu(m: Operand, k: int = 0) -> Result:
    """The matrices with zeros below the `k`-th diagonal."""
    return torch.triu(tensor(m), k)


def concatenate(arrays: Sequence[Operand] | torch.Tensor, axis: int | None = 0) -> Result:
    """Tensors joined along an existing axis, or flattened and joined if that is None."""
    return torch.cat([_along(x, axis)[0] for x in promoted(*arrays)], axis or 0)


def stack(arrays: Sequence[Operand] | torch.Tensor, axis: int = 0) -> Result:
    """Tensors joined along a new axis."""
    return torch.stack(promoted(*arrays), axis)


def vstack(tup: Sequence[Operand] | torch.Tensor) -> Result:
    """Tensors joined along their first axis. A vector counts as a row."""
    return torch.vstack(promoted(*tup))


def column_stack(tup: Sequence[Operand] | torch.Tensor) -> Result:
    """Tensors joined along their second axis. A vector counts as a column."""
    return torch.column_stack(promoted(*tup))


def array_split(x: Operand, indices_or_sections: Sizes, axis: int = 0) -> tuple[Result, ...]:
    """The pieces between positions, or a number of pieces whose sizes differ by at most 1."""
    cuts = listed(indices_or_sections)
    return tuple(torch.tensor_split(tensor(x), cuts if isinstance(cuts, int) else ints(cuts), axis))


def split(x: Operand, indices_or_sections: Sizes, axis: int = 0) -> tuple[Result, ...]:
    """The pieces between positions, or a number of equal pieces."""
    whole, cuts = tensor(x), listed(indices_or_sections)
    if isinstance(cuts, int) and (cuts < 1 or whole.shape[axis] % cuts):
        raise ValueError(f"{at('split')} cannot cut {whole.shape[axis]} into {cuts} equal pieces.")
    return array_split(whole, cuts, axis)


def pad(
    arr: Operand,
    pad_width: Sizes | Sequence[Ints],
    mode: str = "constant",
    *,
    constant_values: Scalar = 0,
) -> Result:
    """Pads before and after each axis with one number, or by edge, reflect, symmetric or wrap."""
    x, value = tensor(arr), listed(constant_values)
    widths = np.broadcast_to(listed(pad_width), (x.ndim, 2))
    if (widths < 0).any():
        raise ValueError(f"{at('pad')} needs widths of 0 or more, not {pad_width}.")
    if mode == "constant" and not np.ndim(value):
        return ops.pad(x, widths[::-1].ravel(), mode, value)
    if mode not in ("edge", "reflect", "symmetric", "wrap") or value != 0:
        raise NotOffered(f"{at('pad')} cannot use mode={mode!r} with constant_values={value}.")
    for axis in np.flatnonzero(widths.any(1)).tolist():
        sources = np.pad(np.arange(x.shape[axis]), widths[axis], mode)  # type: ignore[call-overload]
        x = torch.index_select(x, axis, tensor(sources))
    return x


def take_along_axis(arr: Operand, indices: Operand, axis: int | None) -> Result:
    """For each index, the element at that position along `axis`. The other axes broadcast."""
    (x, axis), index = _along(arr, axis), tensor(indices)
    if index.ndim != x.ndim or index.is_floating_point():
        raise ValueError(f"{at('take_along_axis')} needs integers in {x.ndim} dimensions.")
    (axis,), index = axes_of("take_along_axis", axis, x.ndim), index.long()
    index = torch.where(index < 0, index + x.shape[axis], index)
    sizes = [
        -1 if i == axis else m if n == 1 else n
        for i, (n, m) in enumerate(zip(x.shape, index.shape))
    ]
    return torch.gather(x.expand(sizes), axis, index.expand(sizes))


def unravel_index(indices: Operand, shape: Sizes, order: str = "C") -> tuple[Result, ...]:
    """The coordinates of flat positions. As in MindSpore, one past the end counts as the last."""
    sizes, by_rows = ints(shape), choice("unravel_index", "order", order, ("C", "F")) == "C"
    flat = torch.clamp(tensor(indices), 0, math.prod(sizes) - 1)
    steps = [math.prod(sizes[i + 1 :] if by_rows else sizes[:i]) for i in range(len(sizes))]
    return tuple(flat // step % size for step, size in zip(steps, sizes))
