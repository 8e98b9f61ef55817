"""Settings of all data sets. Only the seed has an effect; the others are stored and returned."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from .._runtime.rank import current
from ._checks import count

__all__ = [
    "get_enable_shared_mem",
    "get_num_parallel_workers",
    "get_numa_enable",
    "get_prefetch_size",
    "get_seed",
    "set_enable_shared_mem",
    "set_num_parallel_workers",
    "set_numa_enable",
    "set_prefetch_size",
    "set_seed",
]

_DEFAULT_SEED = 5489  # MindSpore's. A constant gives all ranks one order without a message.


def set_seed(seed: int) -> None:
    """Seed shuffling and random transforms, and the global generators of NumPy and Python."""
    current().settings["dataset_seed"] = count("set_seed", "seed", seed, 0)
    random.seed(int(seed))
    np.random.seed(seed % 2**32)


def get_seed() -> int:
    """The seed given here, or else to `mstorch.set_seed`, or else a constant."""
    settings = current().settings
    return settings.get("dataset_seed", settings.get("seed", _DEFAULT_SEED))


def _stored(argument: str, default: Any) -> tuple[Callable[..., None], Callable[[], Any]]:
    key = f"dataset_{argument}"

    def setter(value: Any = default, **named: Any) -> None:
        current().settings[key] = named.get(argument, value)

    return setter, lambda: current().settings.get(key, default)


set_enable_shared_mem, get_enable_shared_mem = _stored("enable", True)
set_num_parallel_workers, get_num_parallel_workers = _stored("num", 8)
set_numa_enable, get_numa_enable = _stored("numa_enable", False)
set_prefetch_size, get_prefetch_size = _stored("size", 16)
