"""The base of the primitives that only give a torch function its MindSpore name."""

from __future__ import annotations

from typing import Any, overload

import numpy as np
import torch

from ..._rules.pointwise.elementwise import with_numbers
from ..._runtime.dispatch import dispatch
from ..._runtime.state import local
from ...common.sparse_tensor import RowTensor
from ...common.tensor import Tensor
from .._types import Operand, Result
from ..primitive import Primitive


class Renamed(Primitive):
    """A primitive without attributes, which calls `_func` and also takes numbers and arrays."""

    _func: Any
    _on_rows: Any = None  # what to call instead if an input is a RowTensor

    def __init__(self) -> None:
        super().__init__()

    @overload
    def __call__(self, *inputs: Operand) -> Result: ...
    @overload
    def __call__(self, *inputs: Operand | RowTensor) -> Any: ...
    def __call__(self, *inputs: Any) -> Any:
        for item in inputs:
            if type(item) is not Tensor and not isinstance(item, torch.Tensor):
                return self._mixed(inputs)
        strategy, rank = self._strategy, local.rank
        if strategy and not (rank.pinned or rank.context.config).global_view:
            return self._run(self._func, *inputs)
        return dispatch(self._func, inputs, None, strategy, self.name)

    def _mixed(self, inputs: tuple[Any, ...]) -> Any:
        if self._on_rows and any(isinstance(item, RowTensor) for item in inputs):
            return self._on_rows(*inputs)
        items = [
            Tensor(item) if isinstance(item, (np.ndarray, list, tuple)) else item for item in inputs
        ]
        if not any(isinstance(item, torch.Tensor) for item in items):
            items[0] = Tensor(items[0])
        return self._run(with_numbers, self._func, *items)
