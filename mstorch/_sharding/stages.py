"""Layouts of the world for tensors that one pipeline stage holds.

The stages are the outermost axis of the first dimension, and all blocks but one stage's are empty.
So optimizers, norms and checkpoints need to know nothing of stages.
"""

from functools import lru_cache

from .layout import Axis, Cut, Layout, merged


@lru_cache(maxsize=4096)
def on_all_stages(layout: Layout, stages: int) -> Layout:
    """Every stage holds the tensor in `layout`, which is for the ranks of one stage."""
    in_use = layout.in_use and on_all_stages(layout.in_use, stages)
    return Layout(layout.world * stages, layout.cuts, (), in_use)


@lru_cache(maxsize=4096)
def on_stage(layout: Layout, stage: int, stages: int) -> Layout:
    """Only `stage` holds it. A tensor with no rows has nothing to divide, and is on all."""
    if not (layout.shape and layout.shape[0]):
        return on_all_stages(layout, stages)
    (axes, bounds), *others = layout.cuts
    blocks = len(bounds) - 1
    padded = (0,) * (blocks * stage) + bounds + bounds[-1:] * (blocks * (stages - 1 - stage))
    rows = Cut(merged((Axis(layout.world, stages), *axes)), padded)
    in_use = layout.in_use and on_stage(layout.in_use, stage, stages)
    return Layout(layout.world * stages, (rows, *others), (), in_use)


@lru_cache(maxsize=4096)
def within_stage(layout: Layout, stages: int) -> tuple[int | None, Layout] | None:
    """The stage that holds a tensor, or None for all, and its layout there.

    The result is None if several stages each hold a part.
    """
    size, cuts, stage = layout.world // stages, list(layout.cuts), None
    if cuts and cuts[0].axes and cuts[0].axes[0].stride * cuts[0].axes[0].size == layout.world:
        ((stride, count), *inner), bounds = cuts[0]
        if count % stages:
            return None
        blocks = (len(bounds) - 1) // stages
        spans = (bounds[s * blocks : (s + 1) * blocks + 1] for s in range(stages))
        whole = ((s, b) for s, b in enumerate(spans) if (b[0], b[-1]) == (0, bounds[-1]))
        stage, own = next(whole, (None, ()))
        if stage is None:
            return None
        cuts[0] = Cut(merged((Axis(stride, count // stages), *inner)), own)
    if any(size % (axis.stride * axis.size) for cut in cuts for axis in cut.axes):
        return None
    used = layout.in_use and within_stage(layout.in_use, stages)
    return stage, Layout(size, cuts, (), used[1] if used and used[0] == stage else None)


def spread(layout: Layout, stages: int) -> Layout:
    """The nearest layout in which every stage holds all of the tensor."""
    if found := within_stage(layout, stages):
        return on_all_stages(Layout(found[1].world, found[1].cuts), stages)
    size = layout.world // stages

    def kept(cut: Cut) -> Cut:
        is_within = not any(size % (axis.stride * axis.size) for axis in cut.axes)
        return cut if is_within else Cut.even(cut.bounds[-1])

    return Layout(layout.world, map(kept, layout.cuts))
