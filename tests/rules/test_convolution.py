"""Convolution, pooling, resizing and padding against plain torch, and what their halos cost."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import nn, ops
from mstorch._runtime.base import ShapeError, StrategyError, no_dispatch, tensors_in
from mstorch._runtime.dispatch import redistribute
from mstorch._runtime.state import current
from mstorch.ops import operations as P
from support import Fn, close, cut, kinds, normal, on_ranks, random_layout


def values_and_gradients(fn, inputs):
    inputs = [t.detach().requires_grad_() for t in inputs]
    outputs = tensors_in(fn(*inputs))
    seed = torch.from_numpy(normal(*outputs[0].shape, dtype=np.float64))
    return [*outputs, *torch.autograd.grad(outputs[0], inputs, seed)]


def check_against_torch(cases, world=6, rounds=2):
    """Each case is a function of torch's, and shapes. The inputs arrive in random layouts."""
    rng, runs = random.Random(0), []
    for number, (fn, *shapes) in enumerate(cases):
        inputs = [torch.tensor(normal(*s, seed=i, dtype=np.float64)) for i, s in enumerate(shapes)]
        want = values_and_gradients(fn, inputs)
        for _ in range(rounds):
            layouts = [random_layout(rng, shape, world) for shape in shapes]
            runs.append((f"case {number} from {layouts}", fn, inputs, layouts, want))

    def run():
        for name, fn, inputs, layouts, want in runs:
            with no_dispatch():
                placed = [redistribute(current(), *pair) for pair in zip(inputs, layouts)]
            with ms.record() as plan:
                got = [t.full_tensor() for t in values_and_gradients(fn, placed)]
            assert all(op.layouts for op in plan.ops if op.fallback), f"{name} has no rule"
            torch.testing.assert_close(got, want, msg=lambda m, n=name: f"{n}: {m}")

    on_ranks(run, world)


LINE, IMAGE, VOLUME = (2, 4, 11), (3, 4, 7, 9), (1, 2, 5, 4, 6)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_torch_convolutions():
    check_against_torch(
        [
            (lambda x, w, b: F.conv2d(x, w, b, 2, (3, 1)), IMAGE, (5, 4, 3, 2), (5,)),
            (lambda x, w: F.conv2d(x, w, padding="same", groups=4), IMAGE, (8, 1, 4, 3)),
            (lambda x, w: F.conv1d(x, w, None, 3, "valid", 2), LINE[1:], (3, 4, 2)),
            (lambda x, w: F.conv3d(x, w, stride=(1, 2, 3), padding=1), VOLUME, (2, 2, 3, 3, 2)),
            (lambda x, w, b: F.conv_transpose1d(x, w, b, 3, 1, 2, 2), LINE, (4, 3, 2), (6,)),
            (lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=2), IMAGE, (4, 2, 4, 5)),
            (lambda x, w: F.conv_transpose3d(x, w, dilation=2), VOLUME, (2, 1, 2, 2, 2)),
        ]
    )


def test_torch_pooling():
    check_against_torch(
        [
            (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGE),
            (lambda x: F.max_pool2d(x, (2, 3), 2, 1, (2, 1), True, True), IMAGE),
            (lambda x: F.max_pool1d(x, 3, ceil_mode=True), LINE[1:]),
            (lambda x: F.max_pool3d(x, 2, return_indices=True), VOLUME),
            (lambda x: F.avg_pool2d(x, 4, 3, 1, True), IMAGE),
            (lambda x: F.avg_pool2d(x, 3, 2, 1, divisor_override=5), IMAGE),
            (lambda x: F.avg_pool1d(x, 4, 2, 2, True, False), LINE),
            (lambda x: F.avg_pool3d(x, 3, 2, 1), VOLUME),
            (lambda x: F.adaptive_avg_pool2d(x, 1), IMAGE),
            (lambda x: F.adaptive_avg_pool2d(x, (None, 3)), IMAGE),
            (lambda x: F.adaptive_avg_pool3d(x, (2, 3, 7)), VOLUME),
            (lambda x: F.adaptive_max_pool1d(x, 4), LINE),
            (lambda x: F.adaptive_max_pool2d(x, (1, 3), True), IMAGE),
            (lambda x: F.adaptive_max_pool2d(x, 4, True), IMAGE),
        ]
    )


def test_torch_resizing_and_padding():
    check_against_torch(
        [
            (lambda x: F.interpolate(x, scale_factor=2), IMAGE),
            (lambda x: F.interpolate(x, scale_factor=1.7), IMAGE),
            (lambda x: F.interpolate(x, 5, mode="nearest-exact"), LINE),
            (lambda x: F.interpolate(x, scale_factor=(0.6, 1.5), mode="bilinear"), IMAGE),
            (lambda x: F.interpolate(x, (4, 12), mode="bicubic"), IMAGE),
            (lambda x: F.interpolate(x, (1, 7, 3), mode="trilinear", align_corners=True), VOLUME),
            (lambda x: F.interpolate(x, 4, mode="area"), IMAGE),
            (lambda x: F.pad(x, (2, -3, -6, 4, 1, 0), value=2.0), IMAGE),
            (lambda x: F.pad(x, (8, 1, -2, 3), "reflect"), IMAGE),
            (lambda x: F.pad(x, (13, 2), "replicate"), LINE),
            (lambda x: F.pad(x, (1, 2, 3, 0), "circular"), IMAGE),
        ]
    )


def test_a_halo_sends_only_the_border_rows():
    conv = P.Conv2D(5, 3, pad_mode="same").shard(((1, 1, 4, 1), (1, 1, 1, 1)))

    def run():
        x, w = cut(normal(2, 3, 16, 10), 1, 1, 4, 1).requires_grad_(), ms.Tensor(normal(5, 3, 3, 3))
        with ms.record() as plan:
            y = conv(x, w)
            torch.autograd.grad(y, x, torch.ones_like(y))
        assert y.sharding.counts == (1, 1, 4, 1)
        assert kinds(plan) == [("forward", "all_to_all"), ("backward", "all_to_all")]
        return plan.bytes_per_rank

    row = 2 * 3 * 10 * 4
    assert on_ranks(run, 4) == [2 * row, 4 * row, 4 * row, 2 * row]


def test_windows_that_do_not_overlap_send_nothing():
    def run():
        x = cut(normal(2, 3, 16, 8), 1, 1, 2, 2)
        with ms.record() as plan:
            y = F.max_pool2d(F.conv2d(x, torch.ones(3, 3, 2, 2), stride=2), 2)
            F.pad(F.interpolate(y, scale_factor=2), (1, 2, 3, 0))
        assert not plan.collectives

    on_ranks(run, 4)


def test_channels_last_is_the_same_convolution_and_pooling():
    x, w = normal(2, 4, 7, 6), normal(6, 2, 3, 2)
    padded = F.pad(torch.tensor(x), (0, 1, 1, 1))
    want = F.max_pool2d(F.conv2d(padded, torch.tensor(w), groups=2), 2, 1).permute(0, 2, 3, 1)

    def run():
        weight = ms.Tensor(w.transpose(0, 2, 3, 1))
        conv = nn.Conv2d(4, 6, (3, 2), group=2, weight_init=weight, data_format="NHWC")
        conv.conv2d.shard(((1, 3, 1, 2), (2, 1, 1, 1)))
        pool = nn.MaxPool2d(2, data_format="NHWC")
        pool.max_pool.shard(((1, 2, 3, 1),))
        return pool(conv(ms.Tensor(x.transpose(0, 2, 3, 1))))

    for got in on_ranks(run, 6):
        close(got, want)


@pytest.mark.parametrize("pad_mode, pad", [("same", 0), ("valid", 0), ("pad", (2, 0, 1, 3))])
def test_backprop_input_is_the_gradient_of_conv2d(pad_mode, pad):
    options = {"pad_mode": pad_mode, "pad": pad, "stride": (2, 3), "dilation": (2, 1), "group": 2}
    x, w = ms.Tensor(normal(2, 4, 9, 8)), ms.Tensor(normal(6, 2, 3, 2))
    y = P.Conv2D(6, (3, 2), **options)(x.requires_grad_(), w)
    dout = ms.Tensor(normal(*y.shape))
    (want,) = torch.autograd.grad(y, x, dout)

    def run():
        op = P.Conv2DBackpropInput(6, (3, 2), **options).shard(((1, 2, 2, 1), (2, 1, 1, 1)))
        return op(dout, w, x.shape)

    for got in on_ranks(run, 4):
        close(got, want)


def test_layers_of_one_and_three_dimensions():
    line, volume = torch.tensor(normal(*LINE)), torch.tensor(normal(*VOLUME))

    def kernel(layer):
        return torch.tensor(layer.weight.asnumpy()).squeeze(2)

    conv = nn.Conv1d(4, 3, 3, 2, "pad", 2, has_bias=True)
    assert conv.weight.shape == (3, 4, 1, 3)
    close(conv(line), F.conv1d(line, kernel(conv), conv.bias, 2, 2))
    conv = nn.Conv1dTranspose(4, 3, 3, 2, "valid")
    close(conv(line), F.conv_transpose1d(line, kernel(conv), stride=2))
    conv = nn.Conv3d(2, 4, 3, group=2)
    close(conv(volume), F.conv3d(volume, kernel(conv), padding=1, groups=2))
    conv = nn.Conv3dTranspose(2, 3, 3, 2, "pad", 1, output_padding=1)
    close(conv(volume), F.conv_transpose3d(volume, kernel(conv), None, 2, 1, 1))
    got = nn.MaxPool1d(3, 2, "pad", 1, 2, True, True)(line[0])
    close(got, F.max_pool1d(line[0], 3, 2, 1, 2, True, True))
    got = nn.AvgPool3d(3, 2, "pad", 1, True, False)(volume)
    close(got, F.avg_pool3d(volume, 3, 2, 1, True, False))
    close(
        ops.conv1d(line, line[:, :, :3], pad_mode="same"),
        F.conv1d(line, line[:, :, :3], None, 1, 1),
    )


def test_empty_shards_follow_autocast():
    x, w = normal(1, 2, 3, 3), normal(2, 2, 3, 3)

    def run():
        conv = P.Conv2D(2, 3).shard(((1, 4, 1, 1), (1, 4, 1, 1)))
        with torch.autocast("cpu", torch.bfloat16):
            y = conv(ms.Tensor(x), ms.Tensor(w))
        assert y.dtype == torch.bfloat16
        return y.float()

    for got in on_ranks(run, 4):
        close(got, F.conv2d(torch.tensor(x), torch.tensor(w)), 0.05, 0.05)


@pytest.mark.parametrize(
    "strategy, group, problem",
    [
        (((1, 1, 1, 1), (1, 1, 2, 1)), 1, "Dimension 2 of input 1 must be replicated"),
        (((1, 2, 1, 1), (1, 1, 1, 1)), 1, "shared dimension"),
        (((1, 2, 1, 1), (2, 2, 1, 1)), 2, "Dimension 1 of input 1 must be replicated"),
    ],
)
def test_strategies_without_a_meaning_are_refused(strategy, group, problem):
    conv = P.Conv2D(4, 2, group=group).shard(strategy)
    net = Fn(lambda self, x: conv(x, self.w), w=normal(4, 4 // group, 2, 2))
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    with pytest.raises(StrategyError, match=problem):
        net.compile(ms.Tensor(normal(*IMAGE)))


@pytest.mark.parametrize("world", [1, 2])
def test_wrong_shapes_name_the_line_and_the_cause(world):
    x = ms.Tensor(normal(*IMAGE))

    def run():
        for call, problem in [
            (lambda: nn.Conv2d(3, 2, 3)(x), "4 channels where the weight takes 3"),
            (lambda: nn.Conv2d(4, 2, 8, pad_mode="valid")(x), "window of 8 does not fit"),
            (lambda: nn.Conv2d(4, 2, 3)(x[0]), "takes 4 dimensions"),
            (lambda: nn.MaxPool2d(8)(x), "window of 8 does not fit"),
            (lambda: P.Conv2DTranspose(4, 1)(x, x[0, :, :1, :1, None], (3, 1, 8, 9)), "not give"),
            (lambda: ops.pad(x, (9, 0), "reflect"), "too short"),
        ]:
            with pytest.raises(ShapeError, match=f"(?s)test_convolution.py.*{problem}"):
                call()

    on_ranks(run, world, "semi_auto_parallel" if world > 1 else "stand_alone")


def test_nearest_pixels_are_torchs_even_where_rounding_decides():
    x = torch.tensor(normal(1, 1, 14, dtype=np.float64))

    def resized(x):
        return F.interpolate(x, 23, mode="nearest-exact"), F.interpolate(x[..., :2], 82)

    for got in on_ranks(lambda: resized(cut(x, 1, 1, 2)), 2):
        close(got, resized(x))


def test_mixed_types_raise_on_ranks_with_empty_shards_too():
    def run():
        conv = P.Conv2D(1, 1).shard(((1, 1, 2, 1), (1, 1, 1, 1)))
        with pytest.raises(RuntimeError, match=r"mixes torch\.float16 and torch\.float32"):
            conv(ms.Tensor(normal(1, 1, 1, 3), ms.float16), ms.Tensor(normal(1, 1, 1, 1)))

    on_ranks(run, 2)
