"""torch's checkpoints save their inputs, and any hooks on saved tensors give those back bare."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ..base import Args, Function, Map, no_dispatch
from ..base.torch_private import intercept_recomputation, saved_tensors_hooks
from ..state import current
from ..tensor import Geometry, ShardedTensor, alias, pending_of, tag
from .pending import resolved


def _tagging_like(x: Tensor) -> Map:
    """A function that gives a shard the layout of `x`, without keeping `x` from being freed."""
    if not isinstance(x, ShardedTensor):
        return lambda given: given
    facts = {"_geometry": x._geometry and Geometry(*x._geometry[:2]), "_lineage": x._lineage}
    layout = x._layout

    def restore(given: Tensor) -> Tensor:
        if isinstance(given, ShardedTensor):
            return given
        vars(tensor := tag(alias(given), layout)).update(facts)
        return tensor

    return restore


def _restoring(run: Function, restores: Sequence[Map], *args: object) -> object:
    supply = iter(restores)
    with no_dispatch():
        values = [next(supply)(arg) if isinstance(arg, Tensor) else arg for arg in args]
    return run(*values)


def for_reentrant(args: Args) -> Args:
    """The arguments for `CheckpointFunction`. Its gradients must fit the inputs as they are now."""
    rank, (run, keeps_generator, *inputs) = current(), args
    with no_dispatch():
        inputs = [resolved(rank, x) if pending_of(x) and not x._is_param else x for x in inputs]
    restores = [_tagging_like(x) for x in inputs if isinstance(x, Tensor)]
    return partial(_restoring, run, restores), keeps_generator, *inputs


def _itself(original: Tensor, given: Tensor) -> Tensor:
    return original


def _recomputation(run: Function, args: Args) -> Function:
    """For a non-reentrant checkpoint. A parameter or pending tensor may change, and so is kept."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if not (saved_tensors_hooks() and any(isinstance(x, ShardedTensor) for x in tensors)):
        return run
    restores = [
        partial(_itself, x) if pending_of(x) or getattr(x, "_is_param", False) else _tagging_like(x)
        for x in tensors
    ]
    return partial(_restoring, run, restores)


intercept_recomputation(_recomputation)
