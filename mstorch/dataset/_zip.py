"""`dataset.zip`. It has its own module because it hides the built-in of that name."""

from __future__ import annotations

from collections.abc import Sequence

from ._checks import require
from ._pipeline import Dataset


def zip(datasets: Sequence[Dataset]) -> Dataset:
    """Put data sets side by side, as far as the shortest goes."""
    require("zip", len(datasets) > 1, "at least two data sets")
    return datasets[0].zip(datasets[1:])
