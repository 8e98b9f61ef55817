"""Where the user's code meets a gradient: `.grad`, hooks and `bprop` all see global values."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..._sharding.layout import Layout
from ..base import Function, ParallelError, ShapeError, no_dispatch, user_line
from ..data_parallel import Unsynced, read
from ..dispatch import resolve, resolved
from ..redistribute import redistribution
from ..state import Rank, acting_as, current
from ..tensor import (
    ShardedTensor,
    alias,
    dtensor,
    geometry,
    global_shape,
    held_layout,
    is_sharded,
    is_unplaced,
    layout_of,
    meta,
    pending_of,
    raw_grad,
    tag,
)


def shard_like(rank: Rank, value: Tensor, layout: Layout, what: str) -> Tensor:
    """This rank's part of a global value, in the given layout."""
    value = resolved(rank, dtensor.adopt(rank, value))
    if global_shape(value) != layout.shape:
        raise ShapeError(
            f"{what} at {user_line()} has shape {global_shape(value)}, not {layout.shape}."
        )
    held = held_layout(rank, value)
    return value if held is layout else read(redistribution(rank, held, layout), value)


def tagged_like(grad: Tensor, tensor: Tensor) -> ShardedTensor:
    return _gradient_of(tensor, alias(grad))


def _gradient_of(tensor: Tensor, grad: Tensor) -> ShardedTensor:
    if not isinstance(tensor, ShardedTensor):
        return tag(grad, None)
    result = tag(grad, tensor._layout)
    result._lineage = tensor._lineage + 1
    if tensor._geometry and is_sharded(tensor):
        result._geometry = geometry.preserved(tensor)
    return result


def leaf_for(rank: Rank, tensor: Tensor) -> Tensor:
    """What autograd is asked about. A parameter that nothing has read is not initialised for it."""
    tensor = meta.twin(rank, tensor) if rank.is_dry_run and isinstance(tensor, Tensor) else tensor
    if pending := pending_of(tensor):
        pending.require_gradient()
    return tensor if is_unplaced(tensor) else resolve(rank, tensor)


def get_grad(tensor: ShardedTensor) -> Tensor | None:
    """`.grad`, tagged, so that a norm of it is the norm of the global gradient."""
    with no_dispatch():
        leaf = leaf_for(current(), tensor)
        current().caches[Unsynced].resolve(leaf)
        grad = raw_grad.__get__(leaf)
        return None if grad is None else _gradient_of(leaf, grad)


def set_grad(tensor: Tensor, value: Tensor | None) -> None:
    rank = current()
    with no_dispatch():
        tensor = leaf_for(rank, tensor)
        rank.caches[Unsynced].discard(tensor)
        if value is not None:
            shard = shard_like(rank, value, held_layout(rank, tensor), "The value for .grad")
            if shard is not value:
                value = torch.clone(shard)
            elif layout_of(value) is not layout_of(tensor) or type(value) is Tensor:
                value = alias(value)
        raw_grad.__set__(tensor, value)


def add_hook(tensor: Tensor, hook: Function) -> RemovableHandle:
    """Register a hook that takes and returns global gradients."""
    rank = current()
    if rank.router and rank.router.takes(add_hook, [tensor], None):
        return rank.router.hook(tensor, partial(add_hook, hook=hook))
    with no_dispatch():
        tensor = leaf_for(rank, tensor)
        # A parameter may be sharded later; any other tensor may be gone by then.
        parameter = weakref.ref(tensor) if getattr(tensor, "_is_param", False) else None
        fixed, shape = layout_of(tensor), global_shape(tensor)

    def on_shard(grad: Tensor | None) -> Tensor | None:
        layout = layout_of(parameter()) if parameter else fixed
        with no_dispatch():
            grad = None if grad is None else tag(alias(grad), layout)
        with acting_as(rank):
            result = hook(grad)
        if result is None:
            return None
        with no_dispatch():
            target = layout or Layout.replicated(shape, rank.world)
            return alias(shard_like(rank, result, target, "The result of a hook"))

    with no_dispatch():
        return Tensor.register_hook(tensor, on_shard)


class _Bprop(torch.autograd.Function):
    """Attaches a user's gradient function to results that were computed without a graph."""

    @staticmethod
    def forward(ctx: Any, backward: Function, results: list[Tensor], *inputs: Tensor) -> object:
        outputs = tuple(torch.detach(t) for t in results)
        ctx.user_backward = backward
        ctx.save_for_backward(*inputs, *outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.user_backward(ctx.saved_tensors, grads)


def with_gradient(
    inputs: list[Tensor], results: list[Tensor], bprop: Callable[..., Sequence[Tensor | None]]
) -> list[ShardedTensor]:
    """`results` again, whose gradients are `bprop(inputs, results, their gradients)`."""
    rank, count = current(), len(inputs)
    if rank.router and rank.router.takes(bprop, (inputs, results), None):
        raise ParallelError(
            f"The bprop of the cell at {user_line()} would span several pipeline stages. Give it "
            "to cells that are each on one stage."
        )
    with no_dispatch():
        inputs, results = ([resolved(rank, t) for t in side] for side in (inputs, results))
        tags = [layout_of(t) for t in (*inputs, *results)]
        wanted = [held_layout(rank, t) if t.requires_grad else None for t in inputs]

    def shard_of(grad: Tensor | None, to: Layout | None) -> Tensor | None:
        if grad is None or to is None:
            return None
        return alias(shard_like(rank, grad, to, "A result of bprop"))

    def backward(saved: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
        with no_dispatch():
            values = list(map(tag, map(alias, (*saved, *grads)), tags + tags[count:]))
        answers = bprop(values[:count], values[count : len(tags)], values[len(tags) :])
        with no_dispatch():
            return [shard_of(*pair) for pair in zip(answers, wanted)]

    with no_dispatch():
        return list(map(tag, _Bprop.apply(backward, results, *inputs), tags[count:]))
