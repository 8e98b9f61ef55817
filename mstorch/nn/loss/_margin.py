"""Losses that ask for a margin between scores or distances."""

from __future__ import annotations

from typing import Any

import torch

from ... import ops
from ...ops.function.loss_func import _length, _triplet
from .._types import Network
from ._base import LossBase

__all__ = [
    "CosineEmbeddingLoss",
    "HingeEmbeddingLoss",
    "MarginRankingLoss",
    "MultiLabelSoftMarginLoss",
    "MultiMarginLoss",
    "MultilabelMarginLoss",
    "SoftMarginLoss",
    "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
]


class SoftMarginLoss(LossBase):
    """`log(1 + exp(-labels * logits))`, for labels of 1 and -1."""

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return ops.soft_margin_loss(logits, labels, self.reduction)


class MarginRankingLoss(LossBase):
    """`max(0, margin - target * (input1 - input2))`, for targets of 1 and -1."""

    def __init__(self, margin: float = 0.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.margin = margin

    def construct(self, input1: torch.Tensor, input2: torch.Tensor, target: torch.Tensor) -> Any:
        return ops.margin_ranking_loss(input1, input2, target, self.margin, self.reduction)


class HingeEmbeddingLoss(LossBase):
    """`logits` where the label is 1, and `max(0, margin - logits)` where it is -1."""

    def __init__(self, margin: float = 1.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.margin = margin

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return ops.hinge_embedding_loss(logits, labels, self.margin, self.reduction)


class CosineEmbeddingLoss(LossBase):
    """For pairs of rows: `1 - cos` where the label is 1, `max(0, cos - margin)` where it is -1."""

    def __init__(self, margin: float = 0.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.margin = margin

    def construct(
        self, logits_x1: torch.Tensor, logits_x2: torch.Tensor, labels: torch.Tensor
    ) -> Any:
        return ops.cosine_embedding_loss(logits_x1, logits_x2, labels, self.margin, self.reduction)


class MultiLabelSoftMarginLoss(LossBase):
    """The binary cross entropy of each class's logit, averaged over the classes."""

    def __init__(self, weight: torch.Tensor | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight = weight

    def construct(self, x: torch.Tensor, target: torch.Tensor) -> Any:
        return ops.multilabel_soft_margin_loss(x, target, self.weight, self.reduction)


class MultilabelMarginLoss(LossBase):
    """A hinge loss for several classes a sample. A row of `target` lists them, ended by -1."""

    def construct(self, x: torch.Tensor, target: torch.Tensor) -> Any:
        return ops.multilabel_margin_loss(x, target, self.reduction)


class MultiMarginLoss(LossBase):
    """A hinge loss, to the power `p`, between the target class's score and each other score."""

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        reduction: str = "mean",
        weight: torch.Tensor | None = None,
    ) -> None:
        super().__init__(reduction)
        self.p, self.margin, self.weight = p, margin, weight

    def construct(
        self, x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None = None
    ) -> Any:
        weight = self.weight if weight is None else weight
        return ops.multi_margin_loss(x, target, self.p, self.margin, weight, self.reduction)


class TripletMarginLoss(LossBase):
    """`max(0, d(x, positive) - d(x, negative) + margin)`, where `d` is the `p`-norm distance."""

    def __init__(
        self,
        p: int = 2,
        swap: bool = False,
        eps: float = 1e-6,
        reduction: str = "mean",
        margin: float | torch.Tensor = 1.0,
    ) -> None:
        super().__init__(reduction)
        self.p, self.swap, self.eps, self.margin = p, swap, eps, margin

    def construct(
        self,
        x: torch.Tensor,
        positive: torch.Tensor,
        negative: torch.Tensor,
        margin: float | torch.Tensor | None = None,
    ) -> Any:
        options = self.margin if margin is None else margin, self.p, self.eps, self.swap
        return ops.triplet_margin_loss(x, positive, negative, *options, self.reduction)


class TripletMarginWithDistanceLoss(LossBase):
    """TripletMarginLoss with any `distance_function`, by default the Euclidean distance."""

    def __init__(
        self,
        distance_function: Network | None = None,
        swap: bool = False,
        reduction: str = "mean",
        margin: float = 1.0,
    ) -> None:
        super().__init__(reduction)
        self.distance_function, self.swap, self.margin = distance_function, swap, margin

    def construct(self, x: torch.Tensor, positive: torch.Tensor, negative: torch.Tensor) -> Any:
        distance = self.distance_function or (lambda a, b: _length(a - b, 1))
        return _triplet(distance, (x, positive, negative), self.margin, self.swap, self.reduction)
