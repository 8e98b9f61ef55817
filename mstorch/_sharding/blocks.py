"""From the shapes of the blocks that ranks hold to the layout of the tensor that they make."""

from collections.abc import Sequence
from itertools import accumulate

from .layout import Axes, Cut, Layout, Shape, members


def assembled(shapes: Sequence[Shape], spec: Sequence[Axes]) -> Layout | None:
    """The layout in which rank r's block has `shapes[r]`, if the blocks fit together."""
    lengths = ([shapes[r][dim] for r in members(axes, 0)] for dim, axes in enumerate(spec))
    layout = Layout(len(shapes), (Cut(a, (0, *accumulate(n))) for a, n in zip(spec, lengths)))
    return layout if all(layout.local_shape(r) == s for r, s in enumerate(shapes)) else None
