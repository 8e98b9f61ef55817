"""One autograd node for all the small weights of a gradient function.

A node in Python for each costs more than the weight's own kernels. Asking autograd about one of
them runs the backward of all, so only weights that will be asked about together may share one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..base import no_dispatch
from ..base.torch_private import has_hooks, quick_apply, shares_storage, will_run
from ..state import Rank
from ..tensor import global_shape, layout_of, meta, pending_of
from .mirror import Use, Uses, read_weight

# In elements. Their sums start late, so there must not be much to send.
_EACH, _IN_ALL = 2**14, 2**20


@contextmanager
def asked_together(rank: Rank, weights: Sequence[Tensor]) -> Iterator[None]:
    """Around a forward pass and its backward. The user's own buckets follow backward's order."""
    config, step, room = rank.config, rank.step, _IN_ALL
    has_own_buckets = config.bucket_bytes("allreduce") is not None or config.bucket_ends()
    if not (step and weights and config.global_view and rank.world > 1) or has_own_buckets:
        yield
        return
    uses = step.parts[Uses]
    with no_dispatch():
        for weight in weights:
            if (size := prod(global_shape(weight))) <= min(_EACH, room):
                leaf, room = meta.twin(rank, weight), room - size
                uses.small[id(leaf)] = leaf
    try:
        yield
    finally:
        uses.small, uses.shared = {}, None


class _SharedNode(Protocol):
    uses: list[list[Use]]  # for each weight, the one that has taken its output
    next_functions: Sequence[tuple[Node, int]]

    def set_materialize_grads(self, value: bool) -> None: ...


class _ReadWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _SharedNode, uses: list[list[Use]], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.uses = uses
        ctx.set_materialize_grads(False)
        return tuple(map(torch.detach, weights))

    @staticmethod
    def backward(ctx: _SharedNode, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        passed: list[Tensor | None] = [None] * len(grads)
        with no_dispatch():
            for i, (taken, grad) in enumerate(zip(ctx.uses, grads)):
                if grad is not None:
                    mirror = (use := taken[0]).mirror()
                    is_asked = mirror and id(use.leaf) in mirror.asked
                    if is_asked or will_run(ctx.next_functions[i][0]):
                        passed[i] = use.hand_over(grad, mirror)
        return None, *passed


_read_weights = quick_apply(_ReadWeights)


def _is_ready(weight: Tensor) -> bool:
    is_placed = layout_of(weight) is not None or type(weight) is torch.nn.Parameter
    is_plain = weight.is_leaf and not (pending_of(weight) or has_hooks(weight))
    return is_placed and is_plain and weight.requires_grad


def read_small(x: Tensor, use: Use, uses: Uses) -> Tensor:
    """A small weight: from the shared node, unless it was not ready for that or has changed."""
    if uses.shared is None:
        ready = [weight for weight in uses.small.values() if _is_ready(weight)]
        takers: list[list[Use]] = [[] for _ in ready]
        outputs = _read_weights(takers, *ready) if ready else ()
        uses.shared = dict(zip(map(id, ready), zip(outputs, takers)))
    out, taken = uses.shared.get(id(x), (None, []))
    if out is None or not shares_storage(out, x) or (taken and taken[0] is not use):
        return read_weight(x, use, None)
    if taken:
        use.readers -= 1  # Autograd adds up the gradients of one output.
    else:
        taken.append(use)
    return out
