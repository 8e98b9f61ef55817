"""`x[...]`, `x[...] = v` and torch's gathers and scatters, built from slices and entries."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.dispatch import dispatch
from .._runtime.errors import IndexRangeError, user_line
from .._runtime.operate import is_spread
from .._runtime.rank import current
from .._runtime.rule import rewrite, spellings
from .._runtime.tree import tensors_in
from .entries import Address, pick, put, put_
from .lookup import Form, lookup
from .slices import assign_, subscript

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
        item = torch.tensor(array, device=device, dtype=None if array.size else torch.int64)
    if not isinstance(item, Tensor):
        return NotImplemented
    if item.dtype in _INTEGERS:
        return item if item.ndim or item.is_meta else int(item)
    return item if item.dtype == torch.bool and item.ndim else NotImplemented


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

    def read(self, x: Tensor, run: Callable[..., Any] | None = None) -> Any:
        """What the slices and ints select. `run` applies them under a primitive's strategy."""
        items = tuple(self.items)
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


def _selection(x: Tensor, index: Any, *others: Any) -> Selection | None:
    """None where torch itself will do, or must."""
    given = index if isinstance(index, tuple) else (index,)
    rank = current()
    ours = rank.spread or rank.observer or any(map(is_spread, tensors_in((x, given, others))))
    steps = (item.step for item in given if type(item) is slice and item.step is not None)
    if not (ours or any(operator.index(step) < 0 for step in steps)) or x.is_sparse:
        return None
    if isinstance(index, list) and any(not isinstance(i, (int, np.generic)) for i in index):
        return None  # torch reads a short nested list as a tuple.
    items = [_item(item, x.device) for item in given]
    return None if any(item is NotImplemented for item in items) else Selection(x.shape, items)


@rewrite(Tensor.__getitem__, everywhere=True)
def _getitem(x: Tensor, index: Any) -> Any:
    selection = _selection(x, index)
    if selection is None:
        return NotImplemented
    if not selection.tensors:
        part = selection.read(x)
        if getattr(part, "_copy_of", None):  # So that `x[i] += y` can find its way back.
            part._indexed = x, selection
        return part
    part = x if selection.takes_all else selection.read(x)
    ids, address = selection.points()
    if address.stacked:
        return dispatch(pick, (part, ids, address), name="getitem")
    return dispatch(lookup, (part, ids, Form(address.axes[0])))


def _fitted(value: Any, x: Tensor, ndim: int) -> Tensor:
    """A value to assign as a tensor, without the leading dimensions of size 1 that are spare."""
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=x.dtype, device=x.device)
    spare = max(value.ndim - ndim, 0)
    return value.reshape(value.shape[spare:]) if set(value.shape[:spare]) == {1} else value


def _put_points(x: Tensor, selection: Selection, value: Any, op: str) -> None:
    first, *others = selection.tensors.items()
    single = value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, (int, float))
    if op == "update" and single and not others and _is_mask(mask := first[1]):
        mask = mask[(..., *[None] * (x.ndim - first[0] - mask.ndim))]
        dispatch(Tensor.masked_fill_, (x, mask, value))
        return
    ids, address = selection.points()
    shape = address.entry_shape(x.shape, ids.shape)
    values = _fitted(value, x, len(shape)).expand(shape)
    dispatch(put_, (x, ids, values, address, op), name="setitem")


@rewrite(Tensor.__setitem__, everywhere=True)
def _setitem(x: Tensor, index: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple, np.ndarray)):  # As in MindSpore.
        x[index] = _fitted(value, x, np.ndim(value))
        return None
    selection = _selection(x, index, value)
    if selection is None:
        return NotImplemented
    if not selection.tensors:
        is_tensor = isinstance(value, Tensor)
        selection.write(x, _fitted(value, x, len(selection.shape)) if is_tensor else value)
    elif selection.takes_all:
        _put_points(x, selection, value, "update")
    else:
        part = torch.clone(selection.read(x))
        _put_points(part, selection, value, "update")
        selection.write(x, part)
    return None


def _both_ways(names: str) -> Callable[[Callable[..., Any]], None]:
    """Rewrite an operator and its in-place form. `compose` first gets `put` or `put_`."""

    def register(compose: Callable[..., Any]) -> None:
        for func, spelt in ((put, names), (put_, f"{names}_")):

            def composed(*args: Any, _put: Any = func, **kwargs: Any) -> Any:
                return NotImplemented if "out" in kwargs else compose(_put, *args, **kwargs)

            rewrite(*spellings(spelt))(composed)

    return register


@_both_ways("index_put")
def _index_put(
    func: Any, input: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Any:
    selection = _selection(input, tuple(indices), values)
    if selection is None or not selection.tensors or not selection.takes_all:
        return NotImplemented
    target = input if func is put_ else torch.clone(input)
    _put_points(target, selection, values, "add" if accumulate else "update")
    return target


def _scatter_elements(func: Any, x: Tensor, dim: int, index: Tensor, src: Any, op: str) -> Any:
    if not -x.ndim <= dim < x.ndim or index.ndim != x.ndim:
        return NotImplemented
    if not isinstance(src, Tensor):
        src = _fitted(src, x, 0).expand(index.shape)
    elif src.dtype != x.dtype:
        return NotImplemented
    elif src.shape != index.shape:
        src = src[tuple(map(slice, index.shape))]
    address = Address((dim % x.ndim,), elements=True, wraps=False)
    return dispatch(func, (x, index, src, address, op), name="scatter")


@_both_ways("scatter")
def _scatter(
    func: Any, input: Tensor, dim: int, index: Tensor, src: Any = None, **kwargs: Any
) -> Any:
    op = {None: "update", "add": "add", "multiply": "mul"}[kwargs.get("reduce")]
    return _scatter_elements(func, input, dim, index, kwargs.get("value", src), op)


@_both_ways("scatter_add")
def _scatter_add(func: Any, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    return _scatter_elements(func, input, dim, index, src, "add")


@_both_ways("scatter_reduce")
def _scatter_reduce(
    func: Any, input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **kwargs: Any
) -> Any:
    op = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.get(reduce)
    if op is None or not kwargs.get("include_self", True):
        return NotImplemented
    return _scatter_elements(func, input, dim, index, src, op)


def _scatter_slabs(func: Any, x: Tensor, dim: int, index: Tensor, source: Any, op: str) -> Any:
    if not -x.ndim <= dim < x.ndim or index.ndim != 1 or source.dtype != x.dtype:
        return NotImplemented
    address = Address((dim % x.ndim,), wraps=False)
    return dispatch(func, (x, index, source, address, op), name=f"index_{op}")


@_both_ways("index_add")
def _index_add(
    func: Any, input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1
) -> Any:
    return _scatter_slabs(func, input, dim, index, source if alpha == 1 else source * alpha, "add")


@_both_ways("index_copy")
def _index_copy(func: Any, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return _scatter_slabs(func, input, dim, index, source, "update")


@_both_ways("index_fill")
def _index_fill(func: Any, input: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    chosen = torch.zeros(input.shape[dim], dtype=torch.bool, device=index.device)
    mask = dispatch(put, (chosen, index, chosen.new_ones(index.shape), Address(), "update"))
    mask = mask.view(-1, *[1] * (input.ndim - dim % input.ndim - 1))
    return dispatch(
        Tensor.masked_fill_ if func is put_ else torch.masked_fill, (input, mask, value)
    )


@rewrite(*spellings("gather"))
def _gather(input: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Any:
    if any(value is not None and value is not False for value in kwargs.values()):
        return NotImplemented
    if not -input.ndim <= dim < input.ndim or index.ndim != input.ndim:
        return NotImplemented
    address = Address((dim % input.ndim,), elements=True, wraps=False)
    return dispatch(pick, (input, index, address), name="gather")


@rewrite(*spellings("take_along_dim"))
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, **kwargs: Any) -> Any:
    if kwargs or dim is None or not -input.ndim <= dim < input.ndim or indices.ndim != input.ndim:
        return NotImplemented
    dim %= input.ndim
    sizes = [b if a == 1 else a for a, b in zip(input.shape, indices.shape)]
    wide = [t.expand(*sizes[:dim], -1, *sizes[dim + 1 :]) for t in (input, indices)]
    return dispatch(pick, (*wide, Address((dim,), elements=True)), name="take_along_dim")


@rewrite(*spellings("masked_select"))
def _masked_select(input: Tensor, mask: Tensor, **kwargs: Any) -> Any:
    if kwargs or mask.dtype != torch.bool or not (input.ndim or mask.ndim):
        return NotImplemented
    return _getitem(*torch.broadcast_tensors(input, mask))
