"""Joining the process group that torchrun describes."""

from __future__ import annotations

import atexit
import os

import torch
import torch.distributed as dist

from .distributed import Gloo, Native
from .errors import ParallelError, user_line
from .rank import Rank
from .transport import Solo

# torch draws an unset seed from 2**53 or more values; people pick small ones.
_SEEDS_BY_HAND = 2**32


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


def join(rank: Rank, backend: str | None = None) -> None:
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
    if not dist.is_initialized():
        if not _launched():
            if rank.process_group is not None:
                rank.process_group = None
                rank.connect(Solo())
            return
        dist.init_process_group("nccl" if on_gpu else "gloo")
        atexit.register(leave, rank)
    side = Gloo(dist.new_group(backend="gloo"))
    rank.connect(Native(side) if on_gpu else side)
    rank.process_group = dist.group.WORLD
    seeds = side.share(torch.initial_seed())
    if len(set(seeds)) > 1 and min(seeds) >= _SEEDS_BY_HAND:
        torch.manual_seed(seeds[0])


def leave(rank: Rank) -> None:
    """Close the process group, so that no transport thread outlives the interpreter."""
    if rank.is_process:
        rank.process_group = None
        rank.connect(Solo())
        if dist.is_initialized():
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
