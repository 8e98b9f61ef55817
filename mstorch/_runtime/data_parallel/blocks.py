"""Replicas whose weights are sharded or offloaded: each block's are fetched for its call.

Replicas may differ within a block, as when one routes no token to an expert. So a block's weights
travel together, and one autograd node takes all their gradients, with zeros for the unused.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from ..base import counting_writes, no_dispatch
from ..base.torch_private import has_hooks, in_backward, quick_apply, will_accumulate
from ..comm import MIRROR
from ..redistribute import linear, redistribution
from ..state import Rank
from ..tensor import held_layout
from .block_gathers import Fetch, InOrder, OnRequest
from .dropping import drop_after_use, dropping_weights
from .mirror import Mirror, Use
from .reducer import WHY
from .replicas import Block, CopyVersions, Replicated, ReplicaWeights, unused_and_late
from .unsynced import Unsynced, add_to_grad
from .working import form_in_use


@dataclass
class _Held:
    """A block's fetched weights."""

    values: list[Tensor]
    copies: CopyVersions = field(default_factory=CopyVersions)
    in_use: dict[bool, dict[int, Tensor]] = field(default_factory=dict)  # by grad mode, and by id


@dataclass
class _BlockPass:
    """A block stays until another is needed, unless its module is still running."""

    gathers: InOrder | OnRequest
    held: dict[Block, _Held] = field(default_factory=dict)
    running: list[Block] = field(default_factory=list)

    def get(self, block: Block) -> _Held:
        if block not in self.held:
            self._release()
            self.held[block] = _Held(self.gathers.get(block))
        return self.held[block]

    def _release(self) -> None:
        for block in [block for block in self.held if block not in self.running]:
            self.held.pop(block).copies.check()

    def finish(self) -> None:
        self.gathers.finish()
        self._release()


class _ReadBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, facts: tuple[BlockWeights, list[Fetch], list[Tensor]], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        vars(ctx)["facts"] = facts[:2]
        return tuple(map(torch.detach, facts[2]))

    @staticmethod
    def backward(ctx: Node, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (owner, fetches), nodes = vars(ctx)["facts"], [node for node, _ in ctx.next_functions]
        with no_dispatch():
            return None, *map(owner.take, fetches, grads, nodes)


_read_block = quick_apply(_ReadBlock)


class BlockWeights(ReplicaWeights):
    """All replicas must call the same blocks in the same order, except while they generate."""

    def __init__(self, world: Rank, replica: Rank, model: Replicated) -> None:
        super().__init__(world, replica, model)
        self.plans = {}
        for weight in model.weights:
            stored = held_layout(world, weight)
            used = stored.in_use or stored
            plan = redistribution(world, stored, used, used.with_partial(self.axes))
            plan.prepare(True, MIRROR)
            self.plans[id(weight)] = plan
        self.orders: dict[bool, Sequence[Block]] = {}  # of the latest passes, by `in_backward()`
        self.passes: dict[bool, _BlockPass] = {}
        self.mirror, self.used = Mirror(), set[int]()

    def _fetches(self, block: Block) -> list[Fetch]:
        forms = (form_in_use(self.world, w, self.dtypes[id(w)]) for w in block.weights)
        return [Fetch(w, self.plans[id(w)], *form) for w, form in zip(block.weights, forms)]

    def _begin(self, backward: bool) -> None:
        self.passes[backward] = _BlockPass(InOrder(self._fetches, self.orders.get(backward, ())))

    def _end(self, backward: bool) -> None:
        ended = self.passes.pop(backward)
        if isinstance(ended.gathers, InOrder):
            self.orders[backward] = ended.gathers.order
        ended.finish()

    def _pass(self) -> _BlockPass:
        if backward := in_backward():
            self.join_backward()
        return self.passes.get(backward) or _BlockPass(InOrder(self._fetches, ()))

    @contextmanager
    def _forward(self, gathers: OnRequest | None) -> Iterator[None]:
        if in_backward() or False in self.passes:
            yield
            return
        self._recover()
        self._begin(False)
        self.passes[False].gathers = gathers or self.passes[False].gathers
        try:
            with self._noting_failure():
                yield
                with no_dispatch():
                    self._end(False)
        finally:
            self.passes.pop(False, None)

    @contextmanager
    def call(self) -> Iterator[None]:
        with self._forward(None), dropping_weights():
            yield

    @contextmanager
    def generating(self) -> Iterator[None]:
        requests = OnRequest(self._fetches, self.world, self.model.blocks, self.model.errands)
        with self._asking(requests), self._forward(requests):
            yield

    @contextmanager
    def running(self, block: Block) -> Iterator[None]:
        with no_dispatch():
            now = self._pass()
            self._in_use(now.get(block), block)
        now.running.append(block)
        try:
            yield
        finally:
            now.running.pop()

    def in_use(self, weight: Tensor, block: Block) -> Tensor:
        if id(weight) not in self.plans:  # The running call has made it.
            return weight
        return self._in_use(self._pass().get(block), block)[id(weight)]

    def _in_use(self, held: _Held, block: Block) -> dict[int, Tensor]:
        if (tracked := torch.is_grad_enabled()) in held.in_use:
            return held.in_use[tracked]
        fetches, found = self._fetches(block), {}
        values = list(map(torch.detach, held.values))
        if trained := [i for i, f in enumerate(fetches) if tracked and f.weight.requires_grad]:
            facts = self, [fetches[i] for i in trained], [values[i] for i in trained]
            for i, value in zip(trained, _read_block(facts, *(f.weight for f in facts[1]))):
                values[i] = value
        for i, (fetch, value) in enumerate(zip(fetches, values)):
            if fetch.copies:
                value = counting_writes(value)
                drop_after_use(value, fetch.weight, partial(self._again, block, i))
                held.copies.add(value)
            hand_over = self._copied if fetch.copies else self._handed_over
            found[id(fetch.weight)] = hand_over(value, fetch.weight)
        held.in_use[tracked] = found
        return found

    def _again(self, block: Block, index: int) -> Tensor:
        return self._pass().get(block).values[index]

    def _start_backward(self) -> None:
        self._begin(True)
        self.mirror = Mirror()
        self.mirror.adds_to_grads, self.mirror.accumulation = True, self.world.caches[Unsynced]

    def take(self, fetch: Fetch, grad: Tensor | None, node: Node) -> Tensor | None:
        """Take this replica's gradient. Returns the mean, if autograd has to see it."""
        weight, plan, device, dtype = fetch
        if (accumulates := will_accumulate(node)) is False:
            return None
        self.join_backward()
        if grad is None:
            if len(self.group) == 1:
                return None
            shape = plan.target.local_shape(self.world.index)
            grad = torch.zeros(shape, dtype=dtype, device=device)
        else:
            self.used.add(id(weight))
        grad, scale = grad.to_dense(), 1 / len(self.group)
        is_seen = not accumulates or torch.is_grad_enabled() or has_hooks(weight)
        if is_seen or not (plan.scatters or plan.mirrors):
            there, back = plan.maps()
            return (linear(grad, back, there) * scale).to(weight.device, weight.dtype)
        self.mirror.put(Use(weight, weight, plan, scale), grad)
        return None

    def _finish_backward(self) -> None:
        self._end(True)
        mirror, self.mirror = self.mirror, Mirror()
        if not mirror.uses:
            return
        means, used, self.used = mirror.finish(), self.used, set()
        own = {i for i, weight in enumerate(self.model.weights) if id(weight) not in used}
        unused, _ = unused_and_late(self.peers(WHY), own, set())
        skipped = {id(self.model.weights[i]) for i in unused}
        for weight, mean in means:
            if id(weight) not in skipped:
                add_to_grad(weight, mean)
