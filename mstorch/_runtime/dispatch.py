"""Where every operator call arrives: from a primitive, a tensor's method or the boundary's mode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .dtensor import adopt
from .guide import Choice
from .linear import charge
from .operate import is_spread, operate, run_plain
from .pending import finished, partial_result, settle
from .random import shared_generator
from .rank import Rank, local, remember
from .rule import REWRITES, Function, Strategy
from .shard import Shard, tag
from .shortcuts import UNKNOWN, SettleFirst, learn, unplaced_key
from .torch_private import forward_grad_enabled, no_dispatch
from .traits import traits_of
from .tree import map_tensors, tensors_in
from .writes import after_write, before_write

# Tensors passed by keyword are taken in the order of torch's own parameters.
_KEYWORDS = [
    "condition",
    "input",
    "self",
    "tensors",
    "query",
    "key",
    "value",
    "other",
    "mat2",
    "target",
    "weight",
    "bias",
]

# The classes that shortcuts know, and whether they have a layout. `common` adds ours.
_TENSORS: dict[type, bool] = {Tensor: False, torch.nn.Parameter: False}

# These copy a tensor's data without asking its class.
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


def register_class(kind: type[Shard]) -> None:
    _TENSORS[kind] = True


def dispatch(
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    strategy: Strategy | None = None,
    name: str | None = None,
) -> Any:
    """Call `func` on whole values, wherever their shards are. `name` is what plans call it."""
    rank = local.rank
    choice = rank.guide and rank.guide.choose(rank, func, args)
    with no_dispatch():
        while True:
            key: Any = func, strategy.key if strategy else choice
            for arg in args:
                ours = _TENSORS.get(type(arg))
                if ours and arg._copy_of is None:
                    key += (arg._layout or unplaced_key(rank, arg),)
                elif ours is None:
                    key += (float if type(arg) is float else arg,)
                else:
                    key += (UNKNOWN if ours else unplaced_key(rank, arg),)
            if kwargs:
                key += tuple(kwargs.items())
            try:
                shortcut = rank.shortcuts.get(key)
            except TypeError:
                shortcut = key = None
            if strategy and (not strategy.compared or (rank.call and rank.call.first)):
                shortcut = None
            if type(shortcut) is not SettleFirst:
                break
            args = list(args)
            for i, layout in shortcut.sums:
                args[i] = settle(rank, args[i], layout)
        if shortcut and (forward_grad_enabled() or torch.is_inference_mode_enabled()):
            run, layout, moves = shortcut
            shards = args
            if moves:
                shards = list(args)
                for i, move in moves:
                    shards[i] = move(args[i])
            try:
                out = run(*shards, **kwargs) if kwargs else run(*shards)
            except (RuntimeError, IndexError, ValueError):
                if layout is not None:
                    raise
            else:
                for arg in args:
                    if out is arg:
                        return out
                if layout is not None and layout.partial:
                    return partial_result(rank, out, layout)
                out.__class__ = Shard.result_class
                out._layout = layout
                return out
    return _long_way(rank, func, args, kwargs or {}, strategy, name, key, choice)


def _long_way(
    rank: Rank,
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strategy: Strategy | None,
    name: str | None,
    key: Any,
    choice: Choice | None,
) -> Any:
    traits = traits_of(func)
    if traits.asks:
        with no_dispatch():
            if traits.finishes:
                args = (finished(rank, args[0]), *args[1:])
            return func(*args, **kwargs)
    if rank.observer:
        rank.observer.calls(func, name, rank.guide and rank.guide.turn)
        charge(rank, None)
    rewrite = None if strategy else REWRITES.get(func)
    if rewrite and (rewrite.everywhere or rank.spread or rank.observer or _placed(args, kwargs)):
        result = rewrite.compose(*args, **kwargs)
        if result is not NotImplemented:
            return result
    with no_dispatch():
        if traits.makes or func is Tensor.new_tensor:
            return _make(rank, func, args, kwargs)
        given, (args, kwargs) = args, _normalised(rank, args, kwargs)
        if kwargs.get("out") is not None and (rank.spread or _placed(args, kwargs)):
            return _into(rank, func, args, dict(kwargs))
        choice = None if strategy else choice
        if traits.random:
            with shared_generator(rank, bool(strategy) or _in_lockstep(rank, args, kwargs)):
                return operate(rank, func, args, kwargs, strategy, choice=choice)
        result = operate(rank, func, args, kwargs, strategy, choice=choice)
        if key and not rank.observer and key not in rank.shortcuts and _is_reusable(key):
            shortcut = learn(rank, func, given, kwargs, strategy, choice, result)
            remember(rank.shortcuts, key, shortcut)
        return result


def _is_reusable(key: tuple[Any, ...]) -> bool:
    """A key with a tensor in it, such as a DTensor or one in a tuple, would keep that alive."""
    return not tensors_in(key) and not any(part is UNKNOWN for part in key)


def _placed(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return any(map(is_spread, tensors_in((args, kwargs))))


def _in_lockstep(rank: Rank, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether every rank is making this call, on the same whole values."""
    return bool(rank.call and rank.call.spread) or _placed(args, kwargs)


def _normalised(
    rank: Rank, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Arrays and DTensors as tensors of ours, and keywords in a fixed order."""
    args = [torch.tensor(a, device=rank.device) if type(a) is np.ndarray else a for a in args]
    if len(kwargs) > 1:
        first = [name for name in _KEYWORDS if name in kwargs]
        kwargs = {name: kwargs[name] for name in (*first, *kwargs)}
    return map_tensors(lambda t: adopt(rank, t), (tuple(args), kwargs))


def _make(rank: Rank, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`x.new_zeros(...)` and its kin, which need nothing of `x` from other ranks."""
    like = args[0].new_empty(0, device=rank.device if args[0].is_meta and rank.shadows else None)
    if tensors_in((args[1:], kwargs)):
        return operate(rank, func, (like, *args[1:]), kwargs, None)
    if rank.shadows:
        return tag(rank.shadows.create(func, (like, *args[1:]), kwargs), None)
    return tag(func(like, *args[1:], **kwargs), None)


def _into(rank: Rank, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call with `out=`."""
    out = kwargs.pop("out")
    with shared_generator(rank, traits_of(func).random and _in_lockstep(rank, args, {"out": out})):
        results = tensors_in(operate(rank, func, args, kwargs, None))
    for place, value in zip(tensors_in(out), results):
        if not place.numel() and not _placed([place], {}):
            place.resize_(value._layout.shape if value._layout else value.shape)
        operate(rank, Tensor.copy_, (place, value), {}, None)
    return out


class Intercept(TorchFunctionMode):
    """Sees what a subclass cannot: constructors, random factories and writes to plain tensors."""

    def __torch_function__(
        self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for kind in types:
            if issubclass(kind, Shard):
                return dispatch(func, args, kwargs)
        rank, kwargs, traits = local.rank, kwargs or {}, traits_of(func)
        if traits.asks:
            return func(*args, **kwargs)
        if func in _CONSTRUCTORS and any(isinstance(t, Shard) for t in tensors_in((args, kwargs))):
            return dispatch(func, args, kwargs)
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return dispatch(func, args, kwargs)
        if rank.shadows:
            with no_dispatch():
                return _rehearse(rank, func, args, kwargs)
        targets = []
        if traits.writes or kwargs.get("inplace") or kwargs.get("out") is not None:
            targets = tensors_in(kwargs.get("out")) or tensors_in((args, kwargs))[:1]
            with no_dispatch():
                before_write(rank, targets)
        with shared_generator(rank, traits.random and _in_lockstep(rank, (), {})):
            result = func(*args, **kwargs)
        if targets:
            after_write(rank, targets)
        return result


def _rehearse(rank: Rank, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A call on plain tensors in a dry run."""
    given = tensors_in((args, kwargs))
    if not given:
        return rank.shadows.create(func, args, kwargs)
    writes = traits_of(func).writes or bool(kwargs.get("inplace"))
    tensors = rank.shadows.swap(given, writes, False)
    result = run_plain(rank, func, args, kwargs, given, tensors, writes)
    for out in tensors_in(result):
        if not any(out is tensor for tensor in given):
            out.__class__ = Tensor  # as in a real call, so that both dispatch the same operators
    return result
