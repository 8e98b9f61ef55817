"""Click logs in Criteo's layout: a label, then numeric fields, then categorical fields."""

from __future__ import annotations

import codecs
import csv
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

_MISSING = ("", "na", "n/a", "nan", "null", "none")
_LABELS = {"false": 0.0, "true": 1.0}


class Log(NamedTuple):
    labels: np.ndarray  # (rows,), 0 or 1
    numbers: np.ndarray  # (rows, numeric fields); an empty field is 0
    categories: np.ndarray  # (rows, categorical fields), hashed


class LogError(ValueError):
    """A file is no click log; the message names the line."""


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(
        encoding="utf-16" if wide else "utf-8-sig", errors="replace", newline=""
    ) as file:
        sample = file.read(2**16)
        file.seek(0)
        reader = csv.reader(
            file, delimiter=max("\t,;", key=sample.count), skipinitialspace=True, strict=True
        )
        try:
            for row in reader:
                if any(field.strip() for field in row):
                    yield reader.line_num, [field.strip() for field in row]
        except csv.Error as error:
            raise LogError(f"{path}, line {reader.line_num}: {error}") from None


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _label(text: str) -> float | None:
    return _LABELS.get(text.lower(), _number(text))


def _parse(row: list[str], width: int, numeric: int) -> tuple[float, list[float], list[int]]:
    if len(row) != width:
        raise ValueError(f"it has {len(row)} fields where the first row has {width}")
    if width < numeric + 2:
        raise ValueError(
            f"it has {width} field(s), too few for a label, {numeric} numbers and a category "
            "(--numeric sets how many numbers there are)"
        )
    label = _label(row[0])
    if label not in (0, 1):
        raise ValueError(f"the label {row[0]!r} is neither 0 nor 1")
    numbers = []
    for column, text in enumerate(row[1 : 1 + numeric], 2):
        value = 0.0 if text.lower() in _MISSING else _number(text)
        if value is None:
            raise ValueError(
                f"field {column}, {text!r}, is not a number (--numeric sets how many there are)"
            )
        numbers.append(value)
    return (
        label,
        numbers,
        [zlib.crc32(normalize("NFC", text).encode()) for text in row[1 + numeric :]],
    )


def read_log(path: Path, numeric: int) -> Log:
    """Read tabs, commas or semicolons, with or without a header."""
    rows, width = [], 0
    for line, row in _records(path):
        first, width = not width, width or len(row)
        # A header has words where the label and all the numbers belong.
        if first and row[0] and all(_label(text) is None for text in row[: 1 + numeric]):
            continue
        try:
            rows.append(_parse(row, width, numeric))
        except ValueError as error:
            raise LogError(f"{path}, line {line}: {error}.") from None
    if not rows:
        raise LogError(f"{path} has no rows.")
    labels, numbers, categories = zip(*rows)
    hashes = np.array(categories)
    # A separator at the end of every line makes no field.
    fields = max(np.flatnonzero(hashes.any(axis=0)), default=0) + 1
    return Log(np.array(labels, np.float32), np.array(numbers, np.float32), hashes[:, :fields])


def generate_log(rows: int, numeric: int = 13, categorical: int = 26) -> Log:
    """A log whose clicks depend on two numbers, four categories and one pair of categories."""
    rng = np.random.default_rng(0)
    numbers = rng.poisson(rng.gamma(2, 3, (rows, numeric))).astype(np.float32)
    categories = rng.zipf(1.3, (rows, categorical)) % 1000
    effects = rng.standard_normal((6, 1000))
    score = sum(effects[field, categories[:, field]] for field in range(4)) * 0.7
    score += effects[4, categories[:, 4]] * effects[5, categories[:, 5]]
    score += np.log1p(numbers[:, 0]) - np.log1p(numbers[:, 1])
    clicks = rng.random(rows) < 1 / (1 + np.exp(1 + score.mean() - score))
    return Log(clicks.astype(np.float32), numbers, categories)
