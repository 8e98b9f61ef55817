"""One recorded call: its tape, and the state in which the tape holds."""

import pickle
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..base import Effect, Function, tensors_in, user_line
from ..comm import Relay
from ..data_parallel import Unsynced
from ..state import Rank
from ..tensor import raw_grad
from .arguments import Arguments
from .frames import Frame
from .grads import Grads
from .guards import Changes, Flag, Guards, changes_in, places_of
from .recorder import Recorder
from .rewriting import Work
from .survey import Survey
from .tape import Origin, Part, Refusal, Same
from .watcher import Watcher

_BYTES_OF_ENTRY = 3000  # a generous estimate, with its views, constants and code


def _states(generators: Sequence[object]) -> list[object]:
    of_numpy = [np.random.get_state()] if "numpy.random" in sys.modules else []
    own = [g for g in generators if not isinstance(g, random.SystemRandom)]
    return [random.getstate(), pickle.dumps((of_numpy, own))]


def _line_of(function: Function) -> str | None:
    code = getattr(function, "__code__", None)
    return code and f"{code.co_filename.rpartition('/')[2]}:{code.co_firstlineno}"


def keeps_activations(survey: Survey) -> bool:
    """Whether the call may have stored a tensor through which a gradient can come too."""
    stored = tensors_in([value for _, value in changes_in(survey.tables).values()])
    return survey.users_hook() is not None or any(tensor.requires_grad for tensor in stored)


class Situation:
    """Where a tape holds."""

    def __init__(self, guards: Guards, grads: Grads, pins: list[tuple[int, Tensor]]) -> None:
        self.guards, self.grads = guards, grads
        self.pins = pins  # tensors in an argument that the step also reaches in another way
        self.flags: list[Flag] = []

    def change(self, arguments: Arguments) -> str | None:
        if any(arguments.tensors[number] is not tensor for number, tensor in self.pins):
            return "an argument"
        for holder, key, value in self.flags:
            if holder.get(key) is value:  # The step may have read it first.
                return str(key)
        return self.guards.change() or (None if self.grads.fit() else "a weight's .grad")


class Recording:
    def __init__(
        self, rank: Rank, relay: Relay, roots: Mapping[str, object], arguments: Arguments
    ) -> None:
        """Dispatch must be off."""
        self.rank, self.line, self.roots = rank, user_line(), roots
        self.recorder = Recorder(relay)
        self.watcher, self.tape = Watcher(self.recorder), self.recorder.tape
        self.before: Survey | None = Survey(roots)
        tensors = [*self.before.tensors.values()]
        self.places, self.draws = places_of(tensors), _states(self.before.generators)
        self.recorder.memories.give("argument", arguments.tensors)
        leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self.grads = Grads(leaves, self.recorder.memories)
        known = {id(tensor) for tensor in tensors}
        self.pins = [(i, t) for i, t in enumerate(arguments.tensors) if id(t) in known]
        self.changes: Changes = {}
        self.tracked: list[int] = []  # the numbers of the results that need a gradient
        self.leaves: list[Tensor] | None = None  # behind those, if a backward pass may follow
        self.seeds: list[bool] = []  # which of them have had a gradient
        self.keeps_activations = False
        if hook := self.before.users_hook():
            self.recorder.refuse("has a hook, which a replay would not call", _line_of(hook))

    @property
    def refusal(self) -> Refusal | None:
        return self.recorder.refusal

    @property
    def changes_state(self) -> bool:
        """Whether a second call would differ from this one."""
        work = Work(self.tape, [])
        return any(entry.draws or work.lasts(entry) for entry in self.tape.parts[0].entries)

    @property
    def size(self) -> int:
        """The bytes that the tape alone holds."""
        memories = self.tape.memories
        held = (m.size for m in memories if m.origin is Origin.CONSTANT or m.value is not None)
        return _BYTES_OF_ENTRY * len(self.tape.entries) + sum(held) + self.situation.guards.size

    @contextmanager
    def part(self) -> Iterator[None]:
        self.tape.parts.append(Part())
        if self.refusal:
            yield
            return
        torch.clear_autocast_cache()  # A cast that it has kept would be missing from the tape.
        # A GPU's backward pass would run on another thread, where nothing watches it.
        with (
            torch.autograd.set_multithreading_enabled(False),
            self.recorder,
            self.watcher.watching(),
        ):
            yield
        self.recorder.end_part()

    def end_call(self, result: object, arguments: Arguments) -> None:
        """Dispatch must be off."""
        before, self.before, recorder = self.before, None, self.recorder
        assert before
        self.changes, self.keeps_activations = changes_in(before.tables), keeps_activations(before)
        with recorder.noting():
            self._check(before, arguments)
            frame = Frame(result, arguments, before.seen)
            self.tape.frame = frame.structure
            self.tape.parts[0].results = [recorder.memories.tagged(t, True) for t in frame.tensors]
            self.tracked = [i for i, tensor in enumerate(frame.tensors) if tensor.requires_grad]
            is_named = any({"grad", "raw_grad"} & {*code.co_names} for code in self.watcher.codes)
            self.grads.note_end(self.tape, recorder.memories, is_named)
        if self.tracked and self.keeps_activations and not recorder.relay.ran_backward:
            recorder.refuse("stores a tensor that needs a gradient; return it")
        self._guard()

    def _check(self, before: Survey, arguments: Arguments) -> None:
        recorder, tensors = self.recorder, [*before.tensors.values()]
        for path, old, new in zip([*before.tensors] * 2, self.places, places_of(tensors)):
            if old != new:
                recorder.refuse(f"gives {path.lstrip('.')} new memory; change it in place")
        if _states(before.generators) != self.draws:
            recorder.refuse("draws from Python's or NumPy's generator")
        if arguments.has_changed():
            recorder.refuse("changes an argument, other than in a tensor's values")
        if self.rank.caches[Unsynced]:
            recorder.refuse("leaves gradients for a later call to sum")
        self._check_host_calls()
        known = set(map(id, self.grads.leaves))
        for key, leaf in recorder.memories.leaves.items():
            if key not in known and raw_grad.__get__(leaf) is not None:
                recorder.refuse("trains a tensor that it does not find among its variables")

    def _check_host_calls(self) -> None:
        """A replay gives a host call its arguments, and nothing that Python has left for it."""
        memories = self.recorder.memories
        for entry in (entry for entry in self.tape.entries if entry.effect is Effect.KEEPS):
            given = {view.memory for view in entry.views}
            objects = [item.value if isinstance(item, Same) else item for item in entry.args]
            for path, tensor in Survey({"": objects}).tensors.items():
                if memories.number_of(tensor, Origin.MADE) not in (None, *given):
                    name = path.rpartition(".")[2]
                    self.recorder.refuse(
                        f"hands {name} to its optimizer as an attribute", entry.line
                    )

    def _guard(self) -> None:
        survey, memories = Survey(self.roots, self.watcher.names()), self.recorder.memories
        self.used: dict[int, list[Tensor]] = {}  # the user's tensors, by lasting memory
        tensors, leaves = {}, set(map(id, self.grads.leaves))
        for path, tensor in survey.tensors.items():
            number = memories.number_of(tensor, Origin.OUTSIDE)
            if number is not None:
                self.used.setdefault(number, []).append(tensor)
            if number is not None or id(tensor) in leaves:
                tensors[path] = tensor
        has_constants = any(memory.origin is Origin.CONSTANT for memory in self.tape.memories)
        guards = Guards(survey, tensors, self.changes, has_constants)
        self.situation = Situation(guards, self.grads, self.pins)

    def end(self) -> None:
        """Let go of all that only the recorder needs."""
        self.recorder.memories.leaves.clear()
        self.recorder.memories.find_constants()
        self.recorder.symbols.clear()
        self.recorder.flights.clear()
