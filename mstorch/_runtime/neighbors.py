"""An exchange in which each member of a group names its own partners, as one all-to-all."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from .._sharding.layout import Shape
from .collectives import enter
from .errors import ParallelError, user_line
from .linear import linear, swap_rows
from .pending import finished
from .rank import Rank, current
from .shard import is_cut, tag
from .torch_private import no_dispatch
from .transport import Group


def _check_partners(rank: Rank, what: str, group: Group, own: Any) -> None:
    """Raise on every member unless each one expects just what the others send it."""
    plans = rank.transport.share(own, group)
    for i, (sent, awaited) in enumerate(plans):
        if strangers := [peer for peer, *_ in sent + awaited if not 0 <= peer < len(group)]:
            raise ParallelError(
                f"{what} at {user_line()}: member {i} names {strangers[0]} in a group of "
                f"{len(group)}."
            )
    for i, (sent, _) in enumerate(plans):
        for j, (_, awaited) in enumerate(plans):
            offered = [tuple(item) for peer, *item in sent if peer == j]
            wanted = [tuple(item) for peer, *item in awaited if peer == i]
            if offered != wanted:
                raise ParallelError(
                    f"{what} at {user_line()}: member {i} sends {offered or 'nothing'} to "
                    f"member {j}, which expects {wanted or 'nothing'}."
                )


def exchange(
    what: str,
    name: str,
    compare: bool,
    sends: Sequence[tuple[int | None, Any]],
    receives: Sequence[tuple[int | None, Shape]],
    dtype: torch.dtype,
) -> list[Any]:
    """Send tensors to members of the named group and receive shapes. None is this rank itself."""
    rank = current()
    group = enter(rank, what, name, any(is_cut(x) for _, x in sends))
    own = group.index(rank.index)
    with no_dispatch():
        tensors = [finished(rank, x) for _, x in sends]
        sent = [
            (own if p is None else p, tuple(x.shape), dtype) for (p, _), x in zip(sends, tensors)
        ]
        awaited = [(own if p is None else p, shape, dtype) for p, shape in receives]
        if compare and not rank.shadows:
            _check_partners(rank, what, group, (sent, awaited))
        if not all(0 <= peer < len(group) for peer, *_ in sent + awaited):
            raise ParallelError(f"{what} at {user_line()} names a rank outside its group.")
        out, back = (
            [sum(prod(shape) for peer, shape, _ in side if peer == i) for i in range(len(group))]
            for side in (sent, awaited)
        )
        device = torch.device("meta") if rank.shadows else rank.device
        by_peer = sorted(range(len(sent)), key=lambda i: sent[i][0])
        parts = [tensors[i].reshape(-1).to(device) for i in by_peer]
        # Every member has a node, so that one whose tensors need no gradient passes the others' on.
        tracked = dtype.is_floating_point and torch.is_grad_enabled()
        parts.append(torch.empty(0, dtype=dtype, device=device, requires_grad=tracked))
        flat = linear(
            rank,
            torch.cat(parts),
            lambda x: swap_rows(rank, torch.detach(x), out, back, group),
            lambda grad: swap_rows(rank, torch.detach(grad), back, out, group),
        )
        by_peer = sorted(range(len(awaited)), key=lambda i: awaited[i][0])
        pieces = dict(zip(by_peer, flat.split([prod(awaited[i][1]) for i in by_peer])))
        return [tag(pieces[i].reshape(item[1]).clone(), None) for i, item in enumerate(awaited)]
