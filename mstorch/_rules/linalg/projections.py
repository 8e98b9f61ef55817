"""A transformer's fused projections, which are split afterwards."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    RuleCall,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
    spellings,
)
from ..._runtime.state import current
from ..._runtime.tensor import held_layout, is_global
from ..._sharding import arrange
from ..._sharding.layout import Cut
from ..._sharding.signature import Signature, parse
from ..shape.slices import write_piece


def unpack(x: Tensor, sizes: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Pieces of the last dimension, such as queries, keys and values. Each is split evenly."""
    return tuple(torch.split(x, list(sizes), -1))


def _unpack_signature(x: Operand, sizes: tuple[int, ...]) -> Signature:
    base = parse("... c -> ... c", [x.shape])
    *rows, last = base.inputs[0]
    return replace(base, outputs=tuple((*rows, last._replace(size=size)) for size in sizes))


def _unpack_layouts(request: RuleCall) -> arrange.Arrangement:
    layouts = request.usual_layouts()
    (given,) = layouts.inputs
    cuts = (Cut.even(dims[-1].size, given.cuts[-1].axes) for dims in request.signature.outputs)
    return replace(layouts, outputs=tuple(given.with_cut(len(given.cuts) - 1, c) for c in cuts))


def _unpack_here(ctx: LocalContext, x: Tensor, sizes: tuple[int, ...]) -> tuple[Tensor, ...]:
    """One all-to-all for all the pieces."""
    axes, bounds = ctx.layouts.inputs[0].cuts[-1]
    if not axes:
        return unpack(x, sizes)
    peers = ctx.peers(axes, "splits a sharded dimension")
    own, starts = peers.index, [0, *accumulate(sizes)]
    cuts = [out.cuts[-1].bounds for out in ctx.layouts.outputs]

    def runs(sender: int, receiver: int) -> list[range]:
        """The columns of the sender's block that the receiver needs."""
        low, high = bounds[sender], bounds[sender + 1]
        wanted = ((s + cut[receiver], s + cut[receiver + 1]) for s, cut in zip(starts, cuts))
        return [range(max(a, low) - low, min(b, high) - low) for a, b in wanted]

    members = range(peers.size)
    sends = [sum(map(len, runs(own, peer))) for peer in members]
    receives = [sum(map(len, runs(peer, own))) for peer in members]
    parts = [x[..., run.start : run.stop] for peer in members for run in runs(own, peer) if run]
    mine = peers.all_to_all(torch.cat(parts or [x], -1), sends, receives, -1)
    return unpack(mine, tuple(cut[own + 1] - cut[own] for cut in cuts))


declare(
    [unpack],
    Rule(
        _unpack_signature,
        [example(unpack, Sample("a 17"), (8, 3, 6))],
        _unpack_here,
        always_local=True,
        arrange=_unpack_layouts,
        flops=lambda *_: 0,
        write_back=lambda value, i, x, sizes: write_piece(value, x, -1, sum(sizes[:i])),
    ),
)


def _unpacked(x: Any, size: Any, dim: Any) -> Any:
    """`split`, if it divides a sharded last dimension into pieces that every rank can share."""
    if not is_global(x) or x.ndim < 2 or dim not in (-1, x.ndim - 1):
        return NotImplemented
    rank, length = current(), x.shape[-1]
    if isinstance(size, int) and size > 0:
        size = [b - a for a, b in pairwise([*range(0, length, size), length])]
    count = held_layout(rank, x).counts[-1]
    if not isinstance(size, (tuple, list)) or len(size) < 2 or sum(size) != length:
        return NotImplemented
    if not 1 < count <= min(size):
        return NotImplemented
    return dispatch(unpack, (x, tuple(size)), name="split")


@rewrite(torch.split, Tensor.split)
def _split(tensor: Tensor, split_size: Any, dim: int = 0) -> Any:
    return _unpacked(tensor, split_size, dim)


@rewrite(*spellings("chunk"))
def _chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    if not input.ndim or chunks < 1:
        return NotImplemented
    return _unpacked(input, -(-input.shape[-1] // chunks), dim)
