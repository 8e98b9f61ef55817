"""The one executor. First calls, cached calls, `verify` and dry runs all run their plan here."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import (
    Args,
    Function,
    Kwargs,
    StrategyError,
    clock,
    listing,
    refuse_custom_functions,
    tensors_in,
    user_line,
    with_tensors,
)
from ..base.torch_private import forward_grad_enabled, next_node_number, shares_storage
from ..redistribute import redistribution
from ..state import Rank
from ..tensor import Role, ShardedTensor, alias, is_unplaced, lineage, tag
from .inplace import after_write, before_write, mark_copy
from .op_info import op_info
from .op_plan import OpPlan, bind, name_of
from .pending import partial_result
from .plan_cursor import OpKey

Tensors = list[Tensor]


class OpEvent(NamedTuple):
    """An operator has run. With no plan, it was a kernel on lists of shards."""

    func: Function
    plan: OpPlan | None
    name: str | None
    op_key: OpKey | None
    inputs: Tensors
    local_args: Args
    local_result: object
    result: object
    began: float  # by `clock`
    first_node: int  # autograd's number for the first node that it may have made


class Fallback(NamedTuple):
    """An event: this operator is about to gather its inputs and run replicated."""

    func: Function


def execute(
    rank: Rank, plan: OpPlan, args: Args, kwargs: Kwargs | None, name: str | None, key: OpKey | None
) -> Any:
    """Read the inputs, compute on shards, and tag the results. Dispatch must be off."""
    began, shards, options = rank.observers and (clock(), next_node_number()), args, kwargs
    if plan.meets_sharded and not forward_grad_enabled():
        refuse_custom_functions(args)
    descent = 0
    if plan.factor:
        for arg in args if plan.positions else tensors_in((args, kwargs)):
            descent += getattr(arg, "_lineage", 0)
        descent = rank.lineage = descent * plan.factor % lineage.MODULUS
    if plan.prepares:
        if plan.is_inplace and torch.is_grad_enabled() and _writes_parameter(args, kwargs):
            with torch.no_grad():  # As in MindSpore, that needs no `no_grad` and records nothing.
                return execute(rank, plan, args, kwargs, name, key)
        shards, options = _local_arguments(rank, plan, args, kwargs or {})
    try:
        out: Any = plan.kernel(*shards, **options) if options else plan.kernel(*shards)
    except (RuntimeError, IndexError, ValueError):
        bind(plan.func, args, kwargs or {}, None)  # If the shapes are at fault, say so.
        raise
    result, is_new = out, plan.only_tags and type(out) is Tensor
    for shard in shards:
        if shard is out:  # `contiguous`, `to` and others may return their input.
            is_new = False
    if not is_new:
        inputs = tensors_in((args, kwargs))
        result = _results(rank, plan, inputs, tensors_in((shards, options)), out)
    elif plan.term:
        out._lineage = descent
        result = partial_result(rank, out, plan.term)
    else:
        out.__class__ = ShardedTensor.result_class
        out._layout, out._lineage = plan.layout, descent
    if began:
        inputs, local = tensors_in((args, kwargs)), [*shards, *(options or {}).values()]
        rank.notify(OpEvent(plan.func, plan, name, key, inputs, local, out, result, *began))
    return result


def _writes_parameter(args: Args, kwargs: Kwargs | None) -> bool:
    return getattr(tensors_in((args, kwargs))[0], "_is_param", False)


def announce_fallback(rank: Rank, plan: OpPlan) -> None:
    if rank.config.strict:
        raise StrategyError(
            f"{name_of(plan.func)} at {user_line()} has no rule for inputs sharded as "
            f"{listing(plan.held)}, and strict=True refuses to run it replicated. "
            "Use other operators, or gather its inputs first with a strategy."
        )
    rank.notify(Fallback(plan.func))


def _local_arguments(rank: Rank, plan: OpPlan, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if plan.is_inplace:
        before_write(rank, tensors_in((args, kwargs))[:1])
    if plan.falls_back:
        announce_fallback(rank, plan)
    if plan.check:
        plan.check(*args, **kwargs)
    if positions := plan.positions:
        shards = list(args)
        for i, read in plan.reads:
            shards[positions[i]] = read(shards[positions[i]])
        return shards, kwargs
    shards = tensors_in((args, kwargs))
    for i, read in plan.reads:
        shards[i] = read(shards[i])
    return with_tensors((args, kwargs), shards)


def _results(rank: Rank, plan: OpPlan, inputs: Tensors, shards: Tensors, out: object) -> object:
    if plan.is_inplace:
        _complete_write(rank, plan, inputs[0], shards[0])
    results = []
    for i, tensor in enumerate(tensors_in(out)):
        same = next((j for j, shard in enumerate(shards) if shard is tensor), None)
        if same is not None and _returns_input(plan, same, tensor is inputs[same]):
            results.append(inputs[same])
            continue
        results.append(_result(rank, plan, i, tensor if same is None else alias(tensor)))
        lineage.give(results[-1], rank.lineage + i if plan.factor else 0)
        for base in _copied_bases(plan, tensor, inputs, shards):
            mark_copy(rank, results[-1], base)
    if op_info(plan.func).makes_like and not plan.held and inputs and is_unplaced(inputs[0]):
        tag(results[0], None)._state.role = Role.LIKE_PARAMETER
    return with_tensors(out, results)


def _complete_write(rank: Rank, plan: OpPlan, target: Tensor, written: Tensor) -> None:
    if plan.writes_back:
        target.copy_(redistribution(rank, plan.stored[0], plan.held[0])(written))
    elif isinstance(target, ShardedTensor) and target._layout and op_info(plan.func).reshapes:
        target._layout = Layout.replicated(tuple(target.shape), rank.world)
    after_write(rank, [target])


def _returns_input(plan: OpPlan, index: int, is_given: bool) -> bool:
    """An operator that returns its input returns the user's own object."""
    only_stood_in = index in plan.stand_ins and sum(i == index for i, _ in plan.reads) == 1
    return plan.is_inplace or (not plan.finals and (is_given or only_stood_in))


def _result(rank: Rank, plan: OpPlan, index: int, out: Tensor) -> Tensor:
    if index < len(plan.finals):
        return tag(plan.finals[index](out), plan.finals[index].target)
    if index < len(plan.outputs):
        layout = plan.outputs[index]
        return partial_result(rank, out, layout) if layout.partial else tag(out, layout)
    # A result that the signature leaves out has a size that depends on the data.
    return tag(out, Layout.replicated(tuple(out.shape), rank.world) if plan.held else None)


def _copied_bases(plan: OpPlan, out: Tensor, inputs: Tensors, shards: Tensors) -> Iterator[Tensor]:
    """The inputs whose memory a result would share on one device, but does not here."""
    for i, (tensor, shard, read) in enumerate(zip(inputs, shards, plan.inputs)):
        if read.forward or plan.finals or getattr(tensor, "_copy_of", None):
            is_view = i == 0 and plan.context and plan.rule and plan.rule.view
            if is_view or (not (out.is_sparse or shard.is_sparse) and shares_storage(out, shard)):
                yield tensor
