"""Where every operator call arrives: from a primitive, a tensor's method or a root call's mode."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._sharding.layout import Axes
from ..base import SCALARS, Args, Function, Kwargs, no_dispatch, tensors_in
from ..state import PlanCache, Rank, StepContext, local
from ..tensor import ShardedTensor, generator, is_global, meta, tag
from .access import access
from .argument_forms import usual_form
from .blanks import note_blank
from .bypass import refuse_within_transform
from .cache_key import argument_key, tensor_key
from .execute import execute
from .host_operands import on_one_device
from .inplace import after_write, before_write
from .op_info import Access, OpInfo, op_info, written
from .op_plan import OpCall, OpPlan
from .operate import Outcome, ResolveFirst, call_of, operate
from .out import has_out, into
from .own_tensors import OwnTensors, compare_own_tensors
from .pending import resolve
from .plan_cursor import PlanCursor
from .rule import REWRITES, Renamed, Rewrite, Strategy
from .sequences import SequenceAxes, along_sequences
from .transforms import with_whole_indices

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)

_OURS = ShardedTensor.classes


class DispatchCache(PlanCache[object, OpPlan | ResolveFirst | Renamed | Rewrite]):
    """What to do for the calls whose arguments need no preparation."""

    __slots__ = "has_cursor", "has_gpu"

    def __init__(self) -> None:
        super().__init__()
        self.has_cursor = False  # whether any step has followed a searched or loaded plan
        self.has_gpu = local.rank.device.type == "cuda"


def follow(rank: Rank, step: StepContext, cursor: PlanCursor) -> None:
    step.parts[PlanCursor], rank.caches[DispatchCache].has_cursor = cursor, True


def watch_for_own_tensors(rank: Rank) -> None:
    rank.caches[OwnTensors].may_differ = True
    rank.caches[DispatchCache].clear()


def watch_for_sequences(rank: Rank, axes: Axes) -> None:
    if axes not in rank.caches[SequenceAxes]:
        rank.caches[SequenceAxes].add(axes)
        rank.caches[DispatchCache].clear()


def dispatch(
    func: Function,
    args: Args,
    kwargs: Kwargs | None = None,
    strategy: Strategy | None = None,
    name: str | None = None,
) -> Any:
    """Call `func` on global values, wherever their shards are. `name` is what plans call it."""
    # The cached call is one function, although a long one: each helper costs 2% of a small step.
    rank = local.rank
    if rank.router and rank.router.takes(func, args, kwargs):
        return rank.router.operator(
            func, partial(_called, func, strategy, name), args, kwargs or {}
        )
    cache, op_key, choice = rank.caches[DispatchCache], None, None
    if cache.has_cursor:
        op_key, choice = PlanCursor.advance(rank, func, args)
    with no_dispatch():
        if cache.has_gpu:
            args, kwargs = on_one_device(rank, func, args, kwargs)
        while True:
            key: Any = [func, strategy.key if strategy else choice]
            for arg in args:
                if (kind := type(arg)) in _OURS:
                    if not (where := arg._geometry):
                        key.append(arg._layout or tensor_key(rank, arg))
                    elif arg._layout and not where.offset:
                        key.append((arg._layout, where))  # which equals its `tensor_key`
                    else:
                        key.append(tensor_key(rank, arg))
                elif kind in SCALARS:
                    key += kind, arg
                else:
                    key.append(argument_key(arg, func, rank))
            if kwargs:
                key.append(argument_key(kwargs, func, rank))
            try:
                known = cache.get(key := tuple(key))
            except TypeError:  # An argument cannot be hashed, or must be prepared.
                known = key = None
            if strategy and (not strategy.compared or ((step := rank.step) and step.first)):
                break
            if type(known) is OpPlan:
                return execute(rank, known, args, kwargs, name, op_key)
            if type(known) is Renamed and not (cache.has_cursor or rank.router):
                func, arguments, name = known
                args, kwargs = arguments(*args, **kwargs) if kwargs else arguments(*args), None
                continue
            if type(known) is not ResolveFirst:
                break
            args = list(args)
            for i, layout in known.sums:
                args[i] = resolve(rank, args[i], layout)
        if known is None and (how := op_info(func).access):
            return access(rank, how, func, args, kwargs or {})
    kwargs = kwargs or {}
    if type(known) is Rewrite or type(known) is Renamed:
        rewrite: Rewrite | None = REWRITES[func]
    elif usual := usual_form(func, args, kwargs):
        return dispatch(func, *usual, strategy, name)
    elif not strategy and (result := _by_sequence(rank, func, args, kwargs)) is not NotImplemented:
        return result
    elif not has_out(func, kwargs):
        rewrite = None if strategy else _rewrite_for(rank, func, args, kwargs)
    elif rank.config.global_view or _has_global((args, kwargs)):
        return into(rank, dispatch, func, args, kwargs)
    else:
        rewrite = None
    if rewrite:
        # A mode is off while it handles a call, and a dry run must see the steps on plain tensors.
        with Intercept() if rank.is_dry_run else nullcontext():
            result = rewrite.compose(*args, **kwargs)
        is_declined, is_renamed = result is NotImplemented, type(result) is Renamed
        is_new = key and known is None and not (is_declined and rewrite.steady)
        if is_new and _has_all_shapes(rank, (args, kwargs)):
            cache.put(key, result if is_renamed else rewrite, rank.step)
        if is_renamed:
            return dispatch(result.func, result.arguments(*args, **kwargs), name=result.name)
        if not is_declined:
            return result
        if not (rewrite.steady and _has_all_shapes(rank, (args, kwargs))):
            key = None  # It may decide otherwise later.
    with no_dispatch():
        call = call_of(rank, func, args, kwargs)
        call.strategy, call.choice, call.name, call.op_key = strategy, choice, name, op_key
        return _slow_path(rank, call, key if list(kwargs) == list(call.kwargs) else None)


def _by_sequence(rank: Rank, func: Function, args: Args, kwargs: Kwargs) -> object:
    if not rank.caches[SequenceAxes]:
        return NotImplemented
    with Intercept() if rank.is_dry_run else nullcontext():
        return along_sequences(rank, func, args, kwargs)


def _rewrite_for(rank: Rank, func: Function, args: Args, kwargs: Kwargs) -> Rewrite | None:
    if (rewrite := REWRITES.get(func)) is None or rewrite.everywhere or rank.config.decomposes:
        return rewrite
    return rewrite if _has_global((args, kwargs)) else None


def _has_all_shapes(rank: Rank, arguments: object) -> bool:
    """Whether a call's key tells its tensors' shapes, and that they are global values."""
    tensors = [] if rank.is_dry_run else tensors_in(arguments)
    return bool(tensors) and (rank.config.global_view or all(map(is_global, tensors)))


def _called(
    func: Function, strategy: Strategy | None, name: str | None, /, *args: object, **kwargs: object
) -> object:
    return dispatch(func, args, kwargs, strategy, name)


def _has_global(value: object) -> bool:
    return any(map(is_global, tensors_in(value)))


def _slow_path(rank: Rank, call: OpCall, key: object) -> object:
    # Outside the global view, a key leaves out the shape of a tensor that has no layout.
    is_exact = rank.config.global_view or len(set(map(is_global, call.tensors))) == 1
    is_exact &= not compare_own_tensors(rank, call)
    result, next_time = _by_kind(rank, call)
    if key and next_time and is_exact and call.tensors and not rank.is_dry_run:
        rank.caches[DispatchCache].put(key, next_time, rank.step)
    return result


def _by_kind(rank: Rank, call: OpCall) -> Outcome:
    info = op_info(call.func)
    if with_whole_indices(rank, call):
        return Outcome(_by_kind(rank, call).result)
    refuse_within_transform(call.tensors)
    if info.is_factory:
        note_blank(rank, call.func, made := _make(rank, call))
        return Outcome(made)
    if not info.is_random:
        return operate(rank, call)
    lockstep = bool(call.strategy) or _in_global_step(rank) or _has_global(call.tensors)
    with generator.shared_generator(rank, lockstep, call.func):
        return Outcome(operate(rank, call).result)


def _in_global_step(rank: Rank) -> bool:
    return rank.step is not None and rank.step.config.global_view


def _make(rank: Rank, call: OpCall) -> object:
    """`x.new_zeros(...)` and its kin, which need nothing of `x` from other ranks."""
    on_meta = call.args[0].is_meta and rank.is_dry_run
    args = call.args[0].new_empty(0, device=rank.device if on_meta else None), *call.args[1:]
    if call.tensors[1:]:
        return operate(rank, call_of(rank, call.func, args, call.kwargs)).result
    if rank.is_dry_run:
        return tag(meta.create(call.func, args, call.kwargs), None)
    return tag(call.func(*args, **call.kwargs), None)


class Intercept(TorchFunctionMode):
    """Sees what a subclass cannot: constructors, random factories and writes to plain tensors."""

    def __torch_function__(
        self, func: Function, types: Iterable[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if not _OURS.isdisjoint(types) or func in _BACKWARDS:
            return dispatch(func, args, kwargs)
        rank, kwargs = local.rank, kwargs or {}
        how = (info := op_info(func)).access
        if how is Access.SHARED:
            return func(*args, **kwargs)
        # torch lists no type for a tensor that it takes as a number, a size or a source of data.
        if not _OURS.isdisjoint(map(type, tensors_in((args, kwargs)))):
            return dispatch(func, args, kwargs)
        if how:
            return func(*args, **kwargs)
        if rank.is_dry_run:
            return _on_plain_in_dry_run(rank, func, args, kwargs)
        return _on_plain(rank, func, info, args, kwargs)


def _on_plain(rank: Rank, func: Function, info: OpInfo, args: Args, kwargs: Kwargs) -> object:
    targets = written(func, args, kwargs) if info.writes else []
    if info.is_inplace or kwargs.get("inplace") or kwargs.get("out") is not None:
        targets += tensors_in(kwargs.get("out")) or tensors_in((args, kwargs))[:1]
    if targets:
        with no_dispatch():
            before_write(rank, targets)
    if info.is_random:
        with generator.shared_generator(rank, _in_global_step(rank)):
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    if targets:
        with no_dispatch():
            after_write(rank, targets)
    note_blank(rank, func, result)
    return result


def _on_plain_in_dry_run(rank: Rank, func: Function, args: Args, kwargs: Kwargs) -> object:
    with no_dispatch():
        call = call_of(rank, func, args, kwargs)
        given, result = call.tensors, operate(rank, call, plain=True).result
    for out in tensors_in(result):
        if not any(out is tensor for tensor in given):
            out.__class__ = Tensor  # as in a real call, so that both dispatch the same operators
    note_blank(rank, func, result)
    return result
