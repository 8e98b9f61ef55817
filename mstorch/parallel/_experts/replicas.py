"""Experts that are spread over replicas which each have a batch of their own.

A replica computes on a sub-mesh, and only its tokens leave it. An expert serves several replicas,
so the sum of their gradients is at hand, and is averaged only over the expert's copies.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._rules.experts.exchange import WHY, Experts, Holders, Tokens, term_of
from ..._rules.experts.routed import routed, spans_of
from ..._runtime.base import ParallelError, no_dispatch, upload, user_line
from ..._runtime.data_parallel import ReplicaWeights, drop_after_use, form_in_use, replica_axes
from ..._runtime.dispatch import dispatch
from ..._runtime.redistribute import Peers, Redistribution, linear, redistribution, unchanged
from ..._runtime.state import Rank
from ..._runtime.tensor import alias, held_layout, lineage, tag
from ..._sharding.layout import Cut, Layout, members, split_off
from .calls import Routed
from .parts import Form


def _holders(world: Rank, group: tuple[int, ...], spans: list[range]) -> Holders:
    return Holders(Peers(world, group, WHY), spans)


class Lender:
    """One rank's share in one layer's experts."""

    replicas: ReplicaWeights  # which has all the other weights

    def __init__(self, world: Rank, size: int, layer: Routed, dtype: torch.dtype | None) -> None:
        self.world, self.size, self.layer, self.dtype = world, size, layer, dtype
        self.weights = [*layer.module.parameters()]
        self.axes = replica_axes(world.world, size)
        self.plans = [self._plan(weight) for weight in self.weights]
        self.cut = self.plans[layer.stacked.index(True)].target.cuts[0]
        self.within = split_off(self.cut.axes, self.axes)
        group = world.mesh.group(split_off(self.cut.axes, self.within))
        self.holders = partial(_holders, world, group, spans_of(self.cut, group))
        self.known: dict[Experts, Experts] = {}

    def _plan(self, weight: Tensor) -> Redistribution:
        stored = held_layout(self.world, weight)
        used = stored.in_use or stored
        copies = split_off(self.axes, used.axes)
        plan = redistribution(self.world, stored, used, used.with_partial(copies))
        plan.prepare(True)
        return plan

    def _shards(self) -> list[Tensor]:
        return [self._shard(*pair) for pair in zip(self.weights, self.plans)]

    def _shard(self, weight: Tensor, plan: Redistribution) -> Tensor:
        form, count = form_in_use(self.world, weight, self.dtype), self.world.world // self.size
        shard = plan(upload(linear(weight, unchanged, lambda grad: grad / count), *form))
        if plan.forward or form[0] != weight.device:
            drop_after_use(shard, weight, lambda: plan.there(upload(weight.detach(), *form)))
        return shard

    def _in_replica(self, shard: Tensor, weight: Tensor, is_stacked: bool) -> Tensor:
        """The replica's experts are a stack of their own."""
        cuts = [*map(Cut.even, shard.shape)]
        if is_stacked:
            spans = spans_of(self.cut, members(self.within, self.world.index))
            cuts[0] = Cut(self.within, (0, *(span.stop - spans[0].start for span in spans)))
        lineage.give(own := tag(alias(shard), Layout(self.size, cuts)), lineage.of(weight))
        return own

    def call(self, experts: Experts, form: Form, tokens: Tokens) -> Tensor:
        if any(now is not weight for now, weight in zip(self.layer.weights(), self.weights)):
            name = self.layer.layer.name
            raise self.refusal(f"At {user_line()}, the weights of {name!r} are parametrized.")
        work = partial(self._own_call, experts, tokens)
        if (requests := self.replicas.requests) is None:
            return work()
        kinds = [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tokens]
        return requests.with_help(self.serve, (form, kinds), work)

    def _own_call(self, experts: Experts, tokens: Tokens) -> Tensor:
        with no_dispatch():
            shards = self._shards()
            if self.size == 1:
                return term_of(experts, self.holders(), tokens, shards)
            weights = [*map(self._in_replica, shards, self.weights, experts.stacked)]
        if experts not in self.known:
            self.known[experts] = replace(experts, elsewhere=self.holders)
        return dispatch(routed, (self.known[experts], *tokens, *weights), name="experts")

    def serve(self, facts: Any) -> None:
        """Take part in other replicas' call, with no tokens of this one."""
        form, kinds = facts
        with no_dispatch(), torch.no_grad():
            device = self.world.device
            tokens = Tokens(*(torch.empty(0, *row, dtype=t, device=device) for row, t in kinds))
            experts = self.layer.experts(form, tokens, self.weights, self.dtype)
            assert experts is not None
            term_of(experts, self.holders(), tokens, self._shards())

    def refusal(self, problem: str) -> ParallelError:
        return ParallelError(
            f"{problem} With local_batches=True, ep_size must then divide the ranks of one replica."
        )


def lenders(
    world: Rank, size: int, layers: list[Routed], dtype: torch.dtype | None
) -> list[Lender]:
    """For those layers whose experts lie beyond a replica of `size` ranks."""
    for layer in layers:
        held = held_layout(world, [*layer.module.parameters()][layer.stacked.index(True)])
        is_beyond = any(a.stride * a.size > size for a in (held.in_use or held).axes)
        layer.lender = Lender(world, size, layer, dtype) if is_beyond else None
    return [layer.lender for layer in layers if layer.lender]
