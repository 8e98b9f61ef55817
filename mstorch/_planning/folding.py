"""Finding the stretches of a sequence that repeat at once, such as a model's layers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

_MOST_PERIODS = 64  # that are tried at one place
_LEAST_SAVED = 3


class Fold(NamedTuple):
    """`body` describes the first of `times` stretches of `period` items."""

    start: int
    period: int
    times: int
    body: list[int | Fold]


def _best_fold(text: str, start: int, stop: int) -> tuple[int, int]:
    """The period and the count that save most items."""
    best, saved, again = (1, 1), _LEAST_SAVED - 1, start
    for _ in range(_MOST_PERIODS):
        if (again := text.find(text[start], again + 1, (start + stop) // 2 + 1)) < 0:
            break
        if stop - again <= saved:
            break
        period, count, stretch = again - start, 1, text[start:again]
        while text.startswith(stretch, start + count * period, stop):
            count += 1
        if period * (count - 1) > saved:
            best, saved = (period, count), period * (count - 1)
    return best


def _folded(text: str, start: int, stop: int) -> list[int | Fold]:
    parts: list[int | Fold] = []
    while start < stop:
        period, count = _best_fold(text, start, stop)
        body = _folded(text, start, start + period) if count > 1 else []
        parts.append(Fold(start, period, count, body) if body else start)
        start += period * count
    return parts


def folded(items: Iterable[Hashable]) -> list[int | Fold]:
    """The items' positions, with each run of equal stretches as one fold."""
    codes: dict[Hashable, str] = {}  # As a string, the sequence is searched at C's speed.
    text = "".join(codes.setdefault(item, chr(len(codes))) for item in items)
    return _folded(text, 0, len(text))
