"""The slow path: it brings a call's tensors to the state in which a plan can run on them."""

from dataclasses import replace
from functools import partial
from operator import is_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import (
    Args,
    Function,
    Kwargs,
    ParallelError,
    constant,
    map_tensors,
    tensors_in,
    user_line,
    with_tensors,
)
from ..base.torch_private import in_transform
from ..state import Rank, require_world, routed
from ..tensor import (
    Role,
    ShardedTensor,
    consistency,
    dtensor,
    global_shape,
    held_layout,
    is_copy,
    is_global,
    is_unplaced,
    layout_of,
    meta,
    pending_of,
    role_of,
    tag,
)
from .blanks import shard_blank
from .execute import announce_fallback, execute
from .inplace import in_layout, like_the_write, run, store
from .op_info import op_info
from .op_plan import OpCall, OpPlan, bind, entry_layouts, exit_layouts, plan_for, reshape_refusal
from .pending import DeferredOp, PartialSum, can_defer, resolve
from .placement import shard_in_place
from .plan_cursor import PlanCursor
from .rule import RULES, Strategy

# Tensors passed by keyword are taken in the order of torch's own parameters.
_KEYWORDS = "condition input self tensors query key value other mat2 target weight bias"


class ResolveFirst(NamedTuple):
    """For the dispatch cache: the layouts to which the partial sums among the arguments go."""

    sums: tuple[tuple[int, Layout], ...]


class Outcome(NamedTuple):
    result: object
    next_time: OpPlan | ResolveFirst | None = None  # what the same call may go straight to


class Constrained(NamedTuple):
    """An event: a tensor has been put into a given layout."""

    tensor: Tensor
    result: Tensor


class SplitInputs(dict[int, tuple[Tensor, Tensor]]):
    """By id: an input that a step has sharded for lack of strategies, and the input before."""


def call_of(rank: Rank, func: Function, args: Args, kwargs: Kwargs) -> OpCall:
    """With arrays and DTensors as tensors of ours, and keywords in a fixed order."""
    args = [constant(a, rank.device) if type(a) is np.ndarray else a for a in args]
    if len(kwargs) > 1:
        first = [name for name in _KEYWORDS.split() if name in kwargs]
        kwargs = {name: kwargs[name] for name in (*first, *kwargs)}
    args, kwargs = map_tensors(partial(dtensor.adopt, rank), (args, kwargs))
    is_inplace = op_info(func).is_inplace or bool(kwargs.get("inplace"))
    tensors = tensors_in((args, kwargs))
    return OpCall(func, args, kwargs, tensors, is_inplace and bool(tensors))


def operate(rank: Rank, call: OpCall, plain: bool = False) -> Outcome:
    """Run an operator, with dispatch off. It is `plain` if no tensor of ours is involved."""
    if not rank.is_dry_run:
        return _operate(rank, call, plain)
    form = call.func, call.args, call.kwargs
    if not call.tensors:
        return Outcome(map_tensors(lambda t: tag(t, None), meta.create(*form)))
    if in_transform():  # Its tensors have no storage, and are the same on all ranks.
        twins = meta.operands(rank, call.tensors, call.is_inplace, placed=False)
        args, kwargs = with_tensors(form[1:], twins)
        return Outcome(meta.compute(call.func, *args, **kwargs))
    return Outcome(meta.taped(rank, form, call.targets, lambda: _operate(rank, call, plain).result))


def _operate(rank: Rank, call: OpCall, plain: bool) -> Outcome:
    given, rule = call.tensors, RULES.get(call.func)
    if rank.is_dry_run:
        call.tensors = meta.operands(rank, given, call.is_inplace, call.strategy is not None)
    if call.is_inplace and is_copy(resolve(rank, call.tensors[0])):
        return Outcome(_write_through(rank, call, given[0]))
    if call.strategy:
        _compare(rank, call, call.strategy)
    if call.strategy and (rule is None or rule.shards_inputs_only):
        return Outcome(_constrained(rank, call, call.strategy))
    in_global_view = not plain and _is_global_call(rank, call)
    if in_global_view and (deferred := _defer(rank, call)) is not None:
        return Outcome(deferred)
    return _run(rank, call, given, in_global_view)


def _write_through(rank: Rank, call: OpCall, given: Tensor) -> object:
    """An in-place call on a view that is a copy: it runs on a clone, which goes to the base."""
    view = resolve(rank, call.tensors[0])
    if op_info(call.func).reshapes:
        raise reshape_refusal(call.func)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not getattr(view, "_is_param", False)):
        value = run(rank, torch.clone, view)
        call.tensors = [value, *call.tensors[1:]]
        call.args, call.kwargs = with_tensors((call.args, call.kwargs), call.tensors)
        result = operate(rank, call).result
        with like_the_write(value):
            store(rank, view, value)
    return map_tensors(lambda t: given if t is value else t, result)


def _is_global_call(rank: Rank, call: OpCall) -> bool:
    in_step = call.tensors and rank.step and rank.step.config.global_view
    return bool(call.strategy or in_step) or any(map(is_global, call.tensors))


def _run(rank: Rank, call: OpCall, given: list[Tensor], in_global_view: bool) -> Outcome:
    rule, args, kwargs = RULES.get(call.func), call.args, call.kwargs
    if call.is_inplace or rule is None or rule.follows_input:
        call.choice = None
    reusable = not (call.is_inplace and _prepare_target(rank, call, given[0]))
    sums = _resolve_inputs(rank, call) if in_global_view else None
    used = call.tensors = [resolve(rank, tensor) for tensor in call.tensors]
    plan, unchanged = plan_for(rank, call, in_global_view), all(map(is_, given, used))
    if not unchanged:
        args, kwargs = with_tensors((args, kwargs), used)
    result = execute(rank, plan, args, kwargs, call.name, call.op_key)
    if not plan.is_proven:
        _prove(rank, plan, result)
    if unchanged:
        return Outcome(result, plan if reusable else None)
    mine = {id(new): old for old, new in zip(given, used)}
    return Outcome(map_tensors(lambda t: mine.get(id(t), t), result), sums)


def _resolve_inputs(rank: Rank, call: OpCall) -> ResolveFirst | None:
    """Take pending inputs straight to the operator's layouts, and place parameters there."""
    tensors, step = call.tensors, rank.step
    if not any(pending_of(t) or is_unplaced(t) for t in tensors):
        return None
    _place_as_planned(rank, call)
    plan = plan_for(rank, call)
    if plan.falls_back:  # Once a partial sum is replicated, its gather would go unnoticed.
        announce_fallback(rank, plan)
    places = call.strategy or (step and not call.is_inplace and len(set(map(id, tensors))) > 1)
    wanted = [want if places or is_global(t) else None for t, want in zip(tensors, plan.stored)]
    call.tensors = [resolve(rank, *pair) for pair in zip(tensors, wanted)]
    is_special = plan.falls_back or call.is_inplace
    return None if is_special else _sums(plan, tensors)


def _sums(plan: OpPlan, tensors: list[Tensor]) -> ResolveFirst | None:
    each = zip(plan.positions or (), plan.stored, map(pending_of, tensors))
    sums = tuple((i, layout) for i, layout, pending in each if isinstance(pending, PartialSum))
    return ResolveFirst(sums) if sums else None


def _place_as_planned(rank: Rank, call: OpCall) -> None:
    stored, rule = rank.step.parts[PlanCursor].stored if rank.step else {}, RULES.get(call.func)
    if not stored or call.strategy or (rule and rule.defers):
        return
    for tensor in call.tensors:
        while isinstance(pending := pending_of(tensor), DeferredOp):
            tensor = pending.source
        layout = stored.get(getattr(tensor, "name", "")) if is_unplaced(tensor) else None
        if layout and (layout.shape, layout.world) == (global_shape(tensor), rank.world):
            resolve(rank, tensor, layout)


def _prove(rank: Rank, plan: OpPlan, result: object) -> None:
    for out, layout in zip(tensors_in(result), () if plan.finals else plan.outputs):
        if layout_of(out) is layout and tuple(out.shape) != layout.local_shape(rank.index):
            raise ParallelError(
                f"The rule of the operator at {user_line()} promises {layout} and its shard has "
                f"shape {tuple(out.shape)}. This is a fault in mstorch; please report it."
            )
    # An operator may make a view that its rule does not declare, as `einsum` does.
    plan.only_tags = plan.may_only_tag and not any(map(is_copy, tensors_in(result)))
    plan.is_proven = True


def _prepare_target(rank: Rank, call: OpCall, given: Tensor) -> bool:
    """Returns whether a call with such layouts may have a target that must first be sharded."""
    target, *others = call.tensors = [resolve(rank, call.tensors[0]), *call.tensors[1:]]
    layouts = [] if layout_of(target) else [t for t in map(layout_of, others) if t and t.axes]
    alike = [layout for layout in layouts if layout.shape == global_shape(target)]
    # Optimizer state that was made before its parameter was sharded.
    if alike and role_of(target) is Role.LIKE_PARAMETER:
        shard_in_place(rank, target, alike[0])
    return shard_blank(rank, call, given) or bool(alike)


def _compare(rank: Rank, call: OpCall, strategy: Strategy) -> None:
    call.choice, call.name = None, call.name or strategy.name
    if rank.step:  # A net that turns out to set strategies as it runs gets its inputs as they came.
        rank.step.has_strategy, split = True, rank.step.parts[SplitInputs]
        call.tensors = [split.get(id(t), (t, t))[1] for t in call.tensors]
    else:
        require_world(rank)
    if not strategy.compared or consistency.is_first_call(rank):
        counts = getattr(strategy.counts, "__name__", strategy.counts)
        parts = [counts, *filter(None, [strategy.out_counts]), *sorted(strategy.attributes)]
        how, shapes = ", ".join(map(str, parts)), [global_shape(t) for t in call.tensors]
        consistency.same_step(rank, f"runs {strategy.name} with {how} on {shapes}")
        strategy.compared |= not rank.config.is_trial


def _defer(rank: Rank, call: OpCall) -> Tensor | None:
    """Put off a cast or transpose of a parameter until its consumer has placed the parameter."""
    rule = RULES.get(call.func)
    if call.strategy or not (rank.step and rule and rule.defers and len(call.tensors) == 1):
        return None
    source, arguments = call.tensors[0], (call.args, call.kwargs)
    if not can_defer(source) or not (signature := bind(call.func, *arguments, None)):
        return None
    probe = source.new_empty((1,) * source.ndim)
    args, kwargs = with_tensors(arguments, [probe])
    like = (partial(meta.compute, call.func) if rank.is_dry_run else call.func)(*args, **kwargs)
    if like is probe:
        return source
    call.args, call.kwargs = with_tensors(arguments, [source])

    def run() -> Tensor:
        return tensors_in(_run(rank, call, [source], _is_global_call(rank, call)).result)[0]

    return DeferredOp(source, signature, run).handle(rank, tensors_in(like)[0])


@routed
def redistribute(rank: Rank, tensor: Tensor, layout: Layout) -> ShardedTensor:
    """The same value in another layout. An unplaced parameter takes that layout."""
    tensor = resolve(rank, tensor, layout)
    result = in_layout(rank, tensor, layout)
    rank.notify(Constrained(tensor, result))
    return result


def _constrained(rank: Rank, call: OpCall, strategy: Strategy) -> object:
    """The strategy of an operator that has no device matrix only places its inputs and outputs."""
    shapes = [global_shape(t) for t in call.tensors]
    layouts = entry_layouts(strategy, shapes, rank.world, call.args)
    tensors: list[Tensor] = [redistribute(rank, *pair) for pair in zip(call.tensors, layouts)]
    args, kwargs = with_tensors((call.args, call.kwargs), tensors)
    plain = replace(call, args=args, kwargs=kwargs, tensors=tensors, strategy=None)
    result = operate(rank, plain).result
    if strategy.out_counts is None:
        return result
    outputs = tensors_in(result)
    finals = exit_layouts(strategy, [held_layout(rank, t) for t in outputs], shapes)
    return with_tensors(result, [redistribute(rank, *pair) for pair in zip(outputs, finals)])
