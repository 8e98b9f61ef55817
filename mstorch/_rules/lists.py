"""The kernels on lists of tensors that torch's optimizers, clipping and GradScaler call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.backward import shard_like
from .._runtime.dispatch import dispatch
from .._runtime.pending import finished
from .._runtime.placement import laid_out_like
from .._runtime.rank import current
from .._runtime.rule import Rule, Sample, declare, example, rewrite
from .._runtime.shard import held_layout, is_cut
from .._runtime.torch_private import check_and_unscale, list_kernels, no_dispatch
from .._runtime.writes import after_write, before_write
from .elementwise import broadcasting

_FOREACH = list_kernels("_foreach_")
_NOT_ELEMENTWISE = {"norm", "max", "powsum", "mm"}


def _one_by_one(kernel: Any) -> Callable[..., Any]:
    def compose(*args: Any, **kwargs: Any) -> Any:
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
declare(_kernels, Rule(broadcasting, [example(_FOREACH["mul"], [Sample("a b")], [Sample("a b")])]))
for _kernel in _kernels:
    rewrite(_kernel)(_one_by_one(_kernel))


@rewrite(_FOREACH["norm"])
def _norms(tensors: list[Tensor], ord: float = 2, dtype: Any = None) -> tuple[Any, ...]:
    return tuple(dispatch(torch.linalg.vector_norm, (t, ord), {"dtype": dtype}) for t in tensors)


def _on_shards(kernel: Any) -> Callable[..., None]:
    def compose(
        parameters: list[Any], grads: list[Any], *states: list[Any], **options: Any
    ) -> None:
        rank = current()
        with no_dispatch():
            parameters = [finished(rank, p) for p in parameters]
            grads = [
                shard_like(rank, g, held_layout(rank, p), "A gradient")
                for g, p in zip(grads, parameters)
            ]
            lists = [
                [
                    laid_out_like(rank, finished(rank, s), p) if s.ndim else s
                    for s, p in zip(state, parameters)
                ]
                for state in states
            ]
            before_write(rank, parameters)
            if not rank.shadows:
                kernel(parameters, [g.contiguous() for g in grads], *lists, **options)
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
        if any(map(is_cut, grads)):
            found.copy_(rank.transport.all_reduce(found.detach(), rank.everyone, "max")())
        after_write(rank, grads)
