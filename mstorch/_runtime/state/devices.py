"""Which device a process works on."""

import os
import warnings

import torch

from ..._launchers import seat
from ..base import ParallelError, user_line
from .rank import Rank, current

CPU = torch.device("cpu")


def require_own_gpu() -> None:
    """NCCL refuses two ranks on one GPU."""
    index, gpus = local_rank_of_process() or 0, torch.cuda.device_count()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", index + 1))
    # Slurm, and torchrun's --virtual-local-rank, show each rank only its own, as GPU 0.
    sees_only_its_own = (index, gpus) == (0, 1) and "CUDA_VISIBLE_DEVICES" in os.environ
    if ranks > gpus and not sees_only_its_own:
        raise ParallelError(
            f"init() at {user_line()} found {gpus} GPU(s) for {ranks} ranks on this host. Start "
            f"at most {gpus}. To share GPUs, call set_context(device_target='GPU') and "
            "init('gloo'); to leave them alone, call set_context(device_target='CPU') first."
        )


def local_rank_of_process() -> int | None:
    if text := os.environ.get("LOCAL_RANK"):
        return int(text)
    return found.local_rank if (found := seat()) else None


def gpu_of(settings: dict[str, object]) -> torch.device:
    """The launcher's choice, or else the user's."""
    gpus, index = torch.cuda.device_count(), settings.get("device_id")
    if (local_rank := local_rank_of_process()) is not None:
        index = local_rank % gpus
    elif not isinstance(index, int):
        index = torch.cuda.current_device()
    elif index >= gpus:
        raise ValueError(f"At {user_line()}, device_id is {index}, but torch finds {gpus} GPU(s).")
    return torch.device("cuda", index)


def bind(rank: Rank, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if device != rank.device:
        rank.mesh.device = device
        rank.caches.clear()


def follow_settings(rank: Rank, new: dict[str, object]) -> None:
    """Work where `set_context` is about to say. A simulated rank stays where it is."""
    settings = rank.context.settings | new
    target = settings.get("device_target")
    if not rank.mesh.is_process or new.keys().isdisjoint(("device_target", "device_id")):
        return
    if target == "CPU" or not torch.cuda.is_available():
        if new.get("device_target") in ("GPU", "Ascend"):
            message = f"At {user_line()}, device_target is {target!r}, but torch finds no GPU."
            warnings.warn(f"{message} The work runs on the CPU.", stacklevel=3)
        bind(rank, CPU)
    elif target or not rank.mesh.process_group:  # A number alone does not undo init("gloo").
        bind(rank, gpu_of(settings))


def _leave_the_gpu() -> None:
    """CUDA cannot be used after a fork, so a DataLoader's worker makes its tensors on the host."""
    current().mesh.device = CPU


os.register_at_fork(after_in_child=_leave_the_gpu)
