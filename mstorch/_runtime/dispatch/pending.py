"""Work that waits for its first consumer: partial sums, and casts of unplaced parameters."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..._sharding.signature import Signature
from ..base import ParallelError, user_line
from ..base.torch_private import in_custom_function
from ..comm import Cause, Wait
from ..redistribute import redistribution
from ..state import Rank
from ..tensor import (
    Pending,
    ShardedTensor,
    is_unplaced,
    layout_of,
    lineage,
    meta,
    pending_of,
    placeholder,
    raw_data,
    tag,
)
from .placement import place


def resolve(rank: Rank, tensor: Tensor, wanted: Layout | None = None) -> Tensor:
    """The tensor with nothing pending. With `wanted`, an unplaced parameter takes that layout."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    if wanted is not None and is_unplaced(tensor):
        place(rank, tensor, wanted)
    return tensor if tensor._pending is None else tensor._pending.resolve(rank, tensor, wanted)


def resolved(rank: Rank, tensor: Tensor) -> Tensor:
    """The tensor to use outside an operator: resolved, and in a dry run its meta tensor."""
    return resolve(rank, meta.twin(rank, tensor) if rank.is_dry_run else tensor)


class _Unresolved(dict[int, ShardedTensor]):
    """A step's tensors, by the id of what is pending."""


def resolve_all(rank: Rank, kind: type[Pending] = Pending) -> None:
    """Resolve what the running step has left pending."""
    for tensor in list(rank.step.parts[_Unresolved].values()) if rank.step else ():
        if isinstance(tensor._pending, kind):
            resolve(rank, tensor)


class _InStep(Pending):
    def attach(self, rank: Rank, fresh: Tensor) -> Tensor:
        handle, step = tag(fresh, None), rank.step
        handle._pending = self
        if step and not step.backward:
            step.parts[_Unresolved][id(self)] = handle
        return handle

    def done(self, rank: Rank, result: Tensor) -> None:
        self.result = result
        if rank.step:
            rank.step.parts[_Unresolved].pop(id(self), None)


class PartialSum(_InStep):
    """This rank's term of a sum. The consumer chooses between all-reduce and reduce-scatter."""

    def __init__(self, layout: Layout, origin: Cause | None) -> None:
        self.term, self.origin = layout, origin
        self.layout: Layout = layout  # of the sum, once that is chosen
        self.wait: Wait[Tensor] | None = None

    def start(self, rank: Rank, tensor: Tensor) -> None:
        """Begin an all-reduce that `resolve` will finish."""
        if self.layout is self.term:
            self.layout, group = self.term.summed, rank.mesh.group(self.term.partial)
            why = redistribution(rank, self.term, self.layout).forward[0].why
            cause, place = rank.cause(why, self.origin), rank.place(lineage.of(tensor))
            term, wide = torch.detach(tensor), rank.config.wide_sums
            self.wait = rank.transport.all_reduce(term, group, cause, place=place, wide=wide)

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        total = self.result
        # A term that left a reentrant checkpoint has gained a gradient since it was summed.
        if total is None or (tensor.requires_grad and not total.requires_grad):
            if self.layout is self.term:
                self.layout = wanted or self.term.summed
            started = self.wait if total is None else partial(torch.detach, total)
            with torch.set_grad_enabled(tensor.requires_grad):
                total = redistribution(rank, self.term, self.layout)(tensor, self.origin, started)
            self.wait = None
            lineage.give(total, tensor._lineage)
            self.done(rank, tag(total, self.layout))
            self._show(tensor, total)
        return resolve(rank, total)

    def _show(self, tensor: Tensor, total: Tensor) -> None:
        """torch reads a scalar argument's memory directly, and must find the sum there."""
        if (
            not (self.layout.axes or self.shows_value)
            and tensor.is_inference() == total.is_inference()
        ):
            self.shows_value = True
            raw_data.__set__(tensor, total)


def partial_result(rank: Rank, term: Tensor, layout: Layout) -> Tensor:
    """An operator's result that is still a partial sum. Outside a step it is summed at once."""
    handle = PartialSum(layout, rank.cause("")).attach(rank, term)
    return handle if rank.step else resolve(rank, handle)


class DeferredOp(_InStep):
    """A cast or transpose of an unplaced parameter, which lets its consumer place the parameter."""

    def __init__(self, source: Tensor, signature: Signature, run: Callable[[], Tensor]) -> None:
        self.source, self.signature, self.run = source, signature, run
        self.tracked = source.requires_grad and torch.is_grad_enabled()

    def handle(self, rank: Rank, like: Tensor) -> Tensor:
        shape = tuple(dim.size for dim in self.signature.outputs[0])
        handle = placeholder(shape, like.dtype, like.device)
        if self.tracked and like.is_floating_point():
            handle.requires_grad_().register_hook(_refuse_gradient)
        return self.attach(rank, handle)

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        result = self.result
        if result is None:
            if wanted is not None and not in_custom_function():
                cuts = {dim.factor: cut for dim, cut in zip(self.signature.outputs[0], wanted.cuts)}
                origin = (cuts[dim.factor] for dim in self.signature.inputs[0])
                resolve(rank, self.source, Layout(rank.world, origin))
            with torch.set_grad_enabled(self.tracked):
                self.done(rank, result := self.run())
            self.layout = layout_of(result)
        return resolve(rank, result)


def can_defer(tensor: Tensor) -> bool:
    pending = pending_of(tensor)
    return is_unplaced(tensor) or (isinstance(pending, DeferredOp) and pending.result is None)


def _refuse_gradient(_: Tensor) -> None:
    raise ParallelError(
        f"In the backward pass at {user_line()}, a cast or transposed parameter went into an "
        "autograd.Function before its first use. Cast or transpose it inside."
    )
