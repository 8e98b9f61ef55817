"""Rehearsing a path: the engine runs its calls on stand-ins, and nothing is sent or changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base import no_dispatch, tensors_in, with_tensors
from ..base.generators import DrawsFrom, get_state
from ..base.torch_private import shares_storage, without_function_modes
from ..dispatch import resolve, without_tripwire
from ..state import Rank, StepContext
from ..tensor import (
    Geometry,
    ShardedTensor,
    generator,
    geometry,
    global_shape,
    held_layout,
    is_copy,
    is_global,
    layout_of,
    pending_of,
    placeholder,
    tag,
)
from .paths import READS_VALUES, TracedCall, TracedResult, Uncompilable, hollow, is_weight
from .program import GraphOutput, GraphProgram
from .recorder import GraphInput, GraphRecorder


class Trace:
    """One rehearsal. It is of no more use once a call has failed, or it has made a program."""

    def __init__(self, rank: Rank, step: StepContext | None, inputs: Mapping[int, Tensor]) -> None:
        self.rank, self.inputs, self.recorder = rank, inputs, GraphRecorder(rank.transport)
        self.step = step and StepContext(step.config, has_strategy=True)
        self.values: dict[int, Tensor] = {}  # by slot
        self.done = 0  # how many calls of the path

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """From the running step, its observers, its generator and any checkpoint around it."""
        rank, streams = self.rank, self.rank.caches[generator.Streams]
        before = rank.step, rank.router, rank.observers, streams.running
        with without_function_modes(TorchFunctionMode), without_tripwire():
            streams.running = DrawsFrom(get_state(rank.device), rank.device)
            rank.step, rank.router, rank.observers, rank.tracer = self.step, None, (), self.recorder
            try:
                with torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing), self.recorder:
                    yield
            finally:
                rank.step, rank.router, rank.observers, streams.running = before
                rank.tracer = None

    def _value(self, slot: int) -> Tensor:
        if slot not in self.values:
            with self.recorder.paused():
                given = self.inputs[slot]
                value = torch.detach(given).requires_grad_(given.requires_grad)
                if isinstance(given, ShardedTensor):
                    where = given._geometry
                    tag(value, given._layout)._geometry = where and Geometry(*where[:2])
                self.values[slot] = self.recorder.add_input(
                    value, GraphInput(slot), is_weight(given)
                )
        return self.values[slot]

    def _run(self, call: TracedCall) -> object:
        args, kwargs = with_tensors(call.arguments, map(self._value, call.slots))
        self.recorder.tracked, self.recorder.may_draw = call.modes.tracked, call.may_draw
        with call.modes.entered():
            returned = call.run(*args, **kwargs)
        self.values.update(enumerate(tensors_in(returned), call.first_result))
        self.done += 1
        return returned

    def _reach(self, call: TracedCall | None) -> None:
        for earlier in call.path()[self.done :] if call else ():
            self._run(earlier)

    def learn(self, call: TracedCall) -> None:
        """Fill in what a new call returns and draws."""
        with self._apart():
            self._reach(call.before)
            drawn, returned = self.recorder.draws, self._run(call)
            parts = returned if isinstance(returned, (tuple, list)) else [returned]
            if not all(part is None or isinstance(part, Tensor) for part in parts):
                raise Uncompilable(READS_VALUES)
            with self.recorder.paused():
                operands = [self.values[slot] for slot in call.slots]
                call.results = [self._described(out, operands) for out in tensors_in(returned)]
            call.returned, call.draws = hollow(returned), self.recorder.draws - drawn

    def _described(self, out: Tensor, operands: Sequence[Tensor]) -> TracedResult:
        same = next((i for i, operand in enumerate(operands) if operand is out), None)
        is_view = is_copy(out) or any(shares_storage(out, _latest(t)) for t in operands)
        layout = held_layout(self.rank, out) if is_global(out) else None
        like = placeholder(global_shape(out), out.dtype, out.device)
        where = Geometry(*geometry.geometry_of(out)[:2])
        is_ours = isinstance(out, ShardedTensor)
        return TracedResult(like, is_ours, layout, where, out.requires_grad, is_view, same)

    def program(self, last: TracedCall, slots: Sequence[int]) -> GraphProgram:
        """The program of the path that ends at `last`. It returns the tensors in these slots."""
        with self._apart():
            self._reach(last)
            with no_dispatch():
                values = [resolve(self.rank, self.values[slot]) for slot in slots]
        outputs = [
            GraphOutput(isinstance(t, ShardedTensor), layout_of(t), getattr(t, "_geometry", None))
            for t in values
        ]
        recorder, tracked = self.recorder, any(call.modes.tracked for call in last.path())
        sources = [*recorder.sources.values()]
        return GraphProgram(
            *recorder.finish(values), sources, outputs, recorder.communications, tracked
        )


def _latest(tensor: Tensor) -> Tensor:
    while (pending := pending_of(tensor)) and pending.result is not None:
        tensor = pending.result
    return tensor


def _nothing(_: object) -> Tensor:
    return None  # type: ignore[return-value]
