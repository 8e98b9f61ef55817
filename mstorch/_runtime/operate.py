"""One operator call: settle the inputs, move them, compute on shards, and tag the results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .._sharding.layout import Layout
from . import agreement
from .errors import ParallelError, StrategyError, listing, user_line
from .functions import refuse_functions
from .guide import Choice
from .moves import move_between
from .pending import Deferred, can_defer, partial_result, settle
from .placement import cut_in_place, is_unplaced, stand_in
from .plan import Plan, bind, entry_layouts, exit_layouts, name_of, plan_for
from .process import require_world
from .rank import Rank
from .rule import RULES, Function, Rule, Strategy
from .shard import Shard, alias, held_layout, is_cut, layout_of, tag, whole_shape
from .torch_private import shares_storage
from .traits import traits_of
from .tree import map_tensors, tensors_in, with_tensors
from .writes import after_write, before_write, mark_copy


def operate(
    rank: Rank,
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strategy: Strategy | None,
    may_defer: bool = True,
    choice: Choice | None = None,
) -> Any:
    """Run an operator. Dispatch must be off."""
    call, rule = rank.call, RULES.get(func)
    given = tensors = tensors_in((args, kwargs))
    writes = traits_of(func).writes or bool(kwargs.get("inplace"))
    if rank.shadows:
        if not given:
            return map_tensors(lambda t: tag(t, None), rank.shadows.create(func, args, kwargs))
        tensors = rank.shadows.swap(given, writes, strategy is not None)
    if strategy:
        _compare(rank, strategy, tensors)
        if rule is None or rule.cuts_inputs_only:
            return _constrained(rank, func, with_tensors((args, kwargs), tensors), strategy)
    elif not (tensors and call and call.spread) and not any(map(is_spread, tensors)):
        return run_plain(rank, func, args, kwargs, given, tensors, writes)
    elif (
        may_defer and call and rule and rule.defers and len(tensors) == 1 and can_defer(tensors[0])
    ):
        return _defer(rank, func, args, kwargs, tensors[0])

    if choice and (writes or follows_input(rule)):
        choice = None
    if rank.guide and rank.guide.stored and not strategy and not (rule and rule.defers):
        _place_as_planned(rank, tensors)
    if rank.observer or rank.options.get("strict"):
        plan = plan_for(rank, func, args, kwargs, tensors, strategy, writes, choice)
        _note_fallback(rank, func, plan)
    if writes:
        tensors = [_writable(rank, tensors), *tensors[1:]]
    if any(
        isinstance(t, Shard) and t._layout is None and (t._pending or t._is_param) for t in tensors
    ):
        places = bool(strategy or (call and not writes and len(set(map(id, tensors))) > 1))
        stored = plan_for(rank, func, args, kwargs, tensors, strategy, writes, choice).stored
        tensors = [
            settle(rank, t, layout if places or is_spread(t) else None)
            for t, layout in zip(tensors, stored)
        ]
    plan = plan_for(rank, func, args, kwargs, tensors, strategy, writes, choice)
    if plan.meets_cut:
        refuse_functions()
    with _write_guard(writes, tensors):
        result = _run(rank, plan, func, args, kwargs, tensors, writes, strategy)
    if writes:
        after_write(rank, tensors[:1])
    return map_tensors(lambda t: _as_given(t, given, tensors), result)


def _note_fallback(rank: Rank, func: Function, plan: Plan) -> None:
    """Mark or refuse an operator that will gather its inputs, before a partial sum hides that."""
    if plan.site or not plan.meets_cut:
        return
    if rank.options.get("strict"):
        raise StrategyError(
            f"{name_of(func)} at {user_line()} has no rule for inputs cut as "
            f"{listing(list(plan.held))}, and strict=True refuses to run it whole on every rank. "
            "Use other operators, or gather its inputs first with a strategy."
        )
    rank.observer.gathering = func


def follows_input(rule: Rule | None) -> bool:
    """Whether plans leave an operator where its input is: a moved view cannot be written."""
    return rule is None or rule.view or rule.defers


def _place_as_planned(rank: Rank, tensors: list[Any]) -> None:
    for tensor in tensors:
        while isinstance(getattr(tensor, "_pending", None), Deferred):
            tensor = tensor._pending.source
        layout = rank.guide.stored.get(tensor.name) if is_unplaced(tensor) else None
        if layout and layout.shape == whole_shape(tensor):
            settle(rank, tensor, layout)


def is_spread(tensor: Any) -> bool:
    return isinstance(tensor, Shard) and bool(
        tensor._layout or (tensor._pending and tensor._pending.layout)
    )


def _as_given(result: Any, given: list[Any], used: list[Any]) -> Any:
    """An operator that returns its input returns the user's own object."""
    return next((mine for mine, t in zip(given, used) if t is result), result)


def _write_guard(writes: bool, tensors: list[Any]) -> Any:
    """As in MindSpore, writing to a Parameter needs no `no_grad` and records nothing."""
    own = writes and isinstance(tensors[0], Shard) and tensors[0]._is_param
    return torch.no_grad() if own else nullcontext()


def _writable(rank: Rank, tensors: list[Any]) -> Any:
    target = settle(rank, tensors[0])
    before_write(rank, [target])
    if getattr(target, "_follows", False) and target._layout is None:
        # Optimizer state that was made before its parameter was cut.
        for other in filter(is_cut, tensors[1:]):
            if other._layout.shape == whole_shape(target):
                cut_in_place(rank, target, other._layout)
                break
    return target


def _readable(rank: Rank, tensors: list[Any], writes: bool) -> list[Any]:
    if not rank.spread:
        return tensors
    return [
        stand_in(rank, t) if is_unplaced(t) and not (writes and t is tensors[0]) else t
        for t in tensors
    ]


def _compare(rank: Rank, strategy: Strategy, tensors: list[Any]) -> None:
    if rank.call is None:
        require_world(rank)
    if not strategy.compared or (rank.call and rank.call.first):
        counts = getattr(strategy.counts, "__name__", strategy.counts)
        extras = [*filter(None, [strategy.out_counts]), *sorted(strategy.attributes)]
        shapes = [whole_shape(t) for t in tensors]
        agreement.same_step(
            rank, f"runs {strategy.name} with {', '.join(map(str, [counts, *extras]))} on {shapes}"
        )
        strategy.compared |= not rank.rehearsal


def run_plain(
    rank: Rank,
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    given: list[Any],
    tensors: list[Any],
    writes: bool,
) -> Any:
    """Run an operator on tensors that this rank holds whole."""
    tensors = [settle(rank, t) for t in tensors]
    if writes:
        before_write(rank, tensors[:1])
    used = _readable(rank, tensors, writes)
    call_args, call_kwargs = with_tensors((args, kwargs), used)
    try:
        with _write_guard(writes, tensors):
            result = _compute(rank, func, call_args, call_kwargs)
    except (RuntimeError, IndexError, ValueError):
        if func in RULES:  # If the shapes are at fault, say so as on any number of devices.
            bind(name_of(func), RULES[func], args, kwargs, [whole_shape(t) for t in tensors])
        raise
    if writes:
        after_write(rank, tensors[:1])
    follows = bool(tensors) and is_unplaced(tensors[0]) and name_of(func).endswith("_like")

    def finish(out: Any) -> Any:
        mine = _as_given(out, given, used)
        if any(out is t for t in used):
            return mine
        tag(out, None)
        if follows:
            out._follows = True
        return out

    result = map_tensors(finish, result)
    if rank.observer:
        rank.observer.computed(
            func, None, None, tensors, [*call_args, *call_kwargs.values()], result, result
        )
    return result


def _compute(rank: Rank, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return rank.shadows.compute(func, args, kwargs) if rank.shadows else func(*args, **kwargs)


def _defer(
    rank: Rank, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any], source: Any
) -> Any:
    args, kwargs = with_tensors((args, kwargs), [source])
    signature = bind(name_of(func), RULES[func], args, kwargs, [whole_shape(source)])
    if signature is None:
        return operate(rank, func, args, kwargs, None, may_defer=False)
    probe = source.new_empty((1,) * source.ndim)
    probe_args, probe_kwargs = with_tensors((args, kwargs), [probe])
    like = _compute(rank, func, probe_args, probe_kwargs)
    if like is probe:
        return source
    step = Deferred(source, signature, lambda: operate(rank, func, args, kwargs, None, False))
    return step.handle(rank, like)


def moved(rank: Rank, tensor: Any, layout: Layout) -> Any:
    """The same value in another layout. An unplaced parameter takes that layout."""
    tensor = settle(rank, tensor, layout)
    source = held_layout(rank, tensor)
    result = tag(alias(move_between(rank, source, layout)(tensor)), layout)
    if source is not layout or getattr(tensor, "_copy_of", None):
        mark_copy(rank, result, tensor)
    if rank.observer:
        rank.observer.moved(tensor, result)
    return result


def _constrained(rank: Rank, func: Function, call: Any, strategy: Strategy) -> Any:
    tensors = tensors_in(call)
    shapes = [whole_shape(t) for t in tensors]
    layouts = entry_layouts(rank, strategy, shapes, call[0])
    args, kwargs = with_tensors(call, [moved(rank, *pair) for pair in zip(tensors, layouts)])
    result = operate(rank, func, args, kwargs, None)
    if strategy.out_counts is None:
        return result
    outputs = tensors_in(result)
    finals = exit_layouts(strategy, [held_layout(rank, t) for t in outputs], shapes)
    return with_tensors(result, [moved(rank, *pair) for pair in zip(outputs, finals)])


def _run(
    rank: Rank,
    plan: Plan,
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: list[Any],
    writes: bool,
    strategy: Strategy | None,
) -> Any:
    used = _readable(rank, tensors, writes)
    if plan.check:
        held_args, held_kwargs = with_tensors((args, kwargs), used)
        plan.check(plan.site, *held_args, **held_kwargs)
    own = plan.rule.unmoved if plan.local and plan.rule else None
    shards = [t if i == own else move(t) for i, (move, t) in enumerate(zip(plan.moves, used))]
    gathered_target = writes and bool(plan.moves[0].forward)
    if gathered_target:
        shards[0] = _writable_copy(func, shards[0])
    local_args, local_kwargs = with_tensors((args, kwargs), shards)
    if plan.local:
        result = plan.local(plan.site, *local_args, **local_kwargs)
    else:
        result = _compute(rank, func, local_args, local_kwargs)
    if gathered_target:
        tensors[0].copy_(move_between(rank, plan.stored[0], plan.held[0]).apply(shards[0]))
    elif writes and traits_of(func).reshapes and layout_of(tensors[0]):
        tensors[0]._layout = Layout.whole(tuple(tensors[0].shape), rank.world)

    results = []
    for i, out in enumerate(tensors_in(result)):
        same = next((j for j, shard in enumerate(shards) if shard is out), None)
        if same is not None and (writes or (out is used[same] and not plan.finals)):
            results.append(tensors[same])
            continue
        results.append(_tagged(rank, plan, i, out if same is None else alias(out)))
        for tensor, shard, move in zip(tensors, shards, plan.moves):
            if move.forward or plan.finals or getattr(tensor, "_copy_of", None):
                viewed = plan.rule and plan.rule.view and tensor is tensors[0]
                if viewed or (
                    not out.is_sparse and not shard.is_sparse and shares_storage(out, shard)
                ):
                    mark_copy(rank, results[-1], tensor)
    plan.proven = True
    whole = with_tensors(result, results)
    if rank.observer:
        arguments = [*local_args, *local_kwargs.values()]
        rank.observer.computed(
            func, strategy, plan, tensors, arguments, result, whole, writes=writes
        )
    return whole


def _writable_copy(func: Function, gathered: Tensor) -> Tensor:
    if traits_of(func).reshapes:
        raise ParallelError(
            f"{func.__name__} at {user_line()} would change the shape of a cut tensor in place. "
            "Use the form without the trailing underscore."
        )
    return torch.clone(gathered)


def _tagged(rank: Rank, plan: Plan, index: int, out: Tensor) -> Any:
    # A result that the signature leaves out has a size that depends on the data, and is whole.
    if plan.site is None or index >= len(plan.site.layouts.outputs):
        return tag(out, Layout.whole(tuple(out.shape), rank.world))
    layout = plan.site.layouts.outputs[index]
    if not plan.proven and tuple(out.shape) != layout.local_shape(rank.index):
        raise ParallelError(
            f"The rule of the operator at {user_line()} promises {layout} and its shard has shape "
            f"{tuple(out.shape)}. This is a fault in mstorch; please report it."
        )
    if plan.finals:
        return tag(plan.finals[index].apply(out), plan.finals[index].target)
    return partial_result(rank, out, layout) if layout.partial else tag(out, layout)
