"""How an operator gets a weight that is stored finer than it is used, in the global view."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..base import no_dispatch, torch_private
from ..comm import MIRROR
from ..redistribute import Redistribution
from ..state import Rank, StepContext
from ..tensor import ShardedTensor, layout_of
from .dropping import drop_after_use
from .mirror import count_reader, leaf_behind, read_weight
from .prefetch import Prefetcher, UnshardRequest
from .working import original_of

_WORTH_DROPPING = 2**16  # bytes of a tensor whose gather cannot start ahead


def unsharded(plan: Redistribution, x: Tensor, step: StepContext, may_drop: bool) -> Tensor | None:
    """`x` gathered, or None if that needs no special care.

    Without `may_drop`, the ranks' kernels may differ in whether they save it, so those that do
    must keep it: a gather in backward needs them all.
    """
    drops = step.drops_weights or step.backward
    if (weight := _weight_behind(x, step)) is None:
        return _derived(plan, x, may_drop) if drops else None
    request, tracked = UnshardRequest(weight, x, plan), x.requires_grad and torch.is_grad_enabled()
    plan.prepare(weight.requires_grad, MIRROR)
    gathered = step.parts[Prefetcher].get(request, torch.detach(x), keep=tracked and not drops)
    if drops and may_drop:
        drop_after_use(gathered, weight, partial(_again, request))
    return read_weight(x, count_reader(x, weight, plan), gathered) if tracked else gathered


def _weight_behind(x: Tensor, step: StepContext) -> Tensor | None:
    """The parameter whose present value `x` has. An older cast may have missed a write to it."""
    if (weight := original_of(x)) is not None:
        return weight
    weight, node = leaf_behind(x, casts=1), x.grad_fn
    if not (isinstance(weight, ShardedTensor) and weight._is_param):
        return None
    return None if node and torch_private.node_number(node) < step.first_node else weight


def _again(request: UnshardRequest) -> Tensor:
    rank = request.plan.rank
    if rank.step and rank.step.backward:
        return rank.step.parts[Prefetcher].get(request, None, keep=False)
    return request.plan.there(request.shard())


def _derived(plan: Redistribution, x: Tensor, may_drop: bool) -> Tensor | None:
    """Something computed from weights' shards alone, such as a frozen weight's transpose."""
    if torch.Size(plan.target.shape).numel() * x.itemsize < _WORTH_DROPPING or x.is_sparse:
        return None
    gathered, shard = plan(x), torch.detach(x)
    if may_drop:
        drop_after_use(gathered, shard, partial(plan.maps()[0], shard))
    return gathered


def forget_gathered(rank: Rank, written: Sequence[Tensor] = ()) -> None:
    """Drop the gathered weights, unless only other tensors are about to be written."""
    step = rank.step
    if step and (not written or any(map(layout_of, written))):
        step.first_node = torch_private.next_node_number()
    if step is None or Prefetcher not in step.parts:
        return
    storages = (id(t.untyped_storage()) for t in written if not t.is_sparse)
    if not written or not step.parts[Prefetcher].storages.isdisjoint(storages):
        with no_dispatch():
            step.parts[Prefetcher].land_all()
        del step.parts[Prefetcher]
