"""Summing gradients across ranks, for programs in the local view."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._runtime import agreement, collectives
from ..._runtime.buckets import Store
from ..._runtime.errors import user_line
from ..._runtime.linear import charge
from ..._runtime.pending import finished
from ..._runtime.process import require_world
from ..._runtime.rank import PER_RANK_MODES, Rank, current
from ..._runtime.reducer import Reduction
from ..._runtime.torch_private import no_dispatch
from ...common.sparse_tensor import RowTensor
from ...communication import GlobalComm
from ...ops._gradients import public
from ..cell import Cell

__all__ = ["DistributedGradReducer"]


class DistributedGradReducer(Cell):
    """Sums the ranks' gradients, dense or sparse, except those of `layerwise_parallel` parameters.

    With `mean`, by default the context's `gradients_mean`, it divides by `degree`, by default the
    size of the group. In `semi_auto_parallel` mode gradients are already global, and pass
    through unchanged.
    """

    def __init__(
        self,
        parameters: Iterable[Any],
        mean: bool | None = None,
        degree: int | None = None,
        fusion_type: int = 1,
        group: str = GlobalComm.WORLD_COMM_GROUP,
    ) -> None:
        super().__init__(auto_prefix=False)
        if degree is not None and (type(degree) is not int or degree < 1):
            raise ValueError(f"DistributedGradReducer at {user_line()} needs a positive degree.")
        self.mean, self.degree, self.group = mean, degree, group
        weights = list(parameters)
        self._count, self._compared = len(weights), False
        self._shared = {
            i: p for i, p in enumerate(weights) if not getattr(p, "layerwise_parallel", False)
        }

    def __call__(self, grads: Sequence[Any]) -> tuple[Any, ...]:
        # Not a root call: gradients must not be sharded like a batch.
        return torch.nn.Module.__call__(self, grads)

    def _active(self, rank: Rank) -> bool:
        require_world(rank)
        return not rank.spread and rank.world > 1

    def _compare(self, rank: Rank) -> None:
        """Check once that the replicas start equal, since equal updates would keep them apart."""
        if not self._compared and len(collectives.group_named(rank, self.group)) == rank.world:
            with no_dispatch():
                named = {f"{p.name or i}": p for i, p in self._shared.items()}
                agreement.same_values(rank, named, strict=False)
            self._compared = not rank.rehearsal

    def _begin(self, rank: Rank, tables: set[int], store: Store | None = None) -> Reduction:
        group = collectives.enter(rank, "DistributedGradReducer", self.group, False)
        mean = rank.options.get("gradients_mean", False) if self.mean is None else self.mean
        scale = 1 / (self.degree or len(group)) if mean else 1.0
        with no_dispatch():
            leaves = [finished(rank, p) for p in self._shared.values()]
            return Reduction(rank, group, leaves, tables, scale, store)

    def _finish(self, rank: Rank, reduction: Reduction, grads: Sequence[Any]) -> tuple[Any, ...]:
        result = list(grads)
        with no_dispatch(), torch.no_grad():
            own = [
                _local(rank, grads[i], at in reduction.tables) for at, i in enumerate(self._shared)
            ]
            charge(rank, reduction.line)
            for i, total, like in zip(self._shared, reduction.finish(own), reduction.parameters):
                result[i] = public(rank, total, like)
            charge(rank, None)
        return tuple(result)

    def construct(self, grads: Sequence[Any]) -> tuple[Any, ...]:
        rank, grads = current(), [RowTensor._from(grad) for grad in grads]
        if len(grads) != self._count:
            raise ValueError(
                f"The reducer at {user_line()} takes {self._count} gradients, not {len(grads)}."
            )
        if not self._active(rank):
            return tuple(grads)
        self._compare(rank)
        tables = {at for at, i in enumerate(self._shared) if isinstance(grads[i], RowTensor)}
        return self._finish(rank, self._begin(rank, tables), grads)


def _local(rank: Rank, grad: Any, is_table: bool) -> Any:
    if grad is None or isinstance(grad, RowTensor):
        return grad and grad._rows
    # A table that this rank has not looked up must not make the others' gradients dense.
    if is_table and getattr(grad, "_unused", False) and (grad.is_meta or not grad.any()):
        return None
    return finished(rank, grad).detach()


class StepReducer(DistributedGradReducer):
    """A training step's own reducer, which asks the context at each call whether it is needed."""

    def _active(self, rank: Rank) -> bool:
        return rank.mode in PER_RANK_MODES and super()._active(rank)
