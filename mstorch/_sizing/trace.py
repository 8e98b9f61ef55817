"""One training step of a skeleton, as rank 0 runs it: what it allocates, computes and sends.

A trace has no data parallelism of its own, and leaves weights' gradients out. Estimates add both.
It serves every batch size: its number of rows has a prime factor that the model's sizes lack, so an
amount grows with the batch exactly if that prime divides it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from math import gcd, lcm, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._planning.auto_sharding import planner
from .._planning.dry_run import DryRun
from .._planning.observer import PlanWriter
from .._runtime.base import no_dispatch, tensors_in
from .._runtime.base.torch_private import node_number
from .._runtime.comm import CollectiveEvent, DryRunTransport
from .._runtime.data_parallel import Unsynced
from .._runtime.dispatch import OpEvent
from .._runtime.state import acting_as, current, new_rank
from .._runtime.step import options_of, root_call
from .._runtime.tensor import held_layout, meta
from .._sharding.layout import count_of
from ..parallel import parallelize
from ..parallel._forward import forward_of
from .kernels import metered
from .models import batch_for, tensor_plan
from .request import Refusal, Split
from .skeleton import Skeleton

MOST_OPERATORS = 10_000  # in a trace


class Amount(NamedTuple):
    fixed: float = 0
    per_row: float = 0

    def at(self, rows: int) -> float:
        return self.fixed + self.per_row * rows

    def plus(self, other: Amount) -> Amount:
        return Amount(self.fixed + other.fixed, self.per_row + other.per_row)


class Message(NamedTuple):
    kind: str
    group_size: int
    sent: Amount
    regroups: bool = False  # whether it only brings rows' parts of sequences into another order


class Weight(NamedTuple):
    elements: int  # of a rank's part, when it is in use
    parts: int  # into how many different ones it is divided
    is_trained: bool
    ndim: int


class WeightRead(NamedTuple):
    name: str  # of a weight
    looked_up: Amount | None  # the bytes of a lookup's result, if the weight is a table


@dataclass(eq=False)
class SpanPass:
    """The forward or the backward of a span."""

    changes: list[Amount] = field(default_factory=list)  # of the memory in use, in their order
    flops: Amount = field(default_factory=Amount)  # in products of float32
    half_flops: Amount = field(default_factory=Amount)
    traffic: Amount = field(default_factory=Amount)  # bytes that kernels read and write
    messages: list[Message] = field(default_factory=list)


@dataclass(eq=False)
class Span:
    """A run of operators of which only the last reads weights."""

    forward: SpanPass = field(default_factory=SpanPass)
    backward: SpanPass = field(default_factory=SpanPass)
    reads: list[WeightRead] = field(default_factory=list)
    operators: int = 0


@dataclass(eq=False)
class Segment:
    """A block, or what lies between two lists of blocks."""

    is_block: bool
    entering: Amount  # the bytes of a block's first input
    spans: list[Span] = field(default_factory=list)


@dataclass(eq=False)
class Trace:
    order: list[tuple[str | None, Segment]] = field(default_factory=list)  # of the full model
    weights: dict[str, Weight] = field(default_factory=dict)
    results: Amount = field(default_factory=Amount)  # the bytes of what the model returns
    dropped: SpanPass = field(default_factory=SpanPass)  # freeing all of that but the loss


@dataclass(eq=False)
class _Allocation:
    size: Amount
    span: Span


class _StepTracer:
    def __init__(self, skeleton: Skeleton) -> None:
        self.model, self.trace = skeleton.copy(self), Trace()
        self.rows = self.prime = 1
        self.blocks: dict[str, Segment] = {}
        self.names: dict[int, str] = {}  # of the weights, by the ids of their meta tensors
        self.alive: dict[object, _Allocation] = {}
        self.events: dict[CollectiveEvent, tuple[SpanPass, bool]] = {}
        self.latest: Node | None = None  # the newest autograd node of the running span
        self.sum: Amount | None = None  # the latest allocation, if it is for a sum of gradients
        self.in_backward, self.counter = False, count()
        self.begin(None)

    def amount(self, value: int) -> Amount:
        return Amount(value, 0) if value % self.prime else Amount(0, value / self.rows)

    def begin(self, block: str | None, first_input: Tensor | None = None) -> None:
        with no_dispatch():
            size = 0 if first_input is None else first_input.nbytes
        self.segment = Segment(block is not None, self.amount(size))
        self.trace.order.append((block, self.segment))
        if block is not None:
            self.blocks[block] = self.segment
        self._next_span()

    def repeat(self, block: str, like: str) -> None:
        self.trace.order.append((block, self.blocks[like]))
        self.begin(None)

    def _next_span(self) -> None:
        """Autograd runs its nodes newest first, so a span's newest starts its backward."""
        self._close_span()
        self.span = Span()
        self.running = self.span.forward
        self.segment.spans.append(self.span)

    def _close_span(self) -> None:
        if self.latest is not None:
            span = self.span
            self.latest.register_prehook(lambda _: self._resume(span))
        self.latest = None

    def _resume(self, span: Span) -> None:
        self.span, self.running = span, span.backward

    def allocated(self, size: int, is_sum: bool) -> object:
        amount, ticket = self.amount(size), object()
        self.sum = amount if is_sum and self.in_backward else None
        if amount.per_row or not self.in_backward:
            self.running.changes.append(amount)
            self.alive[ticket] = _Allocation(amount, self.span)
        return ticket

    def freed(self, ticket: object) -> None:
        """Backward adds in place to a tensor that it is about to drop, but not on meta."""
        if found := self.alive.pop(ticket, None):
            changes = self.running.changes
            is_reused = bool(changes) and changes[-1] is self.sum and self.sum == found.size
            changes.insert(len(changes) - is_reused, Amount(-found.size.fixed, -found.size.per_row))
            self.sum = None

    def worked(self, flops: int, read: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        sizes = [self.amount(_touched(tensor)) for tensor in (*read, *written)]
        if self.in_backward and not any(size.per_row for size in sizes):
            return
        for size in sizes:
            self.running.traffic = self.running.traffic.plus(size)
        if written[0].itemsize > 2:
            self.running.flops = self.running.flops.plus(self.amount(flops))
        else:
            self.running.half_flops = self.running.half_flops.plus(self.amount(flops))

    def __call__(self, event: object) -> None:
        if isinstance(event, CollectiveEvent):
            self.events.setdefault(event, (self.running, self.in_backward))
        elif isinstance(event, OpEvent) and not self.in_backward:
            with no_dispatch():
                self._computed(event)

    def _computed(self, event: OpEvent) -> None:
        results = tensors_in(event.result)
        self.span.operators += 1
        if next(self.counter) == MOST_OPERATORS:
            raise Refusal(
                f"stops after {MOST_OPERATORS:,} operators in a few blocks of this model, which "
                "seems to loop over its tokens. Give a shorter --length."
            )
        for node in (result.grad_fn for result in results):
            if node is not None and node_number(node) >= event.first_node:
                self.latest = node
        read = [tensor for tensor in event.inputs if id(tensor) in self.names]
        if read and results and not any(results[0] is weight for weight in read):
            rule = event.plan and event.plan.rule
            looked_up = self.amount(results[0].nbytes) if rule and rule.is_lookup else None
            self.span.reads = [WeightRead(self.names[id(weight)], looked_up) for weight in read]
            self._next_span()

    def step(self, **batch: object) -> None:
        rank, forward = current(), forward_of(self.model)
        assert forward
        with no_dispatch():
            forward.shard(rank)
            for name, given in self.model.named_parameters():
                weight = meta.new_twin(rank, given)
                self.names[id(weight)], parts = name, count_of(held_layout(rank, weight).axes)
                self.trace.weights[name] = Weight(
                    weight.numel(), parts, given.requires_grad, given.ndim
                )
        rank.observers, rank.caches[Unsynced].defers_all = (self,), True
        with metered(self):
            result = self.model(**batch)
            self._close_span()
            with no_dispatch():
                for tensor in tensors_in(result):
                    self.trace.results = self.trace.results.plus(self.amount(_touched(tensor)))
            self.running, tensor, result = self.trace.dropped, result.loss, None
            self.running, self.in_backward = self.span.backward, True
            tensor.backward()

    def finished(self) -> Trace:
        """A dry run holds on to masks and positions, which a real one frees with the graph."""
        for ticket, allocation in list(self.alive.items()):
            self.running = allocation.span.backward
            self.freed(ticket)
        for event, (home, in_backward) in self.events.items():
            if (sent := self.amount(event.sent)).per_row or not in_backward:
                regroups = event.kind == "all_to_all" and "redistributes" in event.cause.why
                home.messages.append(Message(event.kind, event.group_size, sent, regroups))
        order = self.trace.order
        order[:] = [
            (name, part) for name, part in order if name or not all(map(_is_idle, part.spans))
        ]
        return self.trace


def _is_idle(span: Span) -> bool:
    return not (span.operators or span.forward.changes or span.backward.changes)


def _touched(tensor: Tensor) -> int:
    """An expanded dimension is read once."""
    return prod(n for n, step in zip(tensor.shape, tensor.stride()) if step) * tensor.itemsize


def _prime_for(model: Any, length: int, split: Split) -> int:
    sizes = {n for weight in model.parameters() for n in weight.shape} | {length}
    sizes |= {-(-n // parts) for n in sizes for parts in split}
    primes = (n for n in count(7, 2) if all(n % d for d in range(3, n, 2)))
    return next(p for p in primes if all(n % p for n in (*sizes, *split) if n))


def trace(skeleton: Skeleton, split: Split, length: int, dtype: torch.dtype) -> Trace:
    tracer, (tp, cp, ep) = _StepTracer(skeleton), split
    model, world = tracer.model, max(2, lcm(tp * cp, ep))  # One rank alone skips dispatch.
    for weight in model.parameters():
        weight.data = weight.data.to(dtype if weight.is_floating_point() else weight.dtype)
    tracer.prime = _prime_for(model, length, split)
    tracer.rows = tracer.prime * ep // gcd(ep, length // cp)  # Experts get equal shares of these.
    batch = batch_for(model, tracer.rows * world // (tp * cp), length, dtype)
    # With as many ranks as devices, `parallelize` would shard the model for a real run.
    outer = new_rank(DryRunTransport(0, world + 1), {"device_num": world}, {})
    with acting_as(outer):
        own, changes = tensor_plan(model)
        parallelize(model, own | changes if tp > 1 else {}, tp, cp_size=cp, ep_size=ep)
        options = {**options_of(model), "device_num": world, "global_rank": 0}
        call = root_call.RootCall(model, tracer.step, (), batch)
        run = DryRun(call, options | {"traces_experts": True}, PlanWriter, planner)
    found = tracer.finished()
    run.rank.caches.clear()  # They are in cycles through autograd, which Python cannot collect.
    return found
