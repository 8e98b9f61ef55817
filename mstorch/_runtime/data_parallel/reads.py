"""How an operator reads an input that needs a redistribution, in forward or in backward."""

import weakref
from functools import partial

import torch
from torch import Tensor

from ..comm import MAIN, MIRROR, Wait
from ..redistribute import Redistribution, backward_map, host_router
from .mirror import Use, Uses, count_reader, leaf_behind, read_weight
from .small_weights import read_small
from .unshard import unsharded


class InputSum:
    """The backward of a read that only all-reduces an activation's gradient.

    If the activation has a single reader, that may `start` the sum while it still has work to do.
    """

    def __init__(self, plan: Redistribution) -> None:
        self.plan, self.origin, self.readers, self.is_taken = plan, plan.rank.cause(""), 1, False
        self.products = 0  # among the readers. Nothing else holds a product's gradient.

    def start(self, grad: Tensor) -> Wait[Tensor] | None:
        """The reader must then hand autograd the sum in place of `grad`."""
        if self.readers > 1 or torch.is_grad_enabled():
            return None
        self.is_taken = True
        return self._sum_in_place(grad)

    def _sum_in_place(self, grad: Tensor) -> Wait[Tensor]:
        rank, step = self.plan.rank, self.plan.backward[0]
        cause = rank.cause(step.why, self.origin)
        how = "sum", MAIN, True, rank.place(), rank.config.wide_sums
        return rank.transport.all_reduce(grad, step.group, cause, *how)

    def __call__(self, grad: Tensor) -> Tensor:
        taken, self.is_taken = self.is_taken, False
        if not taken and self.products == self.readers and not grad.requires_grad:
            return self._sum_in_place(torch.detach(grad))()
        return grad if taken else self.plan.back(grad, self.origin)


def mirrored_use(plan: Redistribution, x: Tensor) -> Use | None:
    """Count one more reader of `x`, if it is a weight and all that the plan needs is a mirror."""
    return None if host_router(plan.rank) else _mirrored_use(plan, x)  # The router needs a `read`.


def _mirrored_use(plan: Redistribution, x: Tensor) -> Use | None:
    if not plan.mirrors or (leaf := leaf_behind(x)) is None:
        return None
    plan.prepare(True, MIRROR)
    return count_reader(x, leaf, plan)


def read(plan: Redistribution, x: Tensor, may_drop: bool = True) -> Tensor:
    """The shard in the plan's target layout: `x` itself, with no new node, if that will do."""
    tracked = x.requires_grad and torch.is_grad_enabled()
    if not plan.forward and not (tracked and plan.backward):
        return x
    if tracer := plan.rank.tracer:  # A weight's mirror and prefetch stay outside the graph.
        if not tracer.is_weight(x, plan.unshards):
            return _shared_copy(plan, x, tracked)
        shape = plan.target.local_shape(plan.rank.index)
        return tracer.outside(x, partial(read, plan, may_drop=may_drop), shape, x.dtype)
    if tracked and (router := host_router(plan.rank)):
        return router.route(plan, x, lambda within: _read(within, x, True, may_drop))
    return _read(plan, x, tracked, may_drop)


def _read(plan: Redistribution, x: Tensor, tracked: bool, may_drop: bool) -> Tensor:
    if tracked and (use := _mirrored_use(plan, x)):
        if use.late and use.step:
            return read_small(x, use, use.step.parts[Uses])
        return read_weight(x, use, None)
    if plan.unshards and (step := plan.rank.step) and step.config.global_view:
        gathered = unsharded(plan, x, step, may_drop)
        if gathered is not None:
            return gathered
    return _shared_copy(plan, x, tracked)


def _shared_copy(plan: Redistribution, x: Tensor, tracked: bool) -> Tensor:
    """Within a step, and until the next write, all readers share one redistribution."""
    key, step = id(x), plan.rank.step
    if step is None:
        return plan(x, back=InputSum(plan) if plan.mirrors else None)
    copies = step.copies
    if key not in copies:
        copies[key] = weakref.ref(x, lambda _: copies.pop(key, None)), {}
    known, variant = copies[key][1], (plan.target, plan.gradient if tracked else None)
    result = known.get(variant)
    if result is None:
        result = known[variant] = plan(x, back=InputSum(plan) if plan.mirrors else None)
    elif isinstance(back := backward_map(result), InputSum):
        back.readers += 1
    return result
