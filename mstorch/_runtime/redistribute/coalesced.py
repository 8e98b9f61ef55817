"""The same step of several tensors' redistributions, taken in one collective."""

from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from ..comm import MIRROR, Cause, Request, Wait
from .plans import LocalStep, report

# A tensor of this size gains nothing by company, and travels without being packed.
ALONE_BYTES = 2**21

Steps = Sequence[LocalStep]


def _packed(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])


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
    places = [[out[s.pieces[1][i]] for s, out in zip(steps, results)] for i in range(len(group))]
    sent = _packed([shard[step.pieces[0][0]] for step, shard in zip(steps, shards)])
    alone = len(steps) == 1
    received = [p[0] if alone else sent.new_empty(sum(map(torch.numel, p))) for p in places]
    request = Request("all_gather", group, [sent] * len(group), received, MIRROR, place=place)
    arrived = steps[0].rank.transport.run(request, cause)

    def wait() -> list[Tensor]:
        arrived()
        for flat, boxes in () if alone else zip(received, places):
            for box, part in zip(boxes, flat.split([box.numel() for box in boxes])):
                box.copy_(part.view(box.shape))
        return results

    return wait


def start_sums(
    plans: Sequence[Steps], terms: Sequence[Tensor], cause: Cause | None, place: int
) -> Wait[list[Tensor]]:
    """Reduce-scatters within one group, which an all-reduce within another may follow."""
    steps = [plan[0] for plan in plans]
    group, transport = steps[0].group, steps[0].rank.transport
    sizes = [prod(step.shape) for step in steps]
    summed: Wait[Tensor] = partial(terms[0].new_empty, sum(sizes))
    if terms[0].is_meta:
        report(steps, terms[0], cause)
    else:
        pairs = list(zip(steps, terms))
        pieces = [_packed([t[s.pieces[0][i]] for s, t in pairs]) for i in range(len(group))]
        request = Request("reduce_scatter", group, pieces, (), MIRROR, place=place)
        summed = transport.run(request, cause)

    def wait() -> list[Tensor]:
        flat = summed().reshape(-1)
        for step in plans[0][1:]:
            flat = transport.all_reduce(flat, step.group, cause, "sum", MIRROR, True, place)()
        return [part.view(step.shape).detach() for part, step in zip(flat.split(sizes), steps)]

    return wait
