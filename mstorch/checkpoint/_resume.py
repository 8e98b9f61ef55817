"""What a `Model` needs to go on exactly, kept from a load until it next trains.

MindSpore's files carry it as notes beside their tensors: a line of text for each rank.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from .._runtime.base import no_dispatch, user_line
from .._runtime.state import Rank
from ._state import generator_states, loss_scales
from ._stored import CheckpointError, bytes_of
from ._tree import Encoder, decode

_VERSION = 1
_MOST_BYTES = 2**24


class Resume(NamedTuple):
    place: dict[str, Any] | None  # how far the Model had come
    generators: dict[str, Any]  # this and the next are empty if the load has restored them
    loss_scales: dict[str, Any]


class RunningLoop:
    """A rank's, in its caches. While a Model trains, `place` says how far it has come."""

    place: Callable[[], dict[str, Any] | None] | None = None


def place_now(rank: Rank) -> dict[str, Any] | None:
    place = rank.caches[RunningLoop].place
    return place() if place else None


def resume_now(rank: Rank, net: torch.nn.Module, optimizer: Any) -> Resume:
    scales = loss_scales(rank, {"optimizer": optimizer} if optimizer is not None else {})
    return Resume(place_now(rank), generator_states(rank, net), scales)


def note_of(rank: Rank, resume: Resume) -> str:
    encoder = Encoder()
    with no_dispatch():
        tree = encoder.encode(list(resume), ())
        tensors = {
            key: [str(tensor.dtype).removeprefix("torch."), bytes_of(tensor).hex()]
            for key, tensor in encoder.tensors.items()
        }
    packed = base64.b64encode(zlib.compress(json.dumps([tree, tensors]).encode(), 1))
    return f"{_VERSION} {rank.index} {rank.world} {packed.decode()}"


def _unpacked(packed: str) -> Resume:
    text = zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_BYTES)
    tree, tensors = json.loads(text)

    def vector(key: str) -> torch.Tensor:
        dtype, data = tensors[key]
        return torch.frombuffer(bytearray.fromhex(data), dtype=vars(torch)[dtype])

    with no_dispatch():
        return Resume(*decode(tree, vector))


def _from_notes(rank: Rank, notes: str) -> Resume:
    """A rank without a line of its own gets the generators in which all ranks agreed."""
    by_rank, world = {}, 0
    for version, index, count, packed in map(str.split, notes.splitlines()):
        if int(version) != _VERSION:
            raise ValueError(f"they have version {version}, and this mstorch reads {_VERSION}")
        by_rank[int(index)], world = packed, int(count)
    if rank.index in by_rank:
        return _unpacked(by_rank[rank.index])
    first, *others = map(_unpacked, by_rank.values())
    is_complete = len(by_rank) == world or rank.config.global_view

    def text(resume: Resume, name: str) -> str:
        return note_of(rank, Resume(None, {name: resume.generators.get(name)}, {}))

    common = {
        name: state
        for name, state in first.generators.items()
        if name == "seeded"
        or (is_complete and all(text(o, name) == text(first, name) for o in others))
    }
    return first._replace(generators=common)


_loaded = WeakKeyDictionary[torch.nn.Module, Resume | str]()


def keep_resume(net: torch.nn.Module, resume: Resume | str) -> None:
    """Replace what an earlier load has left. Notes are not opened unless a Model trains."""
    _loaded[net] = resume


def take_resume(rank: Rank, net: torch.nn.Module) -> Resume | None:
    """What was loaded into this net, or into a part of it."""
    kept = [_loaded.pop(module, "") for module in net.modules()]
    found = next(filter(None, kept), None)
    try:
        return _from_notes(rank, found) if isinstance(found, str) else found
    except (ValueError, LookupError, TypeError, zlib.error) as error:
        raise CheckpointError(
            f"Model at {user_line()} cannot read the notes for resuming in the file that was "
            f"loaded: {error}. Call train again to go on without them."
        ) from error
