"""Operators that change only how memory is addressed: `as_strided`, and reshapes in place."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..._runtime.base import ParallelError, no_dispatch, user_line
from ..._runtime.dispatch import dispatch, reshape_in_place, resolved, rewrite, spellings
from ..._runtime.state import current
from ..._runtime.tensor import (
    Geometry,
    ShardedTensor,
    geometry,
    global_shape,
    is_copy,
    is_global,
    is_sharded,
)
from ..arguments import Rewritten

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
) -> Rewritten:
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
) -> Rewritten:
    shift = _shift(input, size, stride, storage_offset)
    if shift is None:
        return NotImplemented
    return dispatch(as_strided_scatter, (input, src, input.stride(), size, stride, shift))


def as_strided_scatter(
    x: Tensor, src: Tensor, own: tuple[int, ...], size: Sizes, stride: Sizes, shift: int
) -> Tensor:
    x = geometry.restrided(own, x)
    return torch.as_strided_scatter(x, src, size, stride, x.storage_offset() + shift)


def _in_place(name: str, x: Tensor, /, *args: object, **kwargs: object) -> Rewritten:
    """`t_` and its kin. A weight keeps its shape, since its gradient and state have that too."""
    with no_dispatch():
        is_weight = (x.requires_grad and x.is_leaf) or getattr(x, "_is_param", False)
    if is_weight or not (isinstance(x, ShardedTensor) and is_global(x)) or current().is_dry_run:
        return NotImplemented
    view = getattr(Tensor, name)
    reshape_in_place(x, lambda before: dispatch(view, (before, *args), kwargs))
    return x


for _name in ("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided"):
    rewrite(*spellings(f"{_name}_"))(partial(_in_place, _name))
