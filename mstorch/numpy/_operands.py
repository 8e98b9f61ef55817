"""Arguments as tensors, with the 32-bit types that `mindspore.numpy` gives Python's numbers."""

from __future__ import annotations

from functools import reduce
from typing import TypeAlias

import numpy as np
import torch

from ..common.dtype import pytype_to_dtype
from ..common.tensor import Tensor
from ..ops._arguments import at, listed
from ..ops._types import DTypeLike, Operand, Result, Sizes
from ..ops.function._table import ours

DType: TypeAlias = DTypeLike | str | None

# From the narrowest kind of number to the widest.
_DEFAULTS = {bool: torch.bool, int: torch.int32, float: torch.float32, complex: torch.complex64}
_NAMED = {name: dtype for kind, dtype in _DEFAULTS.items() for name in (kind, kind.__name__)}


def type_of(dtype: DType, default: torch.dtype = torch.float32) -> torch.dtype:
    if dtype is None:
        return default
    return (isinstance(dtype, (str, type)) and _NAMED.get(dtype)) or pytype_to_dtype(dtype)


def _kind(dtype: torch.dtype) -> int:
    return (dtype != torch.bool) + dtype.is_floating_point + 2 * dtype.is_complex


def _default_for(numbers: object) -> torch.dtype:
    found = pytype_to_dtype(np.asarray(numbers).dtype)
    return list(_DEFAULTS.values())[_kind(found)]


def _holds_arrays(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_holds_arrays, value))
    return isinstance(value, (torch.Tensor, np.ndarray))


def tensor(value: Operand, dtype: DType = None) -> Result:
    """Tensors and arrays keep their type. A list of tensors is stacked, so gradients flow."""
    if not _holds_arrays(value):
        return Tensor(value, type_of(dtype, _default_for(value)))
    x = torch.stack(promoted(*value)) if isinstance(value, (list, tuple)) else ours(value)
    return x if (wanted := type_of(dtype, x.dtype)) == x.dtype else x.to(wanted)


def floating(value: Operand) -> Result:
    x = tensor(value)
    return x if _kind(x.dtype) > 1 else x.to(torch.float32)


def promoted(*values: Operand) -> list[Result]:
    """Tensors of one type. A number widens it only if it is of a wider kind than every tensor."""
    items = [v if isinstance(v, (int, float, complex)) else tensor(v) for v in values]
    types = [item.dtype for item in items if isinstance(item, torch.Tensor)]
    common = reduce(torch.promote_types, types, torch.bool)
    numbers = [_default_for(item) for item in items if not isinstance(item, torch.Tensor)]
    common = max([common, *numbers], key=_kind)
    return [tensor(item, common) for item in items]


def ints(value: Sizes) -> tuple[int, ...]:
    items = listed(value)
    return tuple(map(listed, items)) if isinstance(items, (list, tuple, range)) else (items,)


def axes_of(name: str, axis: Sizes | None, ndim: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front. None stands for all."""
    given = tuple(range(ndim)) if axis is None else ints(axis)
    found = tuple(a % ndim for a in given if -ndim <= a < ndim)
    if len(set(found)) < len(given):
        raise ValueError(f"{at(name)} needs distinct axes of {ndim} dimensions, not {axis}.")
    return found
