"""Keeping the generators where one device would have them, on stages that skip most of the work."""

from __future__ import annotations

import pickle
import random
import sys
from typing import NamedTuple

import numpy as np

from ..base import Effect, host_call
from ..base.generators import State, state_of
from ..state import Rank
from ..tensor import generator, rng


class Draws(NamedTuple):
    """The states of generators, or None for one that is to stay as it is."""

    of_torch: State | None
    of_python: tuple[object, ...] | None
    of_numpy: bytes | None
    counts: dict[object, int] | None = None  # of the operators that have seeds of their own

    @staticmethod
    @host_call(Effect.PEEKS)
    def now(rank: Rank) -> Draws:
        of_numpy = pickle.dumps(np.random.get_state()) if "numpy.random" in sys.modules else None
        counts = dict(rank.context.streams)
        return Draws(generator.state_in_step(rank), random.getstate(), of_numpy, counts)

    @host_call(Effect.NOTHING)
    def beyond(self, before: Draws, tokens: int) -> Draws | None:
        """What has changed, other than by taking that many tokens."""
        if tokens and before.of_torch:
            source = before.of_torch.generator()
            for _ in range(tokens):
                rng.token_from(source)
            before = before._replace(of_torch=state_of(source, before.of_torch.gpu))
        changed = Draws(
            None if self.of_torch == before.of_torch else self.of_torch,
            None if self.of_python == before.of_python else self.of_python,
            None if self.of_numpy == before.of_numpy else self.of_numpy,
        )
        return changed if any(changed) else None

    @host_call(Effect.DRAWS)
    def restore(self, rank: Rank) -> None:
        if self.of_torch and not rank.is_dry_run:
            with generator.private_generator(rank, True) as source:
                source.generator, source.gpu = self.of_torch.generator(), self.of_torch.gpu
        if self.of_python:
            random.setstate(self.of_python)
        if self.of_numpy:
            np.random.set_state(pickle.loads(self.of_numpy))
        rank.context.streams.update(self.counts or {})
        for stream in () if self.counts is None else rank.context.streams.keys() - self.counts:
            del rank.context.streams[stream]


def skip_tokens(rank: Rank, count: int) -> None:
    if count:
        with generator.private_generator(rank, True):
            for _ in range(count):
                rng.new_token()
