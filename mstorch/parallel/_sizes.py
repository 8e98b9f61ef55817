"""The keywords of `parallelize`, checked against each other and against the world."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .._runtime.base import ParallelError, user_line


@dataclass(frozen=True)
class Storage:
    """Where a model's weights are kept between uses, and the type in which they are used."""

    fsdp_size: int = 1
    compute_dtype: torch.dtype | None = None
    cpu_offload: bool = False

    def __post_init__(self) -> None:
        dtype, where = self.compute_dtype, f"parallelize at {user_line()}"
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise TypeError(
                f"{where} needs a floating-point type such as torch.bfloat16 as compute_dtype, "
                f"not {dtype!r}."
            )
        check_flag("cpu_offload", self.cpu_offload)

    def __bool__(self) -> bool:
        """Whether anything differs from an ordinary module."""
        return self.fsdp_size != 1 or self.makes_copies

    @property
    def makes_copies(self) -> bool:
        return self.compute_dtype is not None or self.cpu_offload


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(
            f"parallelize at {user_line()} takes True or False as {name}, not {value!r}."
        )


def _divides(size: object, world: int) -> bool:
    return type(size) is int and size >= 1 and world % size == 0


def checked_tp_size(world: int, tp_size: int | None, fsdp_size: int, shards: bool) -> int | None:
    """`tp_size`, or the ranks that `fsdp_size` leaves to a plan that `shards`; None for all."""
    if tp_size is not None and not _divides(tp_size, world):
        raise _misfit(f"a tp_size that divides the {world} ranks, not {tp_size!r}", world)
    if fsdp_size == -1 and type(fsdp_size) is int:
        return tp_size
    replicas = world // (tp_size or 1)
    if not _divides(fsdp_size, replicas):
        ranks = f"{replicas} replicas of {tp_size} ranks" if tp_size else f"{world} ranks"
        raise _misfit(f"an fsdp_size that is -1 or divides the {ranks}, not {fsdp_size!r}", world)
    return world // fsdp_size if tp_size is None and shards and fsdp_size > 1 else tp_size


def _misfit(wanted: str, world: int) -> ParallelError:
    sizes = [size for size in range(1, min(world, 8) + 1) if world % size == 0]
    fitting = ", or ".join(f"tp_size={size} with fsdp_size={world // size}" for size in sizes)
    alone = " Start the program with `mstorch run -n N` for more ranks." * (world == 1)
    return ParallelError(f"parallelize at {user_line()} needs {wanted}. Try {fitting}.{alone}")
