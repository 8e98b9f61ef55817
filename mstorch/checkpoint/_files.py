"""Single files of named tensors, in the format that the suffix names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._runtime.errors import user_line
from .._runtime.torch_private import no_dispatch
from . import _ckpt, _safetensors
from ._disk import Source, replacing
from ._stored import CheckpointError, Stored

FORMATS: dict[str, Any] = {"ckpt": _ckpt, "safetensors": _safetensors}
PathLike = str | os.PathLike[str]


def _format(path: PathLike) -> Any:
    suffix = os.fspath(path).rpartition(".")[2]
    if suffix not in FORMATS:
        raise CheckpointError(f"{path}, at {user_line()}, must end in .ckpt or .safetensors.")
    return FORMATS[suffix]


def read_file(path: PathLike, crc: bool = False) -> dict[str, Stored | str]:
    """What a file holds. Its structure is checked now, and its data read when asked for."""
    reader, source = _format(path).read, Source(path)
    with source.parsing(), no_dispatch():
        return reader(source, crc)


def write_file(path: PathLike, values: Mapping[str, Stored | str], crc: bool = False) -> None:
    """Write one tensor at a time. `path` keeps what it held unless all goes well."""
    kind = _format(path)
    for name, value in values.items():
        if isinstance(value, Stored) and value.dtype not in kind.NAMES:
            raise TypeError(f"{path}, at {user_line()}, cannot hold {name}, of {value.dtype}.")
    with replacing(Path(os.path.realpath(path))) as file, no_dispatch():
        kind.write(file, values, crc)
