"""Gradients that are summed within each host and not between hosts, for AdaSum.

Where backward would sum over n hosts, each host multiplies its own term by n instead. From there
on the true gradient is the mean of the hosts' values, so a term that all hosts compute alike, such
as that of a penalty, can be added as it is. That holds only as long as no other host is involved on
the way to the weights. So it is done only for tensors that a host has computed alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._sharding.hosts import across_hosts, axes_of, bits_of, replica_bits
from ..._sharding.layout import Cut, Layout
from ..base import ParallelError, user_line
from ..base.torch_private import next_node_number, node_number
from ..comm import MIRROR
from ..state import Rank
from ..tensor import held_layout
from .autograd import linear
from .peers import Peers

if TYPE_CHECKING:
    from .plans import Redistribution

_EVERY_BIT = -1


class ByHost:
    """The part of a step whose root holds an AdaSum wrapper."""

    def __init__(self) -> None:
        self.weights: frozenset[int] = frozenset()  # the ids of the wrappers' weights
        self.taken: set[int] = set()  # of those whose gradients have been taken by host
        self.router: HostRouter | None = None  # while a gradient function takes them
        self.hosts_differ = False  # whether any gradient had terms on several hosts


def host_router(rank: Rank) -> HostRouter | None:
    step = rank.step
    return step.parts[ByHost].router if step and ByHost in step.parts else None


def sparse_refusal(table: Tensor) -> ParallelError:
    return ParallelError(
        f"At {user_line()}, {getattr(table, 'name', 'a table')} gets a sparse gradient on several "
        "hosts, and AdaSum combines only dense ones. Use a dense lookup, shard the table over all "
        "ranks, or give it to another optimizer."
    )


class HostRouter:
    """Sees each redistribution of a forward pass that needs a gradient."""

    def __init__(self, rank: Rank, part: ByHost) -> None:
        assert rank.step is not None
        self.rank, self.step, self.part = rank, rank.step, part
        self.first_node = next_node_number()
        self.marks: dict[Node, int] = {}  # the bits between hosts that a node itself spans
        self.spans: dict[Node, int] = {}  # those that it or any of its ancestors spans

    def route(
        self, plan: Redistribution, x: Tensor, run: Callable[[Redistribution], Tensor]
    ) -> Tensor:
        """What `run(plan)` gives for `x`, with a backward that keeps the hosts apart."""
        bits = across_hosts(plan.gradient) & replica_bits(plan.source)
        bits &= ~self._span_of(x) if bits and not (x.is_sparse or plan.source.in_use) else 0
        return self.mark(plan, x, self._apart(plan, bits, run) if bits else run(plan))

    def mark(self, plan: Redistribution, x: Tensor, result: Tensor) -> Tensor:
        bits = across_hosts(plan.source) | across_hosts(plan.gradient)
        if bits and result is not x and (node := result.grad_fn):
            self.marks[node] = self.marks.get(node, 0) | bits
        return result

    def looked_up(self, plan: Redistribution, table: Tensor, rows: Tensor) -> Tensor:
        """Note a lookup whose gradient is sparse."""
        if id(table) in self.part.weights and replica_bits(plan.source):
            raise sparse_refusal(table)
        return self.mark(plan, table, rows)

    def _span_of(self, x: Tensor) -> int:
        """The bits between hosts along which `x`, or what it is computed from, is divided."""
        if x.grad_fn is None:
            return across_hosts(held_layout(self.rank, x))
        spans, stack = self.spans, [x.grad_fn]
        while stack:
            node = stack[-1]
            if (leaf := getattr(node, "variable", None)) is not None:
                spans[node] = across_hosts(held_layout(self.rank, leaf))
            elif node_number(node) < self.first_node:  # Its history went unseen.
                spans[node] = _EVERY_BIT
            elif node not in spans:
                parents = [parent for parent, _ in node.next_functions if parent]
                if unknown := [parent for parent in parents if parent not in spans]:
                    stack += unknown
                    continue
                spans[node] = self.marks.get(node, 0)
                for parent in parents:
                    spans[node] |= spans[parent]
            stack.pop()
        return spans[x.grad_fn]

    def _apart(
        self, plan: Redistribution, bits: int, run: Callable[[Redistribution], Tensor]
    ) -> Tensor:
        """Redistribute as if the hosts along `bits` were one, and then take this host's block."""
        rank, step, part, target = self.rank, self.step, self.part, plan.target
        cuts, box, terms = list(target.cuts), [], bits_of(plan.gradient.partial)
        for dim, cut in enumerate(target.cuts):
            is_divided = bits_of(cut.axes) & bits
            box.append(cut.span(rank.index) if is_divided else slice(None))
            if is_divided:
                cuts[dim], terms = Cut.even(target.shape[dim]), terms | bits_of(cut.axes)
        whole = Layout(rank.world, cuts)
        shape, own = whole.local_shape(rank.index), tuple(box)
        hosts = Peers(rank, rank.mesh.group(axes_of(bits)), "sums a gradient between hosts")
        plan.prepare(True, MIRROR)  # A recomputation runs the plan as it is, in backward.
        part.hosts_differ = True

        def there(x: Tensor) -> Tensor:
            return torch.detach(x if whole is target else x[own])

        def back(grad: Tensor) -> Tensor:
            if whole is not target:
                block, grad = grad, grad.new_zeros(shape)
                grad[own] = block.detach()
            # A gradient that is taken inside the forward pass is a global value like any other.
            is_outermost = part.router is not None and not step.gradient_depth
            return grad * hosts.size if is_outermost else hosts.all_reduce(grad.contiguous())

        within = plan.toward(whole, whole.with_partial(axes_of(terms & ~bits)))
        return linear(run(within), there, back)

    def forget_graph(self) -> None:
        self.marks.clear()
        self.spans.clear()
        self.first_node = next_node_number()
