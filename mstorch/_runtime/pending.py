"""Steps that wait for their first consumer: partial sums, and casts of unplaced parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._sharding.layout import Layout, members
from .._sharding.signature import Signature
from .errors import ParallelError, user_line
from .lazy import placeholder
from .linear import charge, source_line
from .moves import move_between
from .placement import is_unplaced, place
from .rank import Rank, current
from .rule import rewrite
from .shard import Pending, Shard, layout_of, tag
from .torch_private import forward_grad_enabled, no_dispatch
from .transport import Wait


def settle(rank: Rank, tensor: Any, wanted: Layout | None = None) -> Any:
    """A tensor that owes nothing. With `wanted`, an unplaced parameter takes that layout."""
    if not isinstance(tensor, Shard):
        return tensor
    if wanted is not None and is_unplaced(tensor):
        place(rank, tensor, wanted)
    return tensor if tensor._pending is None else tensor._pending.settle(rank, tensor, wanted)


def finished(rank: Rank, tensor: Any) -> Any:
    """The tensor to use outside an operator: settled, and in a dry run its shadow."""
    return settle(rank, rank.shadows.of(tensor) if rank.shadows else tensor)


def settle_all(rank: Rank, kind: type[Pending] = Pending) -> None:
    """Take the steps that the running call still owes."""
    if rank.call:
        for tensor in list(rank.call.pending.values()):
            if isinstance(tensor._pending, kind):
                settle(rank, tensor)


class _Owed(Pending):
    result: Any = None

    def attach(self, rank: Rank, handle: Tensor) -> Any:
        tag(handle, None)._pending = self
        if rank.call and not rank.call.backward:
            rank.call.pending[id(self)] = handle
        return handle

    def done(self, rank: Rank, result: Any) -> None:
        self.result = result
        if rank.call:
            rank.call.pending.pop(id(self), None)


class Partial(_Owed):
    """This rank's term of a sum. The consumer chooses between all-reduce and reduce-scatter."""

    def __init__(self, layout: Layout, line: str | None) -> None:
        self.term = layout
        self.layout: Layout = layout  # of the sum, once that is chosen
        self.line = line
        self.wait: Wait | None = None

    def start(self, rank: Rank, tensor: Tensor) -> None:
        """Begin an all-reduce that `settle` will finish."""
        if self.layout is self.term:
            self.layout, axes = self.term.summed, self.term.partial
            rank.transport.prepare(axes)
            charge(rank, self.line, "forward")
            self.wait = rank.transport.all_reduce(torch.detach(tensor), members(axes, rank.index))
            charge(rank, None)

    def settle(self, rank: Rank, tensor: Any, wanted: Layout | None) -> Any:
        # A term that left a reentrant checkpoint has gained a gradient since it was summed.
        if self.result is None or (tensor.requires_grad and not self.result.requires_grad):
            if self.layout is self.term:
                self.layout = wanted or self.term.summed
            charge(rank, self.line, "forward")
            with torch.set_grad_enabled(tensor.requires_grad):
                total = move_between(rank, self.term, self.layout).apply(tensor, self.wait)
            self.wait = None
            charge(rank, None)
            self.done(rank, tag(total, self.layout))
        return settle(rank, self.result)


def partial_result(rank: Rank, term: Tensor, layout: Layout) -> Any:
    """An operator's result that is still a partial sum. Outside a call it is summed at once."""
    handle = Partial(layout, source_line(rank)).attach(rank, term)
    return handle if rank.call else settle(rank, handle)


@rewrite(Tensor.detach)
def _detach_term(tensor: Any) -> Any:
    """A reentrant checkpoint detaches its inputs, and must return a term's gradient for a term."""
    rank, pending = current(), getattr(tensor, "_pending", None)
    if not (isinstance(pending, Partial) and rank.call and rank.call.backward):
        return NotImplemented
    again = Partial(pending.term, pending.line)
    again.layout = pending.layout
    with no_dispatch():
        return again.attach(rank, torch.detach(tensor))


class Deferred(_Owed):
    """A cast or transpose of an unplaced parameter, which lets its consumer place the parameter."""

    def __init__(self, source: Any, signature: Signature, run: Callable[[], Any]) -> None:
        self.source, self.signature, self.run = source, signature, run
        self.tracked = source.requires_grad and torch.is_grad_enabled()

    def handle(self, rank: Rank, like: Tensor) -> Any:
        shape = tuple(dim.size for dim in self.signature.outputs[0])
        handle = placeholder(shape, like.dtype, like.device)
        if self.tracked and like.is_floating_point():
            handle.requires_grad_().register_hook(_refuse_gradient)
        return self.attach(rank, handle)

    def settle(self, rank: Rank, tensor: Any, wanted: Layout | None) -> Any:
        if self.result is None:
            if wanted is not None and forward_grad_enabled() | torch.is_inference_mode_enabled():
                cuts = {dim.factor: cut for dim, cut in zip(self.signature.outputs[0], wanted.cuts)}
                origin = (cuts[dim.factor] for dim in self.signature.inputs[0])
                settle(rank, self.source, Layout(rank.world, origin))
            with torch.set_grad_enabled(self.tracked):
                self.done(rank, result := self.run())
            self.layout = layout_of(result)
        return settle(rank, self.result)


def can_defer(tensor: Any) -> bool:
    pending = getattr(tensor, "_pending", None)
    return is_unplaced(tensor) or (isinstance(pending, Deferred) and pending.result is None)


def _refuse_gradient(_: Tensor) -> None:
    raise ParallelError(
        f"In the backward pass at {user_line()}, a cast or transposed parameter went into an "
        "autograd.Function before its first use. Cast or transpose it inside, or use Cell.bprop."
    )
