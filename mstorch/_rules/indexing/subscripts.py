"""`x[...]` and `x[...] = v`, built from slices and entries."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from types import EllipsisType, FrameType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._runtime.base import IndexRangeError, ParallelError, constant, frames, tensors_in, user_line
from ..._runtime.dispatch import Renamed, dispatch, rewrite
from ..._runtime.state import current
from ..._runtime.tensor import is_global
from ..._runtime.tensor.semantics import MINDSPORE, meant_by
from ..experts.stacks import is_sharded_stack, one_of
from ..shape.slices import assign_, subscript
from .entries import Address, pick, put_
from .lookup import Form, lookup

_PLAIN = {int, NoneType, EllipsisType}
_GAPS = (slice, NoneType, EllipsisType)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def _item(item: Any, device: torch.device) -> Any:
    """One item of an index, or NotImplemented for a kind that is left to torch."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, np.integer):
        return int(item)
    if isinstance(item, (list, tuple, range, np.ndarray)):
        array = np.array(item if not tensors_in(item) else None)
        if array.dtype.kind not in "bi" and array.size:
            return NotImplemented
        item = constant(array, device, None if array.size else torch.int64)
    if not isinstance(item, Tensor):
        return NotImplemented
    if item.dtype in _INTEGERS:
        return item if item.ndim else _number(item)
    return item if item.dtype == torch.bool and item.ndim else NotImplemented


def _number(item: Tensor) -> int | Tensor:
    """A meta tensor has a value only in a dry run, and there only if no weight has a part in it."""
    if not item.is_meta:
        return int(item)
    with suppress(ParallelError):
        return int(item) if current().is_dry_run else item
    return item


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool


def _width(item: Any) -> int:
    """How many dimensions an item selects from."""
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _refusal(shape: Sequence[int], problem: str) -> IndexRangeError:
    return IndexRangeError(f"At {user_line()}, a tensor of shape {tuple(shape)} {problem}.")


class Selection:
    """An index as slices and ints, then reversals, then tensors that pick from what is left."""

    def __init__(self, shape: Sequence[int], given: Sequence[Any]) -> None:
        self.items: list[Any] = []
        self.shape: list[int] = []  # of what the items leave
        self.backwards: list[int] = []
        self.tensors: dict[int, Tensor] = {}  # by their first dimension in `shape`
        spare = len(shape) - sum(map(_width, given))
        gaps = [i for i, item in enumerate(given) if item is ...] or [len(given)]
        if spare < 0 or len(gaps) > 1:
            raise _refusal(shape, "gets too many indices")
        sizes = iter(shape)
        for item in (*given[: gaps[0]], *[slice(None)] * spare, *given[gaps[0] + 1 :]):
            if item is None:
                self._keep(None, 1)
            elif type(item) is slice:
                self._slice(item, next(sizes))
            elif type(item) is int:
                size = next(sizes)
                if not -size <= item < size:
                    raise _refusal(shape, f"has no index {item} along a dimension of size {size}")
                self.items.append(item % size)
            else:
                self.tensors[len(self.shape)] = item
                for _ in range(_width(item)):
                    self._keep(..., next(sizes))
                if _is_mask(item) and list(item.shape) != self.shape[-item.ndim :]:
                    raise _refusal(shape, f"does not fit a mask of shape {tuple(item.shape)}")

    def _keep(self, item: Any, size: int) -> None:
        self.items.append(item)
        self.shape.append(size)

    def _slice(self, item: slice, size: int) -> None:
        chosen = range(size)[item]
        if chosen.step < 0:
            self.backwards.append(len(self.shape))
            chosen = chosen[::-1]
        self._keep(... if len(chosen) == size else chosen or range(0), len(chosen))

    @property
    def takes_all(self) -> bool:
        return not self.backwards and all(item is ... for item in self.items)

    @cached_property
    def takes_one(self) -> bool:
        """Whether it is one entry of the first dimension."""
        first, *rest = self.items or [None]
        return type(first) is int and not self.backwards and all(item is ... for item in rest)

    @cached_property
    def renamed(self) -> Renamed:
        items = tuple(self.items)
        return Renamed(subscript, lambda x, _: (x, items), "getitem")

    def read(self, x: Tensor, run: Callable[..., Any] | None = None) -> Any:
        """What the slices and ints select. `run` applies them under a primitive's strategy."""
        items = tuple(self.items)
        if self.takes_one and not run and is_sharded_stack(x):
            return dispatch(one_of, (x, items[0]), name="getitem")
        part = run(subscript, x, items) if run else dispatch(subscript, (x, items), name="getitem")
        return dispatch(torch.flip, (part, tuple(self.backwards))) if self.backwards else part

    def write(self, x: Tensor, value: Any) -> None:
        if isinstance(value, Tensor):
            lacking = len(self.shape) - value.ndim
            if dims := tuple(dim - lacking for dim in self.backwards if dim >= lacking):
                value = torch.flip(value, dims)
        dispatch(assign_, (x, tuple(self.items), value), name="setitem")

    def points(self) -> tuple[Tensor, Address]:
        """The tensors as one tensor of indices."""
        columns: dict[int, Tensor] = {}
        for dim, item in self.tensors.items():
            columns.update(
                enumerate(torch.nonzero(item).unbind(1) if _is_mask(item) else [item], dim)
            )
        if len(columns) == 1:
            return next(iter(columns.values())), Address(tuple(columns))
        stacked = torch.stack(torch.broadcast_tensors(*columns.values()), -1)
        return stacked, Address(tuple(columns), stacked=True)


def selection_of(x: Tensor, index: Any, *others: Any) -> Selection | None:
    """None where torch itself will do, or must."""
    given = index if isinstance(index, tuple) else (index,)
    rank = current()
    ours = rank.config.decomposes or any(map(is_global, tensors_in((x, given, others))))
    steps = (item.step for item in given if type(item) is slice and item.step is not None)
    if not (ours or any(operator.index(step) < 0 for step in steps)) or x.is_sparse:
        return None
    if isinstance(index, list) and any(not isinstance(i, (int, np.generic)) for i in index):
        return None  # torch reads a short nested list as a tuple.
    items = [_item(item, x.device) for item in given]
    return None if any(item is NotImplemented for item in items) else Selection(x.shape, items)


def as_meant(index: Any, caller: Callable[[], Any]) -> Any:
    """In MindSpore, as in NumPy and unlike in torch, an int beside index arrays counts as one.

    That changes the result only if they stand apart, as in `x[0, :, ids]`.
    """
    if type(index) is not tuple or int not in map(type, index):
        return index
    places = [i for i, item in enumerate(index) if type(item) not in _GAPS]
    has_array = any(isinstance(item, list) or getattr(item, "ndim", 0) for item in index)
    if has_array and places[-1] - places[0] >= len(places) and meant_by(caller()) == MINDSPORE:
        return tuple([item] if type(item) is int else item for item in index)
    return index


def _indexing_frame() -> FrameType:
    """The caller of `x[...]`: the first frame beyond the engine and the tensor's own hook."""
    inner = "mstorch._runtime.", "mstorch._rules.", "mstorch.common._global"
    return next(f for f in frames() if not str(f.f_globals.get("__name__")).startswith(inner))


def _plain_key(index: Any) -> tuple[Any, ...] | None:
    """An index of plain ints and slices in a form that can be hashed."""
    key = []
    for item in index if type(index) is tuple else (index,):
        parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
        if not _PLAIN.issuperset(map(type, parts)):
            return None
        key.append(parts if type(item) is slice else item)
    return tuple(key)


@lru_cache(maxsize=4096)
def _plain_selection(shape: tuple[int, ...], key: tuple[Any, ...]) -> Selection:
    return Selection(shape, [slice(*item) if type(item) is tuple else item for item in key])


# It is no method of our Tensor, since `torch.tensor` would then take a scalar for a sequence.
@rewrite(Tensor.__getitem__, everywhere=True)
def _getitem(x: Tensor, index: Any) -> Any:
    if (key := _plain_key(index)) is not None:
        plain = _plain_selection(x.shape, key)
        return plain.read(x) if plain.takes_one or plain.backwards else plain.renamed
    if (meant := as_meant(index, _indexing_frame)) is not index:
        return x[meant]
    selection = selection_of(x, index)
    if selection is None:
        return NotImplemented
    if not selection.tensors:
        return selection.read(x)
    part = x if selection.takes_all else selection.read(x)
    ids, address = selection.points()
    if address.stacked:
        return dispatch(pick, (part, ids, address), name="getitem")
    return dispatch(lookup, (part, ids, Form(address.axes[0])))


def fitted(value: Any, x: Tensor, ndim: int) -> Tensor:
    """A value to assign as a tensor, without the leading dimensions of size 1 that are spare."""
    if not isinstance(value, Tensor):
        value = constant(value, x.device, x.dtype)
    spare = max(value.ndim - ndim, 0)
    return value.reshape(value.shape[spare:]) if set(value.shape[:spare]) == {1} else value


def put_points(x: Tensor, selection: Selection, value: Any, op: str) -> None:
    first, *others = selection.tensors.items()
    single = value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, (int, float))
    if op == "update" and single and not others and _is_mask(mask := first[1]):
        mask = mask[(..., *[None] * (x.ndim - first[0] - mask.ndim))]
        dispatch(Tensor.masked_fill_, (x, mask, value))
        return
    ids, address = selection.points()
    shape = address.entry_shape(x.shape, ids.shape)
    values = fitted(value, x, len(shape)).expand(shape)
    dispatch(put_, (x, ids, values, address, op), name="setitem")


@rewrite(Tensor.__setitem__, everywhere=True)
def _setitem(x: Tensor, index: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple, np.ndarray)):  # MindSpore takes these, and any type.
        return dispatch(Tensor.__setitem__, (x, index, fitted(value, x, np.ndim(value))))
    if isinstance(value, Tensor) and value.dtype != x.dtype:
        return dispatch(Tensor.__setitem__, (x, index, value.to(x.dtype)))
    selection = selection_of(x, index, value)
    if selection is None:
        return NotImplemented
    if not selection.tensors:
        is_tensor = isinstance(value, Tensor)
        selection.write(x, fitted(value, x, len(selection.shape)) if is_tensor else value)
    elif selection.takes_all:
        put_points(x, selection, value, "update")
    else:
        part = torch.clone(selection.read(x))
        put_points(part, selection, value, "update")
        selection.write(x, part)
    return None
