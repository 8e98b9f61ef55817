"""One unit: its stage computes and describes it, and then every stage repeats it with ghosts."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module, Parameter

from ..._sharding.layout import Layout
from ..base import Args, Function, Kwargs, ParallelError, no_dispatch, tensors_in, user_line
from ..base.torch_private import is_only_user_of_memory, next_node_number, node_number
from ..tensor import alias, generator, held_layout, layout_of, meta, tag
from .descriptions import Description, Outline, Surroundings, pickled, unpickled
from .draws import Draws
from .ghosts import Aliases, Ghost, Slot, WalkOrigin, ghost_of, memory_of
from .weights import Member, Weights


class UnitCall(NamedTuple):
    name: object  # the same on all stages
    run: Function
    args: Args
    kwargs: Kwargs
    modules: Sequence[Module] = ()  # the one that is called, and those in it
    members: Sequence[Member] = ()  # their weights
    number: int | None = None  # of that module in the model
    reads_values: bool = False  # whether its description is known to depend on them

    def inputs(self) -> list[Tensor]:
        """An object's own tensors count, but not those deeper in it, as in a cache."""
        given = [*self.args, *self.kwargs.values()]
        records = (v for v in given if self.modules and not (isinstance(v, Tensor) or callable(v)))
        found = tensors_in([given, *(getattr(record, "__dict__", None) for record in records)])
        return list({id(tensor): tensor for tensor in found}.values())


class Unit:
    """Dispatch must be off, except for `compute`."""

    def __init__(
        self,
        origin: WalkOrigin,
        weights: Weights,
        call: UnitCall,
        inputs: list[Tensor],
        watched: list[object],
    ) -> None:
        self.origin, self.weights, self.call, self.inputs = origin, weights, call, inputs
        self.rank = origin.stages.rank
        objects = [*call.args, *call.kwargs.values(), *watched] if call.modules else []
        given = [*inputs, *(member.tensor for member in call.members)]
        self.around = Surroundings(given, objects, [*call.modules])
        self.used: list[Tensor | None] = []  # in place of each input
        self.values: list[Tensor] = []  # of the new tensors, and then of those that it changes

    def _with_values(self, value: object) -> object:
        """A module may change a list or a dict, which therefore keeps its ghosts."""
        if isinstance(value, Tensor):
            return next(used for t, used in zip(self.inputs, self.used) if t is value)
        is_copied = type(value) is tuple or (type(value) is list and not self.call.modules)
        if isinstance(value, (tuple, list)) and is_copied:
            return type(value)(map(self._with_values, value))
        return value

    def compute(self, known: Description | None, is_asked: bool) -> Description:
        rank, call, step = self.rank, self.call, self.rank.step
        assert step
        with no_dispatch():
            args = [*map(self._with_values, call.args)]
            kwargs = {name: self._with_values(value) for name, value in call.kwargs.items()}
            self.around.remember(is_asked)
            before = Draws.now(rank) if is_asked and not rank.is_dry_run else None
        streams, first_node = rank.caches[generator.Streams], next_node_number()
        router, tokens, step.written = rank.router, streams.tokens, WeakSet()
        rank.router = None
        try:
            result = call.run(*args, **kwargs)
            with no_dispatch():
                tokens = streams.tokens - tokens
                description = self._described(result, set(step.written), known, tokens)
                if is_asked:
                    self._check_weights(first_node)
                if draws := before and Draws.now(rank).beyond(before, tokens):
                    return description._replace(draws=draws, is_reusable=False)
                return description
        finally:
            rank.router, step.written = router, None

    def _described(
        self, result: object, written: set[UntypedStorage], known: Description | None, tokens: int
    ) -> Description:
        rank, around, chunk = self.rank, self.around, self.origin.stages.chunk
        weights = self._written_weights(written)
        changed = [i for i in range(len(self.inputs)) if self._is_changed(i, written)]
        attributes = (*(known.attributes if known else ()), *around.kept_tensors(written))
        attributes = tuple(dict.fromkeys(attributes))
        changes, renewed = around.changes(attributes, written)
        data, new = pickled((result, changes), self._names(changed, renewed))
        new = [ghost.on(chunk) if (ghost := ghost_of(t)) else t for t in new]
        self.values = values = [*new, *map(self._new_value, changed)]
        if any(value.layout is not torch.strided for value in values):
            raise ParallelError(
                f"The call at {user_line()} gives a sparse tensor to the code between pipeline "
                "stages. Keep it inside one stage's module, or use to_dense()."
            )
        slots = [Slot.of(rank, value) for value in values]
        outline = Outline(
            data, (*slots[: len(new)],), (*zip(changed, slots[len(new) :]),), weights, tokens
        )
        layouts = tuple(Layout(rank.world, held_layout(rank, value).cuts) for value in values)
        memories = [*map(memory_of, (*self.used, *new))]
        firsts = enumerate(map(memories.index, memories[len(self.used) :]), len(self.used))
        views = tuple(None if first == i else first for i, first in firsts)
        return Description(outline, layouts, views, attributes, None, not self.call.reads_values)

    def _names(self, changed: list[int], renewed: list[object]) -> dict[int, tuple[str, int]]:
        """By their ids here, the objects that all stages have."""
        known = self.around.known
        names = {id(value): ("known", i) for i, value in reversed([*enumerate(known)])}
        for value in renewed:
            names.pop(id(value), None)
        for i in changed:
            names[id(self.inputs[i])] = names[id(self.used[i])] = "known", i
        for i, tensor in enumerate(known[: len(self.inputs) + len(self.call.members)]):
            if weight := self.weights.by_id.get(id(tensor)):
                names |= {
                    id(t): ("known", i)
                    for t in (weight.local, *weight.loans.values())
                    if t is not None
                }
        return names

    def _written_weights(self, written: set[UntypedStorage]) -> tuple[int, ...]:
        """Their memory is taken out of `written`."""
        given = (*self.inputs, *(member.tensor for member in self.call.members)) if written else ()
        found, stage = [], self.origin.stages.chunk % self.origin.stages.count
        for weight in filter(None, (self.weights.by_id.get(id(tensor)) for tensor in given)):
            if (memory := memory_of(weight.loans.get(stage, weight.local))) and memory in written:
                written.remove(memory)
                found.append(weight.number)
        return tuple(found)

    def _is_changed(self, index: int, written: set[UntypedStorage]) -> bool:
        used, ghost = self.used[index], ghost_of(self.inputs[index])
        assert used is not None
        if written and memory_of(meta.known_twin(self.rank, used)) in written:
            return True
        return bool(ghost and ghost.slot != Slot.of(self.rank, used))

    def _new_value(self, index: int) -> Tensor:
        """A tensor that all stages had is to become a ghost, and its value another object."""
        used = self.used[index]
        assert used is not None
        if ghost_of(self.inputs[index]):
            return used
        if not (self.rank.is_dry_run or is_only_user_of_memory(used)):
            raise ParallelError(
                f"The write at {user_line()} puts one pipeline stage's values into a view, or a "
                "tensor with views, that all stages have. Write to a clone(), or use an operator "
                "that is not in place."
            )
        used = meta.known_twin(self.rank, used)
        return tag(alias(used), layout_of(used))

    def _check_weights(self, first_node: int) -> None:
        """No other stage would know of the gradient of a parameter that it reaches otherwise."""
        stages = self.origin.stages
        nodes = [value.grad_fn for value in self.values if self.call.modules]
        seen = set(nodes)
        for node in filter(None, nodes):
            if isinstance(leaf := getattr(node, "variable", None), Parameter):
                weight, stage = self.weights.by_id.get(id(leaf)), stages.chunk % stages.count
                if not weight or (weight.home != stage and leaf is not weight.loans.get(stage)):
                    raise ParallelError(
                        f"The module at {user_line()} uses a parameter that its pipeline stage "
                        "does not have. Make it an attribute of that module, or pass it to it."
                    )
            elif node_number(node) >= first_node:
                parents = [parent for parent, _ in node.next_functions]
                nodes += compress(parents, [parent not in seen for parent in parents])
                seen.update(parents)

    def repeat(self, description: Description, number: int, chunk: int) -> object:
        """The result with ghosts, which also take their places in what the unit has changed."""
        outline = description.outline
        values: Sequence[Tensor | None] = self.values or [None for _ in description.layouts]
        slots = *outline.slots, *(slot for _, slot in outline.written)
        facts = enumerate(zip(slots, description.layouts, values))
        ghosts = [Ghost(self.origin, (number, i), chunk, *each) for i, each in facts]
        memories = [ghost.memory if (ghost := ghost_of(t)) else Aliases() for t in self.inputs]
        for (index, _), ghost in zip(outline.written, ghosts[len(outline.slots) :]):
            ghost.memory = memory = memories[index]
            memory.is_split |= memory.chunk not in (None, chunk)
            memory.chunk, memory.writes = chunk, memory.writes + 1
            ghost.is_view = bool((before := ghost_of(self.inputs[index])) and before.is_view)
            ghost.haunt(self.inputs[index])
        for view, ghost in zip(description.views, ghosts):
            ghost.memory = ghost.memory if view is None else memories[view]
            ghost.is_view = view is not None
            memories.append(ghost.memory)
        for ghost in ghosts:
            ghost.writes = ghost.memory.writes
        self.weights.note_writes(outline.weights)
        new = [ghost.tensor() for ghost in ghosts[: len(outline.slots)]]
        result, changes = unpickled(outline.pickled, known=self.around.known, new=new)
        self.around.apply(changes, description.attributes)
        return result
