"""Single files of named tensors, in the format that the suffix names."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._runtime.base import no_dispatch, user_line
from . import _ckpt, _safetensors
from ._disk import Extent, FileReader, replacing
from ._stored import CheckpointError, StoredTensor

FORMATS: dict[str, Any] = {"ckpt": _ckpt, "safetensors": _safetensors}
PathLike = str | os.PathLike[str]
_MODEL, _MODEL_INDEX = "model.safetensors", "model.safetensors.index.json"


def _format(path: PathLike) -> Any:
    suffix = os.fspath(path).rpartition(".")[2]
    if suffix not in FORMATS:
        raise CheckpointError(f"{path}, at {user_line()}, must end in .ckpt or .safetensors.")
    return FORMATS[suffix]


def is_model_folder(path: PathLike) -> bool:
    """Whether it is a Hugging Face model's."""
    return Path(path, _MODEL).is_file() or Path(path, _MODEL_INDEX).is_file()


def _read_model_folder(folder: Path) -> dict[str, StoredTensor | str]:
    if (folder / _MODEL).is_file():
        return read_file(folder / _MODEL)
    index = FileReader(folder / _MODEL_INDEX)
    with index.parsing():
        places = json.loads(index.read(Extent(0, index.size)))["weight_map"]
        files = {file: read_file(folder / Path(file).name) for file in set(places.values())}
        return {name: files[file][name] for name, file in places.items()}


def read_file(path: PathLike, crc: bool = False) -> dict[str, StoredTensor | str]:
    """What a file or a model folder holds. Its structure is checked now, its data read later."""
    if is_model_folder(path):
        return _read_model_folder(Path(path))
    reader, source = _format(path).read, FileReader(path)
    with source.parsing(), no_dispatch():
        return reader(source, crc)


def write_file(path: PathLike, values: Mapping[str, StoredTensor | str], crc: bool = False) -> None:
    """Write one tensor at a time. `path` keeps what it held unless all goes well."""
    kind = _format(path)
    for name, value in values.items():
        if isinstance(value, StoredTensor) and value.dtype not in kind.NAMES:
            raise TypeError(f"{path}, at {user_line()}, cannot hold {name}, of {value.dtype}.")
    with replacing(Path(os.path.realpath(path))) as file, no_dispatch():
        kind.write(file, values, crc)
