"""The parameters `accu_grads.NAME`, in which MindSpore's compiler sums micro-batches' gradients.

A training step of a library makes them with `weights.clone("accu_grads", "zeros")`. It reads its
gradients from them in place of the gradient function's result, and sets them to zero again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime.base import no_dispatch
from ..._runtime.dispatch import laid_out_like
from ..._runtime.state import current
from ..._runtime.tensor import Role, is_unplaced
from ...common.parameter import Parameter
from ...common.sparse_tensor import RowTensor

PREFIX = "accu_grads."


class Accumulators:
    def __init__(self, sums: Sequence[Parameter]) -> None:
        self.sums = {total.name.removeprefix(PREFIX): total for total in sums}
        for total in sums:
            total._state.role = Role.OPTIMIZER_STATE

    def __call__(self, weights: Sequence[Parameter], grads: Sequence[Any]) -> None:
        rank = current()
        for weight, grad in zip(weights, grads) if rank.config.global_view else ():
            if (total := self.sums.get(weight.name)) is None:
                continue
            with no_dispatch():
                if is_unplaced(total):
                    laid_out_like(rank, total, weight)
            with torch.no_grad():
                total.add_(grad.to_dense() if isinstance(grad, RowTensor) else grad)
