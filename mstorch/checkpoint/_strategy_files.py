"""Reading the strategy file of a checkpoint: mstorch's, or MindSpore's in protobuf or JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .._planning import strategy_file
from .._planning.strategy_file import Strategies
from .._runtime.base import StrategyError, listing, user_line
from ._disk import FROM_BAD_DATA, Extent, FileReader, reason_in
from ._files import PathLike
from ._placements import MOST_RANKS, Placement, Placements, placement
from ._protobuf import field, fields_of, text_of, varint

AnyStrategies = Strategies | Placements

_CURRENT_STAGE, _OPERATOR, _PARAMETER = 1, 2, 3  # the fields of a file
_NAME, _VALUE = 1, 2  # of an operator or a parameter
_STAGE, _INPUTS = 1, 2  # of an operator's value
_MATRIX, _MAP, _ROWS, _OFFSETS, _FIELDS, _STEP, _SIZE = range(1, 8)  # of a parameter's value
_FIRST_BYTE = bytes([_CURRENT_STAGE << 3])
_JSON_KEYS = {"current_stage", "parallel_strategy_item", "parallel_layout_item"}
_STAGED = re.compile(r"([0-9]+)-(.+)")  # a name in a file that has all the stages


class _File(NamedTuple):
    stages: set[int]  # of its operators
    parameters: list[tuple[str, Placement]]


def _integers(values: Iterable[object]) -> list[int]:
    """A varint holds a negative number as its complement in 64 bits."""
    numbers = []
    for value in values:
        if type(value) is not int:
            raise ValueError("a number is wanted where something else stands")
        numbers.append(value - 2**64 if value >= 2**63 else value)
    return numbers


def _named(name: str, parse: Callable[..., Placement], *entry: object) -> tuple[str, Placement]:
    try:
        return name, parse(*entry)
    except ValueError as error:
        raise ValueError(f"in the entry of {name:.200}, {error}") from error


def _protobuf_entry(source: FileReader, message: Extent) -> Placement:
    entry = fields_of(source, message, set(range(_MATRIX, _SIZE + 1)))
    (matrix,), maps, splits = (
        [_integers(fields_of(source, dims, {1})[1]) for dims in entry[number]]
        for number in (_MATRIX, _MAP, _ROWS)
    )
    # One list has an axis for each dimension. Several have the axes of one dimension each.
    tensor_map = [places for places in maps if places] if maps[1:] else [[p] for p in maps[0]]
    fields, step, size = (_integers(entry[n] or [0])[-1] for n in (_FIELDS, _STEP, _SIZE))
    return placement(matrix, tensor_map, splits[0] if splits else [], fields, step, size)


def _from_protobuf(source: FileReader) -> _File:
    def pair(message: Extent) -> tuple[str, Extent]:
        item = fields_of(source, message, {_NAME, _VALUE})
        return text_of(source, item[_NAME][0]), item[_VALUE][0]

    top = fields_of(source, Extent(0, source.size), {_CURRENT_STAGE, _OPERATOR, _PARAMETER})
    operators = (fields_of(source, pair(op)[1], {_STAGE, _INPUTS}) for op in top[_OPERATOR])
    return _File(
        set(_integers(operator[_STAGE][0] for operator in operators)),
        [_named(n, _protobuf_entry, source, value) for n, value in map(pair, top[_PARAMETER])],
    )


def _json_entry(entry: Mapping[str, Any]) -> Placement:
    keys = "field", "opt_weight_shard_step", "opt_weight_shard_size"
    fields, step, size = _integers(entry[key] for key in keys)
    tensor_map = [_integers(p if isinstance(p, list) else [p]) for p in entry["tensor_map"]]
    rows = _integers(entry.get("param_split_shape", ()))
    shape = tuple(_integers(entry.get("tensor_shape", ()))) or None
    return placement(_integers(entry["dev_matrix"]), tensor_map, rows, fields, step, size, shape)


def _from_json(data: Mapping[str, Any]) -> _File:
    operators, entries = (data.get(f"parallel_{k}_item") or {} for k in ("strategy", "layout"))
    return _File(
        set(_integers(operator["stage"] for operator in operators.values())),
        [_named(name, _json_entry, entry) for name, entry in entries.items()],
    )


def _by_stage(file: _File) -> list[tuple[int, str, Placement]]:
    if not file.parameters:
        raise ValueError("it lists no parameter")
    staged = [(m, entry) for name, entry in file.parameters if (m := _STAGED.fullmatch(name))]
    if len(staged) == len(file.parameters):
        found = [(int(match[1]), match[2], entry) for match, entry in staged]
        if lacking := file.stages - {stage for stage, _, _ in found}:
            raise ValueError(f"it lists no parameter of stage {min(lacking)}")
        return found
    if len(file.stages) > 1:
        raise ValueError("it has several pipeline stages, and its parameters name none")
    return [(min(file.stages, default=0), name, entry) for name, entry in file.parameters]


def _refusal(path: PathLike, problem: str) -> StrategyError:
    return StrategyError(f"The strategy file {path}, read at {user_line()}, {problem}.")


def _is_protobuf(source: FileReader) -> bool:
    return source.read(Extent(0, 1)) == _FIRST_BYTE


def _mindspore_file(source: FileReader) -> _File | None:
    if _is_protobuf(source):
        return _from_protobuf(source)
    data = json.loads(source.read_all())
    is_theirs = isinstance(data, dict) and "format" not in data and _JSON_KEYS & data.keys()
    return _from_json(data) if is_theirs else None


def _mindspore_entries(source: FileReader) -> list[tuple[int, str, Placement]] | None:
    """None for a file that is not MindSpore's."""
    try:
        return _by_stage(file) if (file := _mindspore_file(source)) else None
    except FROM_BAD_DATA as error:
        raise _refusal(source.path, f"is truncated or corrupt: {reason_in(error)}") from error


def _joined(path: PathLike, found: list[tuple[int, str, Placement]]) -> Placements:
    sharded = {entry.ranks: name for _, name, entry in found if entry.is_sharded}
    if len(sharded) > 1:
        sizes = listing(f"{name} on {ranks}" for ranks, name in sharded.items())
        raise _refusal(path, f"shards parameters on different numbers of ranks: {sizes}")
    size = max(sharded or {entry.ranks for _, _, entry in found})
    stages = sorted({stage for stage, _, _ in found})
    if stages[0] < 0 or size * stages[-1] >= MOST_RANKS:
        raise _refusal(path, f"is corrupt: no job has the pipeline stages {stages!s:.80}")
    entries: dict[str, dict[int, Placement]] = {}
    for stage, name, entry in found:
        entry = replace(entry, ranks=size)
        if entries.setdefault(name, {}).setdefault(stage, entry) != entry:
            raise _refusal(path, f"has two different entries for {name} in stage {stage}")
    return Placements(size, stages, entries)


def _files_in(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.ckpt"), *folder.glob("*.json")])


def _from_folder(folder: Path) -> Placements:
    """MindSpore's ranks each write the file of their own pipeline stage."""
    found, seen = [], set()
    for path in _files_in(folder):
        source = FileReader(path)
        if (content := (source.size, source.crc(source.size))) not in seen:
            seen.add(content)
            if (entries := _mindspore_entries(source)) is None:
                raise _refusal(path, "is not MindSpore's, as those of a folder must be")
            found += entries
    if not found:
        raise FileNotFoundError(f"{folder}, read at {user_line()}, holds no strategy file.")
    return _joined(folder, found)


def read_strategies(path: PathLike) -> AnyStrategies:
    """Raises FileNotFoundError for a missing file, and StrategyError for a malformed one."""
    if Path(path).is_dir():
        return _from_folder(Path(path))
    found = _mindspore_entries(FileReader(path)) if Path(path).is_file() else None
    return strategy_file.read(path) if found is None else _joined(path, found)


def _staged_protobuf(sources: Mapping[int, FileReader]) -> bytes:
    parts = [_FIRST_BYTE, varint(1)]
    for stage, source in sources.items():
        top = fields_of(source, Extent(0, source.size), {_CURRENT_STAGE, _OPERATOR, _PARAMETER})
        parts += [field(_OPERATOR, source.read(operator)) for operator in top[_OPERATOR]]
        for item in (fields_of(source, entry, {_NAME, _VALUE}) for entry in top[_PARAMETER]):
            name = field(_NAME, f"{stage}-{text_of(source, item[_NAME][0])}".encode())
            value = field(_VALUE, source.read(item[_VALUE][0]))
            parts.append(field(_PARAMETER, name + value))
    return b"".join(parts)


def _staged_json(sources: Mapping[int, FileReader]) -> bytes:
    operators, layouts = dict[str, object](), dict[str, object]()
    for stage, source in sources.items():
        data = json.loads(source.read_all())
        operators.update(data.get("parallel_strategy_item") or {})
        layouts.update({f"{stage}-{n}": v for n, v in data["parallel_layout_item"].items()})
    merged = {"parallel_strategy_item": operators, "parallel_layout_item": layouts}
    return json.dumps({"current_stage": 1, **merged}).encode()


def merged_stages(folder: Path) -> bytes:
    """One strategy file for a folder that has each rank's."""
    sources = [FileReader(path) for path in _files_in(folder)]
    entries = [_mindspore_entries(source) for source in sources]
    if sources and not any(entries):  # mstorch's have no stages, so all say the same.
        first, *others = (strategy_file.read(source.path).parameters for source in sources)
        if any(other != first for other in others):
            raise _refusal(folder, "is a folder of files that lay the parameters out differently")
        return sources[0].read_all()
    _from_folder(folder)  # It refuses files that do not belong together.
    by_stage: dict[int, FileReader] = {}
    for source, found in zip(sources, entries):
        if found and not _is_merged(source):  # An earlier merge may have written to the folder.
            by_stage.setdefault(found[0][0], source)
    kinds = set(map(_is_protobuf, by_stage.values()))
    if len(kinds) != 1:
        raise _refusal(folder, "must have each rank's own file, all in protobuf or all in JSON")
    return (_staged_protobuf if kinds.pop() else _staged_json)(by_stage)


def _is_merged(source: FileReader) -> bool:
    file = _mindspore_file(source)
    return file is not None and all(_STAGED.fullmatch(name) for name, _ in file.parameters)
