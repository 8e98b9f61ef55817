"""Losses. A mean is over the whole batch, however it is cut."""

from __future__ import annotations

from typing import Any

from ... import ops
from ..._runtime.errors import user_line
from ...ops import operations as P
from ..cell import Cell

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "L1Loss",
    "LossBase",
    "MSELoss",
    "SoftmaxCrossEntropyWithLogits",
]


class LossBase(Cell):
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(
                f"{type(self).__name__} at {user_line()}: reduction must be 'mean', 'sum' or "
                f"'none', not {reduction!r}."
            )
        self.reduction = reduction

    def get_loss(self, x: Any, weights: Any = 1.0) -> Any:
        """Weigh and reduce the losses of single elements."""
        x = x if isinstance(weights, float) and weights == 1 else x * weights
        return x if self.reduction == "none" else x.mean() if self.reduction == "mean" else x.sum()


class MSELoss(LossBase):
    def construct(self, logits: Any, labels: Any) -> Any:
        return ops.mse_loss(logits, labels, self.reduction)


class L1Loss(LossBase):
    def construct(self, logits: Any, labels: Any) -> Any:
        return ops.l1_loss(logits, labels, self.reduction)


class BCEWithLogitsLoss(LossBase):
    def __init__(self, reduction: str = "mean", weight: Any = None, pos_weight: Any = None) -> None:
        super().__init__(reduction)
        self.weight, self.pos_weight = weight, pos_weight

    def construct(self, logits: Any, labels: Any) -> Any:
        each = ops.binary_cross_entropy_with_logits(
            logits, labels, self.weight, self.pos_weight, "none"
        )
        return self.get_loss(each)


class CrossEntropyLoss(LossBase):
    def __init__(
        self,
        weight: Any = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction)
        self.weight, self.ignore_index, self.label_smoothing = weight, ignore_index, label_smoothing

    def construct(self, logits: Any, labels: Any) -> Any:
        options = self.weight, self.ignore_index, self.reduction, self.label_smoothing
        return ops.cross_entropy(logits, labels, *options)


class SoftmaxCrossEntropyWithLogits(LossBase):
    """Takes rows of probabilities, for its primitive `softmax_cross_entropy`; or class indices."""

    def __init__(self, sparse: bool = False, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.sparse, self.softmax_cross_entropy = sparse, P.SoftmaxCrossEntropyWithLogits()

    def construct(self, logits: Any, labels: Any) -> Any:
        primitive = self.softmax_cross_entropy
        if not self.sparse:
            return self.get_loss(primitive(logits, labels)[0])
        if primitive.in_strategy:
            logits = P.Identity().shard(primitive.in_strategy[:1])(logits)
        return ops.cross_entropy(logits, labels, reduction=self.reduction)
