"""A model's modules as a pipeline sees them, for one call."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch.nn import Module

from ..base.torch_private import module_tables
from .weights import STAGE, Member, Weights, members_of


class Subtree(NamedTuple):
    """A module with all that is in it."""

    number: int
    modules: list[Module]
    stages: frozenset[int]  # that these are marked with
    members: list[Member]


class Model:
    def __init__(self, roots: Iterable[Module], weights: Weights) -> None:
        self.weights = weights
        self.regions: dict[Module, Subtree] = {}
        for root in roots:
            self.region(root)

    def region(self, module: Module, outer: Sequence[int] = ()) -> Subtree:
        """A module's weights get their home when it is first met. `outer` has the nearest mark."""
        if module in self.regions:
            return self.regions[module]
        own = vars(module)
        marks = [own[STAGE]] if own.get(STAGE) is not None else []
        for stage in marks:
            self.weights.check(stage, f"a {type(module).__name__}")
        region = Subtree(len(self.regions), [module], frozenset(marks), [*members_of([module])])
        self.regions[module] = region
        for member in region.members:
            weight = self.weights.add(member.tensor, member.name)
            for stage in marks or outer:
                self.weights.pin(weight, stage)
        for child in module_tables(module)[2].values():
            if child is not None and child is not module:
                inner = self.region(child, marks or outer)
                region.modules.extend(inner.modules)
                region.members.extend(inner.members)
                region = region._replace(stages=region.stages | inner.stages)
        self.regions[module] = region
        return region
