"""A sharded checkpoint on the disk, in the format of torch.distributed.checkpoint (DCP).

Each save writes shard files of new names, and is committed by replacing `.metadata`. That file
is DCP's pickle followed by our index, which unpickling never reaches. We read only the index: it
is JSON, and says where each record's raw bytes lie, so nothing is ever unpickled.

A save makes its draft of `.metadata` before any shard. Whoever wants to remove its shards must
first rename that draft, and then find that `.metadata` does not name them. Only one of the two
renames can succeed, so no save removes what another commits, even where locks do not work.
"""

from __future__ import annotations

import io
import json
import os
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._runtime.base import user_line
from .._runtime.base.torch_private import record_place
from ._background import wait_for_saves
from ._disk import (
    Draft,
    Extent,
    FileReader,
    MissingCheckpointError,
    Sink,
    draft_path,
    probing,
    sync_folder,
)
from ._files import PathLike
from ._stored import CheckpointError, StoredTensor, box_at, joined
from ._tree import dotted, key_of, leaves

VERSION = 1
_METADATA = ".metadata"
_FOOTER = struct.Struct("<QI8s")  # the index's size, the CRC of all before the footer, the mark
_MARK = b"mstorch\n"
_SHARD = r"rank\d+_([0-9a-f]{12})\.distcp"
_UNFINISHED = r"\.metadata\.([0-9a-f]{12})\.(?:tmp|void)"  # a draft, and one that was given up
_ATTEMPTS = 100  # to open a checkpoint while another job keeps replacing it


class Record(NamedTuple):
    """A box of a tensor, written by `torch.save` somewhere in a file."""

    file: str
    offset: int
    length: int
    start: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    data: int = 0  # where its raw bytes begin


def own_key(key: str, rank: int) -> str:
    """The key of a tensor on a rank that holds another value than rank 0."""
    return f"rank{rank}.{key}"


def write_record(sink: Sink, file: str, value: Any, start: tuple[int, ...] = ()) -> Record:
    buffer, offset = io.BytesIO(), sink.size
    is_tensor = isinstance(value, torch.Tensor)
    # torch.save writes all of a view's storage.
    torch.save(value.clone(memory_format=torch.contiguous_format) if is_tensor else value, buffer)
    view = buffer.getbuffer()
    sink.write(view)
    if not is_tensor:
        return Record(file, offset, len(view))
    (member,) = (m for m in zipfile.ZipFile(buffer).infolist() if m.filename.endswith("/data/0"))
    data = (
        member.header_offset + 30 + sum(struct.unpack_from("<HH", view, member.header_offset + 26))
    )
    return Record(file, offset, len(view), start, tuple(value.shape), offset + data)


def _dcp_metadata(index: dict[str, Any], values: dict[str, Record]) -> bytes:
    from torch.distributed.checkpoint import metadata as dcp

    trees = [leaves(by_rank[0], (section,)) for section, by_rank in index["state"].items()]
    found = [(path, key_of(leaf)) for tree in trees for path, leaf in tree]
    named = {key for _, key in found}
    found += [((key,), key) for key in index["tensors"] if key not in named]
    result = dcp.Metadata({}, {}, {})
    for path, key in found:
        name = dotted(path)
        result.planner_data[name] = path
        if key is None:
            result.state_dict_metadata[name] = dcp.BytesStorageMetadata()
            result.storage_data[dcp.MetadataIndex(name)] = record_place(*values[name][:3])
            continue
        tensor, chunks = index["tensors"][key], []
        for record in tensor["records"]:
            start, shape = torch.Size(record.start), torch.Size(record.shape)
            chunks.append(dcp.ChunkStorageMetadata(start, shape))
            result.storage_data[dcp.MetadataIndex(name, start)] = record_place(*record[:3])
        kind = dcp.TensorProperties(getattr(torch, tensor["dtype"]))
        size = torch.Size(tensor["shape"])
        result.state_dict_metadata[name] = dcp.TensorStorageMetadata(kind, size, chunks)
    return pickle.dumps(result)


@contextmanager
def saving(folder: Path, save_id: str) -> Iterator[Draft]:
    """The draft of a save's `.metadata`. The folder is tidied before and after."""
    _tidy(folder)
    draft = Draft(folder / _METADATA, save_id)
    try:
        yield draft
    finally:
        draft.close()
        _tidy(folder)


def commit(draft: Draft, index: dict[str, Any], values: dict[str, Record]) -> None:
    """Make the files that `index` names the folder's checkpoint."""
    folder = draft.target.parent
    for name, (size, _) in index["files"].items():
        try:
            is_complete = (folder / name).stat().st_size == size
        except FileNotFoundError:
            is_complete = False
        if not is_complete:
            raise CheckpointError(
                f"Rank 0 does not see all of {folder / name}. The folder must be one that all "
                "ranks share, and that no other job is saving to."
            )
    for key, tensor in index["tensors"].items():
        if sum(prod(record.shape) for record in tensor["records"]) != prod(tensor["shape"]):
            raise CheckpointError(f"The ranks that save to {folder} disagree on {key}'s layout.")
    text = json.dumps({"version": VERSION, **index}, separators=(",", ":")).encode()
    content = _dcp_metadata(index, values) + text
    sync_folder(folder)
    draft.file.write(content + _FOOTER.pack(len(text), zlib.crc32(content), _MARK))
    draft.sync()
    draft.commit()
    sync_folder(folder.parent)


def _saves_in(names: list[str], pattern: str) -> dict[str, str]:
    """The names that match, each with the id of the save that it belongs to."""
    return {name: found[1] for name in names if (found := re.fullmatch(pattern, name))}


def _revoke(folder: Path, save_id: str) -> bool:
    """Make sure that a save will not be committed from now on, unless it is still running."""
    draft = draft_path(folder / _METADATA, save_id)
    with suppress(FileNotFoundError), probing(draft) as is_held:
        if is_held:
            return False
        draft.rename(draft.with_suffix(".void"))
    return True


def _tidy(folder: Path) -> None:
    """Remove what earlier and unfinished saves left, unless it is unclear what is in use."""
    with suppress(CheckpointError, OSError):
        names = os.listdir(folder)
        shards, unfinished = _saves_in(names, _SHARD), {*_saves_in(names, _UNFINISHED).values()}
        ended = {save for save in {*shards.values(), *unfinished} if _revoke(folder, save)}
        if is_committed(folder):
            used = _read_index(folder)["files"]
            litter = [name for name, save in shards.items() if save in ended and name not in used]
            litter += [f"{_METADATA}.{save}.void" for save in ended]
        else:  # The void drafts stay. They tell a late shard from one whose index was lost.
            litter = [name for name, save in shards.items() if save in ended & unfinished]
        for name in litter:
            (folder / name).unlink(missing_ok=True)


def is_committed(folder: PathLike) -> bool:
    try:
        os.stat(Path(folder, _METADATA))
    except (FileNotFoundError, NotADirectoryError):  # Any other failure leaves it unknown.
        return False
    return True


def exists(folder: PathLike) -> bool:
    """Whether a save to this folder has ever finished. It waits for saves in the background.

    It raises for the shards of a finished save whose hidden index is gone.
    """
    wait_for_saves()
    if not is_committed(folder) and os.path.isdir(folder):
        names = os.listdir(folder)
        unfinished = _saves_in(names, _UNFINISHED).values()
        lost = [name for name, save in _saves_in(names, _SHARD).items() if save not in unfinished]
        if lost and not is_committed(folder):  # Another job may just have committed them.
            raise MissingCheckpointError(
                f"{Path(folder, _METADATA)}, read at {user_line()}, is missing, although {lost[0]} "
                "is there. `cp old/* new/` leaves out that hidden file: copy it too. To start "
                "anew, delete the .distcp files."
            )
    return is_committed(folder)


def _read_index(folder: Path) -> dict[str, Any]:
    source = FileReader(folder / _METADATA)
    with source.parsing():
        end = max(0, source.size - _FOOTER.size)
        size, crc, mark = _FOOTER.unpack(source.read(Extent(end, _FOOTER.size)))
        if mark != _MARK:
            raise ValueError("it lacks the index that mstorch.checkpoint.save ends it with")
        if crc != source.crc(end):
            raise ValueError("it fails its CRC check")
        index = json.loads(source.read(Extent(end - size, size)))
        if index["version"] != VERSION:
            raise CheckpointError(
                f"{folder}, read at {user_line()}, is a checkpoint of version {index['version']}, "
                f"and this mstorch reads version {VERSION}. Upgrade mstorch."
            )
        if not all(re.fullmatch(_SHARD, name) for name in index["files"]):
            raise ValueError("it names a file that is no shard")
    return index


class Saved:
    """An open checkpoint. All its files are there and of the right size."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder, self.index = folder, index
        with FileReader(self.folder / _METADATA).parsing():
            self.world: int = index["world"]
            self.sources = {name: self._open(name, n) for name, (n, _) in index["files"].items()}
            self.tensors = {key: self._tensor(key, **t) for key, t in index["tensors"].items()}

    def _open(self, name: str, size: int) -> FileReader:
        source = FileReader(self.folder / name)
        with source.parsing():
            if source.size != size:
                raise ValueError(f"it has {source.size} bytes, and was saved with {size}")
        return source

    def _tensor(self, key: str, dtype: str, shape: list[int], records: list[Any]) -> StoredTensor:
        kind, pieces = vars(torch)[dtype], []
        for record in map(Record._make, records):
            data = [Extent(record.data, prod(record.shape) * kind.itemsize)]
            piece = self.sources[record.file].tensor(key, kind, tuple(record.shape), data)
            pieces.append((box_at(record.start, record.shape), piece))
        if sum(piece.nbytes for _, piece in pieces) != prod(shape) * kind.itemsize:
            raise ValueError(f"the records of {key} do not fill the shape {shape}")
        return joined(key, kind, tuple(shape), pieces)

    def verify(self, rank: int = 0, world: int = 1) -> None:
        """Compare this rank's share of the files with their checksums."""
        for name, (size, crc) in list(self.index["files"].items())[rank::world]:
            with self.sources[name].parsing():
                if self.sources[name].crc(size) != crc:
                    raise ValueError("it fails its CRC check")

    def tree(self, section: str, rank: int = 0) -> Any:
        """A section of the state as a rank encoded it, or None."""
        by_rank = self.index["state"].get(section, [None])
        return by_rank[rank] if rank < len(by_rank) and by_rank[rank] is not None else by_rank[0]

    def tensor(self, key: str, rank: int = 0) -> StoredTensor:
        return self.tensors.get(own_key(key, rank)) or self.tensors[key]

    def differs(self, key: str) -> bool:
        """Whether the ranks held different values of a tensor."""
        return any(own_key(key, rank) in self.tensors for rank in range(self.world))

    def parts(self, key: str) -> list[StoredTensor]:
        """Each rank's part of a `layerwise_parallel` tensor, and any other tensor alone."""
        count = self.world if key in self.index["layerwise"] else 1
        return [self.tensor(key, rank) for rank in range(count)]


def open_saved(folder: PathLike) -> Saved:
    """The folder's checkpoint. If another job replaces it meanwhile, the new one."""
    folder = Path(folder)
    if not exists(folder):
        reason = "no save to it has finished" if folder.is_dir() else "there is no such folder"
        raise MissingCheckpointError(
            f"{folder / _METADATA}, read at {user_line()}, is missing: {reason}."
        )
    index = _read_index(folder)
    for _ in range(_ATTEMPTS):
        try:
            return Saved(folder, index)
        except MissingCheckpointError:
            before, index = index, _read_index(folder)
            if index["files"] == before["files"]:
                break
    return Saved(folder, index)
