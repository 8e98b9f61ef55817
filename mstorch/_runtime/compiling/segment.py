"""The calls that are waiting to run as one graph, and the tensors that stand for their results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, cast
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._sharding.layout import Layout
from ..base import Function, no_dispatch, tensors_in, with_tensors
from ..base.torch_private import (
    CompileOptions,
    detached_as,
    in_backward,
    saved_tensors_hooks,
    without_function_modes,
)
from ..dispatch import replace_with, resolve, without_tripwire
from ..state import Rank
from ..tensor import Pending, ShardedTensor, generator, pending_of
from ..tensor.rng import new_token
from .paths import Modes, TracedCall, TracedResult, Uncompilable, input_key
from .program import GraphProgram

if TYPE_CHECKING:
    from .trace import Trace


@dataclass
class _Views:
    """A graph returns no views, since writes must reach their bases. They are taken again."""

    call: TracedCall
    operands: list[Tensor]

    @cached_property
    def again(self) -> list[Tensor]:
        args, kwargs = with_tensors(self.call.arguments, self.operands)
        with self.call.modes.entered():
            return tensors_in(self.call.run(*args, **kwargs))


class Promised(Pending):
    """A result of a waiting call."""

    def __init__(self, segment: Segment, slot: int, result: TracedResult) -> None:
        self.segment, self.slot = segment, slot
        self.layout, self.is_ours = result.layout, result.is_ours
        self.views: _Views | None = None

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        self.segment.interrupt()
        if pending_of(tensor) is self:
            raise RuntimeError("This tensor has no value, since its compiled call has failed.")
        return resolve(rank, tensor, wanted)


def is_promised(tensor: Tensor) -> bool:
    return type(pending_of(tensor)) is Promised


def is_ours(tensor: Tensor) -> bool:
    """Whether it is of our class, or for a promised tensor, will stay so."""
    pending = pending_of(tensor)
    return pending.is_ours if isinstance(pending, Promised) else isinstance(tensor, ShardedTensor)


def surroundings() -> tuple[tuple[Function, Function] | None, bool]:
    """What must be the same for all calls of a graph."""
    return saved_tensors_hooks(), torch.is_inference_mode_enabled()


@dataclass
class CompileCache:
    """What one compiler has met on one rank."""

    options: CompileOptions
    calls: dict[object, TracedCall] = field(default_factory=dict)
    variants: int = 0  # how many compiled calls have left the known paths
    functions: dict[GraphProgram, Function] = field(default_factory=dict)
    # The slots that the latest forward has returned.
    returned: dict[TracedCall, tuple[int, ...]] = field(default_factory=dict)

    def compiled(self, program: GraphProgram) -> Function:
        if program not in self.functions:
            self.functions[program] = self.options.compile(program.function)
        return self.functions[program]

    def to_return(self, last: TracedCall, held: tuple[int, ...]) -> tuple[int, ...]:
        """A recomputation must save what its forward saved, even if hooks then kept more."""
        if not in_backward():
            self.returned[last] = held
        earlier = self.returned.get(last, held)
        return earlier if set(earlier).issuperset(held) else held


class Segment:
    def __init__(self, rank: Rank, memory: CompileCache, interrupt: Callable[[], None]) -> None:
        self.rank, self.step, self.memory, self.interrupt = rank, rank.step, memory, interrupt
        self.surroundings = surroundings()
        self.last: TracedCall | None = None
        self.size = 0  # how many slots are taken
        self.inputs: dict[int, Tensor] = {}  # by slot
        self.slot_of: dict[int, int] = {}  # by an input's id
        self.promised: list[ref[ShardedTensor]] = []
        self.tokens: list[int] = []
        self.trace: Trace | None = None

    def slot(self, tensor: Tensor, key: list[object]) -> int:
        """A new input adds its description to the key. Dispatch must be off."""
        if type(pending := pending_of(tensor)) is Promised and pending.segment is self:
            return pending.slot
        if pending and isinstance(pending.result, Tensor) and is_promised(pending.result):
            return self.slot(pending.result, key)
        tensor = resolve(self.rank, tensor)
        if id(tensor) not in self.slot_of:
            key.append(input_key(tensor))
            self.inputs[self.size], self.slot_of[id(tensor)] = tensor, self.size
            self.size += 1
        return self.slot_of[id(tensor)]

    def _traced(self) -> Trace:
        from .trace import Trace  # It registers operators and imports torch.fx, which few need.

        trace, self.trace = self.trace or Trace(self.rank, self.step, self.inputs), None
        return trace

    def learn(self, call: TracedCall) -> None:
        trace = self._traced()
        try:
            trace.learn(call)
            self.trace = trace
        except Uncompilable as why:
            call.refusal = str(why)
        except Exception as error:  # If the call is at fault, it fails again when it really runs.
            call.refusal = f"cannot be traced ({type(error).__name__}: {error})"

    def add(self, call: TracedCall, operands: list[Tensor], is_shared: bool) -> object:
        """What the call returns, for now. Its tokens are drawn at once, in the program's order."""
        self.last, self.size, made = call, call.first_result + len(call.results), []
        if call.draws:
            with generator.shared_generator(self.rank, is_shared, new_token):
                self.tokens += [new_token() for _ in range(call.draws)]
        views = None
        for slot, result in enumerate(call.results, call.first_result):
            if result.operand is not None:
                made.append(operands[result.operand])
                continue
            tensor = detached_as(ShardedTensor.result_class, result.like, result.requires_grad)
            tensor._pending = pending = Promised(self, slot, result)
            tensor._geometry = result.geometry
            if result.is_view:
                pending.views = views = views or _Views(call, operands)
            self.promised.append(ref(tensor))
            made.append(tensor)
        return made[0] if type(call.returned) is Tensor else with_tensors(call.returned, made)

    def run(self) -> None:
        """Give their values to the results that the program still holds."""
        alive = [tensor for entry in self.promised if (tensor := entry()) is not None]
        last, self.last, self.promised = self.last, None, []
        if last is None:
            return
        pairs = [(tensor, cast(Promised, tensor._pending)) for tensor in alive]
        outputs = {pending.slot: tensor for tensor, pending in pairs if not pending.views}
        with self._as_it_began():
            program = self._program(last, slots := self.memory.to_return(last, tuple(outputs)))
            with Modes(program.tracked, (), True).entered():
                values = program.run(self.memory.compiled(program), self.inputs, self.tokens)
                for slot, value in zip(slots, values):
                    if slot in outputs:
                        _become(outputs[slot], value)
            for tensor, pending in pairs:
                if views := pending.views:
                    replace_with(tensor, views.again[pending.slot - views.call.first_result])
        self.inputs, self.trace = {}, None

    def _program(self, last: TracedCall, slots: tuple[int, ...]) -> GraphProgram:
        with no_dispatch():
            key = slots, *[tensor.stride() for tensor in self.inputs.values()]
        if key not in last.programs:
            last.programs[key] = self._traced().program(last, slots)
        return last.programs[key]

    @contextmanager
    def _as_it_began(self) -> Iterator[None]:
        router, self.rank.router = self.rank.router, None
        with ExitStack() as stack:
            stack.callback(setattr, self.rank, "router", router)
            stack.enter_context(without_function_modes(TorchFunctionMode))
            stack.enter_context(without_tripwire())
            if self.surroundings != surroundings():
                hooks, is_inference = self.surroundings
                stack.enter_context(torch.inference_mode(is_inference))
                hooks = hooks or (torch.detach, lambda saved: saved)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            yield


def _become(tensor: ShardedTensor, value: Tensor) -> None:
    with suppress(RuntimeError):  # Someone has a weak reference to it.
        return torch.utils.swap_tensors(tensor, value)
    return replace_with(tensor, value)
