"""Settings of all data sets. Those other than the seed and the workers are only stored."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from .._runtime.state import current
from ._checks import count

__all__ = [
    "get_autotune_interval",
    "get_enable_autotune",
    "get_enable_shared_mem",
    "get_num_parallel_workers",
    "get_numa_enable",
    "get_prefetch_size",
    "get_seed",
    "set_autotune_interval",
    "set_enable_autotune",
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
    """Set the number of workers for the sources and steps that are made later, and name none."""
    number = count("set_num_parallel_workers", "num", value if num is None else num)
    current().context.settings["dataset_num"] = number


def _has_set_workers() -> bool:
    return "dataset_num" in current().context.settings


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


def set_enable_autotune(enable: bool, filepath_prefix: str | None = None) -> None:
    """Store whether to tune the pipeline. Only `get_enable_autotune` reads it."""
    current().context.settings["dataset_autotune"] = enable


def get_enable_autotune() -> bool:
    """The value given to `set_enable_autotune`, or else False."""
    return current().context.settings.get("dataset_autotune", False)


def set_autotune_interval(interval: int) -> None:
    """Store the steps between tunings. Only `get_autotune_interval` reads it."""
    current().context.settings["dataset_autotune_interval"] = interval


def get_autotune_interval() -> int:
    """The value given to `set_autotune_interval`, or else 0."""
    return current().context.settings.get("dataset_autotune_interval", 0)
