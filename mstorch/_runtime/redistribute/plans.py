"""Carrying out a redistribution plan on one rank, with gradients."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import product

import torch
from torch import Tensor

from ..._sharding.layout import Box, Layout, members
from ..._sharding.redistribution import Step, plan_redistribution
from ..base import Map, ParallelError, user_line
from ..comm import MAIN, Cause, CollectiveEvent, Request, Wait, travels_as
from ..state import PlanCache, Rank
from ..tensor import consistency, lineage
from .autograd import linear
from .by_host import host_router
from .sparse import SparseGrad, last_order, prepare_rows, redistribute_rows


class LocalStep:
    """A step of a plan, as one rank sees it."""

    def __init__(self, rank: Rank, step: Step, what: str) -> None:
        self.rank, self.step, self.kind, self.what = rank, step, step.kind, what
        self.group, self.shape = members(step.axes, rank.index), step.target.local_shape(rank.index)

    @cached_property
    def pieces(self) -> tuple[list[Box], list[Box]]:
        return self.step.pieces(self.rank.index)

    @cached_property
    def dim(self) -> int | None:
        """The dimension along which the pieces lie, if it is only one."""
        cuts = zip(self.step.source.cuts, self.step.target.cuts)
        dims = [dim for dim, (before, after) in enumerate(cuts) if before != after]
        return dims[0] if len(dims) == 1 else None

    @cached_property
    def why(self) -> str:
        return f"redistributes {self.what}from {self.step.source} to {self.step.target}"

    def sent(self, itemsize: int) -> int:
        return self.step.sent(self.rank.index) * itemsize

    def __call__(self, x: Tensor, origin: Cause | None, descent: int = 0) -> Tensor:
        if self.kind == "slice":  # An empty box may lie anywhere, so a slice has any shape.
            empty = x.is_meta or 0 in self.shape
            part = x.new_empty(self.shape) if empty else x[self.pieces[0][0]].detach()
            return part.clone() if self.step.target.in_use else part  # A view would keep all of x.
        transport, cause = self.rank.transport, self.rank.cause(self.why, origin)
        if x.is_meta:
            report([self], x, cause)
            return x.new_empty(self.shape)
        place, wide = self.rank.place(descent), self.rank.config.wide_sums
        if self.kind == "all_reduce":
            return transport.all_reduce(x, self.group, cause, place=place, wide=wide)()
        sends, receives = self.pieces
        same = self.kind == "all_gather"
        parts = [x[sends[0]]] * len(sends) if same else [x[box] for box in sends]
        if self.kind == "reduce_scatter":
            request = Request(self.kind, self.group, parts, place=place, wide=wide)
            total = transport.run(request, cause)()
            return total if total.shape == self.shape else total.new_empty(self.shape)
        result = x.new_empty(self.shape)
        places = [result[box] for box in receives]
        transport.run(Request(self.kind, self.group, parts, places, place=place), cause)()
        return result


def report(steps: Sequence[LocalStep], like: Tensor, cause: Cause | None) -> None:
    """In place of a collective in a dry run, which must not make a view for a thousand peers."""
    if cause:
        kind, dtype = steps[0].kind, like.dtype
        if kind in ("all_reduce", "reduce_scatter"):
            dtype = travels_as(dtype, "sum", steps[0].rank.config.wide_sums)
        sent = sum(step.sent(dtype.itemsize) for step in steps)
        CollectiveEvent(cause, kind, len(steps[0].group)).add(sent)


class Redistribution:
    """From `source` to `target`, for a consumer whose backward leaves the layout `gradient`.

    An `origin` says which line its collectives are for, if that is not the running one.
    """

    def __init__(self, rank: Rank, source: Layout, target: Layout, gradient: Layout) -> None:
        if source.world != rank.world and rank.is_stage:
            raise ParallelError(
                f"The module at {user_line()} uses a tensor that its pipeline stage does not have. "
                "Make it a parameter or buffer of that module, or pass it as an argument."
            )
        if source.world != rank.world:
            raise ParallelError(
                f"The tensor at {user_line()} is sharded over {source.world} ranks and this mesh "
                f"has {rank.world}. Read its global value where it was made, with asnumpy()."
            )
        self.rank, self.source, self.target, self.gradient = rank, source, target, gradient
        back = plan_redistribution(gradient, source.summed)
        self.forward = [LocalStep(rank, step, "") for step in plan_redistribution(source, target)]
        self.backward = [LocalStep(rank, step, "a gradient ") for step in back]
        there, back_kinds = [s.kind for s in self.forward], [s.kind for s in back]
        self.communicates = there not in ([], ["slice"])
        self.mirrors = not there and bool(back)  # only the gradient needs a collective
        # A weight that is stored finer than it is used is gathered, and its gradient scattered.
        self.unshards = bool(source.in_use) and there == ["all_gather"]
        sums = ["reduce_scatter"], ["reduce_scatter", "all_reduce"]
        self.scatters = self.unshards and back_kinds in sums
        self.prepared: set[tuple[bool, int]] = set()

    def prepare(self, tracked: bool, channel: int = MAIN) -> None:
        """Open the groups now, on MAIN too, since that must not happen in backward."""
        if (tracked, channel) not in self.prepared:
            self.prepared.add((tracked, channel))
            for step, each in product(self.forward + self.backward * tracked, (MAIN, channel)):
                self.rank.transport.prepare(step.group, each)

    def toward(self, target: Layout, gradient: Layout) -> "Redistribution":
        return redistribution(self.rank, self.source, target, gradient)

    def there(self, x: Tensor, origin: Cause | None = None) -> Tensor:
        if not (x.is_sparse and self.forward):
            return _run(self.forward, x, origin, lineage.of(x))
        rows = SparseGrad.of(torch.detach(x))
        prepare_rows(self.rank, self.source, self.target)
        rows = redistribute_rows(self.rank, rows, self.source, self.target, origin)
        return rows.sparse(self.target.local_shape(self.rank.index))

    def back(self, grad: Tensor, origin: Cause | None = None) -> Tensor:
        return _run(self.backward, grad, origin)

    def sparse_back(self) -> Callable[[SparseGrad], SparseGrad] | None:
        """`back` for a sparse gradient, if one is needed. Call this in forward."""
        rank, source, target, origin = self.rank, self.gradient, self.source, self.rank.cause("")

        def back(rows: SparseGrad) -> SparseGrad:
            with torch.no_grad():
                result = redistribute_rows(rank, rows, source, target, origin)
            return result._replace(values=last_order(result.values, rows.values))

        prepare_rows(rank, source, target)
        return None if source is target else back

    def maps(self, origin: Cause | None = None) -> tuple[Map, Map]:
        """`there` and `back` for an autograd node, which remember this line for observers."""
        if (origin := origin or self.rank.cause("")) is None:
            return self.there, self.back
        return partial(self.there, origin=origin), partial(self.back, origin=origin)

    def __call__(
        self,
        x: Tensor,
        origin: Cause | None = None,
        started: Wait[Tensor] | None = None,
        back: Map | None = None,
    ) -> Tensor:
        """The shard in the target layout. If the collective has `started`, that gives it."""
        if not (x.requires_grad and (router := host_router(self.rank)) and torch.is_grad_enabled()):
            return self._node(x, origin, started, back)
        if started or back:
            return router.mark(self, x, self._node(x, origin, started, back))
        return router.route(self, x, lambda plan: plan._node(x, origin, None, None))

    def _node(
        self, x: Tensor, origin: Cause | None, started: Wait[Tensor] | None, back: Map | None
    ) -> Tensor:
        if self.communicates and consistency.is_first_call(self.rank):
            step = f"redistributes {x.dtype} {self.source} to {self.target}"
            consistency.same_step(self.rank, step)
        self.prepare(x.requires_grad and torch.is_grad_enabled())
        there, own_back = self.maps(origin)
        early = [started] if started else []
        first = (lambda t: early.pop()() if early else there(t)) if early else there
        return linear(x, first, back or own_back)


def _run(steps: list[LocalStep], x: Tensor, origin: Cause | None, descent: int = 0) -> Tensor:
    x = torch.detach(x)
    if steps and x.is_sparse:
        x = x.new_empty(x.shape, layout=torch.strided) if x.is_meta else x.to_dense()
    for step in steps:
        x = step(x, origin, descent)
    return x


class Redistributions(PlanCache[tuple[Layout, Layout, Layout], Redistribution]):
    """A rank's plans, by the layouts of source, target and gradient."""


def redistribution(
    rank: Rank, source: Layout, target: Layout, gradient: Layout | None = None
) -> Redistribution:
    key, cache = (source, target, gradient or target), rank.caches[Redistributions]
    return cache.get(key) or cache.put(key, Redistribution(rank, *key), rank.step)
