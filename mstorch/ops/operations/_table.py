"""Makes the primitives that only give a torch function its MindSpore name."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._rules.elementwise import with_numbers
from ..._runtime.dispatch import dispatch
from ..._runtime.rank import local
from ...common.sparse_tensor import RowTensor
from ...common.tensor import Tensor
from ..primitive import Primitive


class Renamed(Primitive):
    _func: Any
    _on_rows: Any = None

    def __init__(self) -> None:
        super().__init__()

    def __call__(self, *inputs: Any) -> Any:
        for item in inputs:
            if not isinstance(item, torch.Tensor):
                return self._mixed(inputs)
        if self._strategy and not local.rank.spread:
            return self._run(self._func, *inputs)
        return dispatch(self._func, inputs, None, self._strategy, self.name)

    def _mixed(self, inputs: tuple[Any, ...]) -> Any:
        if self._on_rows and any(isinstance(item, RowTensor) for item in inputs):
            return self._on_rows(*inputs)
        items = [
            Tensor(item) if isinstance(item, (np.ndarray, list, tuple)) else item for item in inputs
        ]
        if not any(isinstance(item, torch.Tensor) for item in items):
            items[0] = Tensor(items[0])
        return self._run(with_numbers, self._func, *items)


def defined_in(namespace: dict[str, Any]) -> list[str]:
    """The public names that a module defines itself, for the `__all__` of a long table."""
    module = namespace["__name__"]
    own = (name for name, item in namespace.items() if getattr(item, "__module__", "") == module)
    return sorted(name for name in own if not name.startswith("_"))


def renamed(name: str, func: Callable[..., Any], on_rows: Any = None) -> type[Renamed]:
    """A primitive without attributes. `on_rows` is what it means for RowTensors, if anything."""
    members = {
        "_func": staticmethod(func),
        "_on_rows": on_rows and staticmethod(on_rows),
        "__doc__": f"`{func.__name__}` of each element.",
        "__module__": sys._getframe(1).f_globals["__name__"],
    }
    return type(name, (Renamed,), members)
