"""The same step of several tensors' redistributions, taken in one collective."""

from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from ..base.packing import copy_all, views_like
from ..comm import MIRROR, Cause, Request, Wait
from .plans import LocalStep, report

# A tensor of this size gains nothing by company, and travels without being packed.
ALONE_BYTES = 2**21

Steps = Sequence[LocalStep]


class _Packed:
    """One buffer for the pieces of several tensors: all that are for a member lie together."""

    def __init__(self, steps: Steps, tensors: Sequence[Tensor], side: int) -> None:
        self.steps, self.tensors, self.side = steps, tensors, side
        self.pieces = [[t[box] for box in step.pieces[side]] for step, t in zip(steps, tensors)]
        by_member = list(zip(*self.pieces))
        sizes = [sum(map(torch.numel, pieces)) for pieces in by_member]
        self.messages = tensors[0].new_empty(sum(sizes)).split(sizes)
        self.rooms = list(zip(*map(views_like, self.messages, by_member)))

    def copy(self, inward: bool) -> None:
        """One kernel for all tensors that are sharded by row, and one for each of the others."""
        pieces: list[Tensor] = []
        rooms: list[Tensor] = []
        for step, tensor, own, theirs in zip(self.steps, self.tensors, self.pieces, self.rooms):
            dim, boxes = step.dim, step.pieces[self.side]
            if dim is None or not (tensor.is_cuda and _fill(own, tensor)) or _are_dense(own):
                pieces += own
                rooms += theirs
                continue
            order = sorted(range(len(own)), key=lambda i: boxes[i][dim].start)
            parts = [theirs[i] for i in order if own[i].numel()]
            if inward:
                torch.split_with_sizes_copy(tensor, [p.shape[dim] for p in parts], dim, out=parts)
            else:
                torch.cat(parts, dim, out=tensor)
        copy_all(*((rooms, pieces) if inward else (pieces, rooms)))


def _fill(pieces: Sequence[Tensor], tensor: Tensor) -> bool:
    """A group sums only a part of a gradient whose weight is also divided within a replica."""
    return 0 < tensor.numel() == sum(map(torch.numel, pieces))


def _are_dense(pieces: Sequence[Tensor]) -> bool:
    return all(piece.is_contiguous() for piece in pieces)


def start_gathers(
    steps: Steps,
    shards: Sequence[Tensor],
    cause: Cause | None,
    place: int,
    into: list[Tensor] | None = None,
) -> Wait[list[Tensor]]:
    """All-gathers within one group."""
    group = steps[0].group
    results = into or [shard.new_empty(step.shape) for step, shard in zip(steps, shards)]
    if shards[0].is_meta:
        report(steps, shards[0], cause)
        return lambda: results
    own = [shard[step.pieces[0][0]] for step, shard in zip(steps, shards)]
    bucket = _Packed(steps, results, 1) if len(steps) > 1 else None
    sent = torch.cat([piece.reshape(-1) for piece in own]) if bucket else own[0]
    received = bucket.messages if bucket else [results[0][box] for box in steps[0].pieces[1]]
    request = Request("all_gather", group, [sent] * len(group), received, MIRROR, place=place)
    arrived = steps[0].rank.transport.run(request, cause)

    def wait() -> list[Tensor]:
        arrived()
        if bucket:
            bucket.copy(inward=False)
        return results

    return wait


def start_sums(
    plans: Sequence[Steps], terms: Sequence[Tensor], cause: Cause | None, place: int
) -> Wait[list[Tensor]]:
    """Reduce-scatters within one group, which an all-reduce within another may follow."""
    steps = [plan[0] for plan in plans]
    group, transport = steps[0].group, steps[0].rank.transport
    sizes, wide = [prod(step.shape) for step in steps], steps[0].rank.config.wide_sums
    summed: Wait[Tensor] = partial(terms[0].new_empty, sum(sizes))
    if terms[0].is_meta:
        report(steps, terms[0], cause)
    else:
        pieces: Sequence[Tensor] = [terms[0][box] for box in steps[0].pieces[0]]
        if len(steps) > 1:
            (bucket := _Packed(steps, terms, 0)).copy(inward=True)
            pieces = bucket.messages
        request = Request("reduce_scatter", group, pieces, (), MIRROR, place=place, wide=wide)
        summed = transport.run(request, cause)

    def wait() -> list[Tensor]:
        flat = summed().reshape(-1)
        for step in plans[0][1:]:
            flat = transport.all_reduce(flat, step.group, cause, "sum", MIRROR, True, place, wide)()
        return [part.view(step.shape).detach() for part, step in zip(flat.split(sizes), steps)]

    return wait
