"""Resizing, padding, crops and bounding boxes."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, log, prod
from typing import Any

import torch
import torch.nn.functional as F

from ..._missing import NotOffered
from ..._rules.shape.padding import pad, pairs_from_the_end
from ..._rules.spatial.boxes import (
    crop_and_resize,
    decode_boxes,
    encode_boxes,
    overlaps,
    roi_align,
    suppress_boxes,
    valid_boxes,
)
from ..._rules.spatial.resampling import resize
from ..._runtime.base import ShapeError
from .._arguments import at, choice, ints, listed, shape_of, within
from .._types import Ints, Result, Scalar, Sizes
from ..primitive import Primitive
from ._arguments import OnFirstInput, composed


class ResizeBilinearV2(Primitive):
    """Bilinear resizing. By default, input and result share their first pixel's centre."""

    _method, _dims = "linear", 2

    def __init__(self, align_corners: bool = False, half_pixel_centers: bool = False) -> None:
        super().__init__()
        if align_corners and half_pixel_centers:
            raise ValueError(f"{at(self)} takes align_corners or half_pixel_centers, not both.")
        self.align_corners, self.half_pixel_centers = align_corners, half_pixel_centers

    def __call__(self, image: torch.Tensor, size: Sizes) -> Result:
        shape_of(self, image, self._dims + 2)
        grid = "corners" if self.align_corners else "edges" if self.half_pixel_centers else "start"
        method = "keys" if (self._method, grid) == ("cubic", "edges") else self._method
        return self._run(resize, image, ints(self, "size", listed(size), self._dims), method, grid)


class ResizeNearestNeighborV2(ResizeBilinearV2):
    """Nearest-neighbour resizing to a size that is given at the call."""

    _method = "nearest"


class ResizeBicubic(ResizeBilinearV2):
    """Bicubic resizing to a size that is given at the call."""

    _method = "cubic"


class ResizeLinear1D(ResizeBilinearV2):
    """Linear resizing of the last axis of a tensor with three dimensions."""

    _dims = 1

    def __init__(self, coordinate_transformation_mode: str = "align_corners") -> None:
        modes = "align_corners", "half_pixel", "asymmetric"
        mode = choice(self, "coordinate_transformation_mode", coordinate_transformation_mode, modes)
        super().__init__(mode == "align_corners", mode == "half_pixel")


class ResizeBilinear(ResizeBilinearV2):
    """Bilinear resizing to a fixed size."""

    def __init__(
        self, size: Ints, align_corners: bool = False, half_pixel_centers: bool = False
    ) -> None:
        super().__init__(align_corners, half_pixel_centers)
        self.size = ints(self, "size", size, 2)

    def __call__(self, input_x: torch.Tensor) -> Result:  # type: ignore[override]
        return super().__call__(input_x, self.size)


class ResizeNearestNeighbor(ResizeBilinear):
    """Nearest-neighbour resizing to a fixed size."""

    _method = "nearest"


def _pairs(owner: Any, paddings: Any) -> tuple[Any, ...]:
    paddings = listed(paddings)
    if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in paddings):
        raise ValueError(f"{at(owner)} needs a pair for each dimension, not {paddings}.")
    return tuple(ints(owner, "paddings", pair, 2, 0) for pair in paddings)


class Pad(Primitive):
    """Adds zeros: `paddings` says how many, before and after each dimension."""

    def __init__(self, paddings: Sequence[Sequence[int]] | torch.Tensor) -> None:
        super().__init__()
        self.paddings = _pairs(self, paddings)

    def __call__(self, input_x: torch.Tensor) -> Result:
        return self._run(pad, input_x, self.paddings, "constant")


class MirrorPad(Primitive):
    """Pads with a mirror image. SYMMETRIC repeats the border element, and REFLECT does not."""

    def __init__(self, mode: str = "REFLECT") -> None:
        super().__init__()
        self.mode = choice(self, "mode", mode, ("REFLECT", "SYMMETRIC"))

    def __call__(
        self, input_x: torch.Tensor, paddings: Sequence[Sequence[int]] | torch.Tensor
    ) -> Result:
        return self._run(pad, input_x, _pairs(self, paddings), self.mode.lower())


class PadV3(OnFirstInput):
    """Pads from the last axis on. Paddings are in pairs if contiguous, or else fronts first."""

    _inputs = 3

    def __init__(self, mode: str = "constant", paddings_contiguous: bool = True) -> None:
        super().__init__()
        self.mode = choice(self, "mode", mode, ("constant", "reflect", "edge", "circular"))
        self.paddings_contiguous = paddings_contiguous

    def __call__(
        self, x: torch.Tensor, paddings: Sizes, constant_value: Scalar | None = None
    ) -> Result:
        paddings = listed(paddings)
        half, odd = divmod(len(paddings), 2)
        if odd:
            raise ValueError(f"{at(self)} needs two paddings for each dimension, not {paddings}.")
        if not self.paddings_contiguous:
            paddings = [n for pair in zip(paddings[:half], paddings[half:]) for n in pair]
        mode, value = self.mode.replace("edge", "replicate"), listed(constant_value) or 0
        return self._run(pad, x, pairs_from_the_end(paddings, x.ndim), mode, value)


class ROIAlign(Primitive):
    """Pools regions, each given as its image's number and x1, y1, x2, y2."""

    def __init__(
        self,
        pooled_height: int,
        pooled_width: int,
        spatial_scale: float,
        sample_num: int = 2,
        roi_end_mode: int = 1,
    ) -> None:
        super().__init__()
        self._size = ints(self, "the pooled size", (pooled_height, pooled_width), 2)
        self.spatial_scale = within(self, "spatial_scale", spatial_scale, 0)
        (self.sample_num,) = ints(self, "sample_num", sample_num, 1, -inf)
        if sample_num < 1:
            raise NotOffered(f"{at(self)} needs a fixed sample_num of at least 1.")
        self.roi_end_mode = choice(self, "roi_end_mode", roi_end_mode, (0, 1))

    def __call__(self, features: torch.Tensor, rois: torch.Tensor) -> Result:
        options = self.spatial_scale, self.sample_num, self.roi_end_mode
        return self._run(roi_align, features, rois, self._size, *options)


class CropAndResize(Primitive):
    """Crops images with channels last. A box is y1, x1, y2, x2, as fractions of the image."""

    def __init__(self, method: str = "bilinear", extrapolation_value: float = 0.0) -> None:
        super().__init__()
        self.method = choice(self, "method", method, ("bilinear", "nearest", "bilinear_v2"))
        self.extrapolation_value = within(self, "extrapolation_value", extrapolation_value, -inf)

    def __call__(
        self, x: torch.Tensor, boxes: torch.Tensor, box_index: torch.Tensor, crop_size: Sizes
    ) -> Result:
        size, options = ints(self, "crop_size", listed(crop_size), 2), self.extrapolation_value
        return self._run(crop_and_resize, x, boxes, box_index, size, self.method, options)


class IOU(Primitive):
    """The overlap of boxes, with a row for each of `gt_boxes`. A box includes both end pixels."""

    def __init__(self, mode: str = "iou") -> None:
        super().__init__()
        self.mode = choice(self, "mode", mode, ("iou", "iof"))

    def __call__(self, anchor_boxes: torch.Tensor, gt_boxes: torch.Tensor) -> Result:
        return self._run(overlaps, anchor_boxes, gt_boxes, self.mode == "iou")


class BoundingBoxEncode(Primitive):
    """The normalised offsets and log scales that take anchors to ground-truth boxes."""

    def __init__(
        self, means: Sequence[float] = (0.0,) * 4, stds: Sequence[float] = (1.0,) * 4
    ) -> None:
        super().__init__()
        self.means, self.stds = tuple(map(float, means)), tuple(map(float, stds))
        if len(means) != 4 or len(stds) != 4:
            raise ValueError(f"{at(self)} needs four means and four stds.")

    def __call__(self, anchor_box: torch.Tensor, groundtruth_box: torch.Tensor) -> Result:
        return self._run(encode_boxes, anchor_box, groundtruth_box, self.means, self.stds)


class BoundingBoxDecode(BoundingBoxEncode):
    """The boxes to which offsets and log scales take anchors, kept within an image."""

    def __init__(
        self,
        max_shape: Sequence[int],
        means: Sequence[float] = (0.0,) * 4,
        stds: Sequence[float] = (1.0,) * 4,
        wh_ratio_clip: float = 0.016,
    ) -> None:
        super().__init__(means, stds)
        self.max_shape = ints(self, "max_shape", max_shape, 2)
        self.wh_ratio_clip = within(self, "wh_ratio_clip", wh_ratio_clip, 1e-30)

    def __call__(self, anchor_box: torch.Tensor, deltas: torch.Tensor) -> Result:
        limits = self.max_shape, abs(log(self.wh_ratio_clip))
        return self._run(decode_boxes, anchor_box, deltas, self.means, self.stds, *limits)


class NMSWithMask(Primitive):
    """Boxes `(x0, y0, x1, y1, score)` by falling score, their positions, and which of them stay.

    A box goes if its IOU with an earlier one that stays is above the threshold.
    """

    def __init__(self, iou_threshold: float = 0.5) -> None:
        super().__init__()
        self.iou_threshold = float(iou_threshold)

    def __call__(self, bboxes: torch.Tensor) -> tuple[Result, Result, Result]:
        if shape_of(self, bboxes, 2)[1] != 5:
            raise ShapeError(f"{at(self)} takes 5 values for each box, not {bboxes.shape[1]}.")
        return self._run(suppress_boxes, bboxes, self.iou_threshold)


class GridSampler2D(Primitive):
    """Samples pictures at the points of a grid, whose coordinates run from -1 to 1."""

    def __init__(
        self,
        interpolation_mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool = False,
    ) -> None:
        super().__init__()
        modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
        self.interpolation_mode = choice(self, "interpolation_mode", interpolation_mode, modes)
        self.padding_mode = choice(self, "padding_mode", padding_mode, paddings)
        self.align_corners = align_corners

    def __call__(self, input_x: torch.Tensor, grid: torch.Tensor) -> Result:
        options = self.interpolation_mode, self.padding_mode, self.align_corners
        return self._run(F.grid_sample, input_x, grid, *options)


class GridSampler3D(GridSampler2D):
    """Samples volumes at the points of a grid, whose coordinates run from -1 to 1."""


class DepthToSpace(Primitive):
    """Moves channels into square blocks of pixels. A pixel's place in its block varies slowest."""

    def __init__(self, block_size: int) -> None:
        super().__init__()
        (self.block_size,) = ints(self, "block_size", block_size, 1, 2)

    def _steps(self, n: int, c: int, h: int, w: int) -> tuple[tuple[int, ...], ...]:
        """The shape apart, its new order, and the shape together again."""
        b = self.block_size
        return (n, b, b, c // b**2, h, w), (0, 3, 4, 1, 5, 2), (n, c // b**2, h * b, w * b)

    def __call__(self, x: torch.Tensor) -> Result:
        apart, order, together = self._steps(*shape_of(self, x, 4))
        if prod(apart) != x.numel():
            raise ShapeError(f"{at(self)} cannot make blocks of {self.block_size} from {x.shape}.")
        return composed(self, lambda x: x.reshape(apart).permute(order).reshape(together), x)


class SpaceToDepth(DepthToSpace):
    """The inverse of DepthToSpace."""

    def _steps(self, n: int, c: int, h: int, w: int) -> tuple[tuple[int, ...], ...]:
        b = self.block_size
        return (n, c, h // b, b, w // b, b), (0, 3, 5, 1, 2, 4), (n, c * b**2, h // b, w // b)


class CheckValid(Primitive):
    """Whether each box lies in an image whose height, width and scale are `img_metas`."""

    def __call__(self, bboxes: torch.Tensor, img_metas: torch.Tensor) -> Result:
        return self._run(valid_boxes, bboxes, img_metas)


__all__ = [
    "IOU", "BoundingBoxDecode", "BoundingBoxEncode", "CheckValid", "CropAndResize", "DepthToSpace",
    "GridSampler2D", "GridSampler3D", "MirrorPad", "NMSWithMask", "Pad", "PadV3", "ROIAlign",
    "ResizeBicubic", "ResizeBilinear", "ResizeBilinearV2", "ResizeLinear1D",
    "ResizeNearestNeighbor", "ResizeNearestNeighborV2", "SpaceToDepth",
]  # fmt: skip
