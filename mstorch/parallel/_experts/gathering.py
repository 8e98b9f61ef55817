"""Bringing tokens to experts whose code runs operator by operator, such as a list of modules."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from ..._runtime.base import Args, map_distinct, no_dispatch
from ..._runtime.dispatch import redistribute
from ..._runtime.state import current
from ..._runtime.tensor import layout_of
from ..._sharding.layout import Axes, Cut, Layout, compatible, split_off


@dataclass(frozen=True)
class GatherTokens:
    """A hook before an expert's call. Else operators would send its weights, if smaller."""

    axes: Axes  # along which the experts are spread
    count: int | None = None  # of the experts, if one module has them all

    def __call__(self, _: nn.Module, args: Args) -> Args:
        with no_dispatch():
            return map_distinct(self._gathered, args)

    def _gathered(self, tensor: Tensor) -> Tensor:
        if not (held := layout_of(tensor)) or held.partial:
            return tensor
        if self.count is None:
            cuts = [*map(self._without, held.cuts)]
        elif held.shape[:1] in ((), (self.count,)):  # It has a batch for each expert.
            return tensor
        else:
            cuts = [self._without(held.cuts[0]), *held.cuts[1:]]
        wanted = Layout(held.world, cuts)
        return tensor if wanted is held else redistribute(current(), tensor, wanted)

    def _without(self, cut: Cut) -> Cut:
        left = split_off(cut.axes, self.axes) if compatible(cut.axes + self.axes) else ()
        return cut if left == cut.axes else Cut.even(cut.bounds[-1], left)
