"""Losses and activations on sharded tensors, against plain torch on one device."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import nn, ops
from mstorch._runtime.base import IndexRangeError, ShapeError
from mstorch.ops import operations as P
from rules.test_convolution import check_against_torch
from support import close, cut, matches, normal, on_ranks

X, Y, Z = (torch.tensor(normal(5, 3, seed=i)) for i in range(3))
UNIT, SIGNS, WEIGHTS = Y.sigmoid(), Z.sign(), torch.tensor([0.5, 2.0, 1.5])
LABELS = torch.tensor([1, 1, 0, 2, 1])
LISTS = torch.tensor([[2, 0, -1], [1, -1, 0]] * 2 + [[0, 1, 2]])

# Ours, torch's, and the other inputs. The first input is X.
CASES = [
    (nn.MAELoss(), F.l1_loss, Y),
    (nn.RMSELoss(), lambda x, y: F.mse_loss(x, y).sqrt(), Y),
    (nn.SmoothL1Loss(0.5), lambda x, y: F.smooth_l1_loss(x, y, reduction="none", beta=0.5), Y),
    (nn.HuberLoss("sum", 0.7), torch.nn.HuberLoss("sum", 0.7), Y),
    (
        lambda x, y: nn.BCELoss(WEIGHTS)(x.sigmoid(), y),
        torch.nn.BCEWithLogitsLoss(WEIGHTS),
        UNIT,
    ),
    (
        nn.BCEWithLogitsLoss("mean", UNIT, WEIGHTS),
        torch.nn.BCEWithLogitsLoss(UNIT, pos_weight=WEIGHTS),
        UNIT,
    ),
    (P.SigmoidCrossEntropyWithLogits(), torch.nn.BCEWithLogitsLoss(reduction="none"), UNIT),
    (nn.KLDivLoss("batchmean"), torch.nn.KLDivLoss(reduction="batchmean"), Y.relu()),
    (nn.NLLLoss(WEIGHTS, 1), torch.nn.NLLLoss(WEIGHTS, ignore_index=1), LABELS),
    (
        lambda x, y: ops.nll_loss(x.log_softmax(1), y, WEIGHTS, 0, "mean", 0.2),
        torch.nn.CrossEntropyLoss(WEIGHTS, ignore_index=0, label_smoothing=0.2),
        LABELS,
    ),
    (P.SparseSoftmaxCrossEntropyWithLogits(), F.cross_entropy, LABELS),
    (
        P.SparseSoftmaxCrossEntropyWithLogits(True),
        lambda x, y: (x.softmax(1) - F.one_hot(y)) / 5,
        LABELS,
    ),
    (nn.FocalLoss(gamma=0.0), lambda x, y: F.cross_entropy(x, y[:, 0]), LABELS[:, None]),
    (nn.DiceLoss(), lambda x, y: 1 - 2 * (x * y).sum() / (x * x + y * y).sum(), UNIT),
    (nn.SoftMarginLoss(), F.soft_margin_loss, SIGNS),
    (nn.HingeEmbeddingLoss(0.5), torch.nn.HingeEmbeddingLoss(0.5), SIGNS),
    (nn.MarginRankingLoss(0.3), torch.nn.MarginRankingLoss(0.3), Y, SIGNS),
    (nn.CosineEmbeddingLoss(-0.2), torch.nn.CosineEmbeddingLoss(-0.2), Y, SIGNS[:, 0]),
    (nn.GaussianNLLLoss(full=True), torch.nn.GaussianNLLLoss(full=True), Z, UNIT[:, 0]),
    (nn.PoissonNLLLoss(full=True), torch.nn.PoissonNLLLoss(full=True), UNIT * 4),
    (nn.MultiLabelSoftMarginLoss(WEIGHTS), torch.nn.MultiLabelSoftMarginLoss(WEIGHTS), UNIT),
    (nn.MultiMarginLoss(2, weight=WEIGHTS), torch.nn.MultiMarginLoss(2, weight=WEIGHTS), LABELS),
    (nn.MultilabelMarginLoss(), F.multilabel_margin_loss, LISTS),
    (
        nn.TripletMarginLoss(1, True, margin=2.0),
        torch.nn.TripletMarginLoss(2.0, 1, swap=True),
        Y,
        Z,
    ),
    (nn.TripletMarginWithDistanceLoss(), F.triplet_margin_loss, Y, Z),
    (
        nn.MultiClassDiceLoss(None, 2, "sigmoid"),
        lambda x, y: (
            (1 - 2 * (x.sigmoid() * y).sum(0) / (x.sigmoid() ** 2 + y * y).sum(0))[:2].sum() / 3
        ),
        UNIT,
    ),
    (
        lambda x, y: nn.CTCLoss()(x.log_softmax(1)[:, None], y, (5,), (2,)),
        lambda x, y: F.ctc_loss(x.log_softmax(1)[:, None], y, (5,), (2,)),
        torch.tensor([[2, 1]]),
    ),
    (nn.LPPool1d(2, 2, 1), torch.nn.LPPool1d(2, 2, 1)),
    (lambda x: ops.swiglu(x[:, 1:]), lambda x: F.silu(x[:, 1:2]) * x[:, 2:]),
    (P.L2Loss(), lambda x: x.square().sum() / 2),
    (nn.CELU(0.5), torch.nn.CELU(0.5)),
    (nn.Softmin(0), torch.nn.Softmin(0)),
    (nn.Tanhshrink(), F.tanhshrink),
    (nn.Hardtanh(-0.3, 0.6), torch.nn.Hardtanh(-0.3, 0.6)),
    (nn.LogSigmoid(), F.logsigmoid),
    (nn.SoftShrink(0.3), torch.nn.Softshrink(0.3)),
    (nn.HShrink(0.3), torch.nn.Hardshrink(0.3)),
    (nn.Threshold(0.1, 3), torch.nn.Threshold(0.1, 3)),
    (nn.RReLU(0.2, 0.2), torch.nn.LeakyReLU(0.2)),
    (lambda x: nn.GLU(0)(x[1:]), lambda x: F.glu(x[1:], 0)),
    (
        nn.LRN(1, 1.5, 0.5, 0.75),
        lambda x: F.local_response_norm(x[..., None], 3, 1.5, k=1.5)[..., 0],
    ),
    (lambda x: nn.ClipByNorm(1)(x, 1.5), lambda x: x.renorm(2, 0, 1.5)),
]


def with_gradient(fn, x, *others):
    x = x.detach().requires_grad_()
    y = fn(x, *others)
    return y, *torch.autograd.grad(y, x, torch.tensor(normal(*y.shape)))


@pytest.mark.parametrize("counts", [(1, 1), (4, 1), (1, 4)])
def test_losses_and_activations(counts):
    """Five rows and three classes on four ranks: the shards are uneven, and one is empty."""
    want = [with_gradient(theirs, X, *others) for _, theirs, *others in CASES]

    def run():
        for number, (ours, _, *others) in enumerate(CASES):
            got = with_gradient(ours, cut(X, *counts), *map(ms.Tensor, others))
            got = [t.full_tensor() for t in got]
            torch.testing.assert_close(
                got, list(want[number]), msg=f"case {number}", rtol=1e-4, atol=1e-5
            )

    world = max(counts)
    on_ranks(run, world, "semi_auto_parallel" if world > 1 else "stand_alone")


def test_torch_losses_keep_their_inputs_sharded():
    weights = WEIGHTS.double()
    check_against_torch(
        [
            (lambda x: F.nll_loss(x, LABELS, weights, ignore_index=1), (5, 3)),
            (lambda x: F.nll_loss(x, LISTS, ignore_index=-1, reduction="none"), (5, 3, 3)),
            (lambda x, y: F.cross_entropy(x, y, weights, label_smoothing=0.1), *[(5, 3, 2)] * 2),
            (lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True), *[(5, 3)] * 2),
            (lambda x, y: F.binary_cross_entropy_with_logits(x, y, weights), *[(5, 3)] * 2),
        ]
    )


@pytest.mark.parametrize("labels, mean", [([0, -100, 0, 0], 8 / 3), ([-100, -100, 0, 0], 3.5)])
def test_ignored_rows_do_not_count_on_any_rank(labels, mean):
    logs = -np.arange(1, 5, dtype=np.float32)[:, None]

    def run():
        x = cut(logs, 2, 1).requires_grad_()
        loss, count = P.NLLLoss()(x, ms.Tensor(labels, ms.int32), ms.Tensor([1.0]))
        return loss, count, torch.autograd.grad(loss, x)[0]

    kept = np.array(labels)[:, None] == 0
    matches(run, [mean, kept.sum(), -1 * kept / kept.sum()], 2)


def test_a_mean_costs_one_all_reduce_of_one_number():
    def run():
        x, y = cut(X, 2, 2), cut(UNIT, 2, 2)
        with ms.record() as plan:
            P.KLDivLoss().shard(((2, 2), (2, 2)))(x, y)
        assert [c.kind for c in plan.collectives] == ["all_reduce"]
        assert plan.bytes_per_rank <= 12

    on_ranks(run, 4)


def test_a_mean_in_half_precision_does_not_overflow():
    x = np.full((4, 64), 1000, np.float16)
    matches(lambda: nn.HuberLoss()(cut(x, 2, 1), ms.Tensor(x * 0)), 999.5, 2)
    close(nn.LossBase().get_loss(ms.Tensor(x), 0.5), 500)


@pytest.mark.parametrize("world", [1, 2])
def test_bad_labels_raise_on_every_rank(world):
    def run():
        x = cut(X, world, 1)
        with pytest.raises(IndexRangeError, match=r"test_losses\.py.*index 3 is not one of the 3"):
            ops.nll_loss(x, cut(np.array([0, 0, 0, 0, 3]), world))
        with pytest.raises(ShapeError, match="size 4 where 5 is needed"):
            ops.nll_loss(x, ms.Tensor([0, 0, 0, 0]))
        with pytest.raises(ValueError, match="reduction must be one of"):
            ops.huber_loss(x, x, "avg")

    on_ranks(run, world, "semi_auto_parallel" if world > 1 else "stand_alone")
