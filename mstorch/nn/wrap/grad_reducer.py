"""Summing gradients across ranks, for programs in the local view."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import gcd
from typing import Any

import torch

from ..._runtime.base import no_dispatch, user_line
from ..._runtime.data_parallel import BucketStore, ReplicaSums
from ..._runtime.dispatch import resolved
from ..._runtime.manual import collectives
from ..._runtime.redistribute import Peers
from ..._runtime.state import LOCAL_VIEW_MODES, Rank, current, require_world
from ..._runtime.tensor import Role, consistency, role_of
from ..._sharding.hosts import HOST_SIZE, axes_of
from ...common._checks import require
from ...common.parameter import Parameter
from ...common.sparse_tensor import RowTensor
from ...communication import GlobalComm
from ...ops._gradients import public
from ..cell import Cell
from ..optim.adasum import AdaSum, SummedAcrossHosts

__all__ = ["DistributedGradReducer", "PipelineGradReducer"]


class DistributedGradReducer(Cell):
    """Sums the ranks' gradients, dense or sparse, except those of `layerwise_parallel` parameters.

    With `mean`, by default the context's `gradients_mean`, it divides by `degree`, by default the
    size of the group. In `semi_auto_parallel` mode gradients are already global, and pass
    through unchanged.
    """

    _is_never_root = True

    def __init__(
        self,
        parameters: Iterable[Any],
        mean: bool | None = None,
        degree: int | None = None,
        fusion_type: int = 1,
        group: str = GlobalComm.WORLD_COMM_GROUP,
    ) -> None:
        super().__init__(auto_prefix=False)
        require(self, degree is None or (type(degree) is int and degree > 0), "a positive degree")
        self.mean, self.degree, self.group = mean, degree, group
        weights = list(parameters)
        self._count, self._compared = len(weights), False
        self._shared = {
            i: p for i, p in enumerate(weights) if not getattr(p, "layerwise_parallel", False)
        }

    def _active(self, rank: Rank) -> bool:
        require_world(rank)
        return not rank.config.global_view and rank.world > 1

    def _compare(self, rank: Rank) -> None:
        """Check once that the replicas start equal, since equal updates would keep them apart."""
        if not self._compared and len(collectives.group_named(rank, self.group)) == rank.world:
            with no_dispatch():
                named = {f"{p.name or i}": p for i, p in self._shared.items()}
                consistency.same_values(rank, named, strict=False)
            self._compared = not rank.config.is_trial

    def _peers(self, rank: Rank) -> Peers:
        return collectives.enter(rank, "DistributedGradReducer", self.group, False)

    def _begin(self, rank: Rank, tables: set[int], store: BucketStore | None = None) -> ReplicaSums:
        peers = self._peers(rank)
        if min(peers.group) // HOST_SIZE < max(peers.group) // HOST_SIZE:
            rank.caches[SummedAcrossHosts][self] = self._shared.values()
        mean = rank.config.options.get("gradients_mean", False) if self.mean is None else self.mean
        scale = 1 / (self.degree or peers.size) if mean else 1.0
        with no_dispatch():
            leaves = [resolved(rank, p) for p in self._shared.values()]
            return ReplicaSums(peers, leaves, tables, scale, store)

    def _finish(self, rank: Rank, reduction: ReplicaSums, grads: Sequence[Any]) -> tuple[Any, ...]:
        result = list(grads)
        with no_dispatch(), torch.no_grad():
            own = [
                _local(rank, grads[i], at in reduction.tables) for at, i in enumerate(self._shared)
            ]
            for i, total, like in zip(self._shared, reduction.finish(own), reduction.parameters):
                result[i] = public(rank, total, like)
        return tuple(result)

    def construct(self, grads: Sequence[Any]) -> tuple[Any, ...]:
        rank, grads = current(), [RowTensor._from(grad) for grad in grads]
        _check_count(self._count, grads)
        if not self._active(rank):
            return tuple(grads)
        self._compare(rank)
        tables = {at for at, i in enumerate(self._shared) if isinstance(grads[i], RowTensor)}
        return self._finish(rank, self._begin(rank, tables), grads)


class PipelineGradReducer(Cell):
    """Divides gradients by `scale_sense`. A pipeline has already summed its micro-batches'."""

    _is_never_root = True

    def __init__(
        self, parameters: Iterable[Any], scale_sense: float = 1.0, opt_shard: bool | None = None
    ) -> None:
        super().__init__(auto_prefix=False)
        self._count = len(list(parameters))
        self.scale_sense = Parameter(scale_sense, "scale_sense", requires_grad=False)

    def construct(self, grads: Sequence[Any]) -> tuple[Any, ...]:
        _check_count(self._count, grads)
        inverse = torch.reciprocal(self.scale_sense).reshape(())
        return tuple(RowTensor._from(grad) * inverse for grad in grads)


def _check_count(count: int, grads: Sequence[Any]) -> None:
    if len(grads) != count:
        raise ValueError(f"The reducer at {user_line()} takes {count} gradients, not {len(grads)}.")


def _local(rank: Rank, grad: Any, is_table: bool) -> Any:
    if grad is None or isinstance(grad, RowTensor):
        return grad and grad._rows
    # A table that this rank has not looked up must not make the others' gradients dense.
    if is_table and role_of(grad) is Role.UNUSED_GRADIENT and (grad.is_meta or not grad.any()):
        return None
    return resolved(rank, grad).detach()


class StepReducer(DistributedGradReducer):
    """A training step's own reducer, which asks the context at each call whether it is needed."""

    def _active(self, rank: Rank) -> bool:
        return rank.config.mode in LOCAL_VIEW_MODES and super()._active(rank)


class HostReducer(StepReducer):
    """Sums only within each host, and leaves the rest to an AdaSum wrapper."""

    def _peers(self, rank: Rank) -> Peers:
        host = rank.mesh.group(axes_of(gcd(HOST_SIZE, rank.world) - 1))
        return Peers(rank, host, "sums the gradients of a host")


def step_reducer(optimizer: Any) -> StepReducer:
    return (HostReducer if isinstance(optimizer, AdaSum) else StepReducer)(optimizer.parameters)
