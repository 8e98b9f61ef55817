"""`Schema`: the types and shapes of a TFRecord file's columns."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...common.dtype import dtype_to_nptype
from .._checks import DataError, count, require
from .damage import DAMAGE, unreadable
from .mind_columns import fits, is_shape
from .mind_set import File

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = ("bool", *_INTEGERS, "float16", "float32", "float64", "string")


@dataclass(frozen=True)
class Feature:
    """How a column's values become an array. Without a type, they keep the file's."""

    name: str
    type: str | None = None
    shape: tuple[int, ...] = (-1,)

    def as_array(self, values: list[bytes] | np.ndarray) -> np.ndarray:
        if isinstance(values, np.ndarray):
            if self.type == "string":
                raise ValueError(f"column {self.name!r} has numbers, and the schema says string")
            array = values.astype(self.type or values.dtype, copy=False)
        elif self.type == "string":
            array = np.array([value.decode() for value in values], str)
        elif self.type in (None, "uint8") or not values:
            longest = max(map(len, values), default=0)  # MindSpore pads with spaces.
            array = np.frombuffer(b"".join(v.ljust(longest) for v in values), self.type or "uint8")
        else:
            raise ValueError(f"column {self.name!r} has bytes, and the schema says {self.type}")
        if not fits(array.size, self.shape):
            shape = list(self.shape)
            raise ValueError(f"the {array.size} values of {self.name!r} lack the shape {shape}")
        return array.reshape(self.shape)


class Schema:
    """The columns that a TFRecordDataset reads, from a JSON file or from `add_column`."""

    def __init__(self, schema_file: File | None = None) -> None:
        self._features: dict[str, Feature] = {}
        self._rows = 0
        if schema_file:
            try:
                self.from_json(json.loads(Path(schema_file).read_bytes()))
            except DAMAGE as error:
                cause = ValueError(str(error).rstrip(".")) if type(error) is DataError else error
                raise unreadable("Schema", schema_file, cause) from error

    def add_column(self, name: str, de_type: Any, shape: Sequence[int] | None = None) -> None:
        """`de_type` is a type or its name. Without a `shape`, the column is a vector."""
        kind = de_type if isinstance(de_type, str) else np.dtype(dtype_to_nptype(de_type)).name
        require(self, kind in _TYPES, f"one of {_TYPES} as the type of {name!r}, not {kind!r}")
        require(self, shape is None or is_shape(shape), f"sizes as {name!r}'s shape, not {shape}")
        require(self, name not in self._features, f"column names that differ, not {name!r} twice")
        self._features[name] = Feature(name, kind, (-1,) if shape is None else tuple(shape))

    def parse_columns(self, columns: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Replace the columns by a list of dicts, or by a dict of them, which is sorted by name."""
        if isinstance(columns, Mapping):
            columns = [{"name": name, **columns[name]} for name in sorted(columns)]
        self._features = {}
        for column in columns:
            require(self, {"name", "type"} <= set(column), f"a name and a type in {column}")
            shape = column.get("shape", [] if column.get("rank") == 0 else None)
            self.add_column(column["name"], column["type"], shape)

    def from_json(self, json_obj: Mapping[str, Any]) -> None:
        """Take the "columns" and "numRows" of a parsed schema file."""
        require(self, "columns" in json_obj, '"columns" in its JSON')
        self.parse_columns(json_obj["columns"])
        self._rows = count(self, "numRows", json_obj.get("numRows", 0), 0)

    def to_json(self) -> str:
        """The text of a schema file."""
        columns = [
            {"name": one.name, "type": one.type, "rank": len(one.shape), "shape": one.shape}
            for one in self._features.values()
        ]
        rows = {"numRows": self._rows} if self._rows else {}
        return json.dumps({"columns": columns, **rows}, indent=2)

    def __str__(self) -> str:
        return self.to_json()
