"""The figures of the machine that plans are priced for: nominal ones, or a calibration's file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import log2
from pathlib import Path
from typing import Any

import torch

from .._sharding.layout import Axes, count_of

FORMAT, VERSION = "mstorch machine", 1
SEARCH_FIGURES = (
    "flops",
    "half_flops",
    "memory_bandwidth",
    "bandwidth",
    "network_bandwidth",
    "ranks_per_host",
    "latency",
)
FIGURES = (*SEARCH_FIGURES, "overhead", "overlap")
_LARGEST_FILE = 2**16  # bytes


@dataclass(frozen=True)
class Machine:
    device: str  # "cpu" or "gpu"
    flops: float  # a second, in matrix products of float32
    half_flops: float  # of 16-bit types
    memory_bandwidth: float  # bytes a second, as the next two
    bandwidth: float  # between ranks of a host
    network_bandwidth: float  # between hosts, for each rank
    ranks_per_host: int
    latency: float  # seconds to start a collective between two ranks
    overhead: float  # seconds on the host for an operator, with its backward
    overlap: float  # the share of a collective's time that computing can hide
    measured: frozenset[str] = frozenset()  # The other figures are nominal.

    def sending(self, size: float, axes: Axes, starts: float = 1) -> float:
        near = all(axis.stride * axis.size <= self.ranks_per_host for axis in axes)
        speed = self.bandwidth if near else self.network_bandwidth
        return starts * self.latency * log2(count_of(axes)) + size / speed


MACHINES = {
    "cpu": Machine("cpu", 8e10, 8e10, 1e10, 1.5e9, 1e9, 64, 1e-3, 4e-5, 0.0),  # a core, with gloo
    "gpu": Machine("gpu", 5e13, 5e14, 2.5e12, 3e11, 4e10, 8, 2e-5, 4e-5, 0.8),
}


def machine_of(settings: Mapping[str, Any]) -> Machine:
    given = settings.get("cost_model", {})
    on_gpu = settings.get("device_target") != "CPU" and torch.cuda.is_available()
    base = machine_named(given.get("machine") or ("gpu" if on_gpu else "cpu"))
    return replace(base, **{key: given[key] for key in SEARCH_FIGURES if key in given})


def machine_named(name: str | os.PathLike[str]) -> Machine:
    """A nominal machine, or the one in a file."""
    if isinstance(name, str) and name in MACHINES:
        return MACHINES[name]
    try:
        with open(name, "rb") as file:
            if len(data := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
                raise ValueError(f"It has over {_LARGEST_FILE} bytes.")
        return _from_record(json.loads(data))
    except OSError as error:
        problem = f"{error.strerror}."
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        problem = f"It is not JSON: {error}."
    except ValueError as error:
        problem = str(error)
    raise ValueError(
        f"The machine {os.fspath(name)!r} is not 'cpu' or 'gpu', nor a file that `mstorch run -n N "
        f"-m mstorch.calibrate` has written. {problem}"
    )


def _from_record(record: object) -> Machine:
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f"It lacks the format {FORMAT!r}.")
    if record.get("version") != VERSION:
        raise ValueError(f"It has version {record.get('version')!r}, and mstorch reads {VERSION}.")
    device, figures = record.get("device"), record.get("measured")
    if not (device in ("cpu", "gpu") and isinstance(figures, dict)):
        raise ValueError("It needs 'cpu' or 'gpu' as 'device', and an object as 'measured'.")
    for key, value in figures.items():
        _check(key, value)
    return replace(MACHINES[device], **figures, measured=frozenset(figures))


def _check(key: str, value: object) -> None:
    if key not in FIGURES:
        raise ValueError(f"There is no figure {key!r}, but only {', '.join(FIGURES)}.")
    least, most = {"overlap": (0, 1), "ranks_per_host": (1, 2**20)}.get(key, (1e-12, 1e24))
    kinds = int if key == "ranks_per_host" else (int, float)
    if isinstance(value, bool) or not (isinstance(value, kinds) and least <= value <= most):
        what = "an integer" if kinds is int else "a number"
        raise ValueError(f"{key} must be {what} from {least:g} to {most:g}, not {value!r:.40}.")


def save_machine(path: Path, device: str, measured: Mapping[str, float]) -> None:
    record = {"format": FORMAT, "version": VERSION, "device": device, "measured": dict(measured)}
    path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
