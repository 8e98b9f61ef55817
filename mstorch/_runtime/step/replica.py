"""Replicas that each run on a batch of their own: sub-meshes of neighbouring ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from ..base import no_dispatch
from ..base.torch_private import notes_of
from ..state import Rank, acting_as
from ..tensor import is_global

_KEY = "mstorch.replica"


class _Replicas(dict[int, Rank]):
    """This rank as a member of a replica, by the replica's size."""


class _World:
    rank: Rank | None = None


def world_of(rank: Rank) -> Rank:
    """The rank of all replicas, whether or not `rank` is acting within one."""
    return rank.caches[_World].rank or rank


def replica_of(world: Rank, size: int) -> Rank:
    """It has no options of its own: the world's speak of other ranks."""
    known, first = world.caches[_Replicas], world.index // size * size
    if size not in known:
        known[size] = replica = world.within(tuple(range(first, first + size)))
        replica.configure(lambda _: {})
        replica.caches[_World].rank = world
    return known[size]


@contextmanager
def in_replica(replica: Rank) -> Iterator[None]:
    before, replica.observers = replica.observers, world_of(replica).observers
    try:
        with acting_as(replica):
            yield
    finally:
        replica.observers = before


def mark_result(replica: Rank, result: Tensor) -> None:
    """A backward pass through this result is to run within the replica, as recomputation must."""
    if result.grad_fn:
        notes_of(result.grad_fn)[_KEY] = replica


def replica_behind(rank: Rank, outputs: Sequence[Tensor]) -> Rank | None:
    """The replica with the nearest marked result in the outputs' graph."""
    if max(rank.caches[_Replicas], default=1) == 1 or any(map(is_global, outputs)):
        return None
    with no_dispatch():
        queue, seen = [output.grad_fn for output in outputs], set()
    for node in queue:
        if node and node not in seen:
            if isinstance(replica := notes_of(node).get(_KEY), Rank):
                return replica
            seen.add(node)
            queue += [parent for parent, _ in node.next_functions]
    return None
