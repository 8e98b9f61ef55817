"""What the stages remember of a model, so that a walk need not wait for descriptions.

All stages learn the same at the same point of their walks, and so agree on when to ask.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from ..base import ParallelError, user_line
from ..state import BoundedCache
from .descriptions import Description
from .messages import Edge
from .weights import Weights

_MOST_FORKS = 2**15


@dataclass(eq=False)
class Fork:
    """A point of a walk. It stands for all the units before it, with their arguments' shapes."""

    description: Description | None = None  # of the last of those
    following: dict[object, Fork] = field(default_factory=dict)


@dataclass(eq=False)
class Habits:
    start: Fork = field(default_factory=Fork)
    forks: int = 0
    chunks: int = 0  # the most that a walk has had
    edges: BoundedCache[object, list[Edge]] = field(default_factory=BoundedCache)  # by the inputs
    # By a module's number: whether other values have given an equal description. Until that is
    # known, a result's shape might depend on them.
    is_steady: dict[int, bool] = field(default_factory=dict)
    prepays: bool = True  # until a gradient comes for a result other than the loss
    needs_order: bool = False  # whether one chunk writes a weight that another uses
    has_warned: bool = False
    scale: float = 1.0  # the latest gradient of the loss

    def after(self, fork: Fork, key: object) -> Fork:
        if key not in fork.following:
            fork.following[key], self.forks = Fork(), self.forks + 1
        return fork.following[key]

    def trusts(self, fork: Fork, module: int | None) -> bool:
        is_reusable = bool(fork.description and fork.description.is_reusable)
        return is_reusable and (module is None or self.is_steady.get(module, False))

    def must_ask(self, fork: Fork, module: int | None) -> bool:
        """Whether that is so for good, and not only until the description is trusted."""
        return not self.trusts(fork, module) and (module is None or module in self.is_steady)

    def learn(self, fork: Fork, module: int | None, description: Description) -> None:
        if module is not None and fork.description and self.is_steady.get(module, True):
            self.is_steady[module] = fork.description.outline == description.outline
        fork.description = description


class KnownHabits(WeakKeyDictionary[object, Habits]):
    """What a rank remembers of each pipeline, by its owner."""

    def of(self, owner: object) -> Habits:
        habits = self.setdefault(owner, Habits())
        if habits.forks > _MOST_FORKS:
            habits.start, habits.forks = Fork(), 0
        return habits


def modes_of(modules: Iterable[Module], weights: Weights) -> int:
    """A digest of the switches that may change what the modules return."""
    values = (value for module in modules for value in vars(module).values())
    switches = [v if type(v) is bool else 0 < v < 1 for v in values if type(v) in (bool, float)]
    trained = [weight.tensor.requires_grad for weight in weights.all]
    types = [weight.tensor.dtype.itemsize for weight in weights.all]
    return hash((*switches, *trained, *types, torch.is_inference_mode_enabled()))


def unsteady() -> ParallelError:
    return ParallelError(
        f"The call at {user_line()} returns other shapes or Python values, or draws other random "
        "numbers, than it has for such arguments before. The other pipeline stages have gone on "
        "with the old ones. Pad its results to fixed shapes, or use one micro-batch."
    )
