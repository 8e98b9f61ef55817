"""`as_strided` and its kin, which address memory, and so need the strides of one device."""

from __future__ import annotations

from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from ..._runtime.base import ParallelError, no_dispatch, user_line
from ..._runtime.dispatch import dispatch, resolved, rewrite, spellings
from ..._runtime.state import current
from ..._runtime.tensor import Geometry, geometry, global_shape, is_copy, is_sharded

Sizes = Sequence[int]


def as_strided(x: Tensor, size: Sizes, stride: Sizes, shift: int) -> Tensor:
    """It has no rule, so it gets a full `x` with true strides, though at another offset."""
    return torch.as_strided(x, size, stride, x.storage_offset() + shift)


def _shift(x: Tensor, size: Sizes, stride: Sizes, offset: int | None) -> int | None:
    """Where the view starts, counted from x's first element. None if x's memory is the real one."""
    with no_dispatch():
        x = resolved(current(), x)
        if not (is_sharded(x) or is_copy(x)):
            return None
        shape, where = global_shape(x), geometry.geometry_of(x)
        shift = 0 if offset is None else int(offset) - where.offset
        if 0 in size or _covers(shape, where, size, stride, shift):
            return shift
    raise ParallelError(
        f"as_strided at {user_line()} reaches memory outside the elements of a sharded tensor, or "
        "of a view of one. Call it on the view's base."
    )


def _covers(shape: Sizes, where: Geometry, size: Sizes, stride: Sizes, shift: int) -> bool:
    length = geometry.extent(shape, where.strides)
    if shift < 0 or shift + geometry.extent(size, stride) > length:
        return False
    marks = torch.zeros(length, dtype=torch.bool, device="cpu")
    marks.as_strided(shape, where.strides).fill_(True)
    return bool(marks.as_strided(size, stride, shift).all())


@rewrite(*spellings("as_strided"))
def _as_strided(
    input: Tensor, size: Sizes, stride: Sizes, storage_offset: int | None = None
) -> Tensor | NotImplementedType:
    size, stride = tuple(map(int, size)), tuple(map(int, stride))
    shift = _shift(input, size, stride, storage_offset)
    return NotImplemented if shift is None else dispatch(as_strided, (input, size, stride, shift))


@rewrite(*spellings("as_strided_copy"))
def _as_strided_copy(
    input: Tensor, size: Sizes, stride: Sizes, storage_offset: int | None = None
) -> Tensor:
    view = torch.as_strided(input, size, stride, storage_offset)
    return torch.clone(view, memory_format=torch.contiguous_format)


@rewrite(*spellings("as_strided_scatter"))
def _as_strided_scatter(
    input: Tensor, src: Tensor, size: Sizes, stride: Sizes, storage_offset: int | None = None
) -> Tensor | NotImplementedType:
    shift = _shift(input, size, stride, storage_offset)
    if shift is None:
        return NotImplemented
    return dispatch(as_strided_scatter, (input, src, input.stride(), size, stride, shift))


def as_strided_scatter(
    x: Tensor, src: Tensor, own: tuple[int, ...], size: Sizes, stride: Sizes, shift: int
) -> Tensor:
    result = geometry.restrided(own, torch.clone(x))
    as_strided(result, size, stride, shift).copy_(src)
    return result
