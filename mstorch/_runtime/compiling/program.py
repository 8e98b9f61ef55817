"""A path's local work as a function of plain tensors, and the way into it and out of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..._sharding.layout import Layout
from ..base import Function, no_dispatch
from ..base.torch_private import in_checkpoint, leave_function_modes, quick_apply
from ..tensor import Geometry, lineage, tag

if TYPE_CHECKING:
    from .operators import Communication
    from .recorder import GraphInput


class GraphOutput(NamedTuple):
    is_ours: bool
    layout: Layout | None
    geometry: Geometry | None


class _Plain(torch.autograd.Function):
    """Compiled code must meet no tensor of ours: as a value, as a view's base or as a gradient."""

    @staticmethod
    def forward(ctx: FunctionCtx, needed: object, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        vars(ctx)["needed"] = needed
        return tuple(map(torch.detach, tensors))

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with no_dispatch():
            return None, *(g if g is None or type(g) is Tensor else torch.clone(g) for g in grads)


_apply = quick_apply(_Plain)


def _plain(tensors: Sequence[Tensor], needed: object) -> list[Tensor]:
    """`needed` lives for as long as backward may run."""
    tracked = [tensor for tensor in tensors if tensor.requires_grad]
    supply = iter(_apply(needed, *tracked) if tracked else ())
    return [next(supply) if t.requires_grad else torch.detach(t) for t in tensors]


@dataclass(eq=False)
class GraphProgram:
    function: Function
    used: list[bool]  # whether it takes the tokens, and each source
    sources: list[GraphInput]
    outputs: list[GraphOutput]
    communications: list[Communication]
    tracked: bool

    def run(
        self, compiled: Function, inputs: Mapping[int, Tensor], tokens: list[int]
    ) -> list[Tensor]:
        """Dispatch and autocast must be off, and gradients on if it is `tracked`."""
        values: list[Tensor] = []
        for index, make, tracked in self.sources:
            if make is None:
                values.append(inputs[index])
            else:
                with torch.set_grad_enabled(tracked):
                    values.append(make(values[index] if values else torch.empty(0)))
        drawn = [torch.tensor(tokens, device="cpu")] if self.used[0] else []
        outs = compiled(*drawn, *_plain([*compress(values, self.used[1:])], None))
        # A recomputation, which starts inside that node, needs the step's mode.
        if (node := outs[0].grad_fn if outs else None) and not in_checkpoint():
            node.register_prehook(leave_function_modes)
        results, descent = _plain(outs[: len(self.outputs)], self), lineage.of_all(inputs.values())
        for i, (result, (is_ours, layout, where)) in enumerate(zip(results, self.outputs)):
            if is_ours:
                vars(tag(result, layout)).update(_geometry=where, _lineage=descent + i)
        return results
