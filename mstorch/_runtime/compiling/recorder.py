"""Writing down the kernels that the engine runs on shards, as a graph."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import getitem
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from ..._sharding.layout import Box, Shape
from ..base import Args, Function, Kwargs, Map, map_tensors, no_dispatch, tensors_in
from ..base.generators import draws_by_default
from ..base.kernel_facts import KernelRecorder, is_sized_by_values, kernel_of, written_by
from ..base.torch_private import (
    Overload,
    argument_types,
    in_custom_function,
    root_of,
    shares_storage,
)
from ..comm import MAIN, Group, Request, Transport, Wait
from .operators import Communication, dropout_mask, redistribute
from .paths import READS_VALUES, WRITES, Uncompilable

T = TypeVar("T")
aten = torch.ops.aten


class GraphInput(NamedTuple):
    """An input of the graph: what `make` gives for an earlier one, or else a slot's tensor."""

    number: int
    make: Map | None = None
    tracked: bool = False


class _Silent(Transport):
    def __init__(self, real: Transport) -> None:
        super().__init__(real.rank, real.world)
        self.real, self.is_communicating = real, False

    def start(self, request: Request) -> Wait[Tensor]:
        if not self.is_communicating:
            raise Uncompilable("has an exchange of its own with the other ranks")
        return request.sends[request.group.index(self.rank)].clone

    def gather_objects(self, value: T, group: Group | None, why: str) -> list[T]:
        raise Uncompilable("has an exchange of its own with the other ranks")

    def prepare(self, group: Group, channel: int = MAIN) -> None:
        self.real.prepare(group, channel)


def _place(tensor: Tensor) -> object:
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()


class GraphRecorder(KernelRecorder):
    """The rank's tracer. Kernels run to give shapes and strides, and their values mean nothing."""

    def __init__(self, transport: Transport) -> None:
        super().__init__()
        self.silent = _Silent(transport)
        self.transport: Transport = self.silent
        self.graph = fx.Graph()
        self.tokens = self.last_input = self.graph.placeholder("tokens")
        self.turn: fx.Node | None = None
        self.draws, self.communications = 0, list[Communication]()
        self.sources: dict[fx.Node, GraphInput] = {}
        self.weights: set[fx.Node] = set()
        self.inputs: list[Tensor] = []
        self.known: dict[int, tuple[Tensor, object, fx.Node]] = {}  # The tensor keeps its id taken.
        self.tracked = self.may_draw = False  # of the running operator

    def _note(self, tensor: Tensor, node: fx.Node) -> Tensor:
        if tensor.layout is not torch.strided:
            raise Uncompilable("makes a sparse tensor")
        self.known[id(tensor)] = tensor, _place(tensor), node
        return tensor

    def add_input(self, tensor: Tensor, source: GraphInput, is_weight: bool) -> Tensor:
        with self.graph.inserting_after(self.last_input):
            node = self.last_input = self.graph.placeholder(f"input_{len(self.sources)}")
        self.sources[node] = source
        self.weights.update([node] * is_weight)
        self.inputs.append(tensor)
        return self._note(tensor, node)

    def node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self.known:
            self._recognise(tensor)
        _, place, node = self.known[id(tensor)]
        if place != _place(tensor):
            raise Uncompilable("reads a view that came from other ranks, after a write to its base")
        return node

    def _recognise(self, tensor: Tensor) -> None:
        """No mode sees `as_subclass`. Anything else is a constant that a rule has made or kept."""
        kin = [entry for entry in self.known.values() if shares_storage(entry[0], tensor)]
        for other, place, node in reversed(kin):
            if place == _place(tensor) and not tensor.requires_grad:
                self._note(tensor, self.graph.call_function(aten.detach.default, (node,)))
                return
            if (
                place == _place(tensor)
                and other.requires_grad
                and root_of(other) is root_of(tensor)
            ):
                self._note(tensor, node)
                return
        if kin or tensor.requires_grad:
            raise Uncompilable("reaches a tensor that is not among its arguments")
        self.add_input(tensor, GraphInput(0, lambda _: tensor), False)

    def _operand(self, tensor: Tensor) -> fx.Node:
        node, is_cut_off = (
            self.node_of(tensor),
            tensor.requires_grad and not torch.is_grad_enabled(),
        )
        return self.graph.call_function(aten.detach.default, (node,)) if is_cut_off else node

    def __torch_dispatch__(
        self, func: Overload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        with no_dispatch():
            tensors = tensors_in((args, kwargs))
            if self.silent.is_communicating and any(id(tensor) in self.known for tensor in tensors):
                raise Uncompilable("sends messages that depend on a tensor's values")
            if self.is_paused or _are_meta(tensors):  # Plans ask meta tensors about strides.
                return func(*args, **kwargs)
            func = aten.clone.default if func is aten.lift_fresh.default else func
            given = dict(zip(argument_types(func), args), **kwargs)
            self._check(func, args, given)
            with _keeping_generators() if _draws(func, given) else nullcontext():
                result = func(*args, **kwargs)
            if not _are_meta(tensors_in(result)):
                self._add(func, args, kwargs, result)
            return result

    def _add(self, func: Overload, args: Args, kwargs: Kwargs, result: object) -> None:
        node = self.graph.call_function(func, *map_tensors(self._operand, ((*args,), {**kwargs})))
        if isinstance(result, Tensor):
            self._note(result, node)
        for i, out in enumerate(result if isinstance(result, (tuple, list)) else ()):
            if isinstance(out, Tensor):
                self._note(out, self.graph.call_function(getitem, (node, i)))

    def _check(self, func: Overload, args: Args, given: Kwargs) -> None:
        if kernel_of(func).reads_value or is_sized_by_values(func, args, given):
            raise Uncompilable(READS_VALUES)
        if self.tracked and in_custom_function():
            raise Uncompilable("has a backward in Python")
        if _draws(func, given) and (given.get("generator") or not self.may_draw):
            raise Uncompilable("draws random numbers")
        if given.get("storage_offset") is not None and self._is_outer(args[0]):
            raise Uncompilable("depends on where an input lies in its memory")
        for target in written_by(func, (), given):
            if self._is_outer(target):
                raise Uncompilable(WRITES)
            if target.requires_grad and not torch.is_grad_enabled():
                raise Uncompilable("writes to an activation under no_grad")

    def _is_outer(self, tensor: Tensor) -> bool:
        return any(shares_storage(tensor, given) for given in self.inputs)

    def linear(self, x: Tensor, there: Map, back: Map) -> Tensor:
        tracked = x.requires_grad and torch.is_grad_enabled()
        with self.paused():
            probe, self.silent.is_communicating = x.new_zeros(x.shape), True
            shape = there(probe).shape
            if tracked:
                back(probe.new_zeros(shape))
            self.silent.is_communicating = False
            result = probe.new_ones(shape, requires_grad=tracked).clone()
            self.communications.append(communication := Communication(there, back))
            add = self.graph.call_function
            turn = self.turn or add(aten.zeros.default, ([],), {"device": x.device})
            both = add(
                redistribute, (self._operand(x), turn, communication.number, False, list(shape))
            )
            self.turn = add(getitem, (both, 1))
            return self._note(result, add(getitem, (both, 0)))

    def is_weight(self, x: Tensor, gathers: bool) -> bool:
        node = self.known[id(x)][2] if id(x) in self.known else None
        return node in self.weights or (gathers and node in self.sources)

    def outside(self, x: Tensor, make: Map, shape: Shape, dtype: torch.dtype) -> Tensor:
        tracked = x.requires_grad and torch.is_grad_enabled()
        with self.paused():
            index = [*self.sources].index(self.node_of(x))
            made = torch.ones_like(x, dtype=dtype) if x.shape == shape else x.new_ones(shape)
            return self.add_input(
                made.requires_grad_(tracked), GraphInput(index, make, tracked), True
            )

    def mask(self, like: Tensor, box: Box, shape: Shape, keep: float, kept: float) -> Tensor:
        with self.paused():
            token = self.graph.call_function(aten.select.int, (self.tokens, 0, self.draws))
            where = [span.start for span in box], list(like.shape), list(shape)
            facts = token, *where, float(keep), float(kept), like.dtype, like.device
            self.draws += 1
            return self._note(
                like.new_ones(like.shape), self.graph.call_function(dropout_mask, facts)
            )

    def finish(self, outputs: Sequence[Tensor]) -> tuple[Function, list[bool]]:
        """The graph as a function, and which of the tokens and the sources it takes."""
        with no_dispatch():
            self.graph.output((*map(self.node_of, outputs), *filter(None, [self.turn])))
        self.graph.eliminate_dead_code()
        inputs = [self.tokens, *self.sources]
        used = [bool(node.users) for node in inputs]
        for node in inputs:
            if not node.users:
                self.graph.erase_node(node)
        return fx.GraphModule(torch.nn.Module(), self.graph).forward, used


def _keeping_generators() -> AbstractContextManager[object]:
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(gpus)


def _are_meta(tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and all(tensor.is_meta for tensor in tensors)


def _draws(func: Overload, given: Kwargs) -> bool:
    return bool(given.get("generator")) or draws_by_default(func, (), given)
