"""Finding infinities and NaNs on any rank, and a stand-in for Ascend's overflow register."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .._runtime.base import Effect, host_call, no_dispatch
from .._runtime.dispatch import resolved
from .._runtime.redistribute import Peers
from .._runtime.state import Rank, current, require_world
from .._runtime.tensor import is_sharded, tag
from ..common.sparse_tensor import RowTensor
from ..common.tensor import Tensor

T = TypeVar("T", bound=torch.Tensor)


def _members(value: Any) -> list[Any]:
    """The tensors and RowTensors in a nested value."""
    if isinstance(value, (tuple, list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [member for item in items for member in _members(item)]
    return [RowTensor._from(value)] if isinstance(value, (torch.Tensor, RowTensor)) else []


def overflows(values: Any) -> Tensor:
    """Whether any rank holds an infinity or a NaN among the values. A dry run finds none."""
    rank, members = current(), _members(values)
    if rank.config.mode != "stand_alone":
        require_world(rank)
    with no_dispatch(), torch.no_grad():
        members = [m if isinstance(m, RowTensor) else resolved(rank, m) for m in members]
        shards = [m._rows.values if isinstance(m, RowTensor) else m for m in members]
        device = "meta" if rank.is_dry_run else rank.device
        # An infinity or a NaN shows in the minimum or maximum, which need no temporary tensor.
        ends = [
            end.to(device, torch.float64)
            for shard in shards
            if shard.numel() and shard.is_floating_point()
            for end in torch.aminmax(shard)
        ]
        found = (~torch.stack([*ends, torch.zeros((), device=device)]).isfinite()).any()
        sharded = any(m._layout if isinstance(m, RowTensor) else is_sharded(m) for m in members)
        if rank.config.mode != "stand_alone" or sharded:
            peers = Peers(rank, rank.transport.everyone, "tells every rank of an overflow")
            found = peers.all_reduce(found.float(), "max") > 0
        return tag(torch.tensor(False) if rank.is_dry_run else found, None)


@dataclass
class Register:
    """Once a program has cleared it, it watches the results of the gradient functions."""

    is_watching: bool = False
    flag: torch.Tensor | None = None  # if one has run since then


def report_to_register(rank: Rank, results: object) -> None:
    if (register := rank.caches[Register]).is_watching:
        _keep_eager()
        found = overflows(results)
        register.flag = found if register.flag is None else found | register.flag


@host_call(Effect.REFUSES)
def _keep_eager() -> None:
    """reports to the overflow register"""


def as_status(tensor: T) -> T:
    """Mark the register's contents, or their sum: that is for all ranks already."""
    vars(tensor)["_is_status"] = True
    return tensor


def is_status(tensor: object) -> bool:
    return "_is_status" in getattr(tensor, "__dict__", ())
