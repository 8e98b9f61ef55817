"""Saving: the ranks agree on who writes what, write it, and rank 0 commits."""

from __future__ import annotations

import operator
import os
import uuid
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._runtime.base import no_dispatch
from .._runtime.state import Rank
from .._runtime.tensor import is_optimizer_state, layout_of
from .._sharding.layout import Shape
from ._disk import Sink
from ._files import PathLike
from ._folder import Record, commit, own_key, tidy, write_record
from ._live import global_shape_of, held_by, is_lazy, together
from ._named import names_by_path
from ._state import Optimizers, connected, generators, is_layerwise, optimizer_state, optimizers
from ._stored import StoredTensor, bytes_of
from ._tree import Encoder, decode, dotted, key_of, leaves


class _Held(NamedTuple):
    """A rank's shard of a tensor. Ranks for which this is equal hold replicas."""

    dtype: str
    shape: Shape  # global
    start: tuple[int, ...]
    checksum: int | None  # None where the engine keeps the replicas equal


def _describe(rank: Rank, tensor: Any, stored: StoredTensor) -> _Held:
    layout, checksum = layout_of(tensor), None
    trusted = stored.slice_of or (layout and layout.world == rank.world)
    if rank.world > 1 and not trusted and not (rank.config.global_view and is_lazy(tensor)):
        checksum = 0
        for _, piece in stored.pieces():
            checksum = zlib.crc32(bytes_of(piece), checksum)
    box = stored.slice_of.layout.box(rank.index) if stored.slice_of else None
    start = tuple(span.start for span in box) if box else (0,) * len(stored.shape)
    if box and 0 in stored.shape:
        start = ()  # An empty shard may begin where a real one does.
    return _Held(str(stored.dtype).removeprefix("torch."), global_shape_of(stored), start, checksum)


class _Contribution:
    """What one rank has to save."""

    def __init__(self, rank: Rank, net: Any, optimizer: Any, step: Any, extra: Any) -> None:
        self.rank, encoder, given = rank, Encoder(), optimizers(net, optimizer)
        state = {"model": net.state_dict(keep_vars=True)}
        state |= {section: optimizer_state(net, item) for section, item in given.items()}
        self.trees = {name: encoder.encode(value, (name,)) for name, value in state.items()}
        self.facts = _facts(rank, {"model": net, **given}, state, encoder)
        more = {f"random.{name}": get() for name, (get, _) in generators(rank).items()}
        more |= {"step": _step(encoder.tensors) if step is None else step, "extra": extra}
        self.trees |= {name: encoder.encode(value, (name,)) for name, value in more.items()}
        self.lazy = {key for key, tensor in encoder.tensors.items() if is_lazy(tensor)}
        self.shards = {key: held_by(rank, tensor) for key, tensor in encoder.tensors.items()}
        self.held = {k: _describe(rank, t, self.shards[k]) for k, t in encoder.tensors.items()}

    def _duties(self, everyone: list[dict[str, _Held]]) -> dict[str, str]:
        """The keys of the shards that this rank writes, each with the key that it gets."""
        me, duties = self.rank.index, {}
        for turn, key in enumerate(everyone[0] | self.held):
            mine = self.held.get(key)
            copies = [r for r, held in enumerate(everyone) if held.get(key) == mine]
            if mine and 0 not in copies and not self.shards[key].slice_of:
                duties[key] = own_key(key, me)
            # Replicas take turns to write. A lazy tensor is drawn from rank 0's seed, by rank 0.
            elif mine and me == copies[0 if key in self.lazy else turn % len(copies)]:
                duties[key] = key
        return duties

    def write(self, folder: Path, save_id: str, everyone: list[Any]) -> dict[str, Any]:
        name, tensors, values = f"rank{self.rank.index}_{save_id}.distcp", {}, {}
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "xb") as file:
            sink = Sink(file)
            for key, saved_as in self._duties(everyone).items():
                held, records = self.held[key], list[Record]()
                for box, piece in self.shards[key].pieces():
                    start = tuple(corner + span.start for corner, span in zip(held.start, box))
                    records.append(write_record(sink, name, piece, start))
                tensors[saved_as] = {"dtype": held.dtype, "shape": held.shape, "records": records}
            for section, tree in self.trees.items() if self.rank.index == 0 else ():
                for path, leaf in leaves(tree, (section,)):
                    if not key_of(leaf):  # Only DCP reads these.
                        values[dotted(path)] = write_record(sink, name, decode(leaf, str))
            file.flush()
            os.fsync(file.fileno())
        if not sink.size:
            (folder / name).unlink()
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


def save(
    folder: PathLike,
    net: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    step: int | None = None,
    extra: Any = None,
) -> None:
    """Save the net, one optimizer or a list of them, and the random generators. All ranks call it.

    The folder must be one that all ranks see. It keeps its last checkpoint until this one is
    complete. `load` returns `step`, by default the optimizer's count, and `extra`: any tensors,
    arrays, numbers and strings, in dicts, lists and tuples.
    """
    rank, what = connected(), f"Saving to {folder}"
    share, first = rank.transport.all_gather_object, rank.index == 0

    def prepare() -> _Contribution:
        number = None if step is None else operator.index(step)
        if first:
            tidy(Path(folder))
        with no_dispatch():
            return _Contribution(rank, net, optimizer, number, extra)

    def finish() -> None:
        if first:
            commit(Path(folder), _index(mine.facts, written), written[0]["values"])
            tidy(Path(folder))

    mine = together(rank, prepare, what)
    with no_dispatch():
        ids, held = zip(*share((uuid.uuid4().hex[:12], mine.held)))
        try:
            written = share(together(rank, lambda: mine.write(Path(folder), ids[0], [*held]), what))
            together(rank, finish, what)
        except Exception:
            if first:  # Another rank could not know whether the commit is still to come.
                tidy(Path(folder))
            raise
