"""torch's gathers and scatters, spelt as reads and writes of entries."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.dispatch import dispatch, rewrite, spellings
from .entries import Address, pick, put, put_
from .subscripts import fitted, put_points, selection_of

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _both_ways(names: str) -> Callable[[Callable[..., Any]], None]:
    """Rewrite an operator and its in-place form. `compose` first gets `put` or `put_`."""

    def register(compose: Callable[..., Any]) -> None:
        for func, spelt in ((put, names), (put_, f"{names}_")):
            rewrite(*spellings(spelt))(partial(compose, func))

    return register


@_both_ways("index_put")
def _index_put(
    func: Any, input: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Any:
    selection = selection_of(input, tuple(indices), values)
    if selection is None or not selection.tensors or not selection.takes_all:
        return NotImplemented
    target = input if func is put_ else torch.clone(input)
    put_points(target, selection, values, "add" if accumulate else "update")
    return target


def _scatter_elements(func: Any, x: Tensor, dim: int, index: Tensor, src: Any, op: str) -> Any:
    if not -x.ndim <= dim < x.ndim or index.ndim != x.ndim:
        return NotImplemented
    if not isinstance(src, Tensor):
        src = fitted(src, x, 0).expand(index.shape)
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


def _reduce_into(
    scatter: Callable[..., Any],
    func: Any,
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool,
) -> Any:
    op = _REDUCTIONS.get(reduce)
    if op is None or (include_self and reduce != "mean"):
        return scatter(func, input, dim, index, source, op) if op else NotImplemented
    zeros, ones = (torch.full_like(t, n, dtype=torch.int64) for t, n in ((input, 0), (source, 1)))
    counts = scatter(put, zeros, dim, index, ones, "add")
    if counts is NotImplemented or source.dtype != input.dtype or not input.is_floating_point():
        return NotImplemented
    empty = {"add": 0, "mul": 1, "max": -torch.inf, "min": torch.inf}[op]
    start = input if include_self else torch.where(counts > 0, empty, input)
    out = scatter(put, start, dim, index, source, op)
    out = out / torch.clamp_min(counts + int(include_self), 1) if reduce == "mean" else out
    return dispatch(Tensor.copy_, (input, out)) if func is put_ else out


@_both_ways("scatter_reduce")
def _scatter_reduce(
    func: Any, input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **kwargs: bool
) -> Any:
    with_self = kwargs.get("include_self", True)
    return _reduce_into(_scatter_elements, func, input, dim, index, src, reduce, with_self)


@_both_ways("index_reduce")
def _index_reduce(
    func: Any, input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **kwargs: bool
) -> Any:
    if reduce == "sum":  # torch has no such form.
        return NotImplemented
    with_self = kwargs.get("include_self", True)
    return _reduce_into(_scatter_slabs, func, input, dim, index, source, reduce, with_self)


@_both_ways("index_copy")
def _index_copy(func: Any, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return _scatter_slabs(func, input, dim, index, source, "update")


@_both_ways("index_fill")
def _index_fill(func: Any, input: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    if not -input.ndim <= dim < input.ndim or index.ndim > 1:
        return NotImplemented
    chosen = torch.zeros(input.shape[dim], dtype=torch.bool, device=index.device)
    mask = dispatch(put, (chosen, index, chosen.new_ones(index.shape), Address(), "update"))
    mask = mask.view(-1, *[1] * (input.ndim - dim % input.ndim - 1))
    return dispatch(
        Tensor.masked_fill_ if func is put_ else torch.masked_fill, (input, mask, value)
    )


@rewrite(*spellings("gather"))
def _gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if sparse_grad or not -input.ndim <= dim < input.ndim or index.ndim != input.ndim:
        return NotImplemented
    address = Address((dim % input.ndim,), elements=True, wraps=False)
    return dispatch(pick, (input, index, address), name="gather")


@rewrite(*spellings("take_along_dim"))
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        input, indices, dim = input.reshape(-1), indices.reshape(-1), 0
    if not -input.ndim <= dim < input.ndim or indices.ndim != input.ndim:
        return NotImplemented
    dim %= input.ndim
    sizes = [b if a == 1 else a for a, b in zip(input.shape, indices.shape)]
    wide = [t.expand(*sizes[:dim], -1, *sizes[dim + 1 :]) for t in (input, indices)]
    return dispatch(pick, (*wide, Address((dim,), elements=True)), name="take_along_dim")


@rewrite(*spellings("masked_select"))
def _masked_select(input: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool or not (input.ndim or mask.ndim):
        return NotImplemented
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]
