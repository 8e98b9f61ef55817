"""The order of an epoch's rows, computed a chunk at a time so that no list of them is kept."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum

import numpy as np

from ..._runtime.base import user_line
from .._checks import require
from .._random import Key, generator
from ..samplers import Sampler

CHUNK = 4096  # rows
_PART = 1_000_000  # rows that Shuffle.PARTIAL mixes
_LISTED = 2**16  # rows up to which a permutation is drawn whole


class Shuffle(str, Enum):
    """What a source of files shuffles: all rows, the files, each file's rows, or each million."""

    FALSE = "false"
    ADAPTIVE = "adaptive"
    GLOBAL = "global"
    PARTIAL = "partial"
    FILES = "files"
    INFILE = "infile"


def shuffle_level(caller: str, shuffle: bool | Shuffle | None) -> Shuffle:
    if shuffle is None or shuffle is True or shuffle is Shuffle.ADAPTIVE:
        return Shuffle.GLOBAL
    if shuffle is False:
        return Shuffle.FALSE
    if not isinstance(shuffle, Shuffle):
        raise TypeError(f"{caller} at {user_line()} takes a bool or a Shuffle, not {shuffle!r}.")
    return shuffle


def chunked(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))


def permuted(positions: np.ndarray, size: int, key: Key) -> np.ndarray:
    """What a random permutation of `range(size)` has at these positions."""
    if size <= _LISTED:
        return generator(key).permutation(size)[positions]
    # A Feistel network permutes a power of four. A value beyond `size` goes through it again.
    bits = ((size - 1).bit_length() + 1) // 2
    half, mask = np.uint64(bits), np.uint64(2**bits - 1)
    salts = generator(key).integers(2**64, size=6, dtype=np.uint64)
    values, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        high, low = values[pending] >> half, values[pending] & mask
        for salt in salts:
            mixed = (low ^ salt) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
            high, low = low, high ^ mixed >> np.uint64(64 - bits)
        values[pending] = high << half | low
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


class FileOrder(Sampler):
    """Deals rows to shards as DistributedSampler does, from an order that knows the files."""

    def __init__(
        self,
        file_rows: list[int],
        level: Shuffle,
        shard: tuple[int, int] | None,
        num_samples: int | None,
    ) -> None:
        super().__init__(num_samples)
        self._level, self._shard, self.shuffle = level, shard or (0, 1), level != Shuffle.FALSE
        total = sum(file_rows)
        if level == Shuffle.PARTIAL:
            file_rows = [min(_PART, total - start) for start in range(0, total, _PART)]
        self._runs = np.array([total] if level == Shuffle.GLOBAL else file_rows, np.int64)
        self.length = -(-total // self._shard[1])
        if self.num_samples and total:
            # MindSpore's shuffle without shards gives num_samples rows even if there are fewer.
            repeats = self.shuffle and shard is None
            self.length = self.num_samples if repeats else min(self.length, self.num_samples)

    def chunks(self, key: Key) -> Iterator[np.ndarray]:
        sizes, (shard, shards) = self._runs, self._shard
        firsts = sizes.cumsum() - sizes
        if self._level == Shuffle.FILES:
            turns = generator(key).permutation(len(sizes))
            sizes, firsts = sizes[turns], firsts[turns]
        ends = sizes.cumsum()
        for start in range(0, self.length, CHUNK):
            positions = (np.arange(start, min(start + CHUNK, self.length)) * shards + shard) % ends[
                -1
            ]
            runs = ends.searchsorted(positions, "right")
            within = positions - (ends - sizes)[runs]
            if self.shuffle and self._level != Shuffle.FILES:
                for run in np.unique(runs).tolist():
                    here, own_key = runs == run, (*key, run) if len(sizes) > 1 else key
                    within[here] = permuted(within[here], int(sizes[run]), own_key)
            yield firsts[runs] + within

    def _indices(self, size: int, key: Key) -> np.ndarray:
        own = size == self._runs.sum()
        require("A MindDataset's own sampler", own, f"{self._runs.sum()} rows, not {size}")
        return np.concatenate([np.arange(0), *self.chunks(key)])
