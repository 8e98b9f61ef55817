"""Which ranks' files it takes to write one rank's file for another strategy."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from .._sharding.layout import Box, Layout, Shape, block_of, first_of, full_box
from ._placements import Placement, Placements
from ._strategy_files import AnyStrategies


def _stand_in_shape(name: str, entry: Placement, target: AnyStrategies | None) -> Shape:
    """The shape where a file has it. Otherwise one whose blocks overlap as the real ones do."""
    entries = [entry]
    if not isinstance(target, Placements):
        if target and (layout := target.layout_of(name)) and len(layout.shape) == len(entry.axes):
            return layout.shape
    elif listed := target.listed_as(name):
        entries += [e for e in target.entries[listed].values() if len(e.axes) == len(entry.axes)]
    shape = tuple(map(prod, zip(*(e.counts for e in entries))))
    shape = next(((sum(e.rows), *shape[1:]) for e in entries if e.rows), shape)
    return next((e.shape for e in entries if e.shape), shape)


def _sources(
    source: AnyStrategies, target: AnyStrategies | None
) -> Iterator[tuple[str, Layout, int]]:
    """Each parameter's layout within its pipeline stage, and the stage."""
    if not isinstance(source, Placements):
        yield from ((name, layout, 0) for name, layout in source.parameters.items())
        return
    for name in source.entries:
        stage, entry = source.owner(name)
        yield name, entry.layout(name, _stand_in_shape(name, entry, target)), stage


def _wanted(name: str, shape: Shape, target: AnyStrategies | None, rank: int) -> Box | None:
    """None if the parameter is in another stage than the rank."""
    if not isinstance(target, Placements):
        layout = target.layout_of(name, shape) if target else None
        return layout.box(rank) if layout and len(layout.shape) == len(shape) else full_box(shape)
    if (listed := target.listed_as(name)) is None:
        return full_box(shape)
    if (entry := target.entries[listed].get(rank // target.stage_size)) is None:
        return None
    return entry.layout(name, shape).box(rank) if len(entry.axes) == len(shape) else full_box(shape)


def ranks_needed(rank: int, source: AnyStrategies, target: AnyStrategies | None) -> set[int]:
    """Ranks of `source` whose files hold all that a rank of `target` does.

    Every pipeline stage gives at least one, since any may have tensors that no strategy lists.
    """
    size, stages = source.device_num, [0]
    if isinstance(source, Placements):
        size, stages = source.stage_size, source.stages
    base, everyone = rank % size, np.arange(size)
    needed: dict[int, set[int]] = {stage: set() for stage in stages}
    for name, layout, stage in sorted(_sources(source, target), key=lambda s: -prod(s[1].counts)):
        if (box := _wanted(name, layout.shape, target, rank)) is None:
            continue
        starts, stops = layout.corners
        lows, highs = [span.start for span in box], [span.stop for span in box]
        overlaps = (np.minimum(stops, highs) > np.maximum(starts, lows)).all(1)
        blocks = block_of(layout.axes, everyone)
        one_copy = first_of(layout.axes, everyone) == first_of(layout.axes, base)
        lacking = ~np.isin(blocks, blocks[list(needed[stage])])
        needed[stage].update(everyone[overlaps & one_copy & lacking].tolist())
    return {stage * size + index for stage, own in needed.items() for index in own or {base}}
