"""The parameters `accu_grads.NAME`, in which MindSpore's compiler sums micro-batches' gradients.

A training step of a library makes them with `weights.clone("accu_grads", "zeros")`. It reads its
gradients from them in place of the gradient function's result, and sets them to zero again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._runtime.base import no_dispatch
from .._runtime.dispatch import laid_out_like
from .._runtime.state import Rank, StepContext, current
from .._runtime.step import reachable
from .._runtime.tensor import Role, is_unplaced
from ..common.parameter import Parameter
from ..common.sparse_tensor import RowTensor

_PREFIX = "accu_grads."
Sums = dict[str, Parameter]  # by their weights' names


class _KnownSums(WeakKeyDictionary[object, Sums]):
    """Those that the owner of a root call can reach."""


class _MicroBatches:
    """A step has one from when it takes micro-batches until their gradients are added."""


def note_micro_batches() -> None:
    """The running forward takes its batch in parts."""
    if step := current().step:
        step.parts[_MicroBatches] = _MicroBatches()


def as_accumulators(tensors: Iterable[object]) -> Sums:
    """Those that have such a name. From now on they follow their weights' layouts."""
    sums = [t for t in tensors if isinstance(t, Parameter) and (t.name or "").startswith(_PREFIX)]
    for total in sums:
        total._state.role = Role.OPTIMIZER_STATE
    return {total.name.removeprefix(_PREFIX): total for total in sums}


def forget_micro_batches(step: StepContext) -> None:
    """Before a gradient function: those of an earlier forward are not its own."""
    step.parts.pop(_MicroBatches, None)


def accumulate(rank: Rank, weights: Sequence[Any], grads: Sequence[Any]) -> None:
    """After a gradient function: add its results, if its forward has taken micro-batches."""
    step, config = rank.step, rank.config
    is_reference = config.is_trial and config.mode == "stand_alone"  # verify's one device
    if not (step and step.parts.pop(_MicroBatches, None) and (config.global_view or is_reference)):
        return
    known = rank.caches[_KnownSums]
    if step.owner in known:
        sums = known[step.owner]
    else:
        sums = as_accumulators(reachable(step.owner).tensors.values())
        with suppress(TypeError):  # Not every owner has weak references.
            known[step.owner] = sums
    for weight, grad in zip(weights, grads) if sums else ():
        if (total := sums.get(weight.name)) is None:
            continue
        with no_dispatch():
            if is_unplaced(total):
                laid_out_like(rank, total, weight)
        with torch.no_grad():
            total.add_(grad.to_dense() if isinstance(grad, RowTensor) else grad)
