"""The strategy file: where each parameter is kept and how each operator is sharded, as JSON.

A dimension's `axes` are (stride, size) pairs, outermost first: a rank's position on one is
`rank // stride % size`. The block at position `i` is `bounds[i]:bounds[i + 1]`. A sharded
parameter also has the layout into which it is gathered, as `in_use`.
"""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .._runtime.base import StrategyError, user_line
from .._runtime.dispatch import Choice, OpKey, interned
from .._sharding.layout import Axes, Axis, Cut, Layout, Shape, count_of, independent, merged

FORMAT, VERSION = "mstorch strategies", 1
_ONLY_OURS = (
    "MindSpore's own files cannot shard a net: give those to the functions for checkpoints, as "
    "train_strategy_filename or src_strategy_file."
)


class Operator(NamedTuple):
    name: str
    source: str  # file:line, for the reader only
    choice: Choice


@dataclass
class Strategies:
    device_num: int
    parameters: dict[str, Layout] = field(default_factory=dict)  # optimizer state too
    operators: dict[OpKey, Operator] = field(default_factory=dict)

    def layout_of(self, name: str, shape: Shape | None = None) -> Layout | None:
        """A tensor's layout. State that the net did not reach, as `moments.w`, has `w`'s."""
        if name in self.parameters:
            return self.parameters[name]
        inner = self.parameters.get(name.partition(".")[2])
        return inner if inner and shape in (None, inner.shape) else None


def path_for(options: Mapping[str, Any], use: str) -> str:
    """The file that the context names to "load" or to "save", or ""."""
    named = options.get("strategy_ckpt_config", {}).get(f"{use}_file")
    return os.fspath(named or options.get(f"strategy_ckpt_{use}_file", ""))


def _counts(choice: Choice) -> list[list[int]]:
    return [[count_of(axes) for axes in dims] for dims in choice.axes]


def _entry(layout: Layout) -> dict[str, Any]:
    entry = {
        "shape": layout.shape,
        "axes": [cut.axes for cut in layout.cuts],
        "bounds": [cut.bounds for cut in layout.cuts],
    }
    return {**entry, "in_use": _entry(layout.in_use)} if layout.in_use else entry


def _section(entries: dict[str, Any]) -> str:
    """An entry to a line."""
    lines = [f"\n    {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    return f"{{{','.join(lines)}\n  }}"


def write(path: str | os.PathLike[str], content: Strategies) -> None:
    parameters = {name: _entry(layout) for name, layout in content.parameters.items()}
    operators = {
        "/".join(map(str, op_key)): {
            "name": op.name,
            "source": op.source,
            "strategy": _counts(op.choice),
            "axes": op.choice.axes,
        }
        for op_key, op in content.operators.items()
    }
    text = (
        f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n'
        f'  "device_num": {content.device_num},\n  "parameters": {_section(parameters)},\n'
        f'  "operators": {_section(operators)}\n}}\n'
    )
    replace_file(path, text.encode())


def replace_file(path: str | os.PathLike[str], content: bytes) -> None:
    """In one step, since other ranks may be reading or writing it."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class _Bad(Exception):
    """What is wrong with the file."""


def read(path: str | os.PathLike[str]) -> Strategies:
    """Raises FileNotFoundError for a missing file, and StrategyError for a malformed one."""
    where = f"The strategy file {os.fspath(path)}, read at {user_line()},"
    if not Path(path).is_file():
        raise FileNotFoundError(f"{where} is not a file that exists.")
    try:
        return _parsed(json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats))
    except (ValueError, RecursionError) as error:
        problem = f"is not JSON ({error}). {_ONLY_OURS}"
    except _Bad as error:
        problem = f"cannot be used: {error}."
    raise StrategyError(f"{where} {problem}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value:
            raise _Bad(f"it has two entries for {key!r}")
    return result


def _parsed(data: Any) -> Strategies:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise _Bad(f'it does not say "format": "{FORMAT}", so mstorch did not write it')
    if data.get("version") != VERSION:
        raise _Bad(f"it has version {data.get('version')!r}, and this mstorch reads {VERSION}")
    world = data.get("device_num")
    if type(world) is not int or world < 1:
        raise _Bad(f"device_num must be a positive integer, not {world!r}")
    return Strategies(
        world,
        _entries(data, "parameters", lambda name, entry: (name, _layout(entry, world))),
        _entries(data, "operators", lambda key, entry: (_op_key(key), _operator(entry, world))),
    )


def _entries(data: Any, section: str, parse: Callable[[str, Any], Any]) -> dict[Any, Any]:
    if not isinstance(data.get(section), dict):
        raise _Bad(f'it has no object "{section}"')
    pairs = []
    for key, entry in data[section].items():
        try:
            pairs.append(parse(key, entry))
        except _Bad as error:
            raise _Bad(f"in {key!r} among its {section}, {error}") from None
    return dict(pairs)


def _integers(entry: Any, key: str, depth: int) -> Any:
    """An entry's lists of integers, nested `depth` deep, as tuples."""

    def nested(value: Any, depth: int) -> Any:
        if depth and isinstance(value, list):
            return tuple(nested(item, depth - 1) for item in value)
        if depth or type(value) is not int or value < 0:
            raise _Bad(f'"{key}" has {value!r} in place of {"a list" if depth else "a count"}')
        return value

    if not isinstance(entry, dict) or key not in entry:
        raise _Bad(f'"{key}" is missing')
    return nested(entry[key], depth)


def _axes(dims: Any, world: int) -> tuple[Axes, ...]:
    pairs = [pair for dim in dims for pair in dim]
    for pair in pairs:
        if len(pair) != 2 or 0 in pair or world % (pair[0] * pair[1]):
            raise _Bad(f"{list(pair)} is not the stride and size of an axis of {world} devices")
    if not independent(Axis(*pair) for pair in pairs):
        raise _Bad("the axes overlap")
    return tuple(merged(Axis(*pair) for pair in dim) for dim in dims)


def _layout(entry: Any, world: int) -> Layout:
    shape, bounds = _integers(entry, "shape", 1), _integers(entry, "bounds", 2)
    axes = _axes(_integers(entry, "axes", 3), world)
    if not len(shape) == len(axes) == len(bounds):
        raise _Bad("shape, axes and bounds must have an item for each dimension")
    for size, along, edges in zip(shape, axes, bounds):
        spans = len(edges) == count_of(along) + 1 and (edges[0], edges[-1]) == (0, size)
        if not spans or list(edges) != sorted(edges):
            raise _Bad(
                f"the bounds {list(edges)} do not split {size} into {count_of(along)} blocks"
            )
    layout = Layout(world, map(Cut, axes, bounds))
    in_use = _layout(entry["in_use"], world) if "in_use" in entry else layout
    if in_use.shape != shape or in_use.in_use:
        raise _Bad('"in_use" must be one layout of the same shape')
    return layout.used_as(in_use)


def _op_key(key: str) -> OpKey:
    parts = key.rsplit("/", 2)
    if len(parts) != 3 or not parts[2].isdecimal():
        raise _Bad("the key must read parameter/function/count")
    return parts[0], parts[1], int(parts[2])


def _operator(entry: Any, world: int) -> Operator:
    choice = interned(tuple(_axes(dims, world) for dims in _integers(entry, "axes", 4)))
    if list(map(list, _integers(entry, "strategy", 2))) != _counts(choice):
        raise _Bad(
            f"the strategy is {entry['strategy']} but the axes give {_counts(choice)}. "
            "Change both, or give the operator its own shard()"
        )
    return Operator(str(entry.get("name", "")), str(entry.get("source", "")), choice)
