"""What all metrics share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..._runtime.base import user_line
from ...common.tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Self


def rearrange_inputs(func: Callable[..., Any]) -> Callable[..., Any]:
    """Make an `update` method take its inputs as `set_indexes` says."""

    @wraps(func)
    def update(self: Metric, *inputs: Any) -> Any:
        return func(self, *([inputs[i] for i in self.indexes] if self.indexes else inputs))

    return update


class Metric(ABC):
    """Base class: `clear`, then `update` for each batch, then `eval`."""

    indexes: list[int] | None = None

    def set_indexes(self, indexes: list[int]) -> Self:
        """Choose and order the inputs of `update`."""
        usable = isinstance(indexes, list) and all(isinstance(i, int) for i in indexes)
        require(self, usable, f"a list of ints as indexes, not {indexes!r}")
        self.indexes = indexes
        return self

    def _convert_data(self, data: Any) -> np.ndarray:
        if isinstance(data, torch.Tensor):
            return (data if isinstance(data, Tensor) else Tensor(data)).asnumpy()
        if not isinstance(data, (list, np.ndarray, np.generic)):
            raise TypeError(
                f"{type(self).__name__} at {user_line()} takes tensors, arrays or lists, "
                f"not a {type(data).__name__}."
            )
        return np.asarray(data)

    def __call__(self, *inputs: Any) -> Any:
        self.clear()
        self.update(*inputs)
        return self.eval()

    @abstractmethod
    def clear(self) -> None:
        """Forget all batches seen so far."""

    @abstractmethod
    def update(self, *inputs: Any) -> None:
        """Take one batch into account, usually given as predictions and labels."""

    @abstractmethod
    def eval(self) -> Any:
        """The metric's value for the updates since `clear`."""


def require(metric: Any, holds: Any, what: str) -> None:
    if not holds:
        name = getattr(metric, "__name__", type(metric).__name__)
        raise ValueError(f"{name} at {user_line()} needs {what}.")


def one_of(metric: Metric, name: str, value: Any, choices: Sequence[Any]) -> Any:
    require(metric, value in choices, f"one of {list(choices)} as {name}, not {value!r}")
    return value


class Tally(Metric):
    """A metric that measures each batch, and combines the measures into totals."""

    _inputs: tuple[str, ...] = ("the predictions", "the labels")
    _totals: Sequence[Any] = ()

    def clear(self) -> None:
        self._totals = ()

    @rearrange_inputs
    def update(self, *inputs: Any) -> None:
        wanted = self._inputs
        require(self, len(inputs) == len(wanted), f"{', '.join(wanted)}, not {len(inputs)} inputs")
        new = self._measure(*self._prepared(inputs))
        self._totals = list(map(self._combine, self._totals, new)) if self._totals else new

    def _prepared(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """As arrays. Sums of half-precision values would overflow."""
        arrays = map(self._convert_data, inputs)
        return [a.astype(np.float32) if a.dtype == np.float16 else a for a in arrays]

    @abstractmethod
    def _measure(self, *inputs: Any, **_: Any) -> Sequence[Any]: ...

    def _combine(self, total: Any, new: Any) -> Any:
        return total + new

    def _read(self) -> Sequence[Any]:
        if not self._totals:
            raise RuntimeError(f"{type(self).__name__} at {user_line()} has seen no data yet.")
        return self._totals

    def eval(self) -> Any:
        total, count = self._read()
        return total / count


class Latest(Tally):
    """A metric of the last update alone."""

    def _combine(self, total: Any, new: Any) -> Any:
        return new

    def eval(self) -> Any:
        return self._read()[0]
