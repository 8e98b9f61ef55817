"""Following a plan that a search found or a file holds, while the net runs eagerly.

An operator call is known by its turn: the parameter that was read last, its function, and how many
such calls came before. So a plan survives other shapes, another branch and added layers. A choice
only says where inputs should be, and the rule has the last word, so no choice changes a number.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

import torch

from .._sharding.layout import Axes, Cut, Layout, independent
from .._sharding.signature import Signature, layout_of
from .rank import Rank
from .rule import RULES, Function
from .torch_private import forward_grad_enabled, in_checkpoint

Turn = tuple[str, str, int]


@dataclass(frozen=True, eq=False)
class Choice:
    """The axes that cut each dimension of each input of an operator."""

    axes: tuple[tuple[Axes, ...], ...]

    @staticmethod
    def of(layouts: Sequence[Layout]) -> Choice:
        return interned(tuple(tuple(cut.axes for cut in layout.cuts) for layout in layouts))

    def __reduce__(self) -> tuple[Any, ...]:
        return interned, (self.axes,)

    def layouts(self, signature: Signature, held: tuple[Layout, ...]) -> tuple[Layout, ...]:
        """Where the inputs of a call should be; where they are, if this does not fit the call."""
        if list(map(len, self.axes)) != list(map(len, signature.inputs)):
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
    """Equal choices are one object, and so share their plans and shortcuts."""
    return Choice(axes)


@lru_cache(maxsize=4096)
def function_name(func: Function) -> str:
    return getattr(func, "__name__", "").strip("_")


def may_run_again() -> bool:
    """Whether backward may repeat the running code, which must then take the same layouts."""
    return in_checkpoint() or not (forward_grad_enabled() or torch.is_inference_mode_enabled())


@dataclass
class Guide:
    """One call's way through a plan. An empty one only counts turns."""

    # `_planning` sets this: (rank, owner, fn, inputs) gives a context in which the call is guided.
    steer: ClassVar[Callable[..., AbstractContextManager[None]]] = lambda *_: nullcontext()

    choices: Mapping[Turn, Choice] = field(default_factory=dict)
    stored: Mapping[str, Layout] = field(default_factory=dict)  # by parameter name
    cuts_inputs: bool = False  # whether it decides what becomes of a whole batch
    turn: Turn | None = None  # of the latest call
    anchor: str = ""
    counts: dict[tuple[str, str], int] = field(default_factory=dict)

    def choose(self, rank: Rank, func: Function, args: Sequence[Any]) -> Choice | None:
        """Count a call, and return what the plan says about it."""
        self.turn = None
        if func not in RULES:
            return None
        name, parameter = function_name(func), None
        for arg in args:
            if isinstance(arg, torch.nn.Parameter) and getattr(arg, "_is_param", False):
                parameter = arg
                self.anchor = getattr(arg, "name", None) or ""
        kind = self.anchor, name
        count = self.counts.get(kind, 0)
        self.counts[kind] = count + 1
        self.turn = self.anchor, name, count
        if may_run_again():
            # Turns are not known in backward, so only a choice that a parameter carries holds.
            return self._carried(rank, parameter, name) if in_checkpoint() else None
        return None if rank.call and rank.call.backward else self.choices.get(self.turn)

    def _carried(self, rank: Rank, parameter: Any, name: str) -> Choice | None:
        if parameter is None:
            return None
        parameter = rank.shadows.of(parameter) if rank.shadows else parameter
        carried = vars(parameter).get("_choices", {})
        if name not in carried:  # It never changes: a graph may be waiting for its backward.
            first_use = self.choices.get((self.anchor, name, 0))
            carried = parameter._choices = {**carried, name: first_use}
        return carried[name]
