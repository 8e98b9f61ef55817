"""One autograd node for every linear communication: its backward is its dual."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .errors import user_line
from .rank import Rank
from .torch_private import no_dispatch, quick_apply
from .transport import Group

Map = Callable[[Tensor], Tensor]


def source_line(rank: Rank) -> str | None:
    """The line to charge a later collective to, if anyone is watching."""
    return rank.observer and (rank.observer.line or user_line())


def charge(rank: Rank, line: str | None, phase: str = "backward") -> None:
    """Charge the next collectives to an earlier line; with None, to the running one again."""
    if rank.observer:
        rank.observer.line, rank.observer.phase = line, phase if line else "forward"


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, maps: tuple[Rank, Map, Map, str | None]) -> Tensor:
        ctx.maps = maps
        return maps[1](x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rank, there, back, line = ctx.maps
        if vars(ctx).pop("done", False):  # The only consumer has taken this step already.
            return grad, None
        with no_dispatch():
            charge(rank, line)
            if torch.is_grad_enabled() and grad.requires_grad:
                return _Linear.apply(grad, (rank, back, there, line)), None
            return back(grad), None


_apply = quick_apply(_Linear)


def linear(rank: Rank, x: Tensor, there: Map, back: Map) -> Tensor:
    """`there(x)`, differentiable to any order. Each map returns a new tensor, and no view."""
    if x.requires_grad and torch.is_grad_enabled():
        return _apply(x, (rank, there, back, source_line(rank)))
    return there(x)


def unchanged(x: Tensor) -> Tensor:
    return torch.detach(x)


def gather_blocks(rank: Rank, x: Tensor, dim: int, sizes: Sequence[int], group: Group) -> Tensor:
    """Join the members' tensors, which have the given sizes along `dim`."""
    shape = list(x.shape)
    shape[dim] = sum(sizes)
    result = x.new_empty(shape)
    places = torch.split(result, list(sizes), dim)
    rank.transport.exchange("all_gather", [x] * len(group), places, group)()
    return result


def swap_rows(
    rank: Rank, x: Tensor, sends: Sequence[int], receives: Sequence[int], group: Group
) -> Tensor:
    """Send consecutive runs of rows to the members, and join the runs that they send."""
    result = x.new_empty(sum(receives), *x.shape[1:])
    pieces, places = torch.split(x, list(sends)), torch.split(result, list(receives))
    rank.transport.exchange("all_to_all", pieces, places, group)()
    return result
