"""What an update of a weight needs: its gradient and state as shards, and global sums.

Dispatch must be off.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from operator import attrgetter
from typing import Any

import torch

from .._runtime.base import ShapeError, accumulator, user_line
from .._runtime.dispatch import laid_out_like, resolved
from .._runtime.redistribute import Peers
from .._runtime.state import Rank, current
from .._runtime.step import shard_like
from .._runtime.tensor import global_shape, held_layout, layout_of, meta, raw_shape, replace_data
from .._sharding.layout import Axes, unordered
from ..common.sparse_tensor import RowTensor
from ..common.tensor import Tensor

_FORM = attrgetter("_layout", "_pending", "dtype", "is_cpu", "is_sparse")
_LAYOUT, _PENDING = attrgetter("_layout"), attrgetter("_pending")


def _matches(tensor: Any, weight: Any) -> bool:
    """Whether a tensor has the weight's layout, type and device, as it does after one step."""
    if not isinstance(tensor, Tensor) or tensor._pending or tensor._layout is not layout_of(weight):
        return False
    alike = tensor._layout or global_shape(tensor) == global_shape(weight)
    return bool(alike) and tensor.dtype == weight.dtype and tensor.device == weight.device


def all_match(tensors: Sequence[object], weights: Sequence[torch.Tensor]) -> bool:
    """Whether each is ready for its weight's update, found with no Python call for each."""
    try:
        forms = list(map(_FORM, tensors))
        if forms != list(map(_FORM, weights)) or any(map(_PENDING, weights)):
            return False
    except AttributeError:  # a plain tensor, rows, or None
        return False
    is_laid_out = all(map(_LAYOUT, weights))
    return is_laid_out or list(map(raw_shape, tensors)) == list(map(raw_shape, weights))


def gradient_for(rank: Rank, grad: Any, weight: Any) -> Any:
    """The part of a gradient that belongs to this rank's shard: a tensor, `Rows` or None."""
    if _matches(grad, weight) and not grad.is_sparse and not rank.is_dry_run:
        return grad
    grad, name = RowTensor._from(grad), getattr(weight, "name", None) or "a weight"
    if isinstance(grad, RowTensor):
        if grad.dense_shape != global_shape(weight):
            raise ShapeError(
                f"The gradient of {name} at {user_line()} has shape {grad.dense_shape}, "
                f"not {global_shape(weight)}."
            )
        return grad._in(layout_of(weight))
    if grad is None:
        return None
    shard = shard_like(rank, grad, held_layout(rank, weight), f"The gradient of {name}")
    return shard.to(weight.device, weight.dtype)


def state_for(rank: Rank, state: Any, weight: Any, keeps_width: bool = False) -> Any:
    """Convert optimizer state, in place, to the weight's layout and device, and to its type.

    If it `keeps_width`, state of a wider type stays so.
    """
    if _matches(state, weight) and not rank.is_dry_run:
        return state
    state = laid_out_like(rank, meta.twin(rank, state), weight)
    state = resolved(rank, state)
    dtype = torch.promote_types(state.dtype, weight.dtype) if keeps_width else weight.dtype
    if (state.dtype, state.device) != (dtype, weight.device):
        replace_data(state, state.to(weight.device, dtype), layout_of(state))
    return state


def sharding_axes(weight: Any, dims: Iterable[int] | None = None) -> Axes:
    """The mesh axes along which these dimensions of a weight, by default all, are sharded."""
    layout = layout_of(weight)
    if layout is None:
        return ()
    return unordered(
        layout.axes if dims is None else (a for d in dims for a in layout.cuts[d].axes)
    )


def total(term: torch.Tensor, axes: Axes) -> torch.Tensor:
    """The sum of the terms of the ranks along `axes`."""
    if not axes:
        return term
    rank = current()
    why = "sums over the shards of a weight for its update"
    return Peers(rank, rank.mesh.group(axes), why).all_reduce(term.contiguous())


def norms(tensors: Sequence[torch.Tensor], weights: Sequence[Any]) -> list[torch.Tensor]:
    """The global norm of each tensor, given as a shard in its weight's layout.

    All that are sharded along the same axes share one collective.
    """
    found = [torch.linalg.vector_norm(t, dtype=accumulator(t.dtype)) for t in tensors]
    together = defaultdict(list)
    for i, weight in enumerate(weights):
        if axes := sharding_axes(weight):
            together[axes].append(i)
    for axes, chosen in together.items():
        squares = total(torch.stack([found[i] for i in chosen]).square(), axes)
        for i, norm in zip(chosen, squares.sqrt()):
            found[i] = norm
    return found


def centralized(grad: torch.Tensor, weight: Any) -> torch.Tensor:
    """Rows of a gradient, each less its mean, where the second dimension is a multiple of 16.

    That condition is MindSpore's.
    """
    shape = global_shape(weight)
    if len(shape) < 2 or shape[1] % 16:
        return grad
    dims = range(1, len(shape))
    sums = grad.sum(tuple(dims), keepdim=True, dtype=accumulator(grad.dtype))
    return grad - (total(sums, sharding_axes(weight, dims)) / prod(shape[1:])).to(grad.dtype)
