"""Results that need a gradient. To autograd, the whole call is then one node.

Its backward is a pass of its own, which a tape can hold. Calls that run eagerly have that node
too, so that their messages are a replay's.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from ..base import no_dispatch
from ..base.torch_private import has_hooks, keeps_graph, node_number, quick_apply
from ..redistribute import SparseGrad
from ..step import gradients, tagged_like
from ..tensor import pending_of

Gradients = Sequence[Tensor | None]
Backward = Callable[[Gradients], Gradients]  # from those of the results to those of the leaves


class _CallNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, backward: Backward, results: list[Tensor], *leaves: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        vars(ctx)["passes"] = [backward]
        return tuple(map(torch.detach, results))

    @staticmethod
    def backward(ctx: FunctionCtx, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if not (passes := vars(ctx)["passes"]):
            return freed(seeds)
        backward = passes[0] if keeps_graph() else passes.pop()
        with no_dispatch():
            seeds = tuple(None if seed is None else seed.contiguous() for seed in seeds)
        return None, None, *backward(seeds)


_call = quick_apply(_CallNode)


def freed(_: Gradients) -> tuple[Tensor | None, ...]:
    raise RuntimeError(
        "Trying to backward through the graph a second time: that of this captured call is freed. "
        "Give the first backward retain_graph=True."
    )


def connected(results: list[Tensor], leaves: Sequence[Tensor], backward: Backward) -> list[Tensor]:
    """The results as the outputs of one node, whose inputs are `leaves`. Dispatch must be off."""
    with torch.enable_grad():
        made = _call(backward, results, *leaves)
    for fresh, result in zip(made, results):
        fresh.__class__ = type(result)
        vars(fresh).update(vars(result))
    return list(made)


def leaves_behind(results: Sequence[Tensor], first_node: int) -> list[Tensor] | None:
    """None if a pass of its own would run a hook twice, or free another call's graph."""
    queue: list[Node | None] = [result.grad_fn for result in results]
    if None in queue or any(map(pending_of, results)):
        return None
    leaves, seen = [], set()
    for node in queue:
        if node is None or node in seen:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.append(leaf)
        elif node_number(node) < first_node:
            return None
        queue += [following for following, _ in node.next_functions]
    return None if any(map(has_hooks, leaves)) else leaves


def differentiated(
    results: Sequence[Tensor], leaves: Sequence[Tensor], seeds: Gradients, keeps: bool = False
) -> Gradients:
    """The leaves' gradients, by a nested backward pass inside that of the call's node."""
    with no_dispatch():
        pairs = [
            (out, tagged_like(seed, out)) for out, seed in zip(results, seeds) if seed is not None
        ]
    outputs, starts = [out for out, _ in pairs], [seed for _, seed in pairs]
    found = gradients(outputs, starts, leaves, keeps or keeps_graph(), torch.is_grad_enabled())
    with no_dispatch():
        return [g.sparse(leaf.shape) if isinstance(g, SparseGrad) else g for g, leaf in found]
