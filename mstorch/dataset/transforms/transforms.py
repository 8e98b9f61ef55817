"""Transforms for any column. Each is a function of arrays, and works outside a data set too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..._runtime.base import user_line
from ...common.dtype import dtype_to_nptype
from .._checks import count, require
from .._random import draws
from .._rows import applied, as_array

__all__ = [
    "Compose",
    "Duplicate",
    "Fill",
    "OneHot",
    "PadEnd",
    "PyTensorOperation",
    "RandomApply",
    "RandomChoice",
    "RandomOrder",
    "Slice",
    "TypeCast",
]


class PyTensorOperation:
    """A base for a program's own transforms, which define `__call__` or `_execute_py`."""

    def __call__(self, *data: Any) -> Any:
        return self._execute_py(*data)

    def _execute_py(self, *data: Any) -> Any:
        raise TypeError(f"{type(self).__name__}, called at {user_line()}, defines no __call__.")


class Slice:
    """Indexes each axis with an int, a list, a slice, or all of it with None. Axes stay."""

    def __init__(self, *slices: Any) -> None:
        whole = (slice(None) if s is None or s is ... or s is True else s for s in slices)
        self.slices = [[part] if isinstance(part, int) else part for part in whole]

    def __call__(self, data: Any) -> np.ndarray:
        data = as_array(data)
        for axis, part in enumerate(self.slices):
            data = data[(slice(None),) * axis + (part,)]
        return data


class TypeCast:
    """Casts to `data_type`, which is a type of mstorch or of NumPy."""

    def __init__(self, data_type: Any) -> None:
        is_ours = isinstance(data_type, torch.dtype)
        self.data_type = np.dtype(dtype_to_nptype(data_type) if is_ours else data_type)

    def __call__(self, data: Any) -> np.ndarray:
        return as_array(data).astype(self.data_type)


class OneHot:
    """Turns labels into one-hot rows. They keep the labels' type, unless they are smoothed."""

    def __init__(self, num_classes: int, smoothing_rate: float = 0.0) -> None:
        require(self, 0 <= smoothing_rate <= 1, "a smoothing_rate from 0 to 1")
        self.num_classes = count(self, "num_classes", num_classes)
        self.smoothing_rate = smoothing_rate

    def __call__(self, data: Any) -> np.ndarray:
        labels, classes, rate = as_array(data).squeeze(), self.num_classes, self.smoothing_rate
        hot = labels[..., None] == np.arange(classes)
        if not hot.any(-1).all():
            require(self, False, f"labels from 0 to {classes - 1}, not {labels}")
        return hot * (1 - rate) + rate / classes if rate else hot.astype(labels.dtype)


class Fill:
    """Replaces every element by `fill_value`."""

    def __init__(self, fill_value: Any) -> None:
        self.fill_value = fill_value

    def __call__(self, data: Any) -> np.ndarray:
        return np.full_like(as_array(data), self.fill_value)


class PadEnd:
    """Pads or truncates each axis to its length in `pad_shape`. None leaves an axis as it is."""

    def __init__(self, pad_shape: Sequence[int | None], pad_value: Any = None) -> None:
        self.pad_shape, self.pad_value = pad_shape, pad_value

    def __call__(self, data: Any) -> np.ndarray:
        data = as_array(data)
        require(self, data.ndim == len(self.pad_shape), f"{len(self.pad_shape)} axes")
        kept = data[tuple(slice(length) for length in self.pad_shape)]
        widths = [(0, (want or have) - have) for want, have in zip(self.pad_shape, kept.shape)]
        return np.pad(kept, widths, constant_values=self.pad_value or data.dtype.type())


class Duplicate:
    """Makes two columns from one: the input and a copy."""

    def __call__(self, data: Any) -> tuple[np.ndarray, np.ndarray]:
        return as_array(data), as_array(data).copy()


class Compose:
    """Applies a list of transforms in order."""

    def __init__(self, transforms: Sequence[Callable[..., Any]]) -> None:
        usable = isinstance(transforms, (list, tuple)) and all(map(callable, transforms))
        require(self, usable and transforms, f"a list of transforms, not {transforms!r}")
        self.transforms = list(transforms)

    def _chosen(self) -> Sequence[Callable[..., Any]]:
        return self.transforms

    def __call__(self, *data: Any) -> Any:
        result = applied(self._chosen(), data)
        return result[0] if isinstance(result, tuple) and len(result) == 1 else result


class RandomApply(Compose):
    """Applies the list of transforms with probability `prob`, or else none of them."""

    def __init__(self, transforms: Sequence[Callable[..., Any]], prob: float = 0.5) -> None:
        super().__init__(transforms)
        require(self, 0 <= prob <= 1, f"a prob from 0 to 1, not {prob}")
        self.prob = prob

    def _chosen(self) -> Sequence[Callable[..., Any]]:
        return self.transforms if draws().random() < self.prob else []


class RandomChoice(Compose):
    """Applies one of the transforms, chosen at random."""

    def _chosen(self) -> Sequence[Callable[..., Any]]:
        return [self.transforms[draws().integers(len(self.transforms))]]


class RandomOrder(Compose):
    """Applies all the transforms, in a random order."""

    def _chosen(self) -> Sequence[Callable[..., Any]]:
        return [self.transforms[i] for i in draws().permutation(len(self.transforms))]
