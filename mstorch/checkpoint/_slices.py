"""Global tensors from MindSpore's per-rank files, and per-rank files from global tensors."""

from __future__ import annotations

import re
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from .._runtime.base import listing, user_line
from .._sharding.layout import Box, Layout, block_of, full_box
from ._background import wait_for_saves
from ._files import FORMATS, PathLike, read_file
from ._placements import Placements
from ._stored import (
    CheckpointError,
    Slice,
    StoredTensor,
    Values,
    bytes_of,
    joined,
    resume_in,
)
from ._strategy_files import AnyStrategies
from ._unnoted import UnnotedTensors, differ, is_foreign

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


def _sample(stored: StoredTensor) -> bytes:
    """From the first rows, which tell most tensors apart."""
    box = full_box((min(stored.shape[0], 2), *stored.shape[1:]) if stored.shape else ())
    return bytes(bytes_of(stored.read(box))[:4096])


def _save_of(stored: StoredTensor) -> str:
    """An id for slices of a global tensor, which separate transforms of one source agree on."""
    if stored.origin.startswith(_OF_SAVE):
        return stored.origin.removeprefix(_OF_SAVE)
    return "" if stored.origin == StoredTensor.origin else f"{zlib.crc32(_sample(stored)):08x}"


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


def _misplaced(files: Mapping[int, PathLike], strategies: AnyStrategies | None) -> str:
    """What is amiss with files that do not say which rank wrote them."""
    if strategies is None:
        if gaps := set(range(len(files))) - files.keys():
            return f"lack rank {min(gaps)}'s, so they may be slices. Give all, or the strategy file"
        return ""
    folders = {rank: Path(path).parent.name for rank, path in files.items()}
    for rank, folder in folders.items() if len(set(folders.values())) > 1 else ():
        if re.fullmatch(r"rank_[0-9]+", folder) and int(folder[5:]) != rank:
            return f"have {files[rank]} as rank {rank}'s. Give them in the order of the ranks"
    if not isinstance(strategies, Placements):
        return ""
    size, stages = strategies.stage_size, strategies.stages
    if stray := [rank for rank in files if rank // size not in stages]:
        return (
            f"include rank {stray[0]}'s, which the strategy does not cover: it has the stages "
            f"{stages}, of {size} ranks each. For a pipeline, give the folder of all stages' "
            "strategy files"
        )
    if lacking := set(stages) - {rank // size for rank in files}:
        return f"have none of pipeline stage {min(lacking)}"
    return ""


def merge_files(
    files: Mapping[int, PathLike], strategies: AnyStrategies | None, for_net: bool = False
) -> Values:
    """The global values in per-rank files. Only slices that MindSpore wrote need `strategies`."""
    contents = {rank: read_file(path) for rank, path in sorted(files.items())}
    values, by_name = _by_name(contents)
    unnoted = {}
    for name, slices in by_name.items():
        if noted := noted_layout(name, list(slices.values())):
            values[name] = join_slices(name, *noted)
        else:
            unnoted[name] = slices
    where = f"The files of ranks {list(files)}, read at {user_line()},"
    if any(differ(unnoted[name]) for name in _COUNTERS if name in unnoted):
        raise CheckpointError(f"{where} are of different steps: {listing([*files.values()])}.")
    are_foreign = all(is_foreign(s) for slices in by_name.values() for s in slices.values())
    if are_foreign and (problem := _misplaced(files, strategies)):
        raise CheckpointError(f"{where} {problem}.")
    found = UnnotedTensors(unnoted, strategies, len(unnoted) < len(by_name), for_net)
    values |= {name: next(iter(held.values())) for name, held in found.whole.items()}
    values |= {name: join_slices(name, *placed) for name, placed in found.sliced.items()}
    if found.per_rank:
        message = f"{where} differ in {listing(found.per_rank[:5])}. The first one's is taken."
        warnings.warn(message, stacklevel=3)
    return _with_all_notes(values, list(contents.values()))


def merge_folder(
    folder: PathLike, strategies: AnyStrategies | None
) -> tuple[dict[int, Path], Values]:
    """The last save in a folder of `rank_N`. A running job may prune it before it is open."""
    files = rank_files(folder)
    while True:
        try:
            return files, merge_files(files, strategies)
        except CheckpointError:
            before, files = files, rank_files(folder)
            if files == before:
                raise


def _placed_shards(values: Values, job: Placements, rank: int) -> Values:
    """A rank of a pipeline holds nothing of the other stages' parameters."""
    result = dict(values)
    for name, value in values.items():
        if isinstance(value, str) or (listed := job.listed_as(name)) is None:
            continue
        entry = job.entries[listed].get(rank // job.stage_size)
        weight = values.get(listed, value)
        if entry is None:
            del result[name]
        elif entry.is_sharded and isinstance(weight, StoredTensor) and weight.shape == value.shape:
            layout = entry.layout(name, value.shape, job.device_num)
            result[name] = value.part(layout.box(rank), Slice(layout, rank, _save_of(value)))
    return result


def shards_for(values: Values, strategies: AnyStrategies | None, rank: int) -> Values:
    """What one rank holds under `strategies`."""
    if isinstance(strategies, Placements):
        return _placed_shards(values, strategies, rank)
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
