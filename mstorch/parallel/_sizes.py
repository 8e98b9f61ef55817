"""The keywords of `parallelize`, checked against each other and against the world."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import lcm

import torch

from .._runtime.base import ParallelError, user_line
from .._runtime.pipeline import SCHEDULES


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
    def drops_weights(self) -> bool:
        """Whether a weight exists in the form in which it is used only during that use."""
        return self.fsdp_size != 1 or self.cpu_offload

    @property
    def makes_copies(self) -> bool:
        return self.compute_dtype is not None or self.cpu_offload


@dataclass(frozen=True)
class Pipelining:
    """How the batch and the model are divided for a pipeline."""

    micro_batches: int | None = None
    schedule: str = "1f1b"
    stages: Mapping[str, int] | None = None
    reduction: str = "mean"

    def __post_init__(self) -> None:
        count, where = self.micro_batches, f"parallelize at {user_line()}"
        if not (count is None or (type(count) is int and count > 0)):
            raise ValueError(f"{where} needs a positive number of micro_batches, not {count!r}.")
        choices = (
            ("schedule", self.schedule, SCHEDULES),
            ("loss_reduction", self.reduction, ("mean", "sum")),
        )
        for name, value, known in choices:
            if value not in known:
                raise ValueError(f"{where} takes one of {known} as {name}, not {value!r}.")
        if not (self.stages is None or isinstance(self.stages, Mapping)):
            raise TypeError(
                f"{where} takes a dict from submodules' names to numbers as stages, not "
                f"{self.stages!r}. The number of stages is pp_size."
            )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(
            f"parallelize at {user_line()} takes True or False as {name}, not {value!r}."
        )


def _divides(size: object, world: int) -> bool:
    return type(size) is int and size >= 1 and world % size == 0


@dataclass(frozen=True)
class Sizes:
    """The world is `pp` by data parallel by `cp` by `tp`. Experts share any ranks of a stage."""

    tp: int | None = None  # None for all that `cp` leaves of a stage
    cp: int = 1
    ep: int = 1
    pp: int = 1


def checked_sizes(world: int, given: Sizes, fsdp_size: int, shards: bool) -> Sizes:
    """With no `tp`, a plan that `shards` gets the ranks that the other sizes leave."""
    if not _divides(given.pp, world):
        raise _misfit(f"a pp_size that divides the {world} ranks, not {given.pp!r}", "pp", world)
    stage, tp, cp = world // given.pp, given.tp, given.cp
    ranks = f"the {stage} ranks{' of a stage' * (given.pp > 1)}"
    for kind, size in (("cp", cp), ("ep", given.ep)):
        if not _divides(size, stage):
            raise _misfit(
                f"{kind}_size to be a number that divides {ranks}, not {size!r}", kind, stage
            )
    if tp is not None and not _divides(tp, stage // cp):
        ranks = f"the {stage // cp} ranks that cp_size leaves" if cp > 1 else ranks
        raise _misfit(f"a tp_size that divides {ranks}, not {tp!r}", "tp", stage // cp)
    is_all = fsdp_size == -1 and type(fsdp_size) is int
    if not (is_all or _divides(fsdp_size, stage // (tp or 1))):
        ranks = f"the {stage // tp} replicas of {tp} ranks" if tp else ranks
        raise _misfit(f"an fsdp_size that is -1 or divides {ranks}, not {fsdp_size!r}", "tp", stage)
    copies = cp if is_all else cp * fsdp_size
    copies = copies if stage % copies == 0 else lcm(cp, fsdp_size)
    return replace(given, tp=stage // copies) if tp is None and shards and copies > 1 else given


def _misfit(wanted: str, kind: str, ranks: int) -> ParallelError:
    sizes = [size for size in range(1, min(ranks, 8) + 1) if ranks % size == 0]
    rest = " with fsdp_size={}" * (kind == "tp")
    fitting = ", or ".join(f"{kind}_size={size}{rest.format(ranks // size)}" for size in sizes)
    alone = " Start the program with `mstorch run -n N` for more ranks." * (ranks == 1)
    return ParallelError(f"parallelize at {user_line()} needs {wanted}. Try {fitting}.{alone}")
