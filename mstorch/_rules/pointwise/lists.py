"""The kernels on lists of tensors that torch's optimizers, clipping and GradScaler call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import accumulator, clock, no_dispatch, strided_like, tensors_in
from ..._runtime.base.torch_private import check_and_unscale, list_kernels, next_node_number
from ..._runtime.dispatch import (
    OpEvent,
    Rule,
    Sample,
    after_write,
    before_write,
    declare,
    dispatch,
    example,
    laid_out_like,
    op_info,
    resolve,
    resolved,
    rewrite,
)
from ..._runtime.state import Rank, current
from ..._runtime.step import shard_like
from ..._runtime.tensor import held_layout, is_copy, is_sharded, is_unplaced, layout_of, tag
from ..._runtime.tensor.dtensor import adopt
from ..._sharding.layout import Layout, block_of
from .elementwise import broadcasting

_FOREACH = list_kernels("_foreach_")
_NOT_ELEMENTWISE = {"norm", "max", "powsum", "mm"}


def _are_ready(rank: Rank, tensors: list[Any]) -> bool:
    """Whether a kernel may take these tensors' shards as they are, unseen by autograd."""
    if any(adopt(rank, t) is not t or (rank.is_dry_run and not t.is_meta) for t in tensors):
        return False
    tracked = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    return not tracked and not any(
        t.is_sparse or is_unplaced(t) or is_copy(t) or getattr(t, "_pending", None) for t in tensors
    )


def _at_once(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One call on all the shards, if the tensors that meet are sharded alike."""
    rank = current()
    lists = [a for a in args if isinstance(a, (tuple, list)) and a and isinstance(a[0], Tensor)]
    others = tensors_in(([a for a in args if isinstance(a, Tensor)], kwargs))
    if not lists or any(map(is_sharded, others)):
        return NotImplemented
    if not _are_ready(rank, tensors_in((args, kwargs))):
        return NotImplemented
    if any(len({held_layout(rank, t) for t in row}) > 1 for row in zip(*lists)):
        return NotImplemented
    began = clock() if rank.observers else 0.0, next_node_number()
    if op_info(kernel).is_inplace:
        before_write(rank, lists[0])
        result = kernel(*args, **kwargs)
        after_write(rank, lists[0])
    else:
        layouts = (next(filter(None, map(layout_of, row)), None) for row in zip(*lists))
        result = tuple(map(tag, kernel(*args, **kwargs), layouts))
    if rank.observers:
        outputs = list(lists[0]) if op_info(kernel).is_inplace else result
        rank.notify(
            OpEvent(kernel, None, None, None, tensors_in(args), args, outputs, outputs, *began)
        )
    return result


def _elementwise(kernel: Any) -> Callable[..., Any]:
    def compose(*args: Any, **kwargs: Any) -> Any:
        with no_dispatch():
            result = _at_once(kernel, args, kwargs)
        if result is not NotImplemented:
            return result
        # A vector among the arguments holds one number for each tensor.
        items = [a.tolist() if isinstance(a, Tensor) and a.numel() > 1 else a for a in args]
        count = max(len(a) for a in items if isinstance(a, (tuple, list)))
        if count == 1:
            return NotImplemented
        results = [
            dispatch(kernel, [[a[i]] if isinstance(a, (tuple, list)) else a for a in items], kwargs)
            for i in range(count)
        ]
        return None if results[0] is None else tuple(result[0] for result in results)

    return compose


_kernels = [kernel for name, kernel in _FOREACH.items() if name not in _NOT_ELEMENTWISE]
declare(
    _kernels,
    Rule(
        broadcasting,
        [example(_FOREACH["mul"], [Sample("a b")], [Sample("a b")])],
        ignores_floats=True,
    ),
)
for _kernel in _kernels:
    rewrite(_kernel)(_elementwise(_kernel))


@rewrite(_FOREACH["norm"])
def _norms(tensors: list[Tensor], ord: float = 2, dtype: Any = None) -> tuple[Any, ...]:
    rank = current()
    with no_dispatch():
        alike = len({(t.dtype, t.device) for t in tensors}) == 1 and dtype is None
        if alike and ord > 0 and any(map(is_sharded, tensors)) and _are_ready(rank, tensors):
            return _joint_norms(rank, tensors, ord)
    return tuple(dispatch(torch.linalg.vector_norm, (t, ord), {"dtype": dtype}) for t in tensors)


def _joint_norms(rank: Rank, tensors: list[Tensor], order: float) -> tuple[Any, ...]:
    """All the norms with one all-reduce. Of the ranks that hold a block, the first counts it."""

    def counted(tensor: Tensor) -> Tensor:
        layout = held_layout(rank, tensor)
        copies = tuple(axis for axis in layout.mesh_axes if axis not in layout.axes)
        return tensor if tensor.numel() and not block_of(copies, rank.index) else zero

    dtype, zero = tensors[0].real.dtype, tensors[0].new_zeros(1)
    wide = None if accumulator(dtype) == dtype else accumulator(dtype)
    own = torch.stack(_FOREACH["norm"](list(map(counted, tensors)), order, dtype=wide))
    if order == torch.inf:
        norms = _over_ranks(rank, torch.amax, own)
    else:
        norms = _over_ranks(rank, torch.sum, own**order) ** (1 / order)
    return tuple(tag(norm, Layout.replicated((), rank.world)) for norm in norms.to(dtype))


def _over_ranks(rank: Rank, reduce: Callable[..., Tensor], own: Tensor) -> Tensor:
    """A reduction of the ranks' values, as that of the rows of one sharded tensor."""
    layout = Layout.from_counts((rank.world, *own.shape), (rank.world, *[1] * own.ndim), rank.world)
    return resolve(rank, dispatch(reduce, (tag(own.detach()[None], layout), 0)))


def _in_memory_order(
    kernel: Any, weights: list[Tensor], grads: list[Tensor], states: list[Any], options: Any
) -> None:
    """The fused kernels walk memory in order, so all that they get must be strided alike."""
    lists = [grads, *states]
    alike = [[strided_like(t, w) if t.ndim else t for t, w in zip(ts, weights)] for ts in lists]
    kernel(weights, *alike, **options)
    for given, used in zip(chain(*lists), chain(*alike)):
        if used is not given:
            given.copy_(used)


def _on_shards(kernel: Any) -> Callable[..., None]:
    def compose(
        parameters: list[Any], grads: list[Any], *states: list[Any], **options: Any
    ) -> None:
        rank = current()
        with no_dispatch():
            parameters = [resolved(rank, p) for p in parameters]
            grads = [
                shard_like(rank, g, held_layout(rank, p), "A gradient")
                for g, p in zip(grads, parameters)
            ]
            lists = [
                [
                    laid_out_like(rank, resolved(rank, s), p) if s.ndim else s
                    for s, p in zip(state, parameters)
                ]
                for state in states
            ]
            before_write(rank, parameters)
            if not rank.is_dry_run:
                _in_memory_order(kernel, parameters, grads, lists, options)
            after_write(rank, parameters)

    return compose


for _name, _kernel in list_kernels("_fused_").items():
    if _name in ("sgd_", "adam_", "adamw_", "adagrad_"):
        rewrite(_kernel)(_on_shards(_kernel))


@rewrite(check_and_unscale)
def _unscale(grads: list[Tensor], found: Tensor, inverse: Tensor) -> None:
    rank = current()
    with no_dispatch():
        before_write(rank, grads)
        check_and_unscale(grads, found, inverse)
        if any(map(is_sharded, grads)):
            found.copy_(_over_ranks(rank, torch.amax, found))
        after_write(rank, grads)
