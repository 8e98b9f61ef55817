"""Random draws that depend on the seed, the epoch and a row's position, and never on the rank."""

from __future__ import annotations

import threading

import numpy as np

Key = tuple[int, ...]  # the seed and the epoch, then a number for each step on the way


class _Row(threading.local):
    """The row that `map` is transforming on this thread."""

    key: Key | None = None
    generator: np.random.Generator | None = None


row = _Row()


def draws() -> np.random.Generator:
    """The generator for a random transform. Outside a data set, it follows NumPy's global one."""
    if row.key is None:
        return np.random.default_rng(np.random.randint(2**31))
    if row.generator is None:
        row.generator = generator(row.key)
    return row.generator


def generator(key: Key) -> np.random.Generator:
    return np.random.default_rng((len(key), *key))  # NumPy ignores trailing zeros.
