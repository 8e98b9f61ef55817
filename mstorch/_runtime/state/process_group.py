"""Joining the process group that a launcher describes."""

import atexit
import hashlib
import os
import sys
import warnings
import weakref
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from numbers import Real

import torch
import torch.distributed as dist

from ... import _launchers
from .. import comm
from ..base import ParallelError, user_line
from ..base.torch_private import job_store
from . import devices
from .rank import Rank

CHECK_COLLECTIVES, SHARED_MEMORY = "MSTORCH_CHECK_COLLECTIVES", "MSTORCH_SHARED_MEMORY"
TIMEOUT = "MSTORCH_TIMEOUT"

_JOINED = "MSTORCH_JOINED"  # A rank sets it, and the processes that it starts inherit it.

_LONGEST_LIMIT = 365 * 86400.0

# torch draws an unset seed from 2**53 or more values; people pick small ones.
_SEEDS_BY_HAND = 2**32


def switched_on(name: str) -> bool:
    value = os.environ.get(name, "").lower()
    if value not in ("1", "true", "on", "yes", "0", "false", "off", "no", ""):
        raise ValueError(f"{name} takes 1 or 0, not {os.environ[name]!r}.")
    return value in ("1", "true", "on", "yes")


def _seconds(timeout: object) -> float:
    """The time limit that init was given, or else the environment's."""
    what = f"The timeout of init at {user_line()}"
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if timeout is None:
        what, timeout = TIMEOUT, os.environ.get(TIMEOUT) or comm.DEFAULT_LIMIT
        with suppress(ValueError):
            seconds = float(timeout)
    number = float(seconds) if isinstance(seconds, Real) and type(seconds) is not bool else None
    if number is None or not number > 0:
        kind = TypeError if number is None and what != TIMEOUT else ValueError
        raise kind(f"{what} must be a positive number of seconds, not {timeout!r}.")
    return min(max(number, 0.001), _LONGEST_LIMIT)  # torch reads 0 ms as no limit.


def _seat() -> str:
    return " ".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "RANK"))


def _refuse_worker() -> None:
    """A rank's worker inherits the launcher's variables, and must not join in the rank's place."""
    pid, _, seat = os.environ.get(_JOINED, "").partition(" ")
    if (seat == _seat() and pid != str(os.getpid())) or torch.utils.data.get_worker_info():
        raise comm.in_worker()


def _take_seat() -> _launchers.Seat | None:
    """From here on, torchrun's variables describe the job, whoever has started it."""
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        sys.exit()  # MindSpore's scheduler runs the script too. Here rank 0 does its work.
    if name := _launchers.unseated():
        raise ParallelError(
            f"At {user_line()}, {name} is {os.environ[name]}, but no variable says which rank this "
            f"is. Start the job with `mstorch run -n {os.environ[name]}`, or set RANK_ID."
        )
    if seat := _launchers.seat():
        comm.require_meeting(seat)
        os.environ.update(seat.as_torchrun())
        os.environ.update(zip(("MASTER_ADDR", "MASTER_PORT"), _launchers.meeting_place() or ()))
        _refuse_worker()
    return seat


def position(rank: Rank) -> tuple[int, int]:
    """This rank's index and its mesh's size, without connecting."""
    if not rank.mesh.is_process:
        return rank.index, rank.world
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return (seat.rank, seat.size) if (seat := _launchers.seat()) else (0, 1)


def init(rank: Rank, backend: str | None, timeout: object, check: bool | None) -> None:
    """Join, and apply the options that are given, also if the rank has joined before."""
    limit = _seconds(timeout)
    join(rank, backend, timeout, check)
    transport = rank.transport
    if transport.watchdog and timeout is not None:
        transport.watchdog.limit = limit
    if check is not None:
        bare = transport.parent if isinstance(transport, comm.DebugTransport) else transport
        rank.mesh.transport = comm.DebugTransport(bare) if check else bare


def _choose(rank: Rank, backend: str | None) -> tuple[bool, bool]:
    """Whether to work on a GPU, and whether to use NCCL."""
    target = rank.context.settings.get("device_target")
    if target == "CPU" or backend == "mccl" or not torch.cuda.is_available():
        return False, False
    if dist.is_initialized():
        backend = str(dist.get_backend()).lower()
        on_nccl = "nccl" in backend or backend == "undefined"
    else:
        on_nccl = backend != "gloo"
    return on_nccl or target is not None, on_nccl


def join(
    rank: Rank, backend: str | None = None, timeout: object = None, check: bool | None = None
) -> None:
    """Adopt the process group, or open the launcher's, or stay alone."""
    mesh = rank.mesh
    if not mesh.is_process or (dist.is_initialized() and mesh.process_group is dist.group.WORLD):
        return
    seat = None if dist.is_initialized() else _take_seat()
    (on_gpu, on_nccl), limit = _choose(rank, backend), _seconds(timeout)
    if on_nccl:
        devices.require_own_gpu()
    devices.bind(rank, devices.gpu_of(rank.context.settings) if on_gpu else devices.CPU)
    if mesh.process_group is not None:
        _disconnect(rank)
    if dist.is_initialized():
        weakref.finalize(mesh, _let_go, rank)  # at the exit, after the program's own handlers
    elif seat is None:
        return
    else:
        # Its functions' defaults would keep the group for good, and optimizers import it.
        import_module("torch.distributed.nn.functional")
        wait = comm.torch_limit(limit)
        name = "nccl" if on_nccl else "gloo"
        dist.init_process_group(name, timeout=wait, **comm.meeting(seat, wait))
        atexit.register(leave, rank, None)
    _connect(rank, on_nccl, limit, switched_on(CHECK_COLLECTIVES) if check is None else check)


def _connect(rank: Rank, on_nccl: bool, limit: float, check: bool) -> None:
    with comm.patient_threads():
        backend = dist.new_group(backend="gloo", timeout=comm.torch_limit(limit))
    side = comm.GlooTransport(backend)
    watchdog, seed = side.watchdog, torch.initial_seed()
    own = watchdog.listen(), os.urandom(16), seed, switched_on(SHARED_MEMORY), check
    answers = side.all_gather_object((*own, comm.Cores.own()))
    addresses, passwords, seeds, in_memory, checks, cores = zip(*answers)
    side.is_crowded = comm.are_crowded(cores)
    watchdog.start(addresses, passwords[0], rank.device)
    rank.mesh.job, rank.mesh.updates = hashlib.sha256(passwords[0]).hexdigest()[:12], 0
    rank.mesh.board = comm.Board(job_store(f"mstorch/{rank.mesh.job}"))
    transport: comm.Transport = comm.NcclTransport(side) if on_nccl else side
    if any(in_memory) and side.world > 1 and not on_nccl:
        try:
            transport = comm.SharedMemoryTransport(side, comm.link_host(side), watchdog)
        except OSError as error:
            warnings.warn(f"mstorch uses gloo, and no shared memory: {error}.", stacklevel=1)
    rank.connect(comm.DebugTransport(transport) if any(checks) else transport)
    rank.mesh.process_group, watchdog.limit = dist.group.WORLD, limit
    os.environ[_JOINED] = f"{os.getpid()} {_seat()}"
    if len(set(seeds)) > 1 and min(seeds) >= _SEEDS_BY_HAND:
        torch.manual_seed(seeds[0])


def _disconnect(rank: Rank, status: comm.Status | None = None) -> None:
    if rank.transport.watchdog:
        rank.transport.watchdog.close(status)
    rank.transport.close()
    rank.mesh.process_group = rank.mesh.board = None
    rank.connect(comm.SoloTransport())


def _may_close(rank: Rank) -> bool:
    """A forked worker leaves the connections alone, since they are its parent's too."""
    is_forked = rank.mesh.process_group and rank.transport.pid != os.getpid()
    return rank.mesh.is_process and not is_forked


def _let_go(rank: Rank) -> None:
    """Close the transport. The adopted process group is the program's to close."""
    if _may_close(rank):
        _disconnect(rank)


def leave(rank: Rank, line: str | None) -> None:
    """Close the process group, so that no transport thread outlives the interpreter."""
    if _may_close(rank):
        _disconnect(rank, comm.Status("called release()", line, final=True) if line else None)
        # Closing NCCL waits for the other ranks, which may be waiting for this one.
        crashed = line is None and rank.device.type == "cuda" and hasattr(sys, "last_value")
        if dist.is_initialized() and not crashed:
            dist.destroy_process_group()


def require_world(rank: Rank) -> None:
    """Before real parallel work: be connected, to as many ranks as the context says."""
    if rank.mesh.process_group or dist.is_initialized() or _launchers.seat():
        join(rank)
    if (wanted := rank.config.device_num) not in (None, rank.world):
        raise ParallelError(
            f"The call at {user_line()} has device_num={wanted}, but the world size is "
            f"{rank.world}. Start it with `mstorch run -n {wanted}`, leave device_num unset, "
            "or plan it without running through mstorch.explain."
        )
