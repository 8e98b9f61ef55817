"""Single files of named tensors, in the format that the suffix names."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .._runtime.base import no_dispatch, user_line
from . import _ckpt, _safetensors
from ._background import wait_for_saves
from ._disk import Draft, FileReader, drafting
from ._stored import CheckpointError, StoredTensor, Values, resume_in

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


def _read_model_folder(folder: Path) -> Values:
    if (folder / _MODEL).is_file():
        return read_file(folder / _MODEL)
    index = FileReader(folder / _MODEL_INDEX)
    with index.parsing():
        places = json.loads(index.read_all())["weight_map"]
        files = {file: read_file(folder / Path(file).name) for file in set(places.values())}
        return {name: files[file][name] for name, file in places.items()}


def read_file(path: PathLike, crc: bool = False) -> Values:
    """What a file or a model folder holds. Its structure is checked now, its data read later.

    A checksum that is there is always checked. With `crc`, a file without one is warned of.
    """
    wait_for_saves()
    if is_model_folder(path):
        return _read_model_folder(Path(path))
    reader, source = _format(path).read, FileReader(path)
    with source.parsing(), no_dispatch():
        return reader(source, crc)


def check_writable(path: PathLike, values: Values) -> None:
    for name, value in values.items():
        if isinstance(value, StoredTensor) and value.dtype not in _format(path).NAMES:
            raise TypeError(f"{path}, at {user_line()}, cannot hold {name}, of {value.dtype}.")
        if isinstance(value, StoredTensor) and value.dtype.is_complex and _format(path) is _ckpt:
            warnings.warn(
                f"{path}, at {user_line()}, gets the complex tensor {name}. mstorch reads such a "
                "file, but MindSpore does not.",
                stacklevel=1,
            )


@contextmanager
def drafted(path: PathLike, values: Values, crc: bool, resume: str) -> Iterator[Draft]:
    """A complete file that is not yet committed. It is written one tensor at a time."""
    kind = _format(path)
    with drafting(Path(os.path.realpath(path))) as draft:
        with no_dispatch():
            kind.write(draft.file, values, crc, resume)
        draft.sync()
        yield draft


def write_file(path: PathLike, values: Values) -> None:
    """Write what was read from other files. `path` keeps what it held unless all goes well."""
    write_files([(path, values)], ())


def write_files(files: Iterable[tuple[PathLike, Values]], sources: Iterable[PathLike]) -> None:
    """Any of the `sources` is replaced last, since it is not sure to be held open."""
    needed, waiting = set(map(os.path.realpath, sources)), []
    with ExitStack() as later:
        for path, values in files:
            check_writable(path, values)
            writing = drafted(path, values, False, resume_in(values.values()))
            if os.path.realpath(path) in needed:
                waiting.append(later.enter_context(writing))
            else:
                with writing as draft:
                    draft.commit()
        for draft in waiting:
            draft.commit()
