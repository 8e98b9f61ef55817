"""Joining the process group that torchrun describes."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from contextlib import suppress
from datetime import timedelta
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist

from .checked import Checked
from .distributed import Gloo, Native, torch_limit
from .errors import ParallelError, user_line
from .fresh_store import fresh_store
from .links import link_host
from .rank import Rank
from .roll_call import State
from .shared_memory import SharedMemory
from .transport import Solo, Transport
from .watch import DEFAULT_LIMIT

CHECK_COLLECTIVES, SHARED_MEMORY = "MSTORCH_CHECK_COLLECTIVES", "MSTORCH_SHARED_MEMORY"
TIMEOUT = "MSTORCH_TIMEOUT"

_LONGEST_LIMIT = 365 * 86400.0

# torch draws an unset seed from 2**53 or more values; people pick small ones.
_SEEDS_BY_HAND = 2**32


def switched_on(name: str) -> bool:
    value = os.environ.get(name, "").lower()
    if value not in ("1", "true", "on", "yes", "0", "false", "off", "no", ""):
        raise ValueError(f"{name} takes 1 or 0, not {os.environ[name]!r}.")
    return value in ("1", "true", "on", "yes")


def _seconds(timeout: Any) -> float:
    """The time limit that init was given, or else the environment's."""
    what, seconds = f"The timeout of init at {user_line()}", timeout
    if timeout is None:
        what, timeout = TIMEOUT, os.environ.get(TIMEOUT) or DEFAULT_LIMIT
        with suppress(ValueError):
            seconds = float(timeout)
    elif isinstance(timeout, timedelta):
        seconds = timeout.total_seconds()
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if not (is_number and seconds > 0):
        kind = ValueError if is_number or what == TIMEOUT else TypeError
        raise kind(f"{what} must be a positive number of seconds, not {timeout!r}.")
    return min(max(float(seconds), 0.001), _LONGEST_LIMIT)  # torch reads 0 ms as no limit.


def _launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def position(rank: Rank) -> tuple[int, int]:
    """This rank's index and the world's size, without connecting."""
    if rank.is_process and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if rank.is_process and _launched():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return (0, 1) if rank.is_process else (rank.index, rank.world)


def _bind_gpu() -> torch.device:
    index = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", index + 1)), torch.cuda.device_count()
    if ranks > gpus:
        raise ParallelError(
            f"init() at {user_line()} found {gpus} GPU(s) for {ranks} ranks on this host. "
            f"Start at most {gpus}, or call set_context(device_target='CPU') first."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def init(rank: Rank, backend: str | None, timeout: Any, check: bool | None) -> None:
    """Join, and apply the options that are given, also if the rank has joined before."""
    limit = _seconds(timeout)
    join(rank, backend, timeout, check)
    if rank.transport.watch and timeout is not None:
        rank.transport.watch.limit = limit
    if check is not None:
        bare = rank.transport.inner if isinstance(rank.transport, Checked) else rank.transport
        rank.transport = Checked(bare) if check else bare


def join(
    rank: Rank, backend: str | None = None, timeout: Any = None, check: bool | None = None
) -> None:
    """Adopt the process group, or open the launcher's, or stay alone."""
    if not rank.is_process:
        return
    if dist.is_initialized():
        if rank.process_group is dist.group.WORLD:
            return
        on_gpu = "nccl" in str(dist.get_backend()).lower() or dist.get_backend() == "undefined"
    else:
        on_gpu = backend not in ("gloo", "mccl")
    on_gpu &= rank.settings.get("device_target") != "CPU" and torch.cuda.is_available()
    rank.device = _bind_gpu() if on_gpu else torch.device("cpu")
    limit = _seconds(timeout)
    if rank.process_group is not None:
        _disconnect(rank)
    if not dist.is_initialized():
        if not _launched():
            return
        meeting = fresh_store(torch_limit(limit))
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=torch_limit(limit), **meeting)
        atexit.register(leave, rank, None)
    _connect(rank, on_gpu, limit, switched_on(CHECK_COLLECTIVES) if check is None else check)


def _connect(rank: Rank, on_gpu: bool, limit: float, check: bool) -> None:
    side = Gloo(dist.new_group(backend="gloo", timeout=torch_limit(limit)))
    watch, seed = side.watch, torch.initial_seed()
    own = watch.listen(), os.urandom(16), seed, switched_on(SHARED_MEMORY), check
    addresses, passwords, seeds, in_memory, checks = zip(*side.share(own))
    watch.start(addresses, passwords[0], rank.device)
    transport: Transport = side
    if on_gpu:
        transport = Native(side)
    elif any(in_memory) and side.world > 1:
        try:
            transport = SharedMemory(side, link_host(side), watch)
        except OSError as error:
            warnings.warn(f"mstorch uses gloo, and no shared memory: {error}.", stacklevel=1)
    rank.connect(Checked(transport) if any(checks) else transport)
    rank.process_group, watch.limit = dist.group.WORLD, limit
    if len(set(seeds)) > 1 and min(seeds) >= _SEEDS_BY_HAND:
        torch.manual_seed(seeds[0])


def _disconnect(rank: Rank, state: State | None = None) -> None:
    if rank.transport.watch:
        rank.transport.watch.close(state)
    rank.transport.close()
    rank.process_group = None
    rank.connect(Solo())


def leave(rank: Rank, line: str | None) -> None:
    """Close the process group, so that no transport thread outlives the interpreter."""
    if rank.is_process:
        _disconnect(rank, State("called release()", line, final=True) if line else None)
        # Closing NCCL waits for the other ranks, which may be waiting for this one.
        crashed = line is None and rank.device.type == "cuda" and hasattr(sys, "last_value")
        if dist.is_initialized() and not crashed:
            dist.destroy_process_group()


def require_world(rank: Rank) -> None:
    """Before real parallel work: be connected, to as many ranks as the context says."""
    if rank.is_process and (rank.process_group or dist.is_initialized() or _launched()):
        join(rank)
    wanted = rank.options.get("device_num", rank.world)
    if wanted != rank.world:
        raise ParallelError(
            f"The call at {user_line()} has device_num={wanted}, but the world size is "
            f"{rank.world}. Start it with `mstorch run -n {wanted}`, leave device_num unset, "
            "or plan it without running through mstorch.explain."
        )
