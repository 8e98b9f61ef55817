"""The results of a call that needs more than a tag: writes, views, and several outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import Args, Kwargs, tensors_in, with_tensors
from ..base.torch_private import version_of
from ..redistribute import redistribution
from ..state import Rank
from ..tensor import (
    Geometry,
    Role,
    ShardedTensor,
    alias,
    geometry,
    is_copy,
    is_unplaced,
    lineage,
    tag,
)
from .aliasing import is_alias
from .inplace import after_write, like_the_write, link, run
from .op_info import op_info, written
from .op_plan import OpPlan
from .pending import partial_result

Tensors = list[Tensor]
View = tuple[Tensor, Geometry]  # a result's base on one device, and its place there


class KernelRun(NamedTuple):
    """What a kernel has returned, and from which shards."""

    out: object
    shards: Tensors
    versions: Sequence[int]  # the shards' before the call, if the plan watches for writes
    lineage: int


def results(rank: Rank, plan: OpPlan, args: Args, kwargs: Kwargs, ran: KernelRun) -> object:
    (out, shards, versions, descent), inputs, made = ran, tensors_in((args, kwargs)), []
    changed = _complete_writes(rank, plan, args, kwargs, shards, versions)
    for i, tensor in enumerate(tensors_in(out)):
        same = next((j for j, shard in enumerate(shards) if shard is tensor), None)
        if same is not None and (same in changed or _is_unread(plan, same, tensor is inputs[same])):
            made.append(inputs[same])
            continue
        made.append(_result(rank, plan, i, tensor if same is None else alias(tensor)))
        lineage.give(made[i], descent + i if plan.factor else 0)
        if plan.aliasing.is_view:
            view = _declared_view(plan, i, tensor, inputs[0], shards[0])
        else:
            view = _found_view(plan, tensor, inputs, shards)
        if view and view[1].is_copy:
            link(rank, made[i], *view, (plan.func, args, kwargs, i))
        elif view:
            vars(made[i])["_geometry"] = view[1]
    _mark_like_parameter(plan, inputs, made)
    return with_tensors(out, made)


def _mark_like_parameter(plan: OpPlan, inputs: Tensors, made: Tensors) -> None:
    if op_info(plan.func).makes_like and not plan.held and inputs and is_unplaced(inputs[0]):
        tag(made[0], None)._state.role = Role.LIKE_PARAMETER


def _complete_writes(
    rank: Rank, plan: OpPlan, args: Args, kwargs: Kwargs, shards: Tensors, versions: Sequence[int]
) -> list[int]:
    """Carry what the kernel wrote to the inputs themselves. Returns which ones have changed."""
    if not (plan.is_inplace or versions):
        return []
    inputs, declared = tensors_in((args, kwargs)), written(plan.func, args, kwargs)
    if plan.is_inplace:
        _complete_first(rank, plan, inputs[0], shards[0])
    changed = [0] * plan.is_inplace
    for i, (before, now) in enumerate(zip(versions, map(version_of, shards))):
        if i in changed or not (before != now or any(inputs[i] is t for t in declared)):
            continue
        changed.append(i)
        if shards[i] is inputs[i] and not is_copy(inputs[i]):
            after_write(rank, [inputs[i]])
        else:
            run(rank, Tensor.copy_, inputs[i], tag(torch.clone(shards[i]), plan.stored[i]))
    return changed


def _complete_first(rank: Rank, plan: OpPlan, target: Tensor, shard: Tensor) -> None:
    if plan.writes_back:
        with like_the_write(shard):
            target.copy_(redistribution(rank, plan.stored[0], plan.held[0])(shard))
    elif isinstance(target, ShardedTensor) and target._layout and op_info(plan.func).reshapes:
        target._layout = Layout.replicated(tuple(target.shape), rank.world)
    after_write(rank, [target])


def _is_unread(plan: OpPlan, index: int, is_given: bool) -> bool:
    """An operator that returns its input returns the user's own object."""
    only_stood_in = index in plan.stand_ins and sum(i == index for i, _ in plan.reads) == 1
    return not plan.finals and (is_given or only_stood_in)


def _result(rank: Rank, plan: OpPlan, index: int, out: Tensor) -> Tensor:
    if index >= len(plan.outputs):  # The signature leaves it out: its size depends on the data.
        return tag(out, Layout.replicated(tuple(out.shape), rank.world) if plan.held else None)
    if plan.finals:
        result = tag(plan.finals[index](out), plan.finals[index].target)
    elif plan.outputs[index].partial:
        return partial_result(rank, out, plan.outputs[index])
    else:
        result = tag(out, plan.outputs[index])
    if where := plan.geometry_of(index):
        result._geometry = where
    return result


def _is_indirect(plan: OpPlan, index: int, base: Tensor) -> bool:
    """A read that acts only in backward shares memory, but hides the base from autograd."""
    read = plan.inputs[index]
    return bool(read.forward or read.backward or plan.finals) or is_copy(base)


def _declared_view(
    plan: OpPlan, index: int, out: Tensor, base: Tensor, shard: Tensor
) -> View | None:
    """None if the plan alone has said all."""
    where = plan.aliasing.geometries[index]
    copies = _is_indirect(plan, 0, base) or not is_alias(out, [shard])
    offset = (getattr(base, "_geometry", None) or Geometry(())).offset
    if where and (copies or offset):
        return base, Geometry(where.strides, where.offset + offset, copies)
    return None


def _found_view(plan: OpPlan, out: Tensor, inputs: Tensors, shards: Tensors) -> View | None:
    """Of an operator that has no rule, or of a cast that had nothing to do."""
    for i, (base, shard, _) in enumerate(zip(inputs, shards, plan.inputs)):
        if _is_indirect(plan, i, base) and is_alias(out, [shard]):
            where = geometry.geometry_of(base)
            if plan.rule and plan.context:  # The shard's strides say nothing.
                plain = Geometry(geometry.contiguous_strides(plan.outputs[0].shape))
                return base, (where if plan.rule.defers else plain)._replace(is_copy=True)
            offset = int(out.storage_offset() - shard.storage_offset())
            return base, Geometry(out.stride(), where.offset + offset, True)
    return None
