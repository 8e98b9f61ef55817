"""Adaptive summation (Maleki et al., 2020) of what several hosts have found, around an optimizer.

`adasum(a, b) = (1 - a·b / (2 a·a)) a + (1 - a·b / (2 b·b)) b` is the sum of orthogonal tensors and
the mean of equal ones. A host is 8 consecutive ranks. Neighbouring hosts are combined first, then
neighbouring pairs, and so on, each weight by itself and with dot products over all its shards.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..._missing import NotOffered
from ..._runtime.base import Effect, ParallelError, accumulator, host_call, no_dispatch, user_line
from ..._runtime.dispatch import after_write, before_write, resolved
from ..._runtime.redistribute import ByHost, sparse_refusal
from ..._runtime.state import Rank, current, position, require_world
from ..._runtime.tensor import held_layout, is_sharded, meta
from ..._sharding.hosts import HOST_SIZE, has_hosts, replica_bits
from ..._sharding.layout import Layout
from ...common._checks import require
from ...common.sparse_tensor import RowTensor
from ...ops._updates import gradient_for
from ..cell import Cell
from ._adaptive_sum import adaptive_sums
from ._hooks import as_gradient
from ._host_state import give_each_host, own_entries, state_of
from .optimizer import Optimizer

__all__ = ["AdaSumByDeltaWeightWrapCell", "AdaSumByGradWrapCell"]


class SummedAcrossHosts(WeakKeyDictionary[object, Collection[torch.Tensor]]):
    """A rank's reducers that have summed gradients over several hosts, with their parameters."""

    def includes(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether one has summed any of these weights' gradients since the last question."""
        summed = {id(weight) for parameters in self.values() for weight in parameters}
        self.clear()
        return not summed.isdisjoint(map(id, weights))


class AdaSum(Cell):
    """What the two wrappers share."""

    _is_never_root = True
    _is_adasum = True  # so that a root call that can reach it keeps the hosts' gradients apart

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(auto_prefix=False)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{self._where()} wraps an optimizer of mstorch.nn, not {optimizer!r}.")
        optimizer._refuse_state_by_host()
        rank = current()
        self._world = rank.config.device_num or position(rank)[1]
        self._check_context(rank, self._world)
        self.optimizer = optimizer

    @property
    def parameters(self) -> Any:
        """The parameters that the optimizer updates, as a tuple in the order of the gradients."""
        return self.optimizer.parameters

    @property
    def _step(self) -> int:
        return self.optimizer._step

    def _where(self) -> str:
        return f"{type(self).__name__} at {user_line()}"

    def _check_context(self, rank: Rank, world: int) -> None:
        config = rank.config
        if config.mode == "stand_alone":
            raise ParallelError(f"{self._where()} combines hosts, so it needs a parallel_mode.")
        if not has_hosts(world):
            raise ParallelError(
                f"{self._where()} combines hosts of {HOST_SIZE} ranks in pairs, so device_num must "
                f"be 16, 32, 64 or a higher power of two, not {world}."
            )
        if world != self._world:
            raise ParallelError(f"{self._where()} was made for {self._world} ranks, not {world}.")
        if config.shards_optimizer or config.options.get("pipeline_stages", 1) > 1:
            raise ParallelError(
                f"{self._where()} needs each host to hold the weights that it uses. Switch off "
                "enable_parallel_optimizer and pipeline_stages."
            )

    def _shared(self, rank: Rank, gradients: Sequence[Any]) -> dict[int, Layout]:
        """The layouts, by position, of the weights that several hosts hold. It checks the call."""
        _keep_eager()
        weights, found = self.parameters, {}
        require_world(rank)
        self._check_context(rank, rank.world)
        count = len(weights)
        require(self, len(gradients) == count, f"{count} gradients, not {len(gradients)}")
        with no_dispatch():
            for i, (weight, grad) in enumerate(zip(weights, gradients)):
                layout = held_layout(rank, meta.known_twin(rank, weight))
                if layout.in_use or (is_sharded(weight) and not rank.config.global_view):
                    raise NotOffered(f"{self._where()} cannot update a fully sharded weight.")
                if replica_bits(layout) and weight.is_floating_point() and _is_common(rank, weight):
                    if isinstance(RowTensor._from(grad), RowTensor):
                        raise sparse_refusal(weight)
                    found[i] = layout
        self._check_origin(rank)
        return found

    def _check_origin(self, rank: Rank) -> None:
        """The AdaSum of gradients that are already summed would be that sum."""
        if not rank.config.global_view:
            if rank.caches[SummedAcrossHosts].includes(self.parameters):
                raise ParallelError(
                    f"{self._where()} needs each host's own gradients, and a DistributedGradReducer"
                    " has summed these over several hosts. Use TrainOneStepCell's grad_reducer, or "
                    f"give yours a group of this rank's {HOST_SIZE} neighbours."
                )
            return
        part = rank.step.parts.get(ByHost) if rank.step else None
        if not (isinstance(part, ByHost) and part.taken.issuperset(map(id, self.parameters))):
            raise ParallelError(
                f"{self._where()} needs each host's own gradients, and these are sums over all "
                "ranks. Call it in the Cell or jit function that takes them with grad, "
                "value_and_grad or GradOperation, and that holds this wrapper from its first call."
            )
        # The search traces a step before anything is sharded.
        if not (part.hosts_differ or rank.config.options.get("is_search_trace")):
            raise ParallelError(
                f"{self._where()} has nothing to combine: no weight has copies on hosts that "
                "compute different things with it. Give a strategy that shards the batch between "
                "the hosts."
            )

    @contextmanager
    def _as_wrapper(self, rank: Rank) -> Iterator[None]:
        """Let the optimizer step, which it otherwise refuses to do on a host's gradients."""
        part = rank.step.parts.pop(ByHost, None) if rank.step else None
        by_host, self.optimizer._has_state_by_host = self.optimizer._has_state_by_host, False
        try:
            yield
        finally:
            self.optimizer._has_state_by_host = by_host
            if rank.step and part:
                rank.step.parts[ByHost] = part


def _is_common(rank: Rank, weight: torch.Tensor) -> bool:
    return rank.config.global_view or not getattr(weight, "layerwise_parallel", False)


class AdaSumByGradWrapCell(AdaSum):
    """Hands `optimizer` the adaptive sum of the hosts' gradients, in place of their sum.

    It needs 16 ranks or a higher power of two, and neither optimizer sharding nor pipelines.
    """

    def construct(self, gradients: Sequence[Any]) -> Any:
        rank, grads = current(), list(gradients)
        layouts = {i: at for i, at in self._shared(rank, grads).items() if grads[i] is not None}
        with no_dispatch(), torch.no_grad():
            weights = [resolved(rank, self.parameters[i]) for i in layouts]
            own = [gradient_for(rank, grads[i], w).detach() for i, w in zip(layouts, weights)]
            sums = adaptive_sums(rank, own, list(layouts.values()))
            for i, weight, total in zip(layouts, weights, sums):
                grads[i] = as_gradient(total, weight)
        with self._as_wrapper(rank):
            return self.optimizer(tuple(grads))


class AdaSumByDeltaWeightWrapCell(AdaSum):
    """Each host steps `optimizer` by itself, and the weights move by the steps' adaptive sum.

    Each host has its own moments, so the optimizer's state gains a first dimension for the hosts.
    It needs 16 ranks or a higher power of two, and neither optimizer sharding nor pipelines.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        with no_dispatch(), torch.no_grad():
            state = [pair for pair in state_of(optimizer) if _is_common(current(), pair[1])]
            for item, _ in state:
                give_each_host(item, self._world // HOST_SIZE)
        self._state, optimizer._has_state_by_host = state, True

    def construct(self, gradients: Sequence[Any]) -> Any:
        rank, grads = current(), tuple(gradients)
        layouts = self._shared(rank, grads)
        with no_dispatch(), torch.no_grad():
            weights = [resolved(rank, self.parameters[i]) for i in layouts]
            before = [weight.to(accumulator(weight.dtype), copy=True) for weight in weights]
        with self._as_wrapper(rank), own_entries(rank, self._state):
            self.optimizer(grads)
        with no_dispatch(), torch.no_grad():
            steps = [weight - old for weight, old in zip(weights, before)]
            sums = adaptive_sums(rank, steps, list(layouts.values()))
            before_write(rank, weights)
            for weight, old, total in zip(weights, before, sums):
                weight.copy_(old.add_(total))
            after_write(rank, weights)
        return self.parameters


@host_call(Effect.REFUSES)
def _keep_eager() -> None:
    """uses AdaSum, whose optimizer needs the running step"""
