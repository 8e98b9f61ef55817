"""The collectives that a per-rank program calls by hand. Each gradient is the exact adjoint."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from . import agreement
from .errors import ParallelError, ShapeError, user_line
from .linear import Map, gather_blocks, linear, unchanged
from .pending import finished
from .process import require_world
from .rank import Rank, current
from .rows import Rows, gather_rows
from .shard import bare, home, is_cut, tag
from .torch_private import no_dispatch
from .transport import Group

WORLD_NAMES = ("hccl_world_group", "nccl_world_group", "mccl_world_group")


def group_named(rank: Rank, name: str, world: int | None = None) -> Group:
    if name in WORLD_NAMES:
        return tuple(range(world or rank.world))
    if name not in rank.groups:
        raise ParallelError(
            f"At {user_line()}, rank {rank.index} knows no group {name!r}. Call create_group first."
        )
    return rank.groups[name]


def enter(rank: Rank, what: str, name: str, cut: bool) -> Group:
    """The members of a group, if this rank may call a collective in it now."""
    if rank.observer:
        rank.observer.by_hand(what)
    require_world(rank)
    group = group_named(rank, name)
    if cut or (rank.call and rank.call.spread):
        raise ParallelError(
            f"{what} at {user_line()} acts on each rank's own tensor, but in {rank.mode} mode a "
            "tensor is one whole value. Use a strategy, or hybrid_parallel mode."
        )
    if rank.index not in group:
        raise ParallelError(f"{what} at {user_line()}: rank {rank.index} is not in {name!r}.")
    return group


def by_hand(operation: Callable[..., Tensor]) -> Callable[..., Any]:
    """Wraps `operation(rank, group, x, ...)` as a function of (x, group's name, compare, ...)."""

    @wraps(operation)
    def run(x: Any, name: str, compare: bool, *options: Any) -> Any:
        rank, what = current(), operation.__name__
        group = enter(rank, what, name, is_cut(x))
        with no_dispatch():
            x = finished(rank, x)
            if compare and len(group) > 1:
                step = f"runs {what}{options or ''} on {x.dtype} {tuple(x.shape)}"
                agreement.same_step(rank, step, group)
            if x.device != home(rank, x):
                x = x.to(rank.device)
            return tag(operation(rank, group, x, *options), None)

    return run


def takes_rows(table: Tensor) -> bool:
    """Whether a sparse gradient of `table` can be passed on as it is."""
    return table.grad_fn is None or getattr(table.grad_fn, "takes_rows", False)


def _sparse_aware(
    rank: Rank, group: Group, x: Tensor, there: Map, back: Map, kept: bool = True
) -> Tensor:
    """A collective whose adjoint sums: for a sparse gradient, that is gathering its rows."""

    def back_any(grad: Tensor) -> Tensor:
        if not grad.is_sparse:
            return back(grad)
        rows = gather_rows(rank, Rows.of(grad), group)
        return (rows if kept else Rows(rows.ids[:0], rows.values[:0])).sparse(grad.shape)

    result = linear(rank, x, there, back_any)
    if result.grad_fn is not None:
        result.grad_fn.takes_rows = takes_rows(x)  # type: ignore[attr-defined]
    return result


def _reducer(rank: Rank, group: Group, op: str = "sum") -> Map:
    return lambda x: rank.transport.all_reduce(torch.detach(x), group, op)()


class _Weighted(torch.autograd.Function):
    """`value`, whose derivative by `x` is `slope`, for each rank's share of the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, slope: Tensor, add: Map) -> Tensor:
        ctx.slope, ctx.add = slope, add
        return value.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        with no_dispatch():
            return ctx.add(grad, ctx.slope), None, None, None


def _extreme(rank: Rank, group: Group, x: Tensor, op: str) -> Tensor:
    value = _reducer(rank, group, op)(x)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return value
    sparse_ok = takes_rows(x)

    def add(grad: Tensor, chosen: Tensor) -> Tensor:
        if not grad.is_sparse:
            return _reducer(rank, group)(grad) * chosen
        rows = gather_rows(rank, Rows.of(grad), group)
        return Rows(rows.ids, rows.values * chosen[rows.ids]).sparse(grad.shape)

    result = _Weighted.apply(x, value, torch.detach(x) == value, add)
    result.grad_fn.takes_rows = sparse_ok
    return result


def _gatherer(rank: Rank, group: Group) -> Map:
    return lambda x: gather_blocks(rank, torch.detach(x), 0, [x.shape[0]] * len(group), group)


def _gather(rank: Rank, group: Group, x: Tensor) -> Tensor:
    return linear(rank, x, _gatherer(rank, group), _scatterer(rank, group, "sum"))


def _scatterer(rank: Rank, group: Group, op: str) -> Map:
    return lambda x: rank.transport.reduce_scatter(x.detach().tensor_split(len(group)), group, op)


class _NoSuchDimension(ShapeError, IndexError):
    pass


def _check_split(what: str, x: Tensor, dim: int, count: int) -> None:
    present = -x.ndim <= dim < x.ndim
    if not present or x.shape[dim] % count:
        raise (ShapeError if present else _NoSuchDimension)(
            f"{what} at {user_line()} cannot split dimension {dim} of shape {tuple(x.shape)} "
            f"into {count} equal parts."
        )


def _all_reduce(rank: Rank, group: Group, x: Tensor, op: str) -> Tensor:
    if op in ("max", "min"):
        return _extreme(rank, group, x, op)
    if op == "prod" and x.requires_grad and torch.is_grad_enabled():
        # Dividing the product by x, as MindSpore does, gives no gradient where x is 0.
        return _gather(rank, group, bare(x)[None]).prod(0)
    return _sparse_aware(rank, group, x, _reducer(rank, group, op), _reducer(rank, group))


@by_hand
def all_reduce(rank: Rank, group: Group, x: Tensor, op: str) -> Tensor:
    return _all_reduce(rank, group, x, op)


@by_hand
def all_gather(rank: Rank, group: Group, x: Tensor, mean: bool) -> Tensor:
    _check_split("AllGather", x, 0, 1)
    if mean:  # Only the gradient is divided.
        x = linear(rank, x, unchanged, lambda grad: grad / len(group))
    return _gather(rank, group, x)


@by_hand
def reduce_scatter(rank: Rank, group: Group, x: Tensor, op: str) -> Tensor:
    _check_split("ReduceScatter", x, 0, len(group))
    if op != "sum" and x.requires_grad and torch.is_grad_enabled():
        total = _all_reduce(rank, group, x, op)
        return total.tensor_split(len(group))[group.index(rank.index)].clone()
    return linear(rank, x, _scatterer(rank, group, op), _gatherer(rank, group))


@by_hand
def broadcast(rank: Rank, group: Group, x: Tensor, root: int) -> Tensor:
    if not 0 <= root < len(group):
        raise ParallelError(
            f"Broadcast at {user_line()} has root {root} in a group of {len(group)}."
        )
    is_root = group[root] == rank.index

    def there(value: Tensor) -> Tensor:
        return rank.transport.broadcast(torch.detach(value), group[root], group)

    def back(grad: Tensor) -> Tensor:
        total = _reducer(rank, group)(grad)
        return total if is_root else total.zero_()

    return _sparse_aware(rank, group, x, there, back, kept=is_root)


@by_hand
def all_to_all(rank: Rank, group: Group, x: Tensor, count: int, split: int, join: int) -> Tensor:
    if count != len(group):
        raise ParallelError(
            f"AlltoAll at {user_line()} has split_count {count} in a group of {len(group)}."
        )
    _check_split("AlltoAll", x, split, count)
    _check_split("AlltoAll", x, join, 1)

    def swap(value: Tensor, split: int, join: int) -> Tensor:
        pieces = torch.detach(value).tensor_split(count, split)
        shape = list(pieces[0].shape)
        shape[join] *= count
        result = value.new_empty(shape)
        rank.transport.exchange("all_to_all", pieces, result.tensor_split(count, join), group)()
        return result

    return linear(rank, x, lambda t: swap(t, split, join), lambda t: swap(t, join, split))
