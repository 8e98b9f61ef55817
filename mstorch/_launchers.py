"""What a launcher's variables say of this process's place in a job."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

CAPTURE = "MSTORCH_CAPTURE"  # from `mstorch run --capture` to its ranks


class _Names(NamedTuple):
    launcher: str
    rank: str
    size: str
    local_rank: str
    local_size: str = ""
    job: str = ""  # a name that no other job on the host has


# One launcher may start another, so the innermost comes first. MindSpore's variables are the last,
# since scripts export them by hand, and often beside `mpirun`.
_LAUNCHERS = (
    _Names("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _Names(
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "PMIX_NAMESPACE",
    ),
    _Names("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Names("srun", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "", "SLURM_JOB_ID"),
    _Names("RANK_ID and RANK_SIZE", "RANK_ID", "RANK_SIZE", "DEVICE_ID"),
    _Names("MS_NODE_ID and MS_WORKER_NUM", "MS_NODE_ID", "MS_WORKER_NUM", "DEVICE_ID"),
    _Names("RANK_ID and MS_WORKER_NUM", "RANK_ID", "MS_WORKER_NUM", "DEVICE_ID"),
)


class Seat(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    job: str

    def as_torchrun(self) -> dict[str, str]:
        values = zip(_LAUNCHERS[0][1:5], self[1:5])
        return {name: str(value) for name, value in values if value is not None}

    def as_msrun(self) -> dict[str, str]:
        values = {"RANK_ID": self.rank, "RANK_SIZE": self.size, "DEVICE_ID": self.local_rank}
        values["MS_WORKER_NUM"] = self.size
        found = {name: str(value) for name, value in values.items() if value is not None}
        found |= zip(("MS_SCHED_HOST", "MS_SCHED_PORT"), meeting_place() or ())
        return found | {"MS_ROLE": "MS_WORKER"}


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip() if name else ""
    if text and not text.isdecimal():
        raise ValueError(f"The variable {name} must be a whole number, not {text!r}.")
    return int(text) if text else None


def _describes_a_job(names: _Names) -> bool:
    if not (os.environ.get(names.rank) and os.environ.get(names.size)):
        return False
    # A batch script has the variables of the tasks that it may start, and is none of them.
    is_batch = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    if names.launcher == "srun" and is_batch:
        return False
    return names.launcher == "torchrun" or _number(names.size) != 1


def seat() -> Seat | None:
    """None for a process that is alone."""
    names = next(filter(_describes_a_job, _LAUNCHERS), None)
    if names is None:
        return None
    rank, size, local_rank, local_size = map(_number, names[1:5])
    if rank is None or size is None or rank >= size:
        raise ValueError(
            f"{names.rank} is {rank}, but must be below {names.size}, which is {size}."
        )
    job = os.environ.get(names.job, "") if names.job else ""
    if names.launcher == "srun":
        job += f".{os.environ.get('SLURM_STEP_ID')}" * bool(job)
        local_size = size if os.environ.get("SLURM_NNODES") == "1" else None
    return Seat(names.launcher, rank, size, local_rank, local_size, job)


def unseated() -> str | None:
    """A variable that says that there are other ranks, where none says which this one is."""
    sizes = (names.size for names in _LAUNCHERS if names.launcher != "srun")
    return None if seat() else next((name for name in sizes if (_number(name) or 0) > 1), None)


def meeting_place() -> tuple[str, str] | None:
    for names in (("MASTER_ADDR", "MASTER_PORT"), ("MS_SCHED_HOST", "MS_SCHED_PORT")):
        host, port = (os.environ.get(name) for name in names)
        if host and port:
            return host, port
    return None


def keep_to_loopback() -> None:
    """The ranks of one host need listen on no other interface."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
