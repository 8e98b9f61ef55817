"""AdaSum's arithmetic, on shards. Dispatch must be off.

Every rank that holds a copy of a shard takes one run of it from each host, combines the runs, and
gets the other runs from the other copies. So a host's ranks share the traffic to other hosts,
and the copies end up with the same bits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._runtime.base import accumulator
from ..._runtime.redistribute import Peers
from ..._runtime.state import Rank
from ..._sharding.hosts import HOST_SIZE, axes_of, bits_of, replica_bits
from ..._sharding.layout import Layout


def adaptive_sums(rank: Rank, shards: Sequence[Tensor], layouts: Sequence[Layout]) -> list[Tensor]:
    """For each tensor, given as this rank's shard of its host's value: the shard of the AdaSum."""
    together, sums = defaultdict(list), list(shards)
    for i, (shard, layout) in enumerate(zip(shards, layouts)):
        together[replica_bits(layout), bits_of(layout.copy_axes) % HOST_SIZE, shard.dtype].append(i)
    for (between, within, _), chosen in together.items():
        for i, total in zip(chosen, _combined(rank, [shards[i] for i in chosen], between, within)):
            sums[i] = total
    return sums


def _combined(rank: Rank, shards: list[Tensor], between: int, within: int) -> list[Tensor]:
    def peers(bits: int, why: str) -> Peers:
        return Peers(rank, rank.mesh.group(axes_of(bits)), f"{why}, for AdaSum")

    hosts = peers(between, "exchanges parts of the hosts' terms")
    near = peers(within, "divides a host's terms among its ranks")
    everyone = peers(rank.world - 1, "sums dot products")
    count = hosts.size * near.size
    widths = [-(-shard.numel() // count) for shard in shards]
    runs = [
        pad(shard.reshape(-1), (0, count * width - shard.numel())).view(count, width)
        for shard, width in zip(shards, widths)
    ]
    rows = torch.cat(runs, 1).view(near.size, hosts.size, sum(widths))
    del runs
    # In the local view, nothing but the program has made a host's ranks agree.
    rows = rows[near.index] if rank.config.global_view else near.reduce_scatter(rows / near.size)[0]
    rows = hosts.all_to_all(rows, [1] * hosts.size, [1] * hosts.size).to(accumulator(rows.dtype))
    while len(rows) > 1:
        rows = _neighbours_combined(everyone, rows, widths)
    rows = rows.to(shards[0].dtype)
    for bits in filter(None, (between, within)):
        rows = peers(bits, "gathers the combined parts").all_gather(rows)
    parts = zip(rows.split(widths, 1), shards)
    return [part.reshape(-1)[: shard.numel()].view(shard.shape) for part, shard in parts]


def _neighbours_combined(everyone: Peers, rows: Tensor, widths: list[int]) -> Tensor:
    """One level of the tree. All ranks' runs together cover each tensor exactly once."""
    pairs = rows.view(len(rows) // 2, 2, rows.shape[1]).split(widths, 2)
    # Squares of scaled gradients overflow float32, and those of small updates underflow it.
    products = [wide @ wide.mT for wide in (pair.double() for pair in pairs)]
    grams = everyone.all_reduce(torch.stack(products))
    squares = grams.diagonal(dim1=2, dim2=3).clamp(min=torch.finfo(torch.float64).tiny)
    factors = (1 - grams[..., 0, 1:] / (2 * squares)).to(rows.dtype)
    return torch.cat([(pair * f[..., None]).sum(1) for pair, f in zip(pairs, factors)], 1)
