"""An exchange in which each member of a group names its own partners, as one all-to-all."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ..._sharding.layout import Shape
from ..base import ParallelError, no_dispatch, user_line
from ..comm import agree, check_messages
from ..dispatch import resolved
from ..redistribute import Peers
from ..state import current
from ..tensor import is_sharded, tag
from .collectives import enter

Messages = list[tuple[int, Shape]]  # each with the position of its partner


def _check_partners(
    peers: Peers, what: str, sides: Sequence[Messages], dtype: torch.dtype, compare: bool
) -> None:
    """With `compare`, raise on every member unless each expects just what the others send it."""
    transport, members = peers.rank.transport, range(peers.size)
    plans = agree(transport, f"runs {what} on {dtype}", sides, peers.group) if compare else [sides]
    for i, (sent, awaited) in enumerate(plans):
        if strangers := [peer for peer, _ in sent + awaited if peer not in members]:
            raise ParallelError(
                f"{what} at {user_line()}: member {i if compare else peers.index} names "
                f"{strangers[0]} in a group of {peers.size}."
            )

    def described(side: Messages) -> list[str]:
        return [str([shape for peer, shape in side if peer == i] or "nothing") for i in members]

    if compare:
        check_messages(what, peers.group, [list(map(described, plan)) for plan in plans])


def _sizes(side: Messages, count: int) -> list[int]:
    return [sum(prod(shape) for peer, shape in side if peer == i) for i in range(count)]


def _by_partner(side: Messages) -> list[int]:
    return sorted(range(len(side)), key=lambda i: side[i][0])


def exchange(
    what: str,
    name: str,
    compare: bool,
    sends: Sequence[tuple[int | None, Tensor]],
    receives: Sequence[tuple[int | None, Shape]],
    dtype: torch.dtype,
) -> list[Tensor]:
    """Send tensors to members of the named group and receive shapes. None is this rank itself."""
    rank = current()
    peers = enter(rank, what, name, any(is_sharded(x) for _, x in sends))
    with no_dispatch():
        tensors = [resolved(rank, x) for _, x in sends]
        shapes = [(peer, tuple(x.shape)) for (peer, _), x in zip(sends, tensors)]
        sent, awaited = (
            [(peers.index if p is None else p, shape) for p, shape in side]
            for side in (shapes, receives)
        )
        _check_partners(peers, what, (sent, awaited), dtype, compare and not rank.is_dry_run)
        device = torch.device("meta") if rank.is_dry_run else rank.device
        parts = [tensors[i].reshape(-1).to(device) for i in _by_partner(sent)]
        # Every member has a node, so that one whose tensors need no gradient passes the others' on.
        tracked = dtype.is_floating_point and torch.is_grad_enabled()
        parts.append(torch.empty(0, dtype=dtype, device=device, requires_grad=tracked))
        sizes = _sizes(sent, peers.size), _sizes(awaited, peers.size)
        flat = peers.all_to_all(torch.cat(parts), *sizes)
        order = _by_partner(awaited)
        pieces = dict(zip(order, flat.split([prod(awaited[i][1]) for i in order])))
        return [tag(pieces[i].reshape(shape).clone(), None) for i, (_, shape) in enumerate(awaited)]
