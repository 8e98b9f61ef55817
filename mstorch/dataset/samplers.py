"""Samplers: which rows of a source an epoch reads, and in which order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._checks import count, require
from ._random import Key, generator

__all__ = [
    "DistributedSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "SubsetSampler",
    "WeightedRandomSampler",
]


class Sampler:
    """Base class. One of your own defines `__iter__`, and may read `self.dataset_size`."""

    num_samples: int | None = None
    child_sampler: Sampler | None = None
    dataset_size = 0
    _shard = (0, 1)  # shard_id and num_shards

    def __init__(self, num_samples: int | None = None) -> None:
        if num_samples is not None:
            self.num_samples = count(self, "num_samples", num_samples, 0) or None

    def add_child(self, sampler: Sampler) -> None:
        """Sample from the rows that another sampler picks."""
        self.child_sampler = sampler

    def get_child(self) -> Sampler | None:
        """The sampler given to `add_child`, or None."""
        return self.child_sampler

    def get_num_samples(self) -> int | None:
        """The most rows that it picks in an epoch, or None if there is no limit."""
        return self.num_samples

    def _pick(self, size: int, rng: np.random.Generator) -> Any:
        self.dataset_size = size
        return [int(index) for index in self]  # type: ignore[attr-defined]

    def _indices(self, size: int, key: Key) -> np.ndarray:
        child = self.child_sampler
        pool = child._indices(size, (*key, 0)) if child else np.arange(size)
        picked = np.asarray(self._pick(len(pool), generator(key)), np.int64)[: self.num_samples]
        outside = picked[(picked < 0) | (picked >= len(pool))]
        require(self, not len(outside), f"indices from 0 to {len(pool) - 1}, not {outside[:3]}")
        return pool[picked]


class SequentialSampler(Sampler):
    """Picks the rows in order, from `start_index` on."""

    def __init__(self, start_index: int | None = None, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.start_index = count(self, "start_index", start_index or 0, 0)

    def _pick(self, size: int, rng: np.random.Generator) -> Any:
        return np.arange(self.start_index, size)


class RandomSampler(Sampler):
    """Picks the rows in a new random order each epoch, with or without `replacement`."""

    def __init__(
        self, replacement: bool = False, num_samples: int | None = None, shuffle: bool = True
    ) -> None:
        super().__init__(num_samples)
        self.replacement, self.shuffle = replacement, shuffle

    def _pick(self, size: int, rng: np.random.Generator) -> Any:
        if self.replacement:
            return rng.integers(size, size=size)
        return rng.permutation(size) if self.shuffle else np.arange(size)


class DistributedSampler(Sampler):
    """Deals the rows to the shards in turn, from one order that all ranks share.

    The first rows are dealt again until all shards are equally long. With an `offset` nothing is
    repeated, and the first row goes to that shard.
    """

    def __init__(
        self,
        num_shards: int,
        shard_id: int,
        shuffle: bool = True,
        num_samples: int | None = None,
        offset: int = -1,
    ) -> None:
        super().__init__(num_samples)
        self.num_shards = count(self, "num_shards", num_shards)
        self.shard_id = count(self, "shard_id", shard_id, 0)
        require(self, shard_id < num_shards, f"a shard_id below {num_shards}, not {shard_id}")
        require(self, offset <= num_shards, f"an offset of at most {num_shards}, not {offset}")
        self.shuffle, self.offset, self._shard = shuffle, offset, (shard_id, num_shards)

    def _pick(self, size: int, rng: np.random.Generator) -> Any:
        order = rng.permutation(size) if self.shuffle else np.arange(size)
        if self.offset >= 0:
            return order[(self.shard_id - self.offset) % self.num_shards :: self.num_shards]
        return np.resize(order, size + -size % self.num_shards)[self.shard_id :: self.num_shards]


class SubsetSampler(Sampler):
    """Picks the rows at `indices`, in that order."""

    def __init__(self, indices: Iterable[int], num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.indices = indices

    def _pick(self, size: int, rng: np.random.Generator) -> Any:
        return [int(index) for index in self.indices]


class SubsetRandomSampler(SubsetSampler):
    """Picks the rows at `indices`, in a new random order each epoch."""

    def _pick(self, size: int, rng: np.random.Generator) -> Any:
        return rng.permutation(super()._pick(size, rng))


class WeightedRandomSampler(Sampler):
    """Draws rows with probabilities in proportion to `weights`."""

    def __init__(
        self, weights: Sequence[float], num_samples: int | None = None, replacement: bool = True
    ) -> None:
        super().__init__(num_samples)
        self.weights, self.replacement = np.asarray(weights, np.float64), replacement
        usable = self.weights.any() and self.weights.min() >= 0
        require(self, usable, "weights that are not negative, and not all zero")

    def _pick(self, size: int, rng: np.random.Generator) -> Any:
        drawn = size if self.replacement else np.count_nonzero(self.weights)
        chances = self.weights / self.weights.sum()
        return rng.choice(len(chances), drawn, self.replacement, chances)
