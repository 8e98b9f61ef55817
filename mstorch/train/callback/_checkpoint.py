"""Saving checkpoints while training."""

from __future__ import annotations

import os
import re
import socket
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from ..._runtime.base import ParallelError, user_line
from ..._runtime.state import current, position
from ..._runtime.tensor import is_sharded
from ...checkpoint._files import FORMATS, PathLike
from ...checkpoint._named import refuse_encryption
from .._team import Point
from ..serialization import save_checkpoint
from ._base import Callback, RunContext, require_count

_COUNTERS = {"epoch_num": "cur_epoch_num", "step_num": "cur_step_num"}
_POLICY = (
    "save_checkpoint_steps",
    "save_checkpoint_seconds",
    "keep_checkpoint_max",
    "keep_checkpoint_per_n_minutes",
)


class CheckpointConfig:
    """When to save, and what to keep. Steps override seconds, and a count overrides minutes."""

    def __init__(
        self,
        save_checkpoint_steps: int | None = 1,
        save_checkpoint_seconds: int | None = 0,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_per_n_minutes: int | None = 0,
        integrated_save: bool = True,
        async_save: bool | str = False,
        saved_network: torch.nn.Module | None = None,
        append_info: list[Any] | None = None,
        enc_key: bytes | None = None,
        enc_mode: str = "AES-GCM",
        exception_save: bool = False,
        crc_check: bool = False,
        remove_redundancy: bool = False,
        format: str = "ckpt",
        *,
        incremental: bool = False,
        enable_redundance: bool = False,
    ) -> None:
        given = (
            save_checkpoint_steps,
            save_checkpoint_seconds,
            keep_checkpoint_max,
            keep_checkpoint_per_n_minutes,
        )
        steps, seconds, most, minutes = (
            require_count(self, name, value or 0) for name, value in zip(_POLICY, given)
        )
        if not any(given):
            raise ValueError(f"CheckpointConfig at {user_line()} needs one of {_POLICY} above 0.")
        if format not in FORMATS:
            raise ValueError(f"CheckpointConfig at {user_line()} takes a format of {[*FORMATS]}.")
        refuse_encryption(enc_key)
        self.save_checkpoint_steps = steps
        self.save_checkpoint_seconds = None if steps else seconds
        self.keep_checkpoint_max = most if most or minutes else 1
        self.keep_checkpoint_per_n_minutes = None if most else minutes
        self.integrated_save, self.async_save = integrated_save, async_save
        self.saved_network, self.exception_save = saved_network, exception_save
        self.enc_key, self.enc_mode, self.remove_redundancy = enc_key, enc_mode, remove_redundancy
        self.crc_check, self.format = crc_check, format
        self.append_dict: dict[str, Any] = {}
        for item in append_info or ():
            if isinstance(item, dict):
                self.append_dict.update(item)
            elif item in _COUNTERS:
                self.append_dict.setdefault(item, 0)
            else:
                raise ValueError(
                    f"CheckpointConfig at {user_line()} takes a list of 'epoch_num', 'step_num' "
                    f"and a dict as append_info, not {append_info!r}."
                )

    def get_checkpoint_policy(self) -> dict[str, Any]:
        """The options that say when to save and what to keep, and `saved_network`."""
        return {name: getattr(self, name) for name in (*_POLICY, "saved_network")}


def _checked_prefix(prefix: Any) -> str:
    if not isinstance(prefix, str) or "/" in prefix:
        raise ValueError(f"ModelCheckpoint at {user_line()} cannot start a name with {prefix!r}.")
    return prefix


def _unused(prefix: str, folder: Path) -> str:
    """The prefix, with a number if an earlier run has left files with it."""
    pattern = re.compile(rf"{re.escape(prefix)}(?:_(\d+))?-.*\.(?:{'|'.join(FORMATS)})")
    names = [path.name for path in (*folder.glob("*"), *folder.glob("rank_*/*"))]
    numbers = [int(found[1] or 0) for found in map(pattern.fullmatch, names) if found]
    return f"{prefix}_{max(numbers) + 1}" if numbers else prefix


class ModelCheckpoint(Callback):
    """Saves `directory/prefix-<epoch>_<step>.ckpt` as `config` says, and at the end.

    It deletes only files that it has written. If ranks name one file, the first writes it, or
    where their values differ, each writes into a folder `rank_<n>` there. `prefix` and `directory`
    may be functions of the run's arguments; such a prefix is the full name.
    """

    _prefix: Any
    _directory: Any

    def __init__(
        self,
        prefix: str | Callable[[Any], str] = "CKP",
        directory: PathLike | Callable[[Any], PathLike] | None = None,
        config: CheckpointConfig | None = None,
    ) -> None:
        if not (config is None or isinstance(config, CheckpointConfig)):
            raise TypeError(f"ModelCheckpoint at {user_line()} takes a CheckpointConfig.")
        self._config = config or CheckpointConfig()
        self._prefix = prefix if callable(prefix) else _checked_prefix(prefix)
        self._directory = directory if callable(directory) else os.path.abspath(directory or ".")
        if not callable(self._directory):
            os.makedirs(self._directory, exist_ok=True)
            if not callable(prefix):
                self._prefix = _unused(prefix, Path(self._directory))
        self._written: dict[Any, dict[Path, float]] = defaultdict(dict)  # when, oldest first
        self._run: RunContext | None = None
        self._saved_step, self._saved_time = 0, monotonic()
        self.latest_ckpt_file_name = ""

    def begin(self, run_context: RunContext) -> None:
        """Start counting steps for a new run."""
        self._run, self._saved_step = run_context, 0

    def step_end(self, run_context: RunContext) -> None:
        """Save if enough steps or seconds have passed since the last file."""
        config, args = self._config, run_context.original_args()
        if config.save_checkpoint_steps:
            due = args["cur_step_num"] >= self._saved_step + config.save_checkpoint_steps
        elif config.save_checkpoint_seconds:
            late = monotonic() - self._saved_time > config.save_checkpoint_seconds
            due = any(run_context._team.gather(Point.CLOCK, late))
        else:
            due = False
        if due:
            self._save(run_context)

    def end(self, run_context: RunContext) -> None:
        """Save the last step of training, unless it is saved already."""
        self._save(run_context)

    def __exit__(self, *error: Any) -> None:
        """After an exception the other ranks may be gone, so each saves what it holds."""
        run, self._run = self._run, None
        if error and error[0] and self._config.exception_save and run and run._step:
            (index, world), path = position(current()), self._path(run, "_breakpoint")
            self._write(
                run, path.parent / f"rank_{index}" / path.name if world > 1 else path, False
            )

    def _path(self, run: RunContext, ending: str = "") -> Path:
        args = run.original_args()
        folder = self._directory(args) if callable(self._directory) else self._directory
        if callable(self._prefix):
            name = _checked_prefix(self._prefix(args))
        else:
            name = f"{self._prefix}-{args['cur_epoch_num']}_{run._step_in_epoch()}"
        return Path(os.path.abspath(folder), f"{name}{ending}.{self._config.format}")

    def _network(self, run: RunContext) -> Any:
        chosen = self._config.saved_network
        return run.original_args()["train_network"] if chosen is None else chosen

    def _save(self, run: RunContext) -> None:
        args, rank = run.original_args(), current()
        if args["cur_step_num"] == self._saved_step or args.get("mode") == "eval":
            return
        self._saved_step, self._saved_time = args["cur_step_num"], monotonic()
        path, tensors = self._path(run), self._network(run).state_dict(keep_vars=True).values()
        sharded = any(map(is_sharded, tensors))
        gathers = sharded and self._config.integrated_save
        own = (
            any(getattr(t, "layerwise_parallel", False) for t in tensors)
            and not rank.config.global_view
        )
        here = socket.gethostname(), path.resolve()
        places = run._team.meet(Point.CHECKPOINT, here)
        if gathers and len(places) < len(run._team.members):
            raise ParallelError(
                f"At {user_line()}, only the ranks {list(places)} save a checkpoint, and it needs "
                "the shards of all. Give every rank the ModelCheckpoint."
            )
        writes = next(r for r, place in places.items() if place == here) == rank.index
        if (own or (sharded and not gathers)) and sum(p == here[1] for _, p in places.values()) > 1:
            path, writes = path.parent / f"rank_{rank.index}" / path.name, True
        if writes or gathers:
            self._write(run, path, self._config.integrated_save)
        if writes and not callable(self._prefix):
            self._prune(path)
        self.latest_ckpt_file_name = str(path)

    def _write(self, run: RunContext, path: Path, integrated: bool) -> None:
        config, args = self._config, run.original_args()
        extra = dict(config.append_dict)
        extra.update({k: extra[k] + args[name] for k, name in _COUNTERS.items() if k in extra})
        path.parent.mkdir(parents=True, exist_ok=True)
        save_checkpoint(
            self._network(run),
            path,
            integrated,
            append_dict=extra,
            crc_check=config.crc_check,
            format=config.format,
        )

    def _prune(self, newest: Path) -> None:
        """Delete old files, once the new one is complete. The newest always stays."""
        config, written = self._config, self._written[newest.parent]
        written.pop(newest, None)
        older = list(written)
        written[newest] = monotonic()
        if config.keep_checkpoint_max:
            stale = list(written)[: -config.keep_checkpoint_max]
        else:
            gap = 60 * (config.keep_checkpoint_per_n_minutes or 0)
            close = len(older) > 1 and written[older[-1]] - written[older[-2]] < gap
            stale = older[-1:] if close else []
        for path in stale:
            del written[path]
            path.unlink(missing_ok=True)
