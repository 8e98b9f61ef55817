"""Metrics against values worked out by hand, or by their definitions."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import nn, train
from support import Fn, cut, normal, on_ranks

SCORES = np.array([[7, 2, 1], [1, 6, 3], [2, 5, 3], [1, 2, 7], [5, 1, 4]], np.float32) / 10
LABELS = np.array([0, 1, 2, 2, 1])  # The predictions are 0, 1, 1, 2, 0.
MASKS = np.array([[1, 0, 1], [0, 1, 1], [1, 1, 0]]), np.array([[1, 0, 1], [0, 1, 0], [1, 1, 1]])
A, B = normal(5, 3), normal(5, 3, seed=1)


def in_two_batches(metric, *inputs):
    metric.update(*inputs)
    metric.clear()
    metric.update(*(ms.Tensor(x[:2]) for x in inputs))
    metric.update(*(torch.tensor(x[2:]) for x in inputs))
    return metric.eval()


@pytest.mark.parametrize(
    ("metric", "inputs", "want"),
    [
        (train.Accuracy(), (SCORES, LABELS), 3 / 5),
        (train.Accuracy(), (SCORES, np.eye(3)[LABELS]), 3 / 5),
        (train.Accuracy().set_indexes([2, 0]), (LABELS, A, SCORES), 3 / 5),
        (train.Accuracy("multilabel"), MASKS, 1 / 3),
        (train.TopKCategoricalAccuracy(2), (SCORES, LABELS), 4 / 5),
        (train.Precision(), (SCORES, LABELS), [1 / 2, 1 / 2, 1]),
        (train.Precision("multilabel"), MASKS, [1, 1 / 2, 1]),
        (train.Recall(), (SCORES, LABELS), [1, 1 / 2, 1 / 2]),
        (train.F1(), (SCORES, LABELS), [2 / 3, 1 / 2, 2 / 3]),
        (train.Fbeta(2), (SCORES, LABELS), [5 / 6, 1 / 2, 5 / 9]),
        (train.ConfusionMatrix(3), (SCORES, LABELS), [[1, 0, 0], [1, 1, 0], [0, 1, 1]]),
        (
            train.ConfusionMatrix(2, "all", 0.4),
            (SCORES[:, 0], LABELS % 2),
            [[0.4, 0.2], [0.2, 0.2]],
        ),
        (train.ConfusionMatrixMetric(metric_name="Miss rate"), MASKS, [1 / 6]),
        (train.ConfusionMatrixMetric(False, "ppv", True), MASKS, (1 + 1 / 2 + 1) / 3),
        (train.MAE(), (A, B), abs(A - B).sum() / 5),
        (train.MSE(), (A, B), ((A - B) ** 2).sum() / 5),
        (train.Loss(), (A[:, 0],), (A[:2, 0].mean() + A[2:, 0].mean()) / 2),
        (train.Dice(1e-9), MASKS, (6 / 7 + 4 / 5) / 3),
        (train.Perplexity(2), (SCORES, LABELS), (0.7 * 0.6 * 0.1) ** (-1 / 3)),
        (train.CosineSimilarity("dot", "sum"), MASKS[1:], [0]),
        (
            train.ROC(),
            (SCORES[:, 1], LABELS % 2),
            [[0, 0, 1 / 3, 1, 1], [0, 0.5, 0.5, 0.5, 1], [1.6, 0.6, 0.5, 0.2, 0.1]],
        ),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, train.Metric) else "",
)
def test_a_metric_adds_up_its_batches(metric, inputs, want):
    np.testing.assert_allclose(in_two_batches(metric, *inputs), want, rtol=1e-5)


def test_the_area_under_each_class_s_curve_is_the_share_of_pairs_in_order():
    scores, labels = normal(40, 3), np.arange(40) % 3
    for c, (x, y, _) in enumerate(zip(*train.ROC(3)(scores, labels))):
        ordered = scores[labels == c, c][:, None] > scores[labels != c, c]
        assert train.auc(x, y) == pytest.approx(ordered.mean())
        assert train.auc(x[::-1], y[::-1], reorder=True) == pytest.approx(ordered.mean())


def test_cosines():
    want = torch.cosine_similarity(torch.tensor(A)[:, None], torch.tensor(A), -1) - torch.eye(5)
    np.testing.assert_allclose(train.CosineSimilarity()(A), want, atol=1e-6)


def test_bleu():
    candidate, references = (
        ["a", "b", "b", "c"],
        [["a", "b", "c", "d", "e"], ["b", "b", "a", "x", "y", "z"]],
    )
    assert train.BleuScore(3)([candidate], [references]) == 0
    short = train.BleuScore(2)([[*candidate[:3], "q"]], [references])
    assert short == pytest.approx(np.sqrt(3 / 4 * 2 / 3) * np.exp(1 - 5 / 4))


def test_surface_distances():
    a, b = np.zeros((2, 6, 7), int)
    a[0, 0] = b[3, 4] = b[0, 1] = 2
    assert train.HausdorffDistance()(a, b, 2) == 5
    assert train.HausdorffDistance("taxicab", 50.0)(a, b, 2) == 4
    assert train.HausdorffDistance(directed=True)(a, b, 2) == 1
    assert train.MeanSurfaceDistance(True)(a, b, 2) == 2
    assert train.RootMeanSquareDistance(True)(a, b, 2) == pytest.approx(np.sqrt(7))
    assert train.MeanSurfaceDistance()(a, 0 * b, 2) == np.inf


def test_occlusion_of_a_linear_score():
    net = Fn(lambda c, x: x @ c.w, w=A)
    parts = B[:, 0] * A[:, 2]
    got = train.OcclusionSensitivity(margin=1, n_batch=2)(net, B.T[:1], np.array([2]))
    np.testing.assert_allclose(got, parts + np.append(0, parts[:-1]), atol=1e-5)


def test_a_metric_reads_the_global_value_of_sharded_tensors():
    got = on_ranks(lambda: nn.Accuracy()(cut(SCORES, 2, 2), cut(LABELS, 4)), 4)
    assert got == [3 / 5] * 4


def test_bad_inputs_name_the_line():
    with pytest.raises(RuntimeError, match="has seen no data"):
        train.get_metric_fn("mae").eval()
    for metric, inputs in [
        (train.Accuracy(), (SCORES, LABELS[:3])),
        (train.Accuracy(), (SCORES,)),
        (train.Accuracy("multilabel"), (SCORES, SCORES)),
        (train.Recall(), (SCORES, LABELS + 1)),
        (train.ConfusionMatrix(2), (SCORES, LABELS)),
        (train.ROC(), (SCORES[:, 0], 0 * LABELS)),
    ]:
        with pytest.raises(ValueError, match=r"test_metrics\.py"):
            metric(*inputs)
