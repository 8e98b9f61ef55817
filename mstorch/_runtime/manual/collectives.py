"""AllReduce and its kin. Each gradient is the exact adjoint."""

from collections.abc import Callable
from functools import partial, wraps
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import ParallelError, ShapeError, no_dispatch, user_line
from ..comm import Group, check_messages
from ..dispatch import resolved
from ..redistribute import Peers, SparseGrad, gather_rows, linear, takes_rows, unchanged
from ..state import Rank, current, require_world
from ..tensor import bare, consistency, home, is_sharded, tag

WORLD_NAMES = ("hccl_world_group", "nccl_world_group", "mccl_world_group")


class ManualCollective(NamedTuple):
    """An event: the program calls a collective itself."""

    name: str


def group_named(rank: Rank, name: str, world: int | None = None) -> Group:
    if name in WORLD_NAMES:
        return tuple(range(world or rank.world))
    if name not in rank.mesh.groups:
        raise ParallelError(
            f"At {user_line()}, rank {rank.index} knows no group {name!r}. Call create_group first."
        )
    return rank.mesh.groups[name]


def own_group(rank: Rank, what: str, name: str) -> Group:
    if rank.index not in (group := group_named(rank, name)):
        raise ParallelError(f"{what} at {user_line()}: rank {rank.index} is not in {name!r}.")
    return group


def enter(rank: Rank, what: str, name: str, sharded: bool) -> Peers:
    """The members of a group, if this rank may call a collective in it now."""
    rank.notify(ManualCollective(what))
    require_world(rank)
    group = own_group(rank, what, name)
    if sharded or (rank.step and rank.step.config.global_view):
        advice = "Use a strategy, or hybrid_parallel mode."
        if what == "all_reduce":
            advice = (
                "A sum or norm of it is already over all ranks: remove this call, and any division "
                "by the number of copies before it. Otherwise use hybrid_parallel mode."
            )
        raise ParallelError(
            f"{what} at {user_line()} acts on each rank's own tensor, but in {rank.config.mode} "
            f"mode a tensor is one global value. {advice}"
        )
    return Peers(rank, group, "is called by the program")


def _manual(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps `operation(peers, x, ...)` as a function of (x, group's name, compare, ...)."""

    @wraps(operation)
    def run(x: Tensor, name: str, compare: bool, *options: object) -> Tensor:
        rank, what = current(), operation.__name__
        peers = enter(rank, what, name, is_sharded(x))
        with no_dispatch():
            x = resolved(rank, x)
            if compare and peers.size > 1:
                step = f"runs {what}{options or ''} on {x.dtype} {tuple(x.shape)}"
                consistency.same_step(rank, step, peers.group)
            return tag(operation(peers, x.to(home(rank, x)), *options), None)

    return run


class _SumOfGradients:
    """The adjoint of a collective that sums: for a sparse gradient, that is gathering its rows."""

    def __init__(self, peers: Peers, x: Tensor, slope: Tensor | bool = True) -> None:
        self.peers, self.slope, self.takes_rows = peers, slope, takes_rows(x)

    def __call__(self, grad: Tensor) -> Tensor:
        slope = self.slope
        if not grad.is_sparse:
            total = self.peers.all_reduce(grad)
            return total.zero_() if slope is False else total if slope is True else total * slope
        ids, values, *_ = gather_rows(self.peers, SparseGrad.of(grad))
        if isinstance(slope, Tensor):
            values = values * slope[ids]
        kept = 0 if slope is False else len(ids)
        return SparseGrad(ids[:kept], values[:kept]).sparse(grad.shape)


def _extreme(peers: Peers, x: Tensor, op: str) -> Tensor:
    """The ranks whose element is the `max` or `min` get the gradient."""
    value = peers.all_reduce(x, op)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return value
    chosen, values = torch.detach(x) == value, [value]

    def there(t: Tensor) -> Tensor:  # Later calls are for gradients of gradients.
        return values.pop() if values else peers.all_reduce(t * chosen)

    return linear(x, there, _SumOfGradients(peers, x, chosen))


def _gather(peers: Peers, x: Tensor) -> Tensor:
    return linear(x, peers.all_gather, peers.reduce_scatter)


class _NoSuchDimension(ShapeError, IndexError):
    pass


def _check_split(what: str, x: Tensor, dim: int, count: int) -> None:
    present = -x.ndim <= dim < x.ndim
    if not present or x.shape[dim] % count:
        raise (ShapeError if present else _NoSuchDimension)(
            f"{what} at {user_line()} cannot split dimension {dim} of shape {tuple(x.shape)} "
            f"into {count} equal parts."
        )


def _all_reduce(peers: Peers, x: Tensor, op: str) -> Tensor:
    if op in ("max", "min"):
        return _extreme(peers, x, op)
    if op == "prod" and x.requires_grad and torch.is_grad_enabled():
        # Dividing the product by x, as MindSpore does, gives no gradient where x is 0.
        return _gather(peers, bare(x)[None]).prod(0)
    return linear(x, partial(peers.all_reduce, op=op), _SumOfGradients(peers, x))


@_manual
def all_reduce(peers: Peers, x: Tensor, op: str) -> Tensor:
    return _all_reduce(peers, x, op)


@_manual
def all_gather(peers: Peers, x: Tensor, mean: bool) -> Tensor:
    _check_split("AllGather", x, 0, 1)
    if mean:  # Only the gradient is divided.
        x = linear(x, unchanged, lambda grad: grad / peers.size)
    return _gather(peers, x)


@_manual
def reduce_scatter(peers: Peers, x: Tensor, op: str) -> Tensor:
    _check_split("ReduceScatter", x, 0, peers.size)
    if op != "sum" and x.requires_grad and torch.is_grad_enabled():
        return _all_reduce(peers, x, op).tensor_split(peers.size)[peers.index].clone()
    return linear(x, partial(peers.reduce_scatter, op=op), peers.all_gather)


@_manual
def broadcast(peers: Peers, x: Tensor, root: int) -> Tensor:
    if not 0 <= root < peers.size:
        raise ParallelError(
            f"Broadcast at {user_line()} has root {root} in a group of {peers.size}."
        )

    def there(value: Tensor) -> Tensor:
        group, transport = peers.group, peers.rank.transport
        return transport.broadcast(torch.detach(value), group[root], group, peers.cause)

    return linear(x, there, _SumOfGradients(peers, x, root == peers.index))


@_manual
def all_to_all(peers: Peers, x: Tensor, count: int, split: int, join: int) -> Tensor:
    if count != peers.size:
        raise ParallelError(
            f"AlltoAll at {user_line()} has split_count {count} in a group of {peers.size}."
        )
    _check_split("AlltoAll", x, split, count)
    _check_split("AlltoAll", x, join, 1)
    length = x.shape[split] // count
    arriving = length if split % x.ndim == join % x.ndim else x.shape[join]
    return peers.all_to_all(x, [length] * count, [arriving] * count, split, join)


@_manual
def exchange_rows(peers: Peers, x: Tensor, sends: list[int], receives: list[int]) -> Tensor:
    """Member i gets the next `sends[i]` rows. The members first compare what they expect."""
    _check_split("all_to_all", x, 0, 1)
    own = x.dtype, tuple(x.shape[1:]), len(x), sends, receives
    members = [own] if peers.rank.is_dry_run else peers.all_gather_object(own)
    for peer, (*_, rows, sent, awaited) in zip(peers.group, members):
        sizes = [*sent, *awaited]
        if not len(sent) == len(awaited) == peers.size or min(sizes) < 0 or sum(sent) != rows:
            raise ShapeError(
                f"all_to_all at {user_line()}: in a group of {peers.size}, rank {peer} cannot send "
                f"its {rows} rows as {sent} and receive {awaited}."
            )
    if len(members) == peers.size:
        described = [
            [[f"{dtype} {(n, *row)}" for n in side] for side in sides]
            for dtype, row, _, *sides in members
        ]
        check_messages("all_to_all", peers.group, described)
    return peers.all_to_all(x, sends, receives)
