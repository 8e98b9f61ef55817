"""A tape that two recordings agree on, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from ..base import ParallelError, no_dispatch, user_line
from ..base.torch_private import keeps_graph, no_autocast, version_of
from ..comm import Relay, relayed
from ..dispatch import after_write, armed
from ..tensor import generator
from . import cuda_graphs
from .arguments import Arguments
from .boundary import Backward, Gradients, connected, freed
from .frames import filled
from .guards import flags_in
from .hosts import Diverged
from .pool import Pool, lives_of, places_for
from .program import Program
from .recording import Recording
from .rewriting import rewritten
from .tape import Origin

Outcome = tuple[list[Tensor], list[Tensor | None], list[object]]


class Replay:
    def __init__(self, earlier: Recording, recording: Recording, pool: Pool) -> None:
        """Dispatch must be off."""
        tape, self.rank, self.pool = recording.tape, recording.rank, pool
        outside = (n for n, memory in enumerate(tape.memories) if memory.origin is Origin.OUTSIDE)
        work = rewritten(tape, {*outside} - {*recording.used})
        work.in_graphs = cuda_graphs.are_wanted(pool.device)
        lives = lives_of(work)
        places = places_for(work, lives, pool.device)
        self.programs = [Program(work, lives, places, part) for part in range(len(work.parts))]
        self.situation, self.frame, self.size = recording.situation, tape.frame, recording.size
        self.situation.flags = flags_in(earlier.changes, recording.changes)
        written = {view.memory for entry in work.entries for view in entry.writes}
        self.written = [
            t for n in written for t in recording.used.get(n, ()) if not t.is_inference()
        ]
        sources = (tape.memories[number].source for number in written)
        self.given = [source[1] for source in sources if source and source[0] == "argument"]
        self.tracked, self.leaves, self.seeds = recording.tracked, recording.leaves, recording.seeds
        self.has_trial = work.trial > 0
        self.draws = any(entry.draws for entry in work.entries)
        self.is_repeatable = not recording.changes_state

    def _run(self, part: int, *inputs: Sequence[object]) -> Outcome:
        rank, program = self.rank, self.programs[part]
        rank.recover()
        if (run := self.pool.bound.get(program)) is None:
            run = self.pool.bound[program] = program.bind(*self.pool.reserve(program.places.size))
        draws = generator.undoing_draws(rank, Diverged) if self.draws else nullcontext()
        try:
            with torch.no_grad(), no_autocast(), draws:
                return run(*inputs)  # type: ignore[return-value]
        except Diverged:
            raise
        except BaseException:
            rank.has_failed = True
            raise

    def __call__(self, relay: Relay, arguments: Arguments, again: Backward) -> object:
        """Dispatch must be off. `again` takes the gradients by running the call once more."""
        grads, relay.keeps = self.situation.grads, self.has_trial
        results, new_grads, carried = self._run(0, arguments.tensors, grads.take(), (), ())
        grads.put(new_grads)
        for holder, key, value in self.situation.flags:
            holder[key] = value
        if self.written or self.given:
            torch.autograd.graph.increment_version(self.written)
            after_write(self.rank, [*self.written, *(arguments.tensors[i] for i in self.given)])
        if self.tracked:
            self._connect(results, relay, carried, arguments, again)
        results = [armed(self.rank, result) for result in results]
        return filled(self.frame, results, arguments)

    def _connect(
        self,
        results: list[Tensor],
        relay: Relay,
        carried: list[object],
        arguments: Arguments,
        again: Backward,
    ) -> None:
        backward: Callable[[Gradients], Gradients] = freed
        leaves = self.leaves or [torch.empty(0, requires_grad=True)]
        if self.leaves:
            needed = *(carried if self.seeds else arguments.tensors), *self.leaves
            versions = _Versions([t for t in needed if isinstance(t, Tensor)])
            backward = partial(self._backward, relay, carried, versions, again)
        made = connected([results[number] for number in self.tracked], leaves, backward)
        for number, tensor in zip(self.tracked, made):
            results[number] = tensor

    def _backward(
        self,
        relay: Relay,
        carried: list[object],
        versions: _Versions,
        again: Backward,
        seeds: Gradients,
    ) -> Gradients:
        with no_dispatch():
            versions.check()
            is_usual = not (keeps_graph() or torch.is_grad_enabled())
            if is_usual and [seed is not None for seed in seeds] == self.seeds:
                versions.tensors.clear()
                with relayed(relay), self.pool.lock:
                    return self._run(1, (), (), seeds, carried)[0]
        if not self.is_repeatable:
            raise ParallelError(
                f"The backward pass at {user_line()} differs from the one that was captured: it "
                "keeps its graph, or starts from other results. The call cannot run again for it, "
                "since it draws random numbers or changes state. Capture the whole step instead."
            )
        return again(seeds)


class _Versions:
    """What the backward pass reads must not be written before it."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.versions = tensors, [*map(version_of, tensors)]

    def check(self) -> None:
        if [*map(version_of, self.tensors)] != self.versions:
            raise RuntimeError(
                f"The backward pass at {user_line()} needs a tensor that has been modified by an "
                "inplace operation since the captured call."
            )
