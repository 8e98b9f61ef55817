"""Rewrites that apply only to tensors whose sequence is sharded, as under `cp_size`."""

from collections.abc import Callable

from torch import Tensor

from ..._sharding.layout import Axes, independent
from ..base import Args, Function, Kwargs, no_dispatch
from ..state import Rank, current
from ..tensor import held_layout, is_global
from .rule import takes

_REWRITES: dict[Function, list[Function]] = {}


class SequenceAxes(set[Axes]):
    """The axes along which this rank's models have sharded a sequence."""


def sequence_rewrite(*functions: Function) -> Callable[[Function], Function]:
    """Unlike a `rewrite`, it costs other calls nothing: the dispatch cache keeps what it declines.

    So it must decline by layouts, strides and constants alone.
    """

    def register(compose: Function) -> Function:
        for function in functions:
            _REWRITES.setdefault(function, []).append(compose)
        return compose

    return register


def along_sequences(rank: Rank, func: Function, args: Args, kwargs: Kwargs) -> object:
    """The result of the first rewrite that takes the call, or NotImplemented."""
    # A searched plan finds its operators by their order, which must not depend on layouts.
    for compose in _REWRITES.get(func, ()) if rank.config.mode != "auto_parallel" else ():
        if takes(compose, len(args) + 1, tuple(kwargs)):
            result = compose(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
    return NotImplemented


def is_sequence(tensor: Tensor, dim: int) -> bool:
    """Whether a dimension is sharded among the ranks that share a sequence."""
    if not is_global(tensor):
        return False
    rank = current()
    with no_dispatch():
        cuts = held_layout(rank, tensor).cuts
    if not -len(cuts) <= dim < len(cuts):
        return False
    return any(not independent(cuts[dim].axes + axes) for axes in rank.caches[SequenceAxes])
