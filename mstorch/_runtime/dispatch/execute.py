"""The one executor. First calls, cached calls, `verify` and dry runs all run their plan here."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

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
from ..base.torch_private import forward_grad_enabled, next_node_number, shares_storage, version_of
from ..state import Rank
from ..tensor import ShardedTensor, is_copy
from ..tensor.lineage import MODULUS
from .inplace import after_write, before_write
from .op_info import written
from .op_plan import OpPlan, bind, name_of
from .pending import partial_result
from .plan_cursor import OpKey
from .results import KernelRun, results

Tensors = list[Tensor]

_OURS = ShardedTensor.classes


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
    operands: Args = args if plan.positions else tensors_in((args, kwargs))
    for arg in operands:
        if type(arg) in _OURS:
            descent += arg._lineage
    descent = descent * plan.factor % MODULUS
    if plan.prepares:
        rank.lineage = descent
        if plan.is_inplace and torch.is_grad_enabled() and _writes_parameter(args, kwargs):
            with torch.no_grad():  # As in MindSpore, that needs no `no_grad` and records nothing.
                return execute(rank, plan, args, kwargs, name, key)
        shards, options = _local_arguments(rank, plan, args, kwargs or {})
        versions = [*map(version_of, tensors_in((shards, options)))] if plan.watches else ()
    try:
        out: Any = plan.kernel(*shards, **options) if options else plan.kernel(*shards)
    except (RuntimeError, IndexError, ValueError):
        bind(plan.func, args, kwargs or {}, None)  # If the shapes are at fault, say so.
        raise
    result, is_new = out, plan.only_tags and type(out) is Tensor
    for shard in shards:
        if shard is out:  # `contiguous`, `to` and others may return their input.
            is_new = False
    if not is_new and plan.may_return_input and out is args[0]:
        if plan.is_inplace:
            after_write(rank, [out])
    elif not is_new or (plan.may_copy and not shares_storage(out, shards[0])):
        local, before = tensors_in((shards, options)), versions if plan.watches else ()
        result = results(rank, plan, args, kwargs or {}, KernelRun(out, local, before, descent))
    elif plan.term:
        out._lineage = descent
        result = partial_result(rank, out, plan.term)
    else:
        out.__class__ = ShardedTensor.result_class
        out._layout, out._lineage = plan.layout, descent
        if plan.geometry:
            out._geometry = plan.geometry
    if began:
        inputs, local = tensors_in((args, kwargs)), [*shards, *(options or {}).values()]
        rank.notify(OpEvent(plan.func, plan, name, key, inputs, local, out, result, *began))
    return result


KERNEL_CALL = execute.__code__  # A recording finds a kernel's arguments in its `shards`.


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
        before_write(rank, args[:1] if plan.may_return_input else tensors_in((args, kwargs))[:1])
    elif plan.watches and (targets := written(plan.func, args, kwargs)):
        before_write(rank, [target for target in targets if not is_copy(target)])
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
