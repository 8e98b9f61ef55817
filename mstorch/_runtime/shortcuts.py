"""What a repeated operator call comes down to: a lookup, the local torch call and a tag.

A shortcut is learnt from a call that went the long way, through `operate`, and does the same.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from .._sharding.layout import Layout
from .guide import Choice
from .moves import Move
from .pending import Partial
from .plan import plan_for
from .rank import Rank
from .rule import REWRITES, Function, Strategy
from .shard import Shard
from .traits import traits_of
from .tree import tensors_in

UNKNOWN = object()  # in a key: a tensor for which there can be no shortcut


class Shortcut(NamedTuple):
    run: Function
    layout: Layout | None  # of the result
    moves: tuple[tuple[int, Move], ...] = ()  # by position among the arguments


class SettleFirst(NamedTuple):
    """The layouts into which the partial sums among the arguments are summed."""

    sums: tuple[tuple[int, Layout], ...]


def unplaced_key(rank: Rank, tensor: Any) -> Any:
    """What stands for a tensor without a layout in a shortcut's key."""
    pending = getattr(tensor, "_pending", None)
    if pending is not None:
        return (Partial, pending.layout) if type(pending) is Partial else UNKNOWN
    if not rank.spread:
        return torch.Tensor
    if getattr(tensor, "_is_param", False):
        return UNKNOWN
    return tensor.shape, rank.call is None


def learn(
    rank: Rank,
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strategy: Strategy | None,
    choice: Choice | None,
    result: Any,
) -> Shortcut | SettleFirst | None:
    """The shortcut for a call that has just succeeded, if it is simple enough to have one."""
    traits = traits_of(func)
    positions = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    tensors = [args[i] for i in positions]
    if traits.writes or traits.random or kwargs.get("inplace") or not isinstance(result, Shard):
        return None
    if len(tensors) != len(tensors_in((args, kwargs))) or not tensors:
        return None
    # True equals 1 as a key, but not as an index.
    if func is torch.Tensor.__getitem__ or any(type(arg) is np.ndarray for arg in args):
        return None
    if sums := [(i, p.layout) for i in positions if (p := getattr(args[i], "_pending", None))]:
        return None if func in REWRITES else SettleFirst(tuple(sums))
    placed = strategy or any(getattr(t, "_layout", None) for t in tensors)
    if not placed and not (rank.call and rank.call.spread):
        # A tensor made like a parameter follows it when that is cut.
        return None if func.__name__.endswith("_like") else Shortcut(func, None)
    if not rank.spread and not all(getattr(t, "_layout", None) for t in tensors):
        return None  # In such a mode the key leaves their shapes out.
    plan = plan_for(rank, func, args, kwargs, tensors, strategy, False, choice)
    rule, site = plan.rule, plan.site
    if not rule or not site or plan.finals or plan.check:
        return None
    moves = tuple(
        (i, move)
        for i, move in zip(positions, plan.moves)
        if (move.forward or move.backward) and i != rule.unmoved
    )
    if (moves and (rule.view or rule.defers)) or (strategy and rule.cuts_inputs_only):
        return None
    return Shortcut(
        partial(plan.local, site) if plan.local else func, site.layouts.outputs[0], moves
    )
