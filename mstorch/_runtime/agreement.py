"""Checks that the ranks run the same program on the same values, so that all fail together."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from .errors import ParallelError, StrategyError, listing, user_line
from .lazy import Lazy
from .rank import Rank
from .shard import Shard
from .transport import Group


def same_step(rank: Rank, step: str, group: Group | None = None) -> None:
    """Raise on every rank unless all are about to take this step."""
    if rank.world == 1 or rank.shadows:
        return
    answers = rank.transport.share((step, user_line()), group)
    ranks = group or rank.everyone
    for peer, (other, line) in zip(ranks, answers):
        if other != answers[0][0]:
            raise StrategyError(
                f"The ranks disagree. Rank {ranks[0]} at {answers[0][1]} {answers[0][0]}, "
                f"but rank {peer} at {line} {other}.\n"
                "Give every rank the same strategies, shapes and control flow."
            )


def checksum(tensor: torch.Tensor) -> tuple[Any, ...]:
    data = torch.detach(tensor).to_dense().reshape(-1).cpu()
    data = data if data.stride(0) == 1 else data.new_empty(data.shape).copy_(data)
    return tuple(tensor.shape), tensor.dtype, zlib.crc32(data.view(torch.uint8).numpy().data)


def _lazy(tensor: Any) -> Lazy | None:
    pending = getattr(tensor, "_pending", None)
    return pending if isinstance(pending, Lazy) else None


def _origin(tensor: Any) -> str | None:
    """Where a lazy tensor will get its value: a loaded one waits to read a file."""
    lazy = _lazy(tensor)
    return getattr(lazy, "origin", "an initializer") if lazy else None


def _refuse_common_parameters(rank: Rank, tensors: Mapping[str, Any]) -> None:
    own = {id(t): name for name, t in tensors.items() if isinstance(t, torch.nn.Parameter)}
    first, second, *_ = rank.transport.share(own)
    if common := [name for key, name in first.items() if key in second]:
        raise ParallelError(
            f"At {user_line()}, the simulated ranks share the parameter {common[0]}. "
            "Each needs its own: build or copy the net inside the function that they run."
        )


def same_values(rank: Rank, tensors: Mapping[str, Any], strict: bool = True) -> None:
    """Check that whole tensors are the same everywhere. Those not yet drawn get rank 0's draw."""
    if rank.world == 1 or rank.shadows:
        return
    share = rank.transport.share
    if not rank.is_process:
        _refuse_common_parameters(rank, tensors)
    states = share({n: (_origin(t), getattr(t, "_token", None)) for n, t in tensors.items()})
    drawn = {}
    for name in states[0]:
        if not all(name in state for state in states):
            continue
        tensor, lazy = tensors[name], _lazy(tensors[name])
        if lazy and states[0][name][1] is not None:
            tensor._token = states[0][name][1]
        if not lazy or any(state[name][0] != states[0][name][0] for state in states):
            drawn[name] = lazy.settle(rank, tensor, None) if lazy else tensor
    sums = share({name: checksum(t) for name, t in drawn.items()}) if drawn else []
    differing = [name for name in drawn if any(s[name] != sums[0][name] for s in sums)]
    alike = all(s[name][:2] == sums[0][name][:2] for name in differing for s in sums)
    if differing and alike and rank.options.get("parameter_broadcast"):
        for name in differing:
            data = torch.detach(drawn[name])
            data.copy_(rank.transport.broadcast(data, 0, rank.everyone))
    elif differing:
        message = (
            f"At {user_line()}, the ranks hold different values of {listing(differing[:5])}. "
            "Seed whatever draws them (np.random.seed, mstorch.set_seed), "
            "or set parameter_broadcast=True to take rank 0's."
        )
        if strict or not alike:
            raise ParallelError(message)
        warnings.warn(message, stacklevel=2)
    for tensor in tensors.values():
        if isinstance(tensor, Shard):
            tensor._agreed = True
