"""The gradient functions' side of AdaSum: each host gets its own part of a weight's gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .._runtime.base import ParallelError, no_dispatch, user_line
from .._runtime.base.torch_private import has_hooks
from .._runtime.dispatch import stand_ins_of
from .._runtime.redistribute import ByHost, HostRouter, Peers
from .._runtime.state import Rank
from .._runtime.tensor import held_layout, meta
from .._sharding.hosts import across_hosts, axes_of, has_hosts, replica_bits

Found = list[tuple[Any, Any]]  # gradients, each paired with a tensor that has its layout


@contextmanager
def by_host(rank: Rank, weights: Sequence[torch.Tensor], may: bool) -> Iterator[HostRouter | None]:
    """Keep the hosts' gradients apart, if some of these weights are an AdaSum wrapper's."""
    part = rank.step.parts.get(ByHost) if rank.step and may else None
    if not (isinstance(part, ByHost) and has_hosts(rank.world)):
        yield None
        return
    own = [weight for weight in weights if id(weight) in part.weights]
    with no_dispatch():
        hooked = next(filter(has_hooks, own), None)
    if hooked is not None:
        raise ParallelError(
            f"At {user_line()}, {getattr(hooked, 'name', 'a weight')} has a gradient hook, but "
            "under AdaSum backward never has its whole gradient. Change the gradients afterwards."
        )
    part.router = HostRouter(rank, part) if own else None
    try:
        yield part.router
    finally:
        part.router = None


def _mean(peers: Peers, grad: torch.Tensor) -> torch.Tensor:
    with no_dispatch():
        return peers.all_reduce(grad.contiguous()).div_(peers.size)


def _hosts(rank: Rank, bits: int) -> Peers:
    return Peers(rank, rank.mesh.group(axes_of(bits)), "sums a gradient between hosts")


def join_stand_ins(rank: Rank, leaves: Sequence[torch.Tensor]) -> None:
    """A weight that was read whole, and then sharded between hosts, needs all their terms."""
    with no_dispatch():
        for leaf in (meta.known_twin(rank, leaf) for leaf in leaves):
            bits = across_hosts(held_layout(rank, leaf))
            for stand_in in stand_ins_of(leaf) if bits else ():
                stand_in.register_hook(partial(_mean, _hosts(rank, bits)))


def host_parts(router: HostRouter, leaves: Sequence[torch.Tensor], found: Found) -> Found:
    """For AdaSum's weights, parts that add up to the gradient. For the others, the gradient."""
    rank, part, result = router.rank, router.part, []
    part.taken |= part.weights.intersection(map(id, leaves))
    with no_dispatch(), torch.no_grad():
        for leaf, (grad, like) in zip(leaves, found):
            bits = replica_bits(held_layout(rank, like))
            if bits and isinstance(grad, torch.Tensor):
                if id(leaf) in part.weights:
                    grad = grad.div_(2 ** bits.bit_count())
                else:
                    grad = _mean(_hosts(rank, bits), grad)
            result.append((grad, like))
    return result
