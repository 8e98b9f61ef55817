"""Options that a wrapper brings with it, so that the program needs no context."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .operate import is_spread
from .rank import SPREAD_MODES, Rank
from .survey import survey

Options = Mapping[str, Any]

# What `options_of` has found. It is None until there is a wrapper, to spare others the survey.
_found: WeakKeyDictionary[Any, Options] | None = None


def bring(module: torch.nn.Module, options: Options) -> None:
    """Make a stand-alone boundary or dry run that contains `module` take its options."""
    global _found
    vars(module)["_own_options"], _found = options, WeakKeyDictionary()


def options_of(owner: Any) -> Options:
    """The options of the outermost wrapper that a module or function reaches, or none."""
    if _found is None:
        return {}
    with suppress(KeyError, TypeError):  # A built-in function has no weak references.
        return _found[owner]
    brought = (vars(module).get("_own_options") for module in survey(owner).modules)
    options: Options = next((found for found in brought if found is not None), {})
    with suppress(TypeError):
        _found[owner] = options
    return options


@contextmanager
def under(rank: Rank, options: Options) -> Iterator[None]:
    """Lay `options` over the context for a while. Shortcuts stay: their keys tell modes apart."""
    before = rank.options, rank.mode, rank.spread
    rank.options = {**rank.options, **options}
    rank.mode = rank.options.get("parallel_mode", "stand_alone")
    rank.spread = rank.mode in SPREAD_MODES
    try:
        yield
    finally:
        rank.options, rank.mode, rank.spread = before


def as_in_forward(rank: Rank, roots: Sequence[Any]) -> AbstractContextManager[None]:
    """The options for a backward pass that starts outside the boundary that made its roots."""
    if rank.own_options and not rank.spread and any(map(is_spread, roots)):
        return under(rank, rank.own_options)
    return nullcontext()
