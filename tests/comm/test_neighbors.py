"""Exchanges between neighbours in per-rank programs, and images in real processes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import nn
from mstorch._runtime.base import ParallelError
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import PROGRAMS, Fn, close, launch, normal, on_ranks, whole

IMAGE, KERNEL = normal(2, 3, 6, 8), normal(4, 3, 3, 3)
STEPS = (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)


def convolve_by_hand():
    """Four ranks hold the quarters of an image."""
    row, column = divmod(get_rank(), 2)
    places = [(row + down, column + right) for down, right in STEPS]
    peers = [2 * i + j if 0 <= i < 2 and 0 <= j < 2 else -1 for i, j in places]
    quarter = (..., slice(3 * row, 3 * row + 3), slice(4 * column, 4 * column + 4))
    x = ms.Tensor(IMAGE[quarter]).requires_grad_()
    framed = P.NeighborExchangeV2(peers, [1] * 4, peers, [1] * 4, "NCHW")(x)
    y = F.conv2d(F.pad(framed, (1 - column, column, 1 - row, row)), torch.tensor(KERNEL))
    image = torch.tensor(IMAGE, requires_grad=True)
    want = F.conv2d(image, torch.tensor(KERNEL), padding=1)
    close(y, want[quarter])
    (grad,) = torch.autograd.grad(want.sin().sum(), image)
    close(torch.autograd.grad(y.sin().sum(), x)[0], grad[quarter], atol=1e-4)


def pass_round_a_ring():
    """Rank r sends r + 1 numbers forward and two back."""
    rank = get_rank()
    ahead, behind = (rank + 1) % 4, (rank - 1) % 4
    shapes = {"send_shapes": ([rank + 1], [2, 1]), "recv_shapes": ([2, 1], [behind + 1])}
    swap = P.NeighborExchange([ahead, behind], [ahead, behind], **shapes, recv_type=ms.float32)
    xs = [ms.Tensor(normal(*s, seed=rank)).requires_grad_() for s in shapes["send_shapes"]]
    ys = swap(tuple(xs))
    close(ys, [normal(2, 1, seed=ahead), normal(behind + 1, seed=behind)])
    grads = torch.autograd.grad(sum(y.sum() for y in ys) * rank, xs)
    close(grads, [np.full(rank + 1, ahead), np.full((2, 1), behind)])


@pytest.mark.parametrize("program", [convolve_by_hand, pass_round_a_ring])
def test_exchanges_and_their_gradients(program):
    on_ranks(program, 4, "hybrid_parallel")


@pytest.mark.parametrize(
    "peer, size, problem",
    [
        (0, 3, r"rank 0 sends \[\(2,\)\] to rank 1, which expects \[\(3,\)\]"),
        (5, 2, "member 1 names 5"),
    ],
)
def test_partners_that_disagree_raise_on_every_rank(peer, size, problem):
    def run():
        sources, shape = ([peer], [size]) if get_rank() else ([1], [2])
        swap = P.NeighborExchange([1 - get_rank()], sources, (shape,), ([2],), ms.float32)
        with pytest.raises(ParallelError, match=problem):
            swap((ms.Tensor(normal(2)),))

    on_ranks(run, 2, "hybrid_parallel")


NOBODY = [-1] * 8


@pytest.mark.parametrize(
    "change, error, problem",
    [
        ({"send_rank_ids": tuple(NOBODY)}, TypeError, "list of ints"),
        ({"recv_lens": [0, 1.0, 0, 0]}, TypeError, "list of ints"),
        ({"send_lens": [0, 1, 0]}, ValueError, "4 numbers"),
        ({"send_lens": [7, 0, 0, 0]}, ValueError, "cannot send"),
        ({"send_rank_ids": [0, 0, *NOBODY[2:]]}, ValueError, "twice"),
        ({"recv_rank_ids": [0, 1, *NOBODY[2:]]}, ValueError, "corner"),
        ({"data_format": "NHWC"}, ValueError, "data_format"),
    ],
)
def test_malformed_halos_are_refused(change, error, problem):
    options = {"send_rank_ids": NOBODY, "recv_rank_ids": NOBODY, "data_format": "NCHW"}
    op = P.NeighborExchangeV2(**options | {"send_lens": [1] * 4, "recv_lens": [1] * 4} | change)
    with pytest.raises(error, match=rf"test_neighbors\.py.*{problem}"):
        op(ms.Tensor(IMAGE))


def test_all_to_all_checks_its_dimensions():
    with pytest.raises(TypeError, match="must be ints"):
        P.AlltoAll(1, (0,), 1)
    with pytest.raises(IndexError, match="dimension 4"):
        P.AlltoAll(1, 4, 1)(ms.Tensor(IMAGE))


def train_on_images(place):
    ms.set_seed(2)
    body = nn.SequentialCell(
        nn.Conv2d(3, 4, 3, 2),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2, pad_mode="same"),
        nn.Dropout2d(0.25),
        nn.Conv2dTranspose(4, 3, 3, 2),
        nn.ReflectionPad2d(1),
        nn.Upsample((6, 8), mode="bilinear"),
        nn.LayerNorm((8,)),
    )
    net = Fn(lambda self, x: self.loss(self.body(place(x)), x), body=body, loss=nn.HuberLoss())
    step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.1)).set_train()
    return whole([*(step(ms.Tensor(IMAGE)) for _ in range(3)), *net.get_parameters()])


@pytest.mark.slow
def test_in_real_processes():
    assert launch(4, PROGRAMS / "neighbors.py").stdout.count("agrees") == 4
