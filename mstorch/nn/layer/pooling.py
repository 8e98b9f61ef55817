"""Pooling layers. Their stride is 1 by default. The primitives are `max_pool` and `avg_pool`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ... import ops
from ..._rules.spatial.windows import both_sides
from ...ops import operations as P
from ...ops._arguments import at, ints, shape_of
from .._types import Sizes
from ..cell import Cell

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "LPPool1d",
    "LPPool2d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]


class _Pool(Cell):
    """The primitive of a one-dimensional layer sees an image with one row."""

    _dims = 2
    _attribute: str

    def _build(
        self, kind: Any, sizes: Any, pad_mode: str, padding: Any, ceil: bool, data_format: str
    ) -> Any:
        """Make the primitive, from the kernel's size, the stride and the dilation."""
        row, names = (1,) * (self._dims == 1), ("kernel_size", "stride", "dilation")
        sizes = [row + ints(self, name, size, self._dims) for name, size in zip(names, sizes)]
        pads = both_sides((0,) * len(row) + ints(self, "padding", padding, self._dims, 0))
        pool = kind()
        pool._slide(*sizes, pad_mode, pads, "NCDHW" if self._dims == 3 else data_format)
        self.kernel_size, self.stride, self.pad_mode = pool.kernel_size, pool.stride, pool.pad_mode
        pool._ceil = bool(ceil)
        setattr(self, self._attribute, pool)
        return pool

    def construct(self, x: torch.Tensor) -> Any:
        unbatched = len(shape_of(self, x, self._dims + 1, self._dims + 2)) == self._dims + 1
        added = (0,) * unbatched + (2,) * (self._dims == 1)
        for axis in added:
            x = ops.expand_dims(x, axis)
        out = getattr(self, self._attribute)(x)
        if not added:
            return out
        several = isinstance(out, tuple)
        return tuple(ops.squeeze(t, added) for t in out) if several else ops.squeeze(out, added)

    def extend_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, pad_mode={self.pad_mode!r}"


class MaxPool2d(_Pool):
    """The maximum of each window of an image. Unlike torch's, the stride is 1 by default."""

    _attribute = "max_pool"

    def __init__(
        self,
        kernel_size: Sizes = 1,
        stride: Sizes = 1,
        pad_mode: str = "valid",
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        kind, sizes = P.MaxPool3D if self._dims == 3 else P.MaxPool, (kernel_size, stride, dilation)
        pool = self._build(kind, sizes, pad_mode, padding, ceil_mode, data_format)
        if pool.pad_mode != "pad" and (max(pool.dilation) > 1 or return_indices or ceil_mode):
            raise ValueError(
                f"{at(self)}: dilation, return_indices and ceil_mode need pad_mode='pad'."
            )
        pool._index_type = torch.int64 if return_indices else None


class MaxPool1d(MaxPool2d):
    """The maximum of each window of a sequence. Unlike torch's, the stride is 1 by default."""

    _dims = 1


class MaxPool3d(MaxPool2d):
    """The maximum of each window of a volume. Unlike torch's, the stride is 1 by default."""

    _dims = 3


class AvgPool2d(_Pool):
    """The mean of each window of an image. Unlike torch's, the stride is 1 by default."""

    _attribute = "avg_pool"

    def __init__(
        self,
        kernel_size: Sizes = 1,
        stride: Sizes = 1,
        pad_mode: str = "valid",
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        kind, sizes = P.AvgPool3D if self._dims == 3 else P.AvgPool, (kernel_size, stride, 1)
        pool = self._build(kind, sizes, pad_mode, padding, ceil_mode, data_format)
        if divisor_override is not None:
            (pool._divisor,) = ints(self, "divisor_override", divisor_override, 1)
        # MindSpore counts the padding of "same" only in three dimensions.
        pool._counts_padding = count_include_pad and (pool.pad_mode == "pad" or self._dims == 3)


class AvgPool1d(AvgPool2d):
    """The mean of each window of a sequence. Unlike torch's, the stride is 1 by default."""

    _dims = 1


class AvgPool3d(AvgPool2d):
    """The mean of each window of a volume. Unlike torch's, the stride is 1 by default."""

    _dims = 3


class LPPool2d(Cell):
    """`sum(x ** norm_type) ** (1 / norm_type)` over each window of an image."""

    _pool: Any = staticmethod(ops.lp_pool2d)

    def __init__(
        self,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.norm_type, self.kernel_size = norm_type, kernel_size
        self.stride, self.ceil_mode = stride, ceil_mode

    def construct(self, x: torch.Tensor) -> Any:
        return self._pool(x, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class LPPool1d(LPPool2d):
    """`sum(x ** norm_type) ** (1 / norm_type)` over each window of a sequence."""

    _pool = staticmethod(ops.lp_pool1d)


class AdaptiveAvgPool2d(Cell):
    """Average pooling with windows chosen to give an image of `output_size`."""

    _pool: Any = staticmethod(ops.adaptive_avg_pool2d)

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        self.output_size = output_size

    def construct(self, input: torch.Tensor) -> Any:
        return self._pool(input, self.output_size)


class AdaptiveAvgPool1d(AdaptiveAvgPool2d):
    """Average pooling with windows chosen to give a sequence of length `output_size`."""

    _pool = staticmethod(ops.adaptive_avg_pool1d)


class AdaptiveAvgPool3d(AdaptiveAvgPool2d):
    """Average pooling with windows chosen to give a volume of `output_size`."""

    _pool = staticmethod(ops.adaptive_avg_pool3d)


class AdaptiveMaxPool2d(Cell):
    """Max pooling with windows chosen to give an image of `output_size`."""

    _pool: Any = staticmethod(ops.adaptive_max_pool2d)

    def __init__(
        self, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices

    def construct(self, input: torch.Tensor) -> Any:
        return self._pool(input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(AdaptiveMaxPool2d):
    """Max pooling with windows chosen to give a sequence of length `output_size`."""

    _pool = staticmethod(ops.adaptive_max_pool1d)


class AdaptiveMaxPool3d(AdaptiveMaxPool2d):
    """Max pooling with windows chosen to give a volume of `output_size`."""

    _pool = staticmethod(ops.adaptive_max_pool3d)
