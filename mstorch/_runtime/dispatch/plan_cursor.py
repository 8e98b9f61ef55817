"""Following a plan that a search found or a file holds, while the net runs eagerly.

An operator call is known by its key: the parameter that was read last, its function, and how many
such calls came before. So a plan survives other shapes, another branch and added layers. A choice
only says where inputs should be, and the rule has the last word, so no choice changes a number.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from ..._sharding.layout import Axes, Cut, Layout, independent
from ..._sharding.signature import Signature, layout_of
from ..base import Args, Function, listing, no_dispatch, user_line
from ..base.torch_private import in_checkpoint, in_custom_function
from ..state import Rank
from ..tensor import ShardedTensor, meta
from .rule import RULES

OpKey = tuple[str, str, int]


@dataclass(frozen=True, eq=False)
class Choice:
    """The axes that shard each dimension of each input of an operator."""

    axes: tuple[tuple[Axes, ...], ...]

    @staticmethod
    def of(layouts: Sequence[Layout]) -> Choice:
        return interned(tuple(tuple(cut.axes for cut in layout.cuts) for layout in layouts))

    def __reduce__(self) -> tuple[Callable[..., Choice], tuple[object]]:
        return interned, (self.axes,)

    def _has_dims_of(self, signature: Signature) -> bool:
        return list(map(len, self.axes)) == list(map(len, signature.inputs))

    def fits(self, signature: Signature, held: tuple[Layout, ...]) -> bool:
        """Whether a call gets just these axes. A dimension of one element may broadcast instead."""
        return self._has_dims_of(signature) and all(
            cut.axes == axes or size == 1
            for layout, wanted in zip(self.layouts(signature, held), self.axes)
            for cut, axes, size in zip(layout.cuts, wanted, layout.shape)
        )

    def layouts(self, signature: Signature, held: tuple[Layout, ...]) -> tuple[Layout, ...]:
        """Where the inputs of a call should be; where they are, if this does not fit the call."""
        if not self._has_dims_of(signature):
            return held
        cuts: dict[str, Cut] = {}
        for dims, wanted, layout in zip(signature.inputs, self.axes, held):
            for dim, axes, cut in zip(dims, wanted, layout.cuts):
                if dim.factor is None or not axes:
                    continue
                size = signature.sizes[dim.factor]
                if cut.axes == axes and dim.factor not in cuts:  # Uneven blocks stay as they are.
                    cuts[dim.factor] = dim.factor_cut(cut, size)
                cuts.setdefault(dim.factor, Cut.even(size, axes))
        if not independent(axis for cut in cuts.values() for axis in cut.axes):
            return held
        return tuple(layout_of(dims, cuts, held[0].world) for dims in signature.inputs)


@lru_cache(maxsize=4096)
def interned(axes: tuple[tuple[Axes, ...], ...]) -> Choice:
    """Equal choices are one object, and so share their plans."""
    return Choice(axes)


def may_run_again() -> bool:
    """Whether backward may repeat the running code, which must then take the same layouts."""
    return in_checkpoint() or in_custom_function()


class _FirstChoices(dict[str, Choice | None]):
    """The choices for a parameter, by function. They stay: a graph may await its backward."""


@dataclass
class PlanCursor:
    """One step's way through a plan. An empty one only counts calls."""

    choices: Mapping[OpKey, Choice] = field(default_factory=dict)
    stored: Mapping[str, Layout] = field(default_factory=dict)  # by parameter name
    shards_inputs: bool = False  # whether it decides what becomes of a replicated batch
    file: str = ""  # from which the choices were loaded
    anchor: str = ""  # the name of the parameter that was read last
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def warn_of_misfit(self, operator: str, held: Sequence[Layout]) -> None:
        if self.file:
            warnings.warn(
                f"The strategy that {self.file} has for {operator} at {user_line()} does not fit "
                f"inputs of shapes {listing(layout.shape for layout in held)}, so another is "
                "used. Save the file again from a call with such inputs.",
                stacklevel=2,
            )

    @staticmethod
    def advance(rank: Rank, func: Function, args: Args) -> tuple[OpKey | None, Choice | None]:
        """Count a call, and return what the running step's plan says about it."""
        if func not in RULES:
            return None, None
        cursor = rank.step.parts[PlanCursor] if rank.step else PlanCursor()
        name, parameter = func.__name__.strip("_"), None
        for arg in args:
            if isinstance(arg, ShardedTensor) and arg._is_param:
                parameter, cursor.anchor = arg, arg.name or ""
        key = cursor.anchor, name, cursor.counts[cursor.anchor, name]
        cursor.counts[cursor.anchor, name] += 1
        if not may_run_again():
            return key, cursor.choices.get(key)
        # Keys are not known in backward, so only a choice that a parameter carries holds.
        with no_dispatch():
            twin = meta.twin(rank, parameter) if parameter is not None and in_checkpoint() else None
        if not isinstance(twin, ShardedTensor):
            return key, None
        first = cursor.choices.get((cursor.anchor, name, 0))
        return key, twin._state.caches[_FirstChoices].setdefault(name, first)
