"""The same step of several tensors' moves, taken in one collective."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from .transport import MIRROR, Transport, Wait

# A tensor of this size gains nothing by company, and travels without being packed.
ALONE_BYTES = 2**21


def _packed(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])


def _log(transport: Transport, steps: Sequence[Any], like: Tensor) -> None:
    """A dry run must not make a view for each of a thousand peers."""
    if transport.log:
        sent = sum(step.step.sent(transport.rank) for step in steps)
        transport.log(steps[0].kind, len(steps[0].group), sent * like.element_size())


def start_gathers(
    transport: Transport,
    steps: Sequence[Any],
    shards: Sequence[Tensor],
    into: list[Tensor] | None = None,
) -> Wait:
    """All-gathers within one group. The returned function waits for the list of results."""
    group = steps[0].group
    results = into or [shard.new_empty(step.shape) for step, shard in zip(steps, shards)]
    if shards[0].is_meta:
        _log(transport, steps, shards[0])
        return lambda: results
    places = [[out[s.pieces[1][i]] for s, out in zip(steps, results)] for i in range(len(group))]
    sent = _packed([shard[step.pieces[0][0]] for step, shard in zip(steps, shards)])
    if len(steps) == 1:
        received = [boxes[0] for boxes in places]
    else:
        received = [sent.new_empty(sum(map(torch.numel, boxes))) for boxes in places]
    arrived = transport.exchange("all_gather", [sent] * len(group), received, group, MIRROR)

    def wait() -> list[Tensor]:
        arrived()
        if len(steps) > 1:
            for flat, boxes in zip(received, places):
                for box, part in zip(boxes, flat.split([box.numel() for box in boxes])):
                    box.copy_(part.view(box.shape))
        return results

    return wait


def start_sums(transport: Transport, routes: Sequence[Any], terms: Sequence[Tensor]) -> Wait:
    """Reduce-scatters within one group, which an all-reduce within another may follow."""
    steps, shapes = [route[0] for route in routes], [route[0].shape for route in routes]
    group, sizes = steps[0].group, [prod(shape) for shape in shapes]
    if terms[0].is_meta:
        _log(transport, steps, terms[0])
        summed: Wait = partial(terms[0].new_empty, sum(sizes))
    else:
        pieces = [
            _packed([term[step.pieces[0][i]] for step, term in zip(steps, terms)])
            for i in range(len(group))
        ]
        summed = transport.start_reduce_scatter(pieces, group, "sum", MIRROR)

    def wait() -> list[Tensor]:
        flat = summed().reshape(-1)
        for step in routes[0][1:]:
            flat = transport.all_reduce(flat, step.group, "sum", MIRROR, True)()
        return [part.view(shape).detach() for part, shape in zip(flat.split(sizes), shapes)]

    return wait
