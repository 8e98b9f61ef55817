"""The warning for experts whose code makes their weights travel, in place of their tokens."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from ..._runtime.base import StrategyError, tensors_in, user_line
from ..._runtime.data_parallel import original_of
from ..._runtime.dispatch import OpEvent, name_of
from ..._runtime.redistribute import Redistribution
from ..._runtime.state import Rank
from ..._runtime.tensor import meta


def _sends(plan: Redistribution) -> bool:
    """Whether a rank gets what it does not use anyway, as it would under `fsdp_size`."""
    used = plan.source.in_use or plan.source
    starts, stops = used.corners
    wanted_starts, wanted_stops = plan.target.corners
    is_empty = (wanted_starts >= wanted_stops).any(1)
    return not (is_empty | ((starts <= wanted_starts) & (wanted_stops <= stops)).all(1)).all()


class _WeightWatcher:
    def __init__(self, rank: Rank, weights: Mapping[str, Tensor]) -> None:
        twins = ((name, meta.known_twin(rank, weight)) for name, weight in weights.items())
        self.names = {id(twin): name for name, twin in twins}
        self.made: list[Tensor] = []  # Views and casts of the weights keep their ids.
        self.found: str | None = None

    def __call__(self, event: object) -> None:
        if self.found or not (isinstance(event, OpEvent) and (plan := event.plan)):
            return
        for i, (tensor, read) in enumerate(zip(event.inputs, plan.inputs)):
            if (
                name := self.names.get(id(tensor)) or self.names.get(id(original_of(tensor)))
            ) is None:
                continue
            fetches = i == 0 and plan.rule and plan.rule.is_lookup and plan.is_custom
            if fetches or _sends(read) or any(map(_sends, plan.finals)):
                self.found = f"{event.name or name_of(event.func)} at {user_line()} sends {name}"
            elif len(event.inputs) == 1:
                self.made += (made := tensors_in(event.result))
                self.names |= dict.fromkeys(map(id, made), name)


@contextmanager
def watching(rank: Rank, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Around a model's first call."""
    watcher, before = _WeightWatcher(rank, weights), rank.observers
    rank.observers = (*before, watcher)
    try:
        yield
    finally:
        rank.observers, found = before, watcher.found
        watcher.found, watcher.made = "", []  # Autograd's nodes keep their observers.
        watcher.names.clear()
    if found:
        problem = (
            f"{found} to other ranks, although ep_size is to keep experts in place. Give "
            "'ep_dispatch_experts' to a module that takes the tokens, their experts' indices and "
            "their gates, or multiply by grouped_mm."
        )
        if rank.config.strict:
            raise StrategyError(problem)
        warnings.warn(problem, stacklevel=1)
