"""Settings of all data sets. Only the seed has an effect; the others are stored and returned."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from .._runtime.state import current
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

_DEFAULT_SEED = 5489  # MindSpore's. With a constant, ranks agree without communicating.


def set_seed(seed: int) -> None:
    """Seed shuffling and random transforms, and the global generators of NumPy and Python."""
    current().context.settings["dataset_seed"] = count("set_seed", "seed", seed, 0)
    random.seed(int(seed))
    np.random.seed(seed % 2**32)


def get_seed() -> int:
    """The seed given here, or else to `mstorch.set_seed`, or else a constant."""
    settings = current().context.settings
    return settings.get("dataset_seed", settings.get("seed", _DEFAULT_SEED))


# Each setter takes its value by position, as `value`, or under MindSpore's keyword, which wins.
def set_enable_shared_mem(
    value: bool = True, *, enable: bool | None = None, **ignored: Any
) -> None:
    """Store whether to use shared memory. Only `get_enable_shared_mem` reads it."""
    current().context.settings["dataset_enable"] = value if enable is None else enable


def get_enable_shared_mem() -> bool:
    """The value given to `set_enable_shared_mem`, or else True."""
    return current().context.settings.get("dataset_enable", True)


def set_num_parallel_workers(value: int = 8, *, num: int | None = None, **ignored: Any) -> None:
    """Store a number of workers. Only `get_num_parallel_workers` reads it."""
    current().context.settings["dataset_num"] = value if num is None else num


def get_num_parallel_workers() -> int:
    """The value given to `set_num_parallel_workers`, or else 8."""
    return current().context.settings.get("dataset_num", 8)


def set_numa_enable(
    value: bool = False, *, numa_enable: bool | None = None, **ignored: Any
) -> None:
    """Store whether to bind to NUMA nodes. Only `get_numa_enable` reads it."""
    current().context.settings["dataset_numa_enable"] = (
        value if numa_enable is None else numa_enable
    )


def get_numa_enable() -> bool:
    """The value given to `set_numa_enable`, or else False."""
    return current().context.settings.get("dataset_numa_enable", False)


def set_prefetch_size(value: int = 16, *, size: int | None = None, **ignored: Any) -> None:
    """Store a number of rows to prefetch. Only `get_prefetch_size` reads it."""
    current().context.settings["dataset_size"] = value if size is None else size


def get_prefetch_size() -> int:
    """The value given to `set_prefetch_size`, or else 16."""
    return current().context.settings.get("dataset_size", 16)
