"""The group file: the ranks that hold the same shards as its writer, and can stand in for it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._runtime.base import user_line
from .._runtime.state import Rank
from .._sharding.layout import Layout, block_of
from .strategy_file import replace_file

FORMAT, VERSION = "mstorch group", 1


def path_for(options: Mapping[str, Any]) -> str:
    return os.environ.get("GROUP_INFO_FILE") or os.fspath(options.get("group_ckpt_save_file", ""))


def write(path: str, rank: Rank, parameters: Iterable[tuple[Any, Layout]]) -> None:
    ranks = np.arange(rank.world)
    for tensor, layout in parameters:
        ranks = ranks[block_of(layout.axes, ranks) == block_of(layout.axes, rank.index)]
        if getattr(tensor, "layerwise_parallel", False) and not rank.config.global_view:
            ranks = ranks[ranks == rank.index]
    record = {"format": FORMAT, "version": VERSION, "ranks": ranks.tolist()}
    replace_file(path, json.dumps(record).encode())


def read(path: str | os.PathLike[str]) -> list[int]:
    where = f"The group file {os.fspath(path)}, read at {user_line()},"
    try:
        data = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{where} cannot be read: {error}") from error
    if not isinstance(data, dict) or (data.get("format"), data.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"{where} is not one of version {VERSION} that mstorch wrote.")
    ranks = data.get("ranks")
    if not isinstance(ranks, list) or {type(rank) for rank in ranks} != {int}:
        raise ValueError(f"{where} has no list of ranks.")
    return ranks
