"""Crops, boxes and dropout masks. The literal values are those of MindSpore 2.10."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import nn, ops
from mstorch._runtime.base import IndexRangeError, ShapeError
from mstorch.ops import operations as P
from support import Fn, close, cut, matches, normal, on_ranks, same_as_one_device

PLANE = (np.arange(20).reshape(1, 1, 4, 5) ** 1.5).astype(np.float32)
ANCHORS = np.array([[0, 0, 2, 3], [1, 1, 4, 6]], np.float32)
TRUTHS = np.array([[1, 1, 3, 3], [0, 2, 5, 5], [7, 7, 8, 9]], np.float32)


def on_four_ranks(op, strategy, args, want):
    def run():
        inputs = [ms.Tensor(a) if isinstance(a, np.ndarray) else a for a in args]
        return op().shard(strategy)(*inputs).reshape(-1)[: len(want)]

    for got in on_ranks(run, 4):
        close(got, np.array(want), atol=1e-3)


@pytest.mark.parametrize(
    "end, want",
    [
        (0, [12.9747, 17.3312, 36.3926, 42.6788, 0.5643, 1.8686, 9.5945, 9.6837, 21.1782]),
        (1, [15.9024, 21.5339, 46.5342, 54.7831, 0.65, 2.0, 16.7002, 14.2979, 17.9178]),
    ],
)
def test_roi_align(end, want):
    rois = np.array([[0, 1, 0.5, 6, 5], [0, -3, -4, 14, 3], [0, 2, 2, 2, 2]], np.float32)
    strategy = (1, 1, 2, 1), (2, 1)
    on_four_ranks(lambda: P.ROIAlign(2, 2, 0.5, 2, end), strategy, (PLANE, rois), want)


@pytest.mark.parametrize(
    "method, want",
    [
        ("bilinear", [4.7581, 8.1139, 12.3902, 46.4341, 54.117, 62.2027, -1, 62.7324, -1]),
        ("nearest", [1, 2.8284, 8, 36.4829, 41.5692, 52.3832, -1, 70.0928, -1]),
        ("bilinear_v2", [8.3194, 12.2931, 16.902, 51.173, 58.7254, 66.6043]),
    ],
)
def test_crop_and_resize(method, want):
    boxes = np.array([[0.1, 0.2, 0.8, 0.9], [0.9, -0.1, 0.2, 1.2]], np.float32)
    args = PLANE.transpose(0, 2, 3, 1), boxes, np.zeros(2, np.int32), (2, 3)
    on_four_ranks(lambda: P.CropAndResize(method, -1.0), ((2, 1, 2, 1), (1, 1), (1,)), args, want)


def test_box_operators():
    pair, strategy = (ANCHORS, TRUTHS), ((2, 1), (2, 1))
    on_four_ranks(P.IOU, strategy, pair, [0.4, 0.375, 0.2, 0.5, 0, 0])
    on_four_ranks(lambda: P.IOU("iof"), strategy, pair, [2 / 3, 1, 0.25, 2 / 3, 0, 0])
    on_four_ranks(
        lambda: P.BoundingBoxEncode((0.1, 0.2, 0.3, 0.4), (1, 2, 3, 4)),
        strategy,
        (ANCHORS, TRUTHS[:2]),
        [0.2333, -0.0375, -0.1, -0.1719, -0.1, -0.1, 0.0352, -0.2014],
    )
    boxes = np.array([[0, 0, 7, 3], [0, 0, 3, 7], [0, 0, 7.1, 3], [-0.1, 0, 1, 1]], np.float32)
    on_four_ranks(P.CheckValid, ((4, 1), (1,)), (boxes, np.float32([2, 4, 2])), [1, 0, 0, 0])


@pytest.mark.parametrize(
    "op, size, want",
    [
        (P.ResizeBilinearV2, (3, 7), [0, 0.7143, 1.7836, 3.1667, 4.8579, 6.7984, 8, 17.9945]),
        (
            lambda: P.ResizeNearestNeighborV2(True),
            (3, 9),
            [0, 1, 1, 2.8284, 2.8284, 5.1962, 5.1962, 8, 8, 31.6228],
        ),
        (lambda: P.ResizeBicubic(False, True), (3, 7), [0.9768, 1.6268, 2.8364]),
    ],
)
def test_resizing_follows_mindspores_grids(op, size, want):
    def run():
        return op().shard(((1, 1, 2, 2),))(ms.Tensor(PLANE), size).reshape(-1)[: len(want)]

    for got in on_ranks(run, 4):
        close(got, np.array(want), atol=5e-3)  # MindSpore reads its cubic weights from a table.


def test_padding_layers_and_pixel_shuffle():
    x, pairs = normal(2, 4, 3, 5), ((0, 0), (1, 0), (2, 1), (0, 3))
    modes, image = ("constant", "reflect", "symmetric"), torch.tensor(x)

    def run():
        spread = cut(x, 1, 1, 2, 2)
        return [
            *(nn.Pad(pairs, mode.upper())(spread) for mode in modes),
            nn.ConstantPad2d((-1, 2), 0.5)(spread),
            nn.ReplicationPad2d(2)(spread),
            nn.PixelShuffle(2)(spread),
            nn.PixelUnshuffle(2)(nn.PixelShuffle(2)(spread)),
        ]

    others = F.pad(image, (-1, 2), value=0.5), F.pad(image, [2] * 4, "replicate")
    matches(run, [*(np.pad(x, pairs, m) for m in modes), *others, F.pixel_shuffle(image, 2), x], 4)


@pytest.mark.parametrize("world", [1, 2])
def test_bad_boxes_raise_on_every_rank(world):
    def run():
        rois = cut(np.float32([[0, 0, 0, 1, 1], [1, 0, 0, 1, 1]]), world, 1)
        with pytest.raises(IndexRangeError, match="index 1 is not one of the 1 images"):
            P.ROIAlign(2, 2, 1.0)(ms.Tensor(PLANE), rois)
        with pytest.raises(ShapeError, match="must have size 4"):
            ops.iou(rois, rois)

    on_ranks(run, world, "semi_auto_parallel" if world > 1 else "stand_alone")


def test_masks_do_not_depend_on_the_sharding():
    x = np.abs(normal(30, 21, 2, 3)) + 1

    def construct(self, x):
        mask = P.DropoutGenMask()(x.shape, ms.Tensor(0.8))
        planes = P.Dropout2D(0.8).shard(((2, 1, 1, 2),))(x)
        masked = P.DropoutDoMask().shard(((1, 2, 2, 1),))(x, mask, ms.Tensor(0.8))
        return masked, *planes, F.dropout2d(planes[0]), ops.rrelu(-masked)

    def run():
        ms.set_seed(5)
        return Fn(construct)(ms.Tensor(x))

    same_as_one_device(run, 4)
    ((masked, planes, kept, *_),) = on_ranks(run, 1, "stand_alone")
    close(masked, x * (masked > 0) / 0.8)
    close(planes, x * kept / 0.8)
    assert (kept == kept[:, :, :1, :1]).all()
    assert abs((masked > 0).mean() - 0.8) < 0.03 and abs(kept.mean() - 0.8) < 0.06
