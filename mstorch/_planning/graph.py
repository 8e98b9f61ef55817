"""A dry run as a graph: which operator reads which value, and what backward will keep of it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from math import prod
from typing import Any, NamedTuple

import torch

from .._runtime.base import Function, map_tensors, no_dispatch, tensors_in, user_line
from .._runtime.base.torch_private import in_custom_function, in_reentrant_checkpoint
from .._runtime.data_parallel import SavedTensor, SparseGrads, original_of
from .._runtime.dispatch import Constrained, OpEvent, OpKey, OpPlan, PlanCursor, Rule
from .._runtime.manual import ManualCollective
from .._runtime.state import Rank
from .._runtime.step import Batch, Reachable
from .._runtime.tensor import (
    Role,
    global_shape,
    held_layout,
    is_optimizer_state,
    is_unplaced,
    layout_of,
    meta,
    role_of,
)
from .._sharding.arrange import Arrangement
from .._sharding.layout import Layout
from .._sharding.signature import Signature
from .observer import PlanWriter
from .report import Op, Plan


class NodeRole(Enum):
    FREE = "the search chooses its layouts"
    FIXED = "the user, a file or an earlier call has chosen them"
    FOLLOWS = "a view or a write: it runs where its first input is"


class Read(NamedTuple):
    """An input of an operator."""

    node: Node
    output: int
    tracked: bool  # a gradient flows back
    saved: bool  # it is kept for backward


@dataclass(eq=False)
class Node:
    """An operator call, or with no `reads` a parameter, an input or a constant."""

    role: NodeRole
    traced: Arrangement  # as it ran
    widths: tuple[int, ...]  # bytes to an element of each output
    reads: tuple[Read, ...] = ()
    rule: Rule | None = None
    signature: Signature | None = None
    key: OpKey | None = None
    writes: bool = False
    free: bool = False  # a view or a bare redistribution computes nothing
    flops: int = 0  # of the global product, if it is one
    saved: tuple[bool, ...] = ()  # which outputs it keeps for backward
    parameter: Any = None  # its `widths` are those of its use, which may be in another type
    trained: bool = False
    sparse: bool = False  # a parameter whose gradient is rows

    @property
    def origin(self) -> Node:
        """The node behind a chain of views and casts."""
        return self.reads[0].node.origin if self.role is NodeRole.FOLLOWS else self


@dataclass
class Graph:
    world: int
    nodes: list[Node] = field(default_factory=list)  # producers first
    backward: bool = False
    states: float = 2.0  # tensors of optimizer state for each trained one; Adam's if unknown
    regathers: bool = False  # whether backward gathers sharded parameters again
    obstacle: str = ""  # why its layouts must stay as they are

    def readers(self) -> dict[tuple[Node, int], list[tuple[Node, int]]]:
        """For each output, the operators that read it in order, and as which input."""
        found: dict[tuple[Node, int], list[tuple[Node, int]]] = {
            (node, i): [] for node in self.nodes for i in range(len(node.widths))
        }
        for node in self.nodes:
            for i, read in enumerate(node.reads):
                found[read.node, read.output].append((node, i))
        return found


def resting(inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Arrangement:
    """The arrangement of a step whose work is not split between ranks."""
    return Arrangement({}, tuple(inputs), tuple(inputs), tuple(outputs), tuple(inputs))


def _memory(tensor: Any) -> Any:
    return None if tensor.is_sparse else tensor.untyped_storage()


class GraphObserver(PlanWriter):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.graph = Graph(rank.world)
        self.values: dict[Any, tuple[Node, int]] = {}  # by id, and by memory and shape for aliases
        self.alive: list[Any] = []  # so that no id is used twice
        self.sums: list[Any] = []  # partial sums that are not yet taken
        self.saved: list[Any] = []  # by the running operator
        self.unread: set[Node] = set()  # parameters that no operator has placed yet
        self.hidden: list[Node] = []  # the operators of the latest autograd.Function

    def handle(self, event: object) -> None:
        if isinstance(event, SavedTensor):
            self.saves(event.tensor)
        elif isinstance(event, ManualCollective):
            where = f"the {event.name} at {user_line()}"
            self.graph.obstacle = f"{where} depends on the layouts as they are."
        elif isinstance(event, Constrained):
            layouts = resting(*[[held_layout(self.rank, event.result)]] * 2)
            node = Node(NodeRole.FIXED, layouts, (event.result.element_size(),), free=True)
            self._add(node, [event.tensor], [event.result], [False])
        else:
            super().handle(event)

    def saves(self, tensor: Any) -> None:
        if not self.saw_backward:  # Later micro-batches take the room of the first.
            self.saved.append(tensor)
            if self.hidden:
                self._saved_by_function(tensor)

    def _saved_by_function(self, tensor: Any) -> None:
        """An autograd.Function saves its tensors once its own operators have run."""
        with no_dispatch():
            found = self._find(tensor)
        for node in self.hidden:
            node.reads = tuple(r._replace(saved=r.saved or r[:2] == found) for r in node.reads)
            node.saved = tuple(kept or (node, i) == found for i, kept in enumerate(node.saved))

    @contextmanager
    def observing(self) -> Iterator[Plan]:
        kept: list[Any] = []

        def pack(tensor: Any) -> int:
            kept.append(tensor)
            self(SavedTensor(tensor))
            return len(kept) - 1

        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(pack, kept.__getitem__),
                super().observing() as plan,
            ):
                yield plan
        finally:
            kept.clear()

    def _note(self, tensor: Any, node: Node, output: int) -> None:
        memory = _memory(tensor)
        self.alive.append((tensor, memory))
        self.values[id(tensor)] = node, output
        self.values.setdefault((id(memory), global_shape(tensor)), (node, output))
        if getattr(tensor, "_pending", None):
            self.sums.append(tensor)

    def _find(self, tensor: Any) -> tuple[Node, int] | None:
        for term in [term for term in self.sums if term._pending.result is not None]:
            self._note(term._pending.result, *self.values[id(term)])
        self.sums = [term for term in self.sums if term._pending.result is None]
        if (weight := original_of(tensor)) is not None:
            node, _ = self.values.get(id(weight)) or self._source(weight)
            node.widths = (tensor.element_size(),)
            return node, 0
        if id(tensor) in self.values or isinstance(tensor, torch.nn.Parameter) or tensor.is_sparse:
            return self.values.get(id(tensor))
        return self.values.get((id(_memory(tensor)), global_shape(tensor)))

    def _source(self, tensor: Any) -> tuple[Node, int]:
        layouts = resting([], [held_layout(self.rank, tensor)])
        node = Node(NodeRole.FIXED, layouts, (tensor.element_size(),))
        if isinstance(tensor, torch.nn.Parameter):
            node.parameter, node.trained = tensor, tensor.requires_grad
            self.unread.add(node)
        self.graph.nodes.append(node)
        self._note(tensor, node, 0)
        return node, 0

    def _is_update(self, tensor: Any) -> bool:
        """Gradients and optimizer state lie like their parameters, and are not the search's."""
        if isinstance(tensor, torch.nn.Parameter):
            return is_optimizer_state(tensor)
        given = self.rank.step and id(tensor) in self.rank.step.parts[Batch].given
        return self.saw_backward and bool(layout_of(tensor)) and not (given or self._find(tensor))

    def _add(
        self, node: Node, inputs: Sequence[Any], outputs: Sequence[Any], saved: list[bool]
    ) -> None:
        if (self.rank.step and self.rank.step.backward) or any(map(self._is_update, inputs)):
            return
        tracked = any(out.requires_grad for out in outputs) and torch.is_grad_enabled()
        node.reads = tuple(
            Read(*(self._find(t) or self._source(t)), tracked and t.requires_grad, kept)
            for t, kept in zip(inputs, saved)
        )
        for tensor, read in zip(inputs, node.reads):
            read.node.sparse |= bool(
                self.rank.step and id(tensor) in self.rank.step.parts[SparseGrads].tables
            )
        if node.role is not NodeRole.FOLLOWS:
            for source in self.unread.intersection(read.node.origin for read in node.reads):
                self.unread.remove(source)
                source.role = node.role
        self.graph.nodes.append(node)
        for i, out in enumerate(outputs):
            self._note(out, node, i)

    def computed(self, event: OpEvent) -> Op | None:
        op, plan = super().computed(event), event.plan
        self.graph.regathers |= bool(self.rank.step and self.rank.step.drops_weights)
        if not (is_hidden := in_custom_function()):
            self.hidden.clear()
        elif in_reentrant_checkpoint():
            self.graph.obstacle = (
                f"a checkpoint hides its backward in an autograd.Function at {user_line()}. "
                "Give it use_reentrant=False."
            )
        kept = [_memory(tensor) for tensor in self.saved]
        self.saved.clear()
        if op is None or plan is None or not plan.held:
            return op

        def is_kept(tensor: Any) -> bool:
            return any(_memory(tensor) is memory for memory in kept)

        inputs, outputs = event.inputs, tensors_in(event.result)
        node = self._node(plan, op, outputs)
        node.saved = tuple(map(is_kept, tensors_in(event.local_result)))
        if plan.rule and plan.rule.flops and plan.context:
            node.flops = _global_flops(plan.rule.flops, inputs, event.local_args, outputs[0])
        # A product keeps a side for the other's gradient, also if its local code redistributes it.
        shards = tensors_in(event.local_args)
        saved = [
            is_kept(t) or bool(node.flops and kept and _serves_gradient(i, shards))
            for i, t in enumerate(shards)
        ]
        if is_hidden:  # A Function gets gathered inputs, and no plan reaches into it.
            node.role = NodeRole.FIXED
            self.hidden.append(node)
        if plan.is_inplace or plan.has_strategy or {*map(id, outputs)}.isdisjoint(map(id, inputs)):
            self._add(node, inputs, outputs[: len(node.widths)], saved)
        return op

    def _node(self, plan: OpPlan, op: Op, outputs: list[Any]) -> Node:
        context, rule, role = plan.context, plan.rule, NodeRole.FIXED
        if context is None or rule is None:
            layouts = resting(plan.stored, [held_layout(self.rank, out) for out in outputs])
            return Node(
                role, layouts, tuple(out.element_size() for out in outputs), writes=plan.is_inplace
            )
        loaded = self.rank.step and op.key in self.rank.step.parts[PlanCursor].choices
        if not plan.has_strategy and (plan.is_inplace or rule.follows_input):
            role = NodeRole.FOLLOWS
        elif op.key and not (plan.has_strategy or loaded):
            role = NodeRole.FREE
        widths = tuple(out.element_size() for out in outputs[: len(plan.outputs)])
        facts = rule, context.signature, op.key, plan.is_inplace, rule.view
        return Node(role, context.layouts, widths, (), *facts)

    def finished(self, result: object, found: Reachable, planned: Container[str] = ()) -> Graph:
        """The graph of a dry run that has returned. A file places the `planned` parameters."""
        graph, rank, tensors = self.graph, self.rank, [*found.tensors.values()]
        training = any(module.training for module in found.modules) or not found.modules
        originals = {id(twin): original for original, twin in rank.caches[meta.Twins].values()}
        with no_dispatch():
            later = training and any(t.requires_grad for t in tensors_in(result))
            graph.backward = self.saw_backward or later
            for node in (node for node in graph.nodes if node.parameter is not None):
                twin = node.parameter
                node.traced = resting([], [held_layout(rank, twin)])
                free = is_unplaced(originals.get(id(twin), twin)) and twin.name not in planned
                if node in self.unread or not free:
                    node.role = NodeRole.FREE if free else NodeRole.FIXED
            self._add_unused(tensors)
            graph.states = _states(tensors)
        return graph

    def _add_unused(self, tensors: Sequence[Any]) -> None:
        """A parameter that the call does not read still takes its room."""
        for tensor in tensors:
            if isinstance(tensor, torch.nn.Parameter) and not is_optimizer_state(tensor):
                twin = meta.twin(self.rank, tensor)
                if id(twin) not in self.values:
                    self._source(twin)[0].trained = False


def _serves_gradient(index: int, operands: Sequence[Any]) -> bool:
    """Whether another factor of a product needs a gradient. A bias has fewer dimensions."""
    others = (t for i, t in enumerate(operands) if i != index)
    return any(t.requires_grad and (t.ndim > 1 or len(operands) == 2) for t in others)


def _global_flops(flops: Function, inputs: Sequence[Any], args: Sequence[Any], out: Any) -> int:
    def like(tensor: Any) -> torch.Tensor:
        return torch.empty(global_shape(tensor), device="meta")

    likes = map(like, inputs)
    return flops(like(out), *map_tensors(lambda _: next(likes), list(args)))


def _states(tensors: Sequence[Any]) -> float:
    """Elements of optimizer state for each trained one."""
    states = [t for t in tensors if is_optimizer_state(t)]
    trained = sum(prod(global_shape(t)) for t in tensors if t.requires_grad)
    if not states or not trained:
        return Graph.states
    sizes = (prod(global_shape(t)) for t in states if role_of(t) is not Role.HOST_COUNTER)
    return sum(sizes) / trained
