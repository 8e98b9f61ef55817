"""Comparing the replicas of a tensor before one of them is saved for all."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from .._runtime.base import listing
from .._runtime.state import Config, Rank
from .._runtime.state.process_group import switched_on
from .._runtime.step import options_of
from .._runtime.tensor import ShardedTensor, is_optimizer_state, layout_of, samples
from .._sharding.layout import block_of, count_of, full_box
from ._live import is_lazy
from ._participants import Participants
from ._stored import BLOCK, CheckpointError, StoredTensor, blocks, bytes_of

ALLOW_DRIFT = "MSTORCH_ALLOW_DRIFT"
_WIDTH = 1021  # words; a prime, so that the columns do not line up with a tensor's own


def checksum(stored: StoredTensor) -> int:
    """A CRC of a tensor's bits. It must be quicker than a copy, which a plain CRC is not.

    So large blocks of floats are first reduced, on their device, to the sums of the rows and of
    the columns of a table of 64-bit words.
    """
    value = 0
    for box in blocks(full_box(stored.shape), stored.row_bytes, BLOCK):
        rest = stored.fetch(box).reshape(-1)
        count = rest.nbytes // (8 * _WIDTH) * (8 * _WIDTH) // rest.itemsize
        if count and rest.is_floating_point():
            head, rest = rest[:count].contiguous(), rest[count:]
            head = head.clone() if head.storage_offset() * head.itemsize % 8 else head
            table = head.view(torch.int64).view(-1, _WIDTH)
            value = zlib.crc32(bytes_of(torch.cat([table.sum(0), table.sum(1)]).cpu()), value)
        if rest.numel():
            value = zlib.crc32(bytes_of(rest.cpu()), value)
    return value


def config_for(rank: Rank, net: object) -> Config:
    """The config under which a net runs. A wrapper in it may bring its own."""
    with rank.under(options_of(net) if rank.config.mode == "stand_alone" else {}):
        return rank.config


def is_laid_out(rank: Rank, tensor: Any, stored: StoredTensor) -> bool:
    layout = layout_of(tensor)
    return bool(stored.slice_of or (layout and layout.world == rank.world))


def is_common(config: Config, tensor: Any, is_state: bool = False) -> bool:
    """Whether a net's or an optimizer's tensor that has no layout is one value for all ranks."""
    awaits_broadcast = (
        config.parameter_broadcast
        and isinstance(tensor, ShardedTensor)
        and not tensor._state.agreed
    )
    if config.mode == "stand_alone" or is_lazy(tensor) or awaits_broadcast:
        return False
    trains = tensor.requires_grad or is_state or is_optimizer_state(tensor)
    return config.global_view or (trains and not getattr(tensor, "layerwise_parallel", False))


Fingerprint = tuple[int, int]  # which block of the tensor a rank holds, and its checksum


def fingerprints(rank: Rank, shards: Mapping[str, StoredTensor]) -> dict[str, Fingerprint]:
    """A shard that no other rank holds is not read."""
    found = {}
    for name, stored in shards.items():
        axes = stored.slice_of.layout.axes if stored.slice_of else ()
        is_alone = count_of(axes) == rank.world
        found[name] = int(block_of(axes, rank.index)), 0 if is_alone else checksum(stored)
    return found


def refuse_drift(ranks: Participants, own: dict[str, Fingerprint]) -> None:
    if ranks.rank.device.type != "cpu" and not switched_on(ALLOW_DRIFT):
        samples.compare_calls(ranks.rank, ranks.group)
    first: dict[tuple[str, int], tuple[int, int]] = {}
    drifted: dict[str, tuple[int, int]] = {}
    for peer, found in zip(ranks.group, ranks.gather(own)):
        for name, (block, value) in found.items():
            holder, expected = first.setdefault((name, block), (peer, value))
            if value != expected:
                drifted.setdefault(name, (holder, peer))
    if not drifted:
        return
    names, (a, b) = [*drifted], next(iter(drifted.values()))
    more = f", as do those of {listing(names[1:4])}" if names[1:] else ""
    finding = f"the replicas of {names[0]} differ between the ranks {a} and {b}{more}"
    if not switched_on(ALLOW_DRIFT):
        raise CheckpointError(
            f"{ranks.what} is refused: {finding}. The ranks have taken different steps, or one has "
            "changed a value alone. Resume from the last checkpoint, with check_collectives=True "
            f"to find the place. To save one replica all the same, set {ALLOW_DRIFT}=1."
        )
    warnings.warn(f"{ranks.what} goes on, although {finding}.", stacklevel=3)
