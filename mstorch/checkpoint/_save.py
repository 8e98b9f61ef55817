"""Saving: the ranks agree on who writes what, write it, and rank 0 commits."""

from __future__ import annotations

import operator
import os
from concurrent.futures import Future
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import torch

from .._runtime.base import no_dispatch
from .._runtime.state import Rank
from .._runtime.tensor import is_optimizer_state
from .._sharding.layout import Shape
from ._disk import Sink
from ._files import PathLike
from ._folder import Record, commit, own_key, saving, write_record
from ._live import global_shape_of, held_by, is_lazy
from ._named import names_by_path
from ._participants import Participants
from ._replicas import checksum, config_for, fingerprints, is_common, is_laid_out, refuse_drift
from ._resume import place_now
from ._state import (
    Optimizers,
    connected,
    generator_states,
    is_layerwise,
    loss_scales,
    optimizer_state,
    optimizers,
)
from ._stored import StoredTensor
from ._tree import Encoder, decode, dotted, key_of, leaves


class _Held(NamedTuple):
    """A rank's shard of a tensor. Ranks for which this is equal hold replicas."""

    dtype: str
    shape: Shape  # global
    start: tuple[int, ...]
    checksum: int | None  # None for a tensor that is one value for all ranks
    is_lazy: bool


def _describe(rank: Rank, stored: StoredTensor, is_own: bool, is_lazy: bool) -> _Held:
    box = stored.slice_of.layout.box(rank.index) if stored.slice_of else None
    start = tuple(span.start for span in box) if box else (0,) * len(stored.shape)
    if box and 0 in stored.shape:
        start = ()  # An empty shard may begin where a real one does.
    dtype = str(stored.dtype).removeprefix("torch.")
    return _Held(
        dtype, global_shape_of(stored), start, checksum(stored) if is_own else None, is_lazy
    )


class _Contribution:
    """What one rank has to save."""

    def __init__(self, rank: Rank, net: Any, optimizer: Any, step: Any, extra: Any) -> None:
        self.rank, encoder, given = rank, Encoder(), optimizers(net, optimizer)
        state = {"model": net.state_dict(keep_vars=True)}
        state |= {section: optimizer_state(net, item) for section, item in given.items()}
        self.trees = {name: encoder.encode(value, (name,)) for name, value in state.items()}
        self.facts = _facts(rank, {"model": net, **given}, state, encoder)
        trained = [key for key in encoder.tensors if "._extra_state" not in key]
        more = {f"random.{name}": state for name, state in generator_states(rank, net).items()}
        more |= {"step": _step(encoder.tensors) if step is None else step, "extra": extra}
        optional = {"loss_scales": loss_scales(rank, given), "place": place_now(rank)}
        more |= {name: value for name, value in optional.items() if value}
        self.trees |= {name: encoder.encode(value, (name,)) for name, value in more.items()}
        self._describe_tensors(net, encoder.tensors, trained)
        self.duties: dict[str, str] = {}

    def _describe_tensors(self, net: Any, tensors: dict[str, Any], trained: list[str]) -> None:
        """`trained` has the keys of the net's and the optimizers' tensors."""
        rank, config = self.rank, config_for(self.rank, net)
        lazy = {key for key, tensor in tensors.items() if is_lazy(tensor)}
        self.shards = {key: held_by(rank, tensor) for key, tensor in tensors.items()}
        common = {key for key, t in tensors.items() if is_laid_out(rank, t, self.shards[key])}
        for key in set(trained).difference(self.facts["layerwise"]):
            if is_common(config, tensors[key], not key.startswith("model.")):
                common.add(key)
        self.fingerprints = fingerprints(
            rank, {k: s for k, s in self.shards.items() if k in common}
        )
        common |= lazy if rank.config.global_view else set()
        self.held = {
            key: _describe(rank, shard, rank.world > 1 and key not in common, key in lazy)
            for key, shard in self.shards.items()
        }

    def take_duties(self, everyone: list[dict[str, _Held]]) -> None:
        """Find the keys of the shards that this rank writes, each with the key that it gets."""
        me, duties = self.rank.index, self.duties
        for turn, key in enumerate(everyone[0] | self.held):
            mine = self.held.get(key)
            copies = [r for r, held in enumerate(everyone) if held.get(key) == mine]
            if mine and 0 not in copies and not self.shards[key].slice_of:
                duties[key] = own_key(key, me)
            # Replicas take turns to write. A lazy tensor is drawn from rank 0's seed, by rank 0.
            elif mine and me == copies[0 if mine.is_lazy else turn % len(copies)]:
                duties[key] = key

    def copy(self) -> None:
        """Let go of the live tensors. Only what this rank writes is copied."""
        self.shards = {key: self.shards[key].copied() for key in self.duties}
        if self.rank.index == 0:  # A thread that outlives the program could no longer import it.
            import_module("torch.distributed.checkpoint")

    def write(self, path: Path, is_first: bool) -> dict[str, Any]:
        name, tensors, values = path.name, {}, {}
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb") as file:
            sink = Sink(file)
            for key, saved_as in self.duties.items():
                held, records = self.held[key], list[Record]()
                for box, piece in self.shards[key].pieces():
                    start = tuple(corner + span.start for corner, span in zip(held.start, box))
                    records.append(write_record(sink, name, piece, start))
                tensors[saved_as] = {"dtype": held.dtype, "shape": held.shape, "records": records}
            for section, tree in self.trees.items() if is_first else ():
                for at, leaf in leaves(tree, (section,)):
                    if not key_of(leaf):  # Only DCP reads these.
                        values[dotted(at)] = write_record(sink, name, decode(leaf, str))
            file.flush()
            os.fsync(file.fileno())
        if not sink.size:
            path.unlink()
        files = {name: (sink.size, sink.crc)} if sink.size else {}
        return {"files": files, "tensors": tensors, "values": values, "trees": self.trees}


def _facts(
    rank: Rank, owners: dict[str, Any], state: dict[str, Any], encoder: Encoder
) -> dict[str, Any]:
    """Keys by MindSpore's names, and those of optimizer state and of layerwise tensors."""
    names: dict[str, str] = {}
    layerwise = [tensor for tensor in encoder.tensors.values() if is_layerwise(rank, tensor)]
    for section, owner in owners.items():
        if isinstance(owner, torch.nn.Module):
            for path, name in names_by_path(owner, state[section]).items():
                key = encoder.keys[id(state[section][path])]
                if names.setdefault(name, key) != key:
                    names[f"{section}.{name}"] = key
            continue
        for parameter, slots in owner.state.items():
            if is_layerwise(rank, parameter):
                layerwise += [t for t in slots.values() if getattr(t, "ndim", 0)]
    return {
        "world": rank.world,
        "mode": rank.config.mode,
        "names": names,
        "layerwise": [encoder.keys[id(tensor)] for tensor in layerwise],
        "optimizer_keys": [
            key
            for key, tensor in encoder.tensors.items()
            if is_optimizer_state(tensor) or not key.startswith("model.")
        ],
    }


def _step(tensors: dict[str, Any]) -> int | None:
    """The optimizers' own count."""
    counts = [
        int(torch.Tensor.item(tensor))
        for key, tensor in tensors.items()
        if key.endswith(".global_step") or (key.startswith("optimizer") and key.endswith(".step"))
        if tensor.numel() == 1
    ]
    return max(counts, default=None)


def _index(facts: dict[str, Any], written: list[dict[str, Any]]) -> dict[str, Any]:
    files = {name: check for part in written for name, check in part["files"].items()}
    tensors: dict[str, Any] = {}
    state = {}
    for part in written:
        for key, tensor in part["tensors"].items():
            tensors.setdefault(key, {**tensor, "records": []})["records"] += tensor["records"]
    for section, first in written[0]["trees"].items():
        others = (part["trees"].get(section) for part in written[1:])
        state[section] = [first, *(None if tree == first else tree for tree in others)]
    return {**facts, "files": files, "tensors": tensors, "state": state}


def _write(ranks: Participants, mine: _Contribution, folder: Path) -> None:
    index = ranks.index
    path = folder / f"rank{index}_{ranks.id}.distcp"
    with ExitStack() as stack, no_dispatch():
        draft = ranks.together(
            lambda: None if index else stack.enter_context(saving(folder, ranks.id))
        )
        try:
            own = ranks.together(lambda: mine.write(path, index == 0))
        except Exception:  # After this point, a rank cannot know whether the commit will come.
            path.unlink(missing_ok=True)
            raise
        written = ranks.gather(own)

        def finish() -> None:
            with stack:  # The others go on once the folder is tidy.
                if draft:
                    commit(draft, _index(mine.facts, written), written[0]["values"])

        ranks.together(finish)


@overload
def save(
    folder: PathLike,
    net: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    step: int | None = None,
    extra: Any = None,
    wait: Literal[False],
) -> Future[None]: ...


@overload
def save(
    folder: PathLike,
    net: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    step: int | None = None,
    extra: Any = None,
    wait: bool = True,
) -> Future[None] | None: ...


def save(
    folder: PathLike,
    net: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    step: int | None = None,
    extra: Any = None,
    wait: bool = True,
) -> Future[None] | None:
    """Save a net, its optimizer and the random generators, shard by shard. All ranks call it.

    Args:
        folder: One that all ranks see. It keeps its last checkpoint until this one is complete.
        net: A Cell or any torch Module.
        optimizer: mstorch's, torch's, or a list of them.
        step: The number that `load` returns; by default the optimizer's count.
        extra: More state for `load` to return: any tensors, arrays, numbers and strings, in dicts,
            lists and tuples.
        wait: If false, it returns once the state is copied, and writes in the background. The next
            save or load waits for that, and so does the program's exit.

    Returns:
        A future if `wait` is false, and otherwise None.

    Example:
        >>> import tempfile, torch, mstorch as ms
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ms.checkpoint.save(folder, torch.nn.Linear(4, 4), step=7, wait=False).result()
        ...     ms.checkpoint.exists(folder)
        True
    """
    ranks = Participants(connected(), "Saving", f"to {folder}")

    def prepare() -> tuple[Path, _Contribution]:
        number = None if step is None else operator.index(step)
        return Path(folder).absolute(), _Contribution(ranks.rank, net, optimizer, number, extra)

    with no_dispatch():
        path, mine = ranks.together(prepare)
        refuse_drift(ranks, mine.fingerprints)
        mine.take_duties(ranks.gather(mine.held))
        if not wait:
            ranks.together(mine.copy)
            return ranks.in_background(lambda: _write(ranks, mine, path))
    _write(ranks, mine, path)
    return None
