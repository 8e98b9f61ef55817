"""Rows: tuples with an array, or a dict of them, for each column."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from ..common.tensor import Tensor
from ._checks import require

Row = tuple[Any, ...]


def as_array(value: Any) -> Any:
    if isinstance(value, (np.ndarray, dict)):
        return value
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, torch.Tensor):
        return (value if isinstance(value, Tensor) else Tensor(value)).asnumpy()
    return np.asarray(value)


def as_row(caller: Any, value: Any, columns: Sequence[str]) -> Row:
    """What a source or a function returned: one value, or one for each column."""
    several = isinstance(value, tuple) or (isinstance(value, list) and len(columns) > 1)
    row = tuple(map(as_array, value)) if several else (as_array(value),)
    if len(row) != len(columns):
        require(caller, False, f"a value for each of the columns {list(columns)}, not {len(row)}")
    return row


def as_output(value: Any, numpy: bool) -> Any:
    """A copy, so that writing to it leaves the source as it was. Text stays an array."""
    if isinstance(value, dict):
        return {key: as_output(as_array(item), numpy) for key, item in value.items()}
    if isinstance(value, list):
        return [as_output(item, numpy) for item in value]
    return value.copy() if numpy or value.dtype.kind not in "biufc" else Tensor(value)


def detached(value: Any) -> Any:
    """A copy of what an iterator yielded, which may fill one buffer again and again."""
    return value.copy() if isinstance(value, np.ndarray) else value


def stacked(values: Sequence[Any], column: str) -> Any:
    if len(values) and isinstance(values[0], dict):
        return {key: stacked([value[key] for value in values], column) for key in values[0]}
    arrays = [as_array(value) for value in values]
    shapes = sorted({array.shape for array in arrays})
    require("batch", len(shapes) == 1, f"rows of one shape in {column!r}, not {shapes[:4]}")
    return np.stack(arrays)


def groups(rows: Iterable[Row], size: Callable[[int], int], drop: bool) -> Iterator[list[Row]]:
    """Consecutive rows. `size` gives a group's length from its number."""
    rows, number = iter(rows), 0
    while group := list(islice(rows, wanted := size(number))):
        if len(group) == wanted or not drop:
            yield group
        number += 1


def shuffled(rows: Iterable[Row], room: int, rng: np.random.Generator) -> Iterator[Row]:
    buffer: list[Row] = []
    for row in rows:
        if len(buffer) < room:
            buffer.append(row)
        else:
            at = rng.integers(room)
            yield buffer[at]
            buffer[at] = row
    yield from (buffer[at] for at in rng.permutation(len(buffer)))


def applied(operations: Sequence[Callable[..., Any]], values: Sequence[Any]) -> Any:
    """Each operation takes what the one before returned."""
    result: Any = tuple(values)
    for operation in operations:
        result = operation(*result) if isinstance(result, tuple) else operation(result)
    return result
