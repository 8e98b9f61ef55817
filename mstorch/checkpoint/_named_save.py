"""Saving named tensors as MindSpore does: gathered in one file, or as a file of slices per rank."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .._runtime.base import no_dispatch, user_line
from .._runtime.state import Rank
from .._runtime.tensor import is_optimizer_state
from .._sharding.layout import Box, Layout
from ._files import check_writable, drafted
from ._live import held_by, is_lazy, redistributed
from ._participants import Participants
from ._replicas import config_for, fingerprints, is_common, is_laid_out, refuse_drift
from ._stored import CheckpointError, Slice, StoredTensor, Values


def _to_store(rank: Rank, name: Any, value: Any) -> StoredTensor | str:
    if isinstance(value, torch.Generator):
        value = value.get_state()
    elif isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, str):
        value = torch.from_numpy(np.array(value))
    elif isinstance(value, (bool, int, float)):
        value = torch.tensor(value, dtype=torch.float32 if isinstance(value, float) else None)
    if not isinstance(name, str) or not isinstance(value, (str, torch.Tensor)):
        raise TypeError(
            f"save_checkpoint at {user_line()} stores tensors, numbers and strings under names, "
            f"not a {type(value).__name__} under {name!r}."
        )
    return value if isinstance(value, str) else held_by(rank, value)


def _slices_in(values: Values) -> dict[str, tuple[StoredTensor, Slice]]:
    tensors = {name: value for name, value in values.items() if isinstance(value, StoredTensor)}
    return {name: (t, t.slice_of) for name, t in tensors.items() if t.slice_of}


def _lazy_state_slices(tensors: Mapping[str, Any], values: Values) -> Values:
    """Shard uninitialized optimizer state like its parameter, so that no rank draws all of it."""
    slices, result = _slices_in(values), Values()
    for name, tensor in tensors.items():
        if is_lazy(tensor) and is_optimizer_state(tensor) and name.partition(".")[2] in slices:
            value, (_, note) = values[name], slices[name.partition(".")[2]]
            if isinstance(value, StoredTensor) and value.shape == note.layout.shape:
                result[name] = value.part(note.layout.box(note.rank), note)
    return result


@contextmanager
def _gathered(rank: Rank, values: Values) -> Iterator[Values]:
    """The global values. Reading one takes all ranks, and what is not read is sent at the end."""
    slices = _slices_in(values)
    waiting = {name: shard for name, (shard, note) in slices.items() if 0 not in note.layout.shape}

    def gathered(name: str, shard: StoredTensor, note: Slice) -> StoredTensor:
        def fetch(box: Box) -> torch.Tensor:
            layout = Layout.replicated(note.layout.shape, rank.world)
            return redistributed(rank, waiting.pop(name), layout)[box]

        return StoredTensor(shard.dtype, note.layout.shape, fetch)

    full_tensors = {name: gathered(name, *pair) for name, pair in slices.items()}
    try:
        yield {**values, **full_tensors}
    finally:  # The others need this rank's shards even if its disk is full.
        for name in list(waiting):
            full_tensors[name].fetch(())


@dataclass
class NamedSave:
    """One rank's side of a save. Of the ranks that name one file, the first writes it."""

    ranks: Participants
    path: str
    integrated: bool
    crc: bool
    note: str = ""  # this rank's line of the notes for resuming
    when_committed: Callable[[], None] = lambda: None  # for a writer, once all have their files

    def run(
        self, owner: Any, tensors: Mapping[str, Any], extra: Mapping[str, Any], wait: bool
    ) -> None:
        """`tensors` come from `owner`. Unless `wait`, they are copied, and written by a thread."""
        ranks = self.ranks
        with no_dispatch():
            values = ranks.together(lambda: self._values({**tensors, **extra}))
            writes, notes = self._agree_on_files(values)
            if len(ranks.group) > 1:
                refuse_drift(ranks, self._fingerprints(owner, tensors, values))

            def copy() -> Values:
                with self._to_write(values) as full:
                    return {
                        n: v if isinstance(v, str) else v.copied()
                        for n, v in full.items()
                        if writes
                    }

            if wait:
                self._write(values, writes, notes)
            else:
                values = ranks.together(copy)
                ranks.in_background(lambda: self._write(values, writes, notes))

    def _values(self, given: Mapping[str, Any]) -> Values:
        values = {name: _to_store(self.ranks.rank, name, value) for name, value in given.items()}
        check_writable(self.path, values)
        if not self.integrated:
            values |= _lazy_state_slices(given, values)
            for name, (shard, note) in _slices_in(values).items():
                values[name] = replace(shard, slice_of=note._replace(save=self.ranks.id))
        # All ranks gather in the order in which the format writes.
        return dict(sorted(values.items())) if self.path.endswith("safetensors") else values

    def _agree_on_files(self, values: Values) -> tuple[bool, str]:
        """Whether this rank writes, and the notes of the ranks that its file stands for."""
        ranks, slices = self.ranks, _slices_in(values)
        place = socket.gethostname(), os.path.realpath(self.path)
        layouts = [(name, shard.dtype, note.layout) for name, (shard, note) in slices.items()]
        boxes = [note.layout.box(note.rank) for _, note in slices.values() if not self.integrated]
        answers = ranks.gather((place, layouts, boxes, self.note))
        if self.integrated and any(answer[1] != layouts for answer in answers):
            raise CheckpointError(f"{ranks.what} is refused: the ranks give different tensors.")
        first: dict[object, tuple[int, object]] = {}
        for peer, (where, _, held, _) in zip(ranks.group, answers):
            if first.setdefault(where, (peer, held))[1] != held:
                raise CheckpointError(
                    f"{ranks.what} is refused: the ranks {first[where][0]} and {peer} hold "
                    "different slices, and name one file. Give each rank a file of its own."
                )
        notes = [answer[3] for answer in answers if answer[0][1] == place[1] and answer[3]]
        return first[place][0] == ranks.rank.index, "\n".join(notes)

    def _fingerprints(
        self, owner: Any, tensors: Mapping[str, Any], values: Values
    ) -> dict[str, Any]:
        rank, is_net = self.ranks.rank, isinstance(owner, torch.nn.Module)
        config = config_for(rank, owner) if is_net else rank.config
        shards = {
            name: stored
            for name, tensor in tensors.items()
            if isinstance(tensor, torch.Tensor) and not is_lazy(tensor)
            if isinstance(stored := values[name], StoredTensor)
            if is_laid_out(rank, tensor, stored)
            or ((is_net or isinstance(tensor, torch.nn.Parameter)) and is_common(config, tensor))
        }
        return fingerprints(rank, shards)

    @contextmanager
    def _to_write(self, values: Values) -> Iterator[Values]:
        with _gathered(self.ranks.rank, values if self.integrated else {}) as full:
            yield {**values, **full}

    def _write(self, values: Values, writes: bool, notes: str) -> None:
        """No rank replaces its file before all have written theirs."""
        with ExitStack() as stack:

            def draft() -> Callable[[], None]:
                with self._to_write(values) as full:
                    if not writes:
                        return lambda: None
                    return stack.enter_context(drafted(self.path, full, self.crc, notes)).commit

            self.ranks.together(self.ranks.together(draft))
        if writes:
            self.when_committed()
