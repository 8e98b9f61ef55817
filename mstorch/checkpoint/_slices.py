"""Global tensors from MindSpore's per-rank files, and per-rank files from global tensors."""

from __future__ import annotations

import re
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from .._planning.strategy_file import Strategies
from .._runtime.base import listing, user_line
from .._sharding.layout import Box, Layout, block_of, first_of
from ._background import wait_for_saves
from ._files import FORMATS, PathLike, read_file
from ._stored import CheckpointError, Slice, StoredTensor, bytes_of, full_box, joined, resume_in

Values = dict[str, StoredTensor | str]
_COUNTERS = ("global_step", "step_num", "epoch_num")
_OF_SAVE = "slices of the save "  # how the origin of a joined tensor begins


def rank_files(folder: PathLike) -> dict[int, Path]:
    """In each `rank_N` of a folder the last file by name, where 10 comes after 9.

    If the ranks use the same names, it is the last that all have: a later save has not finished.
    """

    def natural(name: str) -> list[int | str]:
        return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name))]

    wait_for_saves()
    names = {}
    for inner in Path(folder).glob("rank_*"):
        found = {path.name for suffix in FORMATS for path in inner.glob(f"*.{suffix}")}
        if found and inner.name[5:].isdecimal():
            names[inner] = found
    if not names:
        raise CheckpointError(f"{folder}, read at {user_line()}, has no checkpoint in a rank_N.")
    common = set.intersection(*names.values())
    files = {inner: max(common or own, key=natural) for inner, own in names.items()}
    if later := {max(own, key=natural) for own in names.values()} - set(files.values()):
        message = f"{folder}, read at {user_line()}, has {min(later)} for only some ranks."
        warnings.warn(f"{message} {max(common, key=natural)} is taken.", stacklevel=3)
    return dict(sorted((int(inner.name[5:]), inner / name) for inner, name in files.items()))


def join_slices(name: str, slices: Mapping[int, StoredTensor], layout: Layout) -> StoredTensor:
    """The global tensor from some ranks' slices. Of several replicas, the first is read."""
    pieces: dict[int, tuple[Box, StoredTensor]] = {}
    dtype = next(iter(slices.values())).dtype
    for rank, stored in slices.items():
        fits = rank < layout.world and stored.shape == layout.local_shape(rank)
        if not fits or stored.dtype != dtype:
            raise CheckpointError(
                f"At {user_line()}, rank {rank}'s slice of {name}, {stored.dtype} {stored.shape}, "
                f"does not fit {dtype} {layout} on {layout.world} ranks."
            )
        pieces.setdefault(block_of(layout.axes, rank), (layout.box(rank), stored))
    what = f"{name}, sharded as {layout} on {layout.world} ranks and found for {list(slices)},"
    result = joined(what, dtype, layout.shape, list(pieces.values()))
    note = next(iter(slices.values())).slice_of
    return replace(result, origin=_OF_SAVE + note.save) if note else result


def require_one_save(name: str, saves: Mapping[int, str]) -> None:
    """`saves` has, for each rank, the save that its slice of a tensor comes from."""
    first, *others = saves
    if stray := [rank for rank in others if saves[rank] != saves[first]]:
        raise CheckpointError(
            f"At {user_line()}, the slices of {name} for the ranks {first} and {stray[0]} come "
            "from different saves, such as those of different steps. Give the files of one save."
        )


def noted_layout(
    name: str, slices: list[StoredTensor]
) -> tuple[dict[int, StoredTensor], Layout] | None:
    """If the slices record their own layout: the slices by rank, and that layout."""
    layouts = {stored.slice_of.layout if stored.slice_of else None for stored in slices}
    if len(layouts) > 1:
        raise CheckpointError(f"At {user_line()}, the slices of {name} come from different jobs.")
    if (layout := layouts.pop()) is None:
        return None
    require_one_save(name, {s.slice_of.rank: s.slice_of.save for s in slices if s.slice_of})
    return {s.slice_of.rank: s for s in slices if s.slice_of}, layout


def _sample(stored: StoredTensor) -> tuple[tuple[int, ...], torch.dtype, bytes]:
    """A fingerprint from the first rows, which tells most tensors apart."""
    box = full_box((min(stored.shape[0], 2), *stored.shape[1:]) if stored.shape else ())
    return stored.shape, stored.dtype, bytes(bytes_of(stored.read(box))[:4096])


def _save_of(stored: StoredTensor) -> str:
    """An id for slices of a global tensor, which separate transforms of one source agree on."""
    if stored.origin.startswith(_OF_SAVE):
        return stored.origin.removeprefix(_OF_SAVE)
    return "" if stored.origin == StoredTensor.origin else f"{zlib.crc32(_sample(stored)[2]):08x}"


def _with_all_notes(values: Values, files: list[Values]) -> Values:
    """Each rank's file has a line of notes for resuming, and the merged values get all of them."""
    lines = (line for file in files for line in resume_in(file.values()).splitlines())
    resume = "\n".join(dict.fromkeys(lines))
    return {n: v if isinstance(v, str) else replace(v, resume=resume) for n, v in values.items()}


def _by_name(contents: Mapping[int, Values]) -> tuple[Values, dict[str, dict[int, StoredTensor]]]:
    """The first value of each name, and each rank's tensor of that name."""
    values: Values = {}
    by_name: dict[str, dict[int, StoredTensor]] = {}
    for rank, content in contents.items():
        for name, value in content.items():
            values.setdefault(name, value)
            if isinstance(value, StoredTensor):
                by_name.setdefault(name, {})[rank] = value
    return values, by_name


def merge_files(files: Mapping[int, PathLike], strategies: Strategies | None) -> Values:
    """The global values in per-rank files. Only slices that MindSpore wrote need `strategies`."""
    contents = {rank: read_file(path) for rank, path in sorted(files.items())}
    values, by_name = _by_name(contents)
    differing = []
    for name, slices in by_name.items():
        layout, shapes = (
            strategies and strategies.layout_of(name),
            {s.shape for s in slices.values()},
        )
        if noted := noted_layout(name, list(slices.values())):
            values[name] = join_slices(name, *noted)
        elif layout and layout.axes and shapes != {layout.shape}:
            values[name] = join_slices(name, slices, layout)
        elif len(slices) > 1 and len(set(map(_sample, slices.values()))) > 1:
            differing.append(name)
    where = f"The files of ranks {list(files)}, read at {user_line()},"
    if set(differing) & set(_COUNTERS):
        raise CheckpointError(f"{where} are of different steps: {listing([*files.values()])}.")
    if differing:
        message = f"{where} differ in {listing([*differing[:5]])}. The first one's is taken."
        warnings.warn(message, stacklevel=3)
    return _with_all_notes(values, list(contents.values()))


def merge_folder(folder: PathLike, strategies: Strategies | None) -> tuple[dict[int, Path], Values]:
    """The last save in a folder of `rank_N`. A running job may prune it before it is open."""
    files = rank_files(folder)
    while True:
        try:
            return files, merge_files(files, strategies)
        except CheckpointError:
            before, files = files, rank_files(folder)
            if files == before:
                raise


def shards_for(values: Values, strategies: Strategies | None, rank: int) -> Values:
    """What one rank holds under `strategies`."""
    result = dict(values)
    for name, value in values.items():
        if isinstance(value, str) or not strategies:
            continue
        layout = strategies.layout_of(name, value.shape)
        if layout and layout.shape != value.shape:
            raise CheckpointError(
                f"At {user_line()}, {name} has shape {value.shape} in the checkpoint, and "
                f"{layout.shape} in the strategy file."
            )
        if layout and layout.axes:
            result[name] = value.part(layout.box(rank), Slice(layout, rank, _save_of(value)))
    return result


def ranks_needed(rank: int, source: Strategies, target: Strategies | None) -> set[int]:
    """Ranks of `source` whose files hold all that a rank of `target` does."""
    base, everyone = rank % source.device_num, np.arange(source.device_num)
    needed: set[int] = set()
    for name, layout in sorted(source.parameters.items(), key=lambda p: -np.prod(p[1].counts)):
        wanted = target.layout_of(name, layout.shape) if target else None
        box, (starts, stops) = (
            wanted.box(rank) if wanted else full_box(layout.shape),
            layout.corners,
        )
        lows, highs = [span.start for span in box], [span.stop for span in box]
        overlaps = (np.minimum(stops, highs) > np.maximum(starts, lows)).all(1)
        blocks = block_of(layout.axes, everyone)
        one_copy = first_of(layout.axes, everyone) == first_of(layout.axes, base)
        lacking = ~np.isin(blocks, blocks[list(needed)])
        needed.update(everyone[overlaps & one_copy & lacking].tolist())
    return needed or {base}
