"""A function whose calls are recorded, and then replayed."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..base import (
    Args,
    Function,
    Kwargs,
    autocasting,
    autocasts,
    no_dispatch,
    tensors_in,
    user_line,
)
from ..base.torch_private import keeps_graph, never_compile, next_node_number
from ..comm import DebugTransport, Relay, relayed, relaying
from ..data_parallel import Unsynced
from ..state import Rank, local
from ..step import exchanged_shapes
from ..tensor import layout_of
from .arguments import Arguments, in_own_storage
from .boundary import Backward, Gradients, connected, differentiated, leaves_behind
from .frames import Frame, filled
from .history import Case, History, Shelf
from .hosts import Diverged
from .recording import Recording, keeps_activations
from .survey import Survey
from .tape import Refusal

_MOST_NEW_KEYS, _MOST_CHANGES = 8, 3  # in a row, before a warning
_CHANGES_ARGUMENT = "changes an argument, such as a cache that grows"


class Captured:
    """Unless it `is_asked_for` by name, it is silent about being a part of another step."""

    def __init__(self, function: Function, name: str, is_asked_for: bool = True) -> None:
        self.__wrapped__, self.name, self.is_asked_for = function, name, is_asked_for
        self.histories: WeakKeyDictionary[Shelf, History] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Captured, (self.__wrapped__, self.name, self.is_asked_for)

    @property
    def refusals(self) -> set[str]:
        return {history.refusal for history in self.histories.values()} - {""}

    def _history(self, rank: Rank) -> History:
        shelf = rank.caches[Shelf]
        known = self.histories.get(shelf)
        return known or self.histories.setdefault(shelf, History(self.name, shelf))

    def note_inner_call(self) -> None:
        rank = local.rank
        if self.is_asked_for and not _is_covered(rank):
            self._history(rank).warn(
                Refusal("is a part of another step; capture that", user_line())
            )

    def __call__(self, *args: object, **kwargs: object) -> object:
        rank = local.rank
        if rank.step or _is_covered(rank):
            self.note_inner_call()
            return self.__wrapped__(*args, **kwargs)
        return _CapturedCall(self.__wrapped__, rank, self._history(rank), args, kwargs).run()


def captured_in(step: object) -> Captured | None:
    own = getattr(step, "__dict__", {})
    found = own.get("_captured") or own.get("forward")
    return found if isinstance(found, Captured) else None


class _FirstCall(threading.local):
    is_running = False


_first_call = _FirstCall()


def _is_covered(rank: Rank) -> bool:
    """Whether the call is a part of a captured one, or only a trial."""
    is_inner = relaying.relay is not None or _first_call.is_running
    return is_inner or rank.is_dry_run or rank.config.is_trial


class _CapturedCall:
    def __init__(
        self, function: Function, rank: Rank, history: History, args: Args, kwargs: Kwargs
    ) -> None:
        self.function, self.rank, self.history = function, rank, history
        with no_dispatch():
            self.arguments = arguments = Arguments(args, kwargs)
            shapes = [(*Tensor.size(t), -1) for t in arguments.tensors if not layout_of(t)]
        self.relay = Relay(hash(tuple(shapes)))
        self.config, self.casts = rank.config, autocasts()
        modes = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_default_dtype(),
        )
        context = self.config.text, rank.transport, exchanged_shapes(rank)
        self.key = arguments.key, modes, self.casts, context

    @property
    def roots(self) -> dict[str, object]:
        own = {"the context": self.rank.context.settings, self.history.name: self.function}
        return own | self.arguments.own

    def run(self) -> object:
        history, rank, arguments = self.history, self.rank, self.arguments
        history.calls += 1
        if history.calls == 1:
            return self._first()
        with relayed(self.relay):
            if rank.observers or isinstance(rank.transport, DebugTransport):
                return self._eagerly()
            obstacle = "is called between no_sync and its sum" if rank.caches[Unsynced] else ""
            if obstacle := obstacle or arguments.obstacle:
                history.warn(Refusal(obstacle, user_line()))
                return self._eagerly()
            if (case := history.cases.get(self.key)) is None:
                return self._new_case(self._eagerly)
            with no_dispatch():
                if replayed := self._replayed(case):
                    return replayed[0]
                is_due = history.is_worth_recording(case, arguments)
            if case.changes_arguments:
                self._miss(_MOST_CHANGES, _CHANGES_ARGUMENT)
            return self._recorded(case) if is_due else self._eagerly()

    def _first(self) -> object:
        """The ranks compare each step of this one, so it is as if nothing were captured."""
        with no_dispatch():
            survey = Survey(self.roots)
        call = partial(self.function, *self.arguments.args, **self.arguments.kwargs)
        _first_call.is_running = True
        try:
            result = self._new_case(call)
        finally:
            _first_call.is_running = False
        with no_dispatch():
            self.history.keeps_activations = keeps_activations(survey)
            for node in filter(None, (tensor.grad_fn for tensor in tensors_in(result))):
                node.register_prehook(self.history.note_backward)
        return result

    def _new_case(self, call: Callable[[], object]) -> object:
        result, history, parts = call(), self.history, self.arguments.parts
        with no_dispatch():
            case = history.cases.put(self.key, Case(changes_arguments=self.arguments.has_changed()))
        other = [name for name, part in parts.items() if history.last_parts.get(name) != part]
        history.last_parts = {**parts}
        if case.changes_arguments:
            self._miss(_MOST_CHANGES, _CHANGES_ARGUMENT)
        else:
            what = f"argument {other[0]!r}" if other else "the context"
            self._miss(_MOST_NEW_KEYS, f"finds another shape or number in {what} each time")
        return result

    def _miss(self, most: int, reason: str) -> None:
        self.history.misses += 1
        if self.history.misses >= most:
            self.history.warn(Refusal(reason, user_line()))

    def _replayed(self, case: Case) -> list[object]:
        """The result, if there is a tape for this call."""
        history, relay = self.history, self.relay
        case.drop_stale()
        for replay in case.replays:
            is_half = history.is_differentiated and replay.leaves and not replay.seeds
            if is_half or not case.holds(replay.situation, self.arguments):
                continue
            try:
                with replay.pool.lock:
                    result = replay(relay, self.arguments, partial(self._again, replay.leaves))
            except Diverged as diverged:
                reason = "depends on values or lengths that change with each call"
                case.obstacle = Refusal(reason, *diverged.args)
                relay.start_again()
                continue
            if replay is not case.replays[0]:
                case.replays = [replay, *(other for other in case.replays if other is not replay)]
            case.tries = case.strikes = history.misses = history.refused_keys = 0
            history.shelf.touch(case)
            return [result]
        return []

    def _call(self, arguments: Arguments) -> object:
        with arguments.without_lineage():
            return self.function(*arguments.args, **arguments.kwargs)

    def _eagerly(self) -> object:
        self.history.shelf.release_pool()
        first_node = next_node_number()
        result = self._call(self.arguments)
        with no_dispatch():
            found = self._behind(result, self.arguments, first_node)
            if found is None:
                return result
            frame, tracked, leaves = found
            backward = partial(self._differentiated, tracked, leaves)
            return self._connected(frame, leaves, backward)

    def _behind(
        self, result: object, arguments: Arguments, first_node: int
    ) -> tuple[Frame, list[Tensor], list[Tensor]] | None:
        """The results that need a gradient and their leaves, if the call is to be one node."""
        if self.relay.ran_backward or not torch.is_grad_enabled() or self.rank.caches[Unsynced]:
            return None
        try:
            frame = Frame(result, arguments, None)
        except Refusal:
            return None
        tracked = [tensor for tensor in frame.tensors if tensor.requires_grad]
        leaves = None if arguments.obstacle or not tracked else leaves_behind(tracked, first_node)
        return (frame, tracked, leaves) if leaves else None

    def _connected(self, frame: Frame, leaves: list[Tensor], backward: Backward) -> object:
        made = iter(connected([t for t in frame.tensors if t.requires_grad], leaves, backward))
        tensors = [next(made) if tensor.requires_grad else tensor for tensor in frame.tensors]
        return filled(frame.structure, tensors, self.arguments)

    def _differentiated(
        self, results: list[Tensor], leaves: list[Tensor], seeds: Gradients
    ) -> Gradients:
        self.history.note_backward()
        with relayed(self.relay):
            return differentiated(results, leaves, seeds, self.history.keeps_activations)

    def _again(self, leaves: list[Tensor] | None, seeds: Gradients) -> Gradients:
        """For a backward pass that no tape has."""
        rank = self.rank
        outer, rank.step, rank.pinned = (rank.step, rank.pinned), None, self.config
        try:
            with relayed(self.relay), torch.enable_grad(), autocasting(self.casts):
                result = self._call(self.arguments)
        finally:
            rank.step, rank.pinned = outer
        with no_dispatch():
            tracked = [t for t in Frame(result, self.arguments, None).tensors if t.requires_grad]
        return self._differentiated(tracked, leaves or [], seeds)

    def _recorded(self, case: Case) -> object:
        history = self.history
        history.shelf.release_pool()
        with no_dispatch():
            rivals = [r for r in case.candidates if case.holds(r.situation, self.arguments)]
            arguments = self.arguments.told_apart()
            recording = Recording(self.rank, self.relay, self.roots, arguments)
        first_node = next_node_number()
        with recording.part():
            result = self._call(arguments)
        with no_dispatch():
            recording.end_call(result, arguments)
            history.keeps_activations |= recording.keeps_activations
            found = self._behind(result, arguments, first_node)
            if found is None:
                if recording.tracked and not self.relay.ran_backward:
                    reason = "returns a tensor whose backward it cannot capture; capture the step"
                    recording.recorder.refuse(reason)
                history.conclude(case, recording, rivals)
                return result
            frame, tracked, recording.leaves = found
            backward: Backward = partial(self._differentiated, tracked, recording.leaves)
            if recording.refusal or not (history.is_differentiated or recording.changes_state):
                history.conclude(case, recording, rivals)
            else:
                self._miss(_MOST_NEW_KEYS, "waits for a backward pass; without one, use no_grad")
                backward = _RecordedBackward(history, case, recording, rivals, backward)
            return self._connected(frame, recording.leaves, backward)


class _RecordedBackward:
    """The second part of a recording."""

    def __init__(
        self,
        history: History,
        case: Case,
        recording: Recording,
        rivals: list[Recording],
        backward: Backward,
    ) -> None:
        self.history, self.case, self.rivals, self.backward = history, case, rivals, backward
        self.recording: Recording | None = recording

    def __call__(self, seeds: Gradients) -> Gradients:
        recording, self.recording = self.recording, None
        if recording is None:
            return self.backward(seeds)
        recorder = recording.recorder
        if keeps_graph() or torch.is_grad_enabled():
            recorder.refuse("has a backward pass that keeps its graph")
        with no_dispatch():
            seeds = [None if seed is None else in_own_storage(seed) for seed in seeds]
            recorder.memories.give("seed", seeds)
            recording.seeds = [seed is not None for seed in seeds]
        with recording.part():
            found = self.backward(seeds)
        with recorder.noting():
            view = recorder.memories.view
            recorder.part.results = [None if grad is None else view(grad) for grad in found]
        with no_dispatch():
            self.history.conclude(self.case, recording, self.rivals)
        return found


never_compile(Captured.__call__)
