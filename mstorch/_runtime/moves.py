"""Carrying out the planner's routes on one rank, with gradients."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._sharding.layout import Box, Layout, members
from .._sharding.route import Step, route
from . import agreement, mirror
from .errors import ParallelError, user_line
from .linear import linear
from .rank import Rank, remember
from .rows import Rows, move_rows, prepare_rows_move
from .transport import MAIN, MIRROR, Wait


class _BoundStep:
    """A step as one rank sees it."""

    def __init__(self, rank: Rank, step: Step) -> None:
        self.rank, self.step, self.kind = rank, step, step.kind
        self.group = members(step.axes, rank.index)
        self.shape = step.target.local_shape(rank.index)

    @cached_property
    def pieces(self) -> tuple[list[Box], list[Box]]:
        return self.step.pieces(self.rank.index)

    def __call__(self, x: Tensor) -> Tensor:
        transport, group = self.rank.transport, self.group
        if x.is_meta:  # A dry run must not make a view for each of a thousand peers.
            if transport.log and self.kind != "slice":
                sent = self.step.sent(self.rank.index) * x.element_size()
                transport.log(self.kind, len(group), sent)
            return x.new_empty(self.shape)
        if self.kind == "all_reduce":
            return transport.all_reduce(x, group)()
        sends, receives = self.pieces
        if self.kind == "slice":
            return _part(x, sends[0], self.shape).detach()
        if self.kind == "reduce_scatter":
            total = transport.reduce_scatter([x[box] for box in sends], group)
            return total if total.shape == self.shape else total.new_empty(self.shape)
        result = x.new_empty(self.shape)
        if self.kind == "all_gather":
            parts = [x[sends[0]]] * len(group)
        else:
            parts = [x[box] for box in sends]
        transport.exchange(self.kind, parts, [result[box] for box in receives], group)()
        return result


def _part(x: Tensor, box: Box, shape: tuple[int, ...]) -> Tensor:
    # An empty box may lie anywhere, so slicing need not give its shape.
    return x.new_empty(shape) if 0 in shape else x[box]


class Move:
    """From `source` to `target`, for a consumer whose backward leaves `gradient`."""

    def __init__(self, rank: Rank, source: Layout, target: Layout, gradient: Layout) -> None:
        if source.world != rank.world:
            raise ParallelError(
                f"The tensor at {user_line()} is cut for {source.world} ranks and this world has "
                f"{rank.world}. Read its whole value where it was made, with asnumpy()."
            )
        self.rank, self.source, self.target, self.gradient = rank, source, target, gradient
        self.forward = [_BoundStep(rank, step) for step in route(source, target)]
        self.backward = [_BoundStep(rank, step) for step in route(gradient, source.summed)]
        self.communicates = any(step.kind != "slice" for step in self.forward)
        self.mirrors = not self.forward and bool(self.backward)
        # A weight that is stored finer than it is used: gathered ahead, and summed into its shard.
        self.fetches = bool(source.in_use) and [s.kind for s in self.forward] == ["all_gather"]
        self.scatters = self.fetches and [s.kind for s in self.backward[:1]] == ["reduce_scatter"]
        self.scatters &= [s.kind for s in self.backward[1:]] in ([], ["all_reduce"])
        self.prepared: set[Any] = set()

    def there(self, x: Tensor) -> Tensor:
        if x.is_sparse and self.forward:
            prepare_rows_move(self.rank, self.source, self.target)
            rows = move_rows(self.rank, Rows.of(torch.detach(x)), self.source, self.target)
            return rows.sparse(self.target.local_shape(self.rank.index))
        return _run(self.forward, x)

    def back(self, grad: Tensor) -> Tensor:
        return _run(self.backward, grad)

    def __call__(self, x: Tensor) -> Tensor:
        """The moved shard: `x` itself, with no new node, where nothing moves either way."""
        tracked = x.requires_grad and torch.is_grad_enabled()
        if not self.forward and not (tracked and self.backward):
            return x
        if tracked and (use := self.mirrored(x)):
            return mirror.read(x, use)
        call = self.rank.call
        if call is None:
            return self.apply(x)
        if self.fetches and call.fetcher and not call.backward:
            whole = call.fetcher.read(x, self)
            if whole is not None:
                return whole
        entry: Any = call.moves.get(id(x))
        if entry is None:
            moves, key = call.moves, id(x)
            entry = moves[key] = weakref.ref(x, lambda _: moves.pop(key, None)), {}
        variant = self.target, self.gradient if tracked else None
        result = entry[1].get(variant)
        if result is None:
            result = entry[1][variant] = self.apply(x)
        elif tracked:
            result.grad_fn.shared = True
        return result

    def apply(self, x: Tensor, started: Wait | None = None) -> Tensor:
        """The move itself, never remembered. If it has `started` already, that gives the result."""
        rank, tracked = self.rank, x.requires_grad and torch.is_grad_enabled()
        if self.communicates and rank.call and rank.call.first:
            agreement.same_step(rank, f"moves {x.dtype} {self.source} to {self.target}")
        if tracked not in self.prepared:  # Groups are opened now, and never in backward.
            self.prepared.add(tracked)
            for bound in self.forward + self.backward * tracked:
                rank.transport.prepare(bound.step.axes)
        early = [started] if started else []
        there = (lambda t: early.pop()() if early else self.there(t)) if early else self.there
        result = linear(rank, x, there, self.back)
        if self.mirrors and tracked:
            result.grad_fn.sums_over = self.backward[0].group  # type: ignore[union-attr]
        return result

    def mirrored(self, x: Tensor) -> mirror.Use | None:
        """Count one more reader of `x`, if all that this move needs is a mirror."""
        if not self.mirrors or (leaf := mirror.leaf_behind(x)) is None:
            return None
        self.prepare_buckets(True)
        return self.use_of(x, leaf)

    def prepare_buckets(self, tracked: bool) -> None:
        if ("buckets", tracked) not in self.prepared:
            self.prepared.add(("buckets", tracked))
            for bound in self.forward + self.backward * tracked:
                for channel in (MAIN, MIRROR):
                    self.rank.transport.prepare(bound.step.axes, channel)

    def use_of(self, x: Tensor, leaf: Tensor) -> mirror.Use:
        rank = self.rank
        uses, key = rank.call.uses if rank.call else {}, (id(x), self.gradient)
        use = uses.get(key)
        if use is None:
            use = uses[key] = mirror.Use(rank, x, leaf, self)
        use.readers += 1
        return use


def _run(steps: list[_BoundStep], x: Any) -> Tensor:
    x = torch.detach(x)
    if steps and x.is_sparse:
        x = x.new_empty(x.shape, layout=torch.strided) if x.is_meta else x.to_dense()
    for step in steps:
        x = step(x)
    return x


def move_between(
    rank: Rank, source: Layout, target: Layout, gradient: Layout | None = None
) -> Move:
    key = source, target, gradient or target
    return rank.plans.get(key) or remember(rank.plans, key, Move(rank, *key))
