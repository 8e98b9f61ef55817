"""Slices and splits. Along a sharded dimension, each rank takes the part that it already holds."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    RuleCall,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
    spellings,
)
from ..._runtime.tensor import global_shape
from ..._sharding.arrange import Arrangement
from ..._sharding.layout import Cut, Layout
from ..._sharding.signature import Dim, Dims, Mismatch, Signature, position
from ..arguments import declare_each, operands_in
from .shapes import sketch

# For each dimension a position, an ascending range of them, or `...` for all. None adds one.
Items = tuple[Any, ...]


@dataclass(frozen=True)
class _Before:
    """A `Dim`'s edges: how many of the chosen positions come before a given one."""

    chosen: range

    def __getitem__(self, at: int) -> int:
        return bisect_left(self.chosen, at)


def _part(factor: str, chosen: range) -> Dim:
    edges: Any = _Before(chosen)
    return Dim(factor, len(chosen), edges=edges)


def _dims(shape: Sequence[int]) -> Dims:
    return tuple(Dim(f"d{i}", size) for i, size in enumerate(shape))


def _sizes(dims: Dims) -> dict[str, int]:
    return {dim.factor: dim.size for dim in dims if dim.factor}


@lru_cache(maxsize=4096)
def _as_index(items: Items) -> tuple[Any, ...]:
    def plain(item: Any) -> Any:
        if type(item) is range:
            return slice(item.start, item.stop, item.step)
        return slice(None) if item is ... else item

    return tuple(map(plain, items))


def subscript(x: Tensor, items: Items) -> Tensor:
    return x[_as_index(items)]


def assign_(x: Tensor, items: Items, value: Any) -> Tensor:
    x[_as_index(items)] = value
    return x


def _subscript_signature(x: Operand, items: Items) -> Signature:
    dims, taken, custom = _dims(x.shape), [], set()
    remaining = iter(dims)
    for item in items:
        dim = Dim(None, 1) if item is None else next(remaining)
        if item is None or item is ...:
            taken.append(dim)
        elif dim.factor:
            custom.add(dim.factor)
            taken += [_part(dim.factor, item)] if type(item) is range else []
    return Signature((dims,), (tuple(taken),), _sizes(dims), frozenset(custom))


def _assign_signature(x: Operand, items: Items, value: Any) -> Signature:
    read = _subscript_signature(x, items)
    if not isinstance(value, Operand):
        return replace(read, outputs=read.inputs)
    places = read.outputs[0]
    pairs = list(zip(value.shape, places[max(len(places) - value.ndim, 0) :]))
    if len(pairs) < value.ndim or any(size not in (1, dim.size) for size, dim in pairs):
        raise Mismatch(f"The value does not broadcast to {tuple(dim.size for dim in places)}.")
    dims = tuple(dim if size == dim.size else Dim(None, 1) for size, dim in pairs)
    return replace(read, inputs=(*read.inputs, dims), outputs=read.inputs)


def _own_part(ctx: LocalContext, x: Tensor, items: Items) -> tuple[Tensor, list[int]]:
    """A view of what this rank has of the selection, and the dimensions that ints select from.

    Those stay, with length 1 on the rank that has the position and 0 on the others.
    """
    spans, dropped = iter(ctx.box()), []
    own: list[Any] = []
    for item in items:
        span = slice(0, 0) if item is None else next(spans)
        if type(item) is int:
            dropped.append(len(own))
            item = range(item, item + 1)
        if type(item) is range:
            mine = item[bisect_left(item, span.start) : bisect_left(item, span.stop)]
            item = (
                range(mine[0] - span.start, mine[-1] + 1 - span.start, item.step)
                if mine
                else range(0)
            )
        own.append(item)
    return subscript(x, tuple(own)), dropped


def _local_subscript(ctx: LocalContext, x: Tensor, items: Items) -> Tensor:
    part, dropped = _own_part(ctx, x, items)
    if all(part.shape[dim] for dim in dropped):
        return part.squeeze(dropped)
    return part.sum(dropped, dtype=x.dtype)  # Zeros that are still part of the graph.


def _local_assign(ctx: LocalContext, x: Tensor, items: Items, value: Any) -> Tensor:
    part, dropped = _own_part(ctx, x, items)
    part.movedim(dropped, list(range(len(dropped))))[...] = value
    return x


def _balanced(layout: Layout) -> Layout:
    """A part that lies mostly on a few ranks is rebalanced, so that the others are not idle."""

    def balanced(cut: Cut) -> Cut:
        even = Cut.even(cut.bounds[-1], cut.axes)
        longest = max(stop - start for start, stop in pairwise(cut.bounds))
        return even if longest > 1.5 * even.bounds[1] else cut

    return Layout(layout.world, map(balanced, layout.cuts))


def _arrange(request: RuleCall) -> Arrangement:
    signature, layouts = request.signature, request.usual_layouts()
    if signature.custom.isdisjoint(layouts.cuts):
        return layouts
    # One rank has the position that an int selects, and the others add zeros.
    outputs = tuple(
        layout.with_partial(signature.lacking(dims, layouts.cuts))
        for layout, dims in zip(layouts.outputs, signature.outputs)
    )
    finals = tuple(map(_balanced, outputs))  # That also sums them: a view cannot stay pending.
    stay = finals == outputs or request.out_counts is not None
    return replace(layouts, outputs=outputs, finals=None if stay else finals)


_TARGET = Sample("7 b 5", "weights")

declare(
    [subscript],
    Rule(
        _subscript_signature,
        [
            example(subscript, Sample("9 b 7"), (range(1, 9), ..., range(1, 6, 2))),
            example(subscript, Sample("a 5 3"), (None, ..., 3, range(2, 2))),
            example(subscript, Sample("6 b 4"), (5, ..., 0)),
        ],
        _local_subscript,
        arrange=_arrange,
        write_back=lambda value, _, x, items: dispatch(assign_, (x, items, value), name="setitem"),
        view=True,
    ),
)
declare(
    [assign_],
    Rule(
        _assign_signature,
        [
            example(assign_, _TARGET, (range(1, 7, 2), ..., 3), Sample("3 b", "weights")),
            example(assign_, _TARGET, (2, ..., None, range(1, 4)), Sample("1 3", "weights")),
        ],
        _local_assign,
        ignores_floats=True,
    ),
)


def along(ndim: int, dim: int, item: Any) -> Items:
    """The items that select along one dimension."""
    return tuple(item if d == dim % ndim else ... for d in range(ndim))


def write_along(value: Tensor, x: Tensor, dim: int, item: int | range) -> None:
    dispatch(assign_, (x, along(x.ndim, dim, item), value), name="setitem")


def write_piece(value: Tensor, x: Tensor, dim: int, start: int) -> None:
    """Assign to one of the pieces into which `x` was split."""
    write_along(value, x, dim, range(start, start + global_shape(value)[dim]))


def _split_dim(input: Tensor | Operand, args: Any, kwargs: Any) -> int:
    dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
    return position(dim, input.ndim)


@rewrite(*spellings("narrow"))
def _narrow(input: Tensor, dim: int, start: Any, length: int) -> Any:
    size, start = input.shape[dim], int(start)
    start += size if start < 0 else 0
    if not 0 <= start <= start + length <= size:
        return NotImplemented
    item = ... if length == size else range(start, start + length)
    return dispatch(subscript, (input, along(input.ndim, dim, item)), name="narrow")


@rewrite(*spellings("select"))
def _select(input: Tensor, dim: int, index: int) -> Any:
    size = input.shape[dim]
    if not -size <= index < size:
        return NotImplemented
    return dispatch(subscript, (input, along(input.ndim, dim, int(index) % size)), name="select")


def _split_rule(func: Any, *examples: Any) -> Rule:
    def signature(input: Operand, *args: Any, **kwargs: Any) -> Signature | None:
        if operands_in((*args, *kwargs.values())):
            return None
        pieces, dims = sketch(func, input.shape, args, kwargs), _dims(input.shape)
        at = _split_dim(input, args, kwargs)
        edges = [0, *accumulate(piece.shape[at] for piece in pieces)]
        if edges[-1] != input.shape[at]:  # The pieces overlap.
            return None
        outputs = tuple(
            (*dims[:at], _part(f"d{at}", range(start, stop)), *dims[at + 1 :])
            for start, stop in pairwise(edges)
        )
        return Signature((dims,), outputs, _sizes(dims), frozenset([f"d{at}"]))

    def write_back(value: Tensor, index: int, input: Tensor, *args: Any, **kwargs: Any) -> None:
        at = _split_dim(input, args, kwargs)
        pieces = sketch(func, global_shape(input), args, kwargs)
        start = int(pieces[index].storage_offset()) // pieces[index].stride(at)
        write_piece(value, input, at, start)

    local = partial(_local_split, func)
    return Rule(signature, examples, local, arrange=_arrange, view=True, write_back=write_back)


def _local_split(func: Any, ctx: LocalContext, input: Tensor, *_: Any, **__: Any) -> Any:
    (factor,) = ctx.signature.custom
    at = list(ctx.signature.sizes).index(factor)
    sizes = [ctx.output_shape(i)[at] for i in range(len(ctx.layouts.outputs))]
    if func.__name__ == "tensor_split":  # Autograd allows writes to its pieces, and not to split's.
        return torch.tensor_split(input, list(accumulate(sizes[:-1])), at)
    return torch.split(input, sizes, at)


declare_each("split", _split_rule, (Sample("a 7"), [4, 0, 3], 1))
declare_each("split_with_sizes", _split_rule, (Sample("5"), [2, 3]))
declare_each("chunk", _split_rule, (Sample("a b"), 3, 0))
declare_each("tensor_split", _split_rule, (Sample("a b"), 2, -1))


def _unbind_signature(input: Operand, dim: int = 0) -> Signature:
    at, dims = position(dim, input.ndim), _dims(input.shape)
    rest = (*dims[:at], *dims[at + 1 :])
    replicated = (*dims[:at], Dim(None, input.shape[at]), *dims[at + 1 :])
    return Signature((replicated,), (rest,) * input.shape[at], _sizes(rest))


declare(
    spellings("unbind"),
    Rule(
        _unbind_signature,
        [example(torch.unbind, Sample("a b c"), 1)],
        view=True,
        write_back=lambda value, index, input, dim=0: write_along(value, input, dim, index),
        shards_inputs_only=True,
    ),
)
