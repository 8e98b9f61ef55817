"""Checks that the ranks run the same program on the same values."""

import warnings
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import ParallelError, listing, user_line
from ..comm import Group, agree
from ..state import Rank
from . import lineage
from .deferred_init import deferred_init_of
from .sharded import ShardedTensor


class Digest(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    crc: int


def same_step(rank: Rank, step: str, group: Group | None = None) -> None:
    """Raise on every rank unless all are about to take this step."""
    if rank.world > 1 and not rank.is_dry_run:
        agree(rank.transport, step, None, group)


def is_first_call(rank: Rank) -> bool:
    """During a net's first call, the ranks compare each step before they take it."""
    return rank.step is not None and rank.step.first


def digest(tensor: Tensor) -> Digest:
    data = torch.detach(tensor).to_dense().reshape(-1).cpu()
    data = data if data.stride(0) == 1 else data.new_empty(data.shape).copy_(data)
    crc = zlib.crc32(data.view(torch.uint8).numpy().data)
    return Digest(tuple(tensor.shape), tensor.dtype, crc)


def differences(rank: Rank, tensors: Mapping[str, Tensor]) -> dict[str, list[Digest | None]]:
    """For each of rank 0's tensors that is not the same everywhere, what each rank has."""
    found = agree(rank.transport, "compares values", {n: digest(t) for n, t in tensors.items()})
    columns = {name: [digests.get(name) for digests in found] for name in found[0]}
    return {name: column for name, column in columns.items() if len(set(column)) > 1}


def _refuse_common_parameters(rank: Rank, tensors: Mapping[str, Tensor]) -> None:
    own = {id(t): name for name, t in tensors.items() if isinstance(t, torch.nn.Parameter)}
    first, second, *_ = agree(rank.transport, "compares parameters", own)
    if common := [name for key, name in first.items() if key in second]:
        raise ParallelError(
            f"At {user_line()}, the simulated ranks share the parameter {common[0]}. "
            "Each needs its own: build or copy the net inside the function that they run."
        )


class _Comparisons:
    """How often the ranks have compared parameters. It tells apart two nets that share names."""

    count = 0


def _drawn(rank: Rank, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose values must be compared. The others will get rank 0's draw."""
    own: dict[str, tuple[str | None, int | None]] = dict.fromkeys(tensors, (None, None))
    for name, tensor in tensors.items():
        if isinstance(tensor, ShardedTensor):
            init = deferred_init_of(tensor)
            own[name] = init.origin if init else None, tensor._state.token
    done, drawn = rank.caches[_Comparisons], {}
    found, counts = zip(*agree(rank.transport, "compares parameters", (own, done.count)))
    done.count += 1
    for name in (name for name in found[0] if all(name in theirs for theirs in found)):
        tensor, (origin, token) = tensors[name], found[0][name]
        if isinstance(tensor, torch.nn.Parameter):
            lineage.give(tensor, lineage.named(f"{counts[0]} {name}"))
        if (init := deferred_init_of(tensor)) and isinstance(tensor, ShardedTensor):
            tensor._state.token = tensor._state.token if token is None else token
            if all(theirs[name][0] == origin for theirs in found):
                continue
            init.resolve(rank, tensor, None)
        drawn[name] = tensor
    return drawn


def same_values(rank: Rank, tensors: Mapping[str, Tensor], strict: bool = True) -> None:
    """Check that replicated tensors are the same everywhere."""
    if rank.world == 1 or rank.is_dry_run:
        return
    if rank.mesh.process_group is None:
        _refuse_common_parameters(rank, tensors)
    drawn = _drawn(rank, tensors)
    if drawn and (differing := differences(rank, drawn)):
        _reconcile(rank, drawn, differing, strict)
    for tensor in tensors.values():
        if isinstance(tensor, ShardedTensor):
            tensor._state.agreed = True


def _reconcile(
    rank: Rank, tensors: Mapping[str, Tensor], found: dict[str, list[Digest | None]], strict: bool
) -> None:
    alike = all(len({d and d[:2] for d in digests}) == 1 for digests in found.values())
    if alike and rank.config.parameter_broadcast:
        cause, transport = rank.cause("gives every rank the parameters of rank 0"), rank.transport
        for data in (torch.detach(tensors[name]) for name in found):
            data.copy_(transport.broadcast(data, 0, transport.everyone, cause))
        return
    message = (
        f"At {user_line()}, the ranks hold different values of {listing([*found][:5])}. "
        "Seed whatever draws them (np.random.seed, mstorch.set_seed), "
        "or set parameter_broadcast=True to take rank 0's."
    )
    if strict or not alike:
        raise ParallelError(message)
    warnings.warn(message, stacklevel=2)
