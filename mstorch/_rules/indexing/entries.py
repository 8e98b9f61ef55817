"""Reading and writing the entries that a tensor of indices names: the gather and scatter families.

Where an indexed dimension is sharded, each rank serves the entries that lie in its shard.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import constant, user_line
from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    RuleCall,
    Sample,
    declare,
    example,
    require,
)
from ..._runtime.state import in_captured_call
from ..._sharding import arrange
from ..._sharding.arrange import Arrangement
from ..._sharding.layout import Shape
from ..._sharding.signature import Dim, Mismatch, Signature, declaration, names, parse
from ..pointwise.elementwise import Carry

_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


@dataclass(frozen=True)
class Address:
    """How a tensor of indices names entries of a target."""

    axes: tuple[int, ...] = (0,)  # the target's dimensions that are indexed, ascending
    stacked: bool = False  # the indices' last dimension runs over `axes`
    batch: int = 0  # leading dimensions that the indices and the target share
    elements: bool = False  # they share all but the indexed one, as in torch.gather
    wraps: bool = True  # negative indices count from the end

    @property
    def start(self) -> int:
        """Where the indices' own dimensions come among those of the entries, as in NumPy."""
        return self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    def entry_shape(self, target: Any, index: Any) -> Any:
        """The entries' dimensions, from the sizes or names of the target's and the indices'."""
        if self.elements:
            return tuple(index)
        rest = [item for dim, item in enumerate(target) if dim not in self.axes]
        own = index[self.batch : len(index) - self.stacked]
        return (*rest[: self.start], *own, *rest[self.start :])


def _factors(x: Shape, index: Shape, address: Address) -> tuple[list[str], list[str], Any, str]:
    """The factors of the target, the indices and the entries, and those that stay replicated."""
    if not address.axes or address.axes[-1] >= len(x):
        raise Mismatch(f"The indices cannot address dimensions {address.axes} among {len(x)}.")
    target, own = names(len(x), "t"), names(len(index), "i")
    shared, replicated = list(range(address.batch)), own[-1:] if address.stacked else []
    if address.elements:
        others = [dim for dim in range(len(x)) if dim not in address.axes]
        if len(index) != len(x) or any(index[dim] > x[dim] for dim in others):
            raise Mismatch("The indices need as many dimensions as the input, and none longer.")
        shared = [dim for dim in others if index[dim] == x[dim]]
        replicated = [
            name for dim in others if dim not in shared for name in (target[dim], own[dim])
        ]
    for dim in shared:
        own[dim] = target[dim]
    return target, own, address.entry_shape(target, own), " ".join(replicated)


def _pick_signature(x: Any, index: Any, address: Address) -> Signature:
    target, own, entries, replicated = _factors(x.shape, index.shape, address)
    return parse(declaration([target, own], [entries]), [x.shape, index.shape], replicated)


def _put_signature(x: Any, index: Any, values: Any, address: Address, op: str) -> Signature:
    target, own, entries, replicated = _factors(x.shape, index.shape, address)
    shapes = [x.shape, index.shape, values.shape]
    return parse(declaration([target, own, entries], [target]), shapes, replicated)


def _columns(index: Tensor, address: Address) -> list[Tensor]:
    if index.is_floating_point() or index.dtype == torch.bool:
        raise TypeError(f"The indices at {user_line()} must be integers, not {index.dtype}.")
    return list(index.long().unbind(-1)) if address.stacked else [index.long()]


def _check(ctx: LocalContext | None, x: Tensor, index: Tensor, address: Address) -> None:
    _check_range(ctx, 1, ctx.held[0].shape if ctx else tuple(x.shape), index, address)


def _check_range(
    ctx: LocalContext | None, input: int, shape: Shape, index: Tensor, address: Address
) -> None:
    sizes: Any = [shape[axis] for axis in address.axes]
    ids = index.long()
    if len(sizes) > 1:
        span = ctx.held[input].box(ctx.rank.index)[-1] if ctx else slice(None)
        limit = constant(sizes[span], ids.device, ids.dtype)
    else:
        limit = sizes[0]
    valid = (ids < limit) & (ids >= (-limit if address.wraps else 0))
    problem = f"lies outside a tensor of shape {shape}, along dimensions {address.axes}."
    (partial(ctx.require, input) if ctx else partial(require, None))(ids, valid, problem, False)


class _OwnEntries:
    """The entries that lie in a shard: a view of it, and coordinates for its first dimensions.

    Counting them would wait for a GPU, and give a captured step sizes that vary. So with `may_pad`,
    the entries of other shards are kept there, as zeros that address the shard's first element.
    """

    def __init__(
        self, ctx: LocalContext | None, x: Tensor, index: Tensor, address: Address, may_pad: bool
    ) -> None:
        shape = ctx.held[0].shape if ctx else x.shape
        self.address, self.columns, inside = address, [], None
        for axis, column in zip(address.axes, _columns(index, address)):
            if address.wraps:
                column = torch.where(column < 0, column + shape[axis], column)
            if ctx and ctx.layouts.inputs[0].cuts[axis].axes:
                column = column - ctx.box()[axis].start
                here = (column >= 0) & (column < x.shape[axis])
                inside = here if inside is None else inside & here
            self.columns.append(column)
        self.grid = self.columns[0].shape
        self.kept = self.outside = None
        if inside is not None and may_pad and (x.is_cuda or in_captured_call()) and x.numel():
            self.columns = [column * inside for column in self.columns]
            self.outside = ~inside.reshape(-1)
        elif inside is not None:
            self.kept = _positions(inside.reshape(-1), x)
        paired = range(x.ndim if address.elements else address.batch)
        self.paired = [dim for dim in paired if dim not in address.axes]
        leading = [*self.paired, *address.axes]
        self.view = x.movedim(leading, list(range(len(leading))))

    def coordinates(self) -> tuple[Tensor, ...]:
        def counting(dim: int) -> Tensor:
            steps = torch.arange(self.grid[dim], device=self.view.device)
            return steps.view(-1, *[1] * (len(self.grid) - dim - 1)).expand(self.grid)

        every = [*map(counting, self.paired), *self.columns]
        return tuple(self.own(column.reshape(-1)) for column in every)

    def own(self, rows: Tensor) -> Tensor:
        return rows if self.kept is None else rows.index_select(0, self.kept)

    def _between(self) -> tuple[list[int], list[int]]:
        """Where the dimensions before the indexed ones are in the entries, and in their rows."""
        batch = self.address.batch
        count = 0 if self.address.elements else self.address.start - batch
        return [batch + i for i in range(count)], [len(self.grid) + i for i in range(count)]

    def rows(self, entries: Tensor) -> Tensor:
        entries = entries.movedim(*self._between())
        rows = entries.reshape(prod(self.grid), *entries.shape[len(self.grid) :])
        return self._zeroed(self.own(rows))

    def _zeroed(self, rows: Tensor) -> Tensor:
        if self.outside is None:
            return rows
        return rows.masked_fill(self.outside.view(-1, *[1] * (rows.ndim - 1)), 0)

    def entries(self, rows: Tensor) -> Tensor:
        rows = self._zeroed(rows)
        if self.kept is not None:
            rows = rows.new_zeros(prod(self.grid), *rows.shape[1:]).index_copy(0, self.kept, rows)
        source, destination = self._between()[::-1]
        return rows.view((*self.grid, *rows.shape[1:])).movedim(source, destination).contiguous()


def _positions(inside: Tensor, shard: Tensor) -> Tensor:
    if inside.is_meta or not shard.numel():
        return inside.new_empty(len(inside) if shard.numel() else 0, dtype=torch.int64)
    return inside.nonzero()[:, 0]


def _pick(ctx: LocalContext | None, x: Tensor, index: Tensor, address: Address) -> Tensor:
    places = _OwnEntries(ctx, x, index, address, may_pad=True)
    if address.elements and places.kept is places.outside is None and index.numel():
        return torch.gather(x, address.axes[0], places.columns[0])
    return places.entries(places.view[places.coordinates()])


def _last_wins(flat: Tensor, rows: Tensor) -> Tensor:
    """Rows for one place all get the last one's value, so that no kernel's order matters."""
    ordered, order = flat.sort(stable=True)
    winners = order[torch.searchsorted(ordered, flat, right=True) - 1]
    return Carry.apply(rows.detach()[winners], rows)


def _put_(
    ctx: LocalContext | None, x: Tensor, index: Tensor, values: Tensor, address: Address, op: str
) -> Tensor:
    places = _OwnEntries(ctx, x, index, address, may_pad=op in ("add", "sub"))
    view, at, rows = places.view, places.coordinates(), places.rows(values.to(x.dtype))
    if op in ("add", "sub"):
        view.index_put_(at, rows if op == "add" else -rows, accumulate=True)
        return x
    flat = at[0]
    for size, column in zip(view.shape[1:], at[1:]):
        flat = flat * size + column
    if op == "update":
        view.index_put_(at, _last_wins(flat.contiguous(), rows))
        return x
    old = view.clone().flatten(0, len(at) - 1)
    targets = flat.view(-1, *[1] * (rows.ndim - 1)).expand(rows.shape)
    if op == "div":
        divisors = torch.ones_like(old).scatter_reduce(0, targets, rows, "prod")
        new = torch.div(old, divisors, rounding_mode=None if x.is_floating_point() else "trunc")
    else:
        new = old.scatter_reduce(0, targets, rows, _REDUCTIONS[op])
    view.copy_(new.reshape(view.shape))
    return x


def pick(x: Tensor, index: Tensor, address: Address) -> Tensor:
    _pick_signature(x, index, address)
    _check(None, x, index, address)
    return _pick(None, x, index, address)


def put_(x: Tensor, index: Tensor, values: Tensor, address: Address, op: str) -> Tensor:
    """`op` is update, add, sub, mul, div, max or min. Of repeated updates the last one stays."""
    _put_signature(x, index, values, address, op)
    _check(None, x, index, address)
    return _put_(None, x, index, values, address, op)


def put(x: Tensor, index: Tensor, values: Tensor, address: Address, op: str) -> Tensor:
    return put_(x.clone(), index, values, address, op)


def _rows_signature(x: Any, values: Any, rows: Shape, op: str) -> Signature:
    if not x.ndim or any(not -x.shape[0] <= row < x.shape[0] for row in rows):
        raise Mismatch(f"The first input has no rows {rows}.")
    both = _put_signature(x, Operand((len(rows),)), values, Address(), op)
    return replace(both, inputs=both.inputs[::2])


def _put_rows(ctx: LocalContext | None, x: Tensor, values: Tensor, rows: Shape, op: str) -> Tensor:
    index = constant(rows, x.device, torch.int64)
    return _put_(ctx, x.clone(), index, values, Address(), op)


def put_rows(x: Tensor, values: Tensor, rows: Shape, op: str) -> Tensor:
    """`put` into rows that are constants."""
    _rows_signature(x, values, rows, op)
    return _put_rows(None, x, values, rows, op)


def _sums_signature(index: Any, values: Any, address: Address, shape: Shape) -> Signature:
    """Here the entries may be sharded, which leaves a partial sum."""
    both = _put_signature(Operand(shape), index, values, address, "add")
    target, gone = both.inputs[0], {both.inputs[0][axis].factor for axis in address.axes}
    output = tuple(Dim(None, dim.size) if dim.factor in gone else dim for dim in target)
    return Signature(
        both.inputs[1:], (output,), {f: n for f, n in both.sizes.items() if f not in gone}
    )


def _sums(
    ctx: LocalContext | None, index: Tensor, values: Tensor, address: Address, shape: Shape
) -> Tensor:
    zeros = values.new_zeros(ctx.output_shape() if ctx else shape)
    return _put_(None, zeros, index, values, address, "add")


def scattered_sums(index: Tensor, values: Tensor, address: Address, shape: Shape) -> Tensor:
    """Zeros of this shape, to which the entries are added."""
    _sums_signature(index, values, address, shape)
    _check_range(None, 0, shape, index, address)
    return _sums(None, index, values, address, shape)


def _arrange_put(request: RuleCall, pinned: bool) -> Arrangement:
    """Only the target's factors stay sharded: a shard needs every entry that may fall in it."""
    signature, cuts = request.signature, request.usual_layouts(pinned).cuts
    kept = {dim.factor for dim in signature.inputs[0]}
    return arrange.arrange(signature, {f: c for f, c in cuts.items() if f in kept}, request.world)


def _put_rule(local: Any, pinned: bool, *examples: Any) -> Rule:
    return Rule(
        _put_signature,
        examples,
        local,
        always_local=True,
        check=lambda ctx, x, index, values, address, op: _check(ctx, x, index, address),
        arrange=partial(_arrange_put, pinned=pinned),
    )


_ROWS, _POINTS, _ELEMENTS = Address(), Address((0, 2), True), Address((1,), elements=True)
_PAIRS, _IDS = Sample("n 2", "index 3"), Sample("n", "index r")

declare(
    [pick],
    Rule(
        _pick_signature,
        [
            example(pick, Sample("3 w 4"), _PAIRS, _POINTS),
            example(pick, Sample("b r 3"), Sample("b n 2", "index r"), _ELEMENTS),
            example(pick, Sample("b a r"), Sample("b n", "index r"), Address((2,), batch=1)),
        ],
        _pick,
        always_local=True,
        check=_check,
    ),
)
declare(
    [put],
    _put_rule(
        lambda ctx, x, *args: _put_(ctx, x.clone(), *args),
        False,
        example(put, Sample("3 w 4"), _PAIRS, Sample("n w"), _POINTS, "update"),
        example(put, Sample("b r"), Sample("b n", "index r"), Sample("b n"), _ELEMENTS, "max"),
        example(put, Sample("r w"), _IDS, Sample("n w", "positive"), _ROWS, "div"),
    ),
)
declare(
    [put_],
    _put_rule(
        _put_,
        True,
        example(
            put_, Sample("a r", "weights"), _IDS, Sample("a n", "weights"), Address((1,)), "add"
        ),
    ),
)
declare(
    [put_rows],
    Rule(
        _rows_signature,
        [example(put_rows, Sample("5 w"), Sample("3 w"), (4, 0, 4), "sub")],
        _put_rows,
        always_local=True,
        arrange=partial(_arrange_put, pinned=False),
    ),
)
declare(
    [scattered_sums],
    Rule(
        _sums_signature,
        [example(scattered_sums, _PAIRS, Sample("n 5"), _POINTS, (3, 5, 4))],
        _sums,
        always_local=True,
        check=lambda ctx, index, _, address, shape: _check_range(ctx, 0, shape, index, address),
    ),
)
