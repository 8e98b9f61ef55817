"""Metrics. MindSpore 1.x has them in `nn`, and so they are defined there."""

# ruff: noqa: F403, F405

from ..nn.metrics import *
from ._evaluation import by_name as _by_name

__all__ = [
    "F1",
    "MAE",
    "MSE",
    "ROC",
    "Accuracy",
    "BleuScore",
    "ConfusionMatrix",
    "ConfusionMatrixMetric",
    "CosineSimilarity",
    "Dice",
    "Fbeta",
    "HausdorffDistance",
    "Loss",
    "MeanSurfaceDistance",
    "Metric",
    "OcclusionSensitivity",
    "Perplexity",
    "Precision",
    "Recall",
    "RootMeanSquareDistance",
    "Top1CategoricalAccuracy",
    "Top5CategoricalAccuracy",
    "TopKCategoricalAccuracy",
    "auc",
    "get_metric_fn",
    "names",
    "rearrange_inputs",
]


def get_metrics(metrics: object) -> dict[str, Metric] | None:
    """Metrics by name, from a dict of them or a set of names."""
    return None if metrics is None else _by_name(metrics)
