"""Saving checkpoints while training."""

from __future__ import annotations

import os
import re
import signal
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic, time
from typing import Any

import torch

from ..._runtime.base import ParallelError, user_line
from ..._runtime.state import current, position
from ...checkpoint._background import finish_saves
from ...checkpoint._files import FORMATS, PathLike
from ...checkpoint._live import is_sliced
from ...checkpoint._named import named_tensors, refuse_encryption
from ...checkpoint._named_save import NamedSave
from ...checkpoint._participants import Participants
from ...checkpoint._preemption import deferring_sigterm, has_had_sigterm
from ...checkpoint._resume import Resume, note_of, resume_now
from .._file_arguments import check_async_save
from .._sink import step_in
from .._team import Point
from ._base import Callback, RunContext, require_count
from ._subclassing import CheckpointManager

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
        check_async_save(async_save)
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


def _trains(run: RunContext) -> bool:
    return run.original_args().get("mode") != "eval"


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

    With `exception_save`, SIGTERM ends the program after the running step, with a last file.
    """

    _prefix: Any
    _directory: Any
    _caller: RunContext | None = None  # of the event that is being handled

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
        self._last_triggered_step, self._saved_time = 0, monotonic()
        self._entered, self._run_id = ExitStack(), ""
        self._last_step: tuple[int, Resume] | None = None  # kept for a failure within the next
        self._latest_ckpt_file_name = ""
        # For subclasses that replace `_save_ckpt`.
        self._manager, self._last_time_for_keep = CheckpointManager(self._config.format), time()
        self._append_dict = dict(self._config.append_dict)
        self._append_epoch_num, self._append_step_num = (
            self._append_dict.get(name, 0) for name in _COUNTERS
        )
        self._need_flush_from_cache = False

    @property
    def latest_ckpt_file_name(self) -> str:
        """The path of the file that was saved last."""
        return self._latest_ckpt_file_name

    @latest_ckpt_file_name.setter
    def latest_ckpt_file_name(self, path: str) -> None:
        self._latest_ckpt_file_name = path

    def __enter__(self) -> ModelCheckpoint:
        if self._config.exception_save:
            self._entered.enter_context(deferring_sigterm())
        return self

    def begin(self, run_context: RunContext) -> None:
        """Start counting steps for a new run."""
        self._run, self._last_triggered_step = run_context, 0
        if not _trains(run_context):
            self._entered.close()
        if self._config.exception_save:
            self._run_id = run_context._team.gather(Point.SIGNAL, uuid.uuid4().hex[:12])[0]
            self._keep_step(run_context)

    def step_end(self, run_context: RunContext) -> None:
        """Save if enough steps or seconds have passed since the last file."""
        self._offer_save(run_context)
        self._keep_step(run_context)
        self._end_if_told()

    def _offer_save(self, run: RunContext, *force: bool) -> None:
        self._caller = run
        try:
            if _trains(run):
                self._save_ckpt(run.original_args(), *force)
        finally:
            self._caller = None

    def _check_save_ckpt(self, cb_params: Any, force_to_save: bool) -> bool:
        """Whether a file is due. All ranks get the same answer."""
        steps, seconds = self._config.save_checkpoint_steps, self._config.save_checkpoint_seconds
        due = force_to_save
        if steps and not due:
            due = cb_params["cur_step_num"] >= self._last_triggered_step + steps
        elif seconds and not due:
            late = monotonic() - self._saved_time > seconds
            due = any((self._caller or RunContext(cb_params))._team.gather(Point.CLOCK, late))
        if due:
            self._saved_time = monotonic()
        return due

    def _save_ckpt(self, cb_params: Any, force_to_save: bool = False) -> None:
        """Save if a file is due. Subclasses replace this, as they do in MindSpore."""
        run, step = self._caller or RunContext(cb_params), cb_params["cur_step_num"]
        if step != self._last_triggered_step and self._check_save_ckpt(cb_params, force_to_save):
            self._last_triggered_step = step
            self._save_together(run, "", note_of(current(), self._resume_now(run)))

    def on_eval_step_end(self, run_context: RunContext) -> None:
        """A validation within training may last longer than the job has left after SIGTERM."""
        if run_context is self._run:
            self.step_end(run_context)
        else:
            self._end_if_told()

    def end(self, run_context: RunContext) -> None:
        """Save the last step of training, unless it is saved already, and wait for the file."""
        self._offer_save(run_context, True)
        finish_saves(current())

    def __exit__(self, *error: Any) -> None:
        run, self._run = self._run, None
        with ExitStack() as stack:
            stack.push(lambda *_: self._entered.__exit__(*error or [None] * 3))
            if error and error[0] and self._config.exception_save and run and run._step:
                stack.callback(self._save_alone, run)
            finish_saves(current())

    def _keep_step(self, run: RunContext) -> None:
        if self._config.exception_save and _trains(run):
            self._last_step = run._done, self._resume_now(run)

    def _resume_now(self, run: RunContext) -> Resume:
        return resume_now(current(), self._network(run), run.original_args().get("optimizer"))

    def _note(self, run: RunContext) -> str:
        """Of the last finished step. What came after may have drawn random numbers."""
        done, kept = self._last_step or (None, None)
        return note_of(current(), kept if kept and done == run._done else self._resume_now(run))

    def _end_if_told(self) -> None:
        run = self._run
        if not (run and self._config.exception_save and _trains(run)):
            return
        if any(run._team.gather(Point.SIGNAL, has_had_sigterm())):
            self._save_together(run, "_breakpoint", self._note(run))
            finish_saves(current())
            self._run = None
            raise SystemExit(128 + signal.SIGTERM)

    def _save_alone(self, run: RunContext) -> None:
        """After an exception the other ranks may be gone, so each saves what it holds."""
        rank, path = current(), self._path(run, "_breakpoint")
        index, world = position(rank)
        path = path.parent / f"rank_{index}" / path.name if world > 1 else path
        ranks = Participants(rank, "Saving", f"to {path}", (rank.index,))
        ranks.id = f"{self._run_id} after {run._done} steps"
        save = NamedSave(ranks, str(path), False, self._config.crc_check, self._note(run))
        self._write(run, save, True)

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
        return step_in(run.original_args()["train_network"]) if chosen is None else chosen

    def _save_together(self, run: RunContext, ending: str, note: str) -> None:
        config, rank, path = self._config, current(), self._path(run, ending)
        tensors = named_tensors(self._network(run)).values()
        sharded = any(is_sliced(rank, tensor) for tensor in tensors)
        gathers = sharded and config.integrated_save
        layerwise = any(getattr(tensor, "layerwise_parallel", False) for tensor in tensors)
        group = tuple(run._team.meet(Point.CHECKPOINT))
        if gathers and len(group) < len(run._team.members):
            raise ParallelError(
                f"At {user_line()}, only the ranks {list(group)} save a checkpoint, and it needs "
                "the shards of all. Give every rank the ModelCheckpoint."
            )
        if sharded and len(run._team.members) == 1:  # A loop of the user's has no team.
            group = rank.transport.everyone
        ranks = Participants(rank, "Saving", f"to {path}", group)
        differs = (layerwise and not rank.config.global_view) or (sharded and not gathers)
        if ranks.gather(path.resolve()).count(path.resolve()) > 1 and differs:
            path = path.parent / f"rank_{rank.index}" / path.name
        save = NamedSave(ranks, str(path), config.integrated_save, config.crc_check, note)
        if not callable(self._prefix) and not ending:
            save.when_committed = partial(self._prune, path, monotonic())
        self._write(run, save, not config.async_save)
        self.latest_ckpt_file_name = str(path)

    def _write(self, run: RunContext, save: NamedSave, wait: bool) -> None:
        net, args, extra = self._network(run), run.original_args(), dict(self._config.append_dict)
        extra.update({k: extra[k] + args[name] for k, name in _COUNTERS.items() if k in extra})
        save.run(net, named_tensors(net), extra, wait)

    def _prune(self, newest: Path, now: float) -> None:
        """Delete old files, once all ranks have the new one. The newest always stays."""
        config, written = self._config, self._written[newest.parent]
        written.pop(newest, None)
        older = list(written)
        written[newest] = now
        if config.keep_checkpoint_max:
            stale = list(written)[: -config.keep_checkpoint_max]
        else:
            gap = 60 * (config.keep_checkpoint_per_n_minutes or 0)
            close = len(older) > 1 and written[older[-1]] - written[older[-2]] < gap
            stale = older[-1:] if close else []
        for path in stale:
            del written[path]
            path.unlink(missing_ok=True)
