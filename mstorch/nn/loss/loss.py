"""Losses. A mean is over the whole batch, however it is cut."""

from __future__ import annotations

from typing import Any

import torch

from ... import ops
from ..._rules.pointwise_losses import poisson
from ..._runtime.errors import ShapeError
from ...ops import operations as P
from ...ops._arguments import at, choice, within
from ...ops.function.loss_func import _length, _reduced, _triplet
from ...ops.operations._table import defined_in
from ...ops.operations.loss_ops import REDUCTIONS
from ..cell import Cell


class LossBase(Cell):
    """A loss's base class. Give strategies to its primitives `reduce_mean` and `reduce_sum`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = choice(self, "reduction", reduction, REDUCTIONS)
        self.reduce, self.average = self.reduction != "none", self.reduction != "sum"
        self.reduce_mean, self.reduce_sum = P.ReduceMean(), P.ReduceSum()
        self.mul, self.cast = P.Mul(), P.Cast()

    def get_axis(self, x: Any) -> tuple[int, ...]:
        return tuple(range(x.ndim))

    def get_loss(self, x: Any, weights: Any = 1.0) -> Any:
        """Weigh and reduce the losses of single elements, in single precision at least."""
        dtype = x.dtype
        x = x if dtype in (torch.float32, torch.float64) else self.cast(x, torch.float32)
        x = x if isinstance(weights, float) and weights == 1 else self.mul(weights, x)
        if self.reduce:
            x = (self.reduce_mean if self.average else self.reduce_sum)(x, self.get_axis(x))
        return x if x.dtype == dtype else self.cast(x, dtype)


_Loss = LossBase  # its name before MindSpore 1.3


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
        options = self.weight, self.pos_weight, self.reduction
        return ops.binary_cross_entropy_with_logits(logits, labels, *options)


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
    """Takes rows of probabilities, for its primitive `softmax_cross_entropy`; or class indices.

    Indices are never made into rows, so a strategy for `one_hot` has no effect.
    """

    def __init__(self, sparse: bool = False, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.sparse, self.softmax_cross_entropy = sparse, P.SoftmaxCrossEntropyWithLogits()
        self.sparse_softmax_cross_entropy = P.SparseSoftmaxCrossEntropyWithLogits()
        self.one_hot = P.OneHot()

    def construct(self, logits: Any, labels: Any) -> Any:
        primitive = self.softmax_cross_entropy
        if not self.sparse:
            return self.get_loss(primitive(logits, labels)[0])
        if self.reduction == "mean" and self.sparse_softmax_cross_entropy.in_strategy:
            return self.sparse_softmax_cross_entropy(logits, labels)
        if primitive.in_strategy:
            logits = P.Identity().shard(primitive.in_strategy[:1])(logits)
        return ops.cross_entropy(logits, labels, reduction=self.reduction)


class RMSELoss(LossBase):
    def __init__(self) -> None:
        super().__init__()

    def construct(self, logits: Any, label: Any) -> Any:
        return ops.sqrt(ops.mse_loss(logits, label))


class SmoothL1Loss(LossBase):
    def __init__(self, beta: float = 1.0, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.beta, self.smooth_l1_loss = beta, P.SmoothL1Loss(beta, reduction)

    def construct(self, logits: Any, labels: Any) -> Any:
        return self.smooth_l1_loss(logits, labels)


class KLDivLoss(LossBase):
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__("sum" if reduction == "batchmean" else reduction)
        self.reduction = reduction

    def construct(self, logits: Any, labels: Any) -> Any:
        return ops.kl_div(logits, labels, self.reduction)


class MAELoss(LossBase):
    def construct(self, logits: Any, label: Any) -> Any:
        return ops.l1_loss(logits, label, self.reduction)


class HuberLoss(LossBase):
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction)
        self.delta = delta

    def construct(self, logits: Any, labels: Any) -> Any:
        return ops.huber_loss(logits, labels, self.reduction, self.delta)


class BCELoss(LossBase):
    def __init__(self, weight: Any = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight = weight

    def construct(self, logits: Any, labels: Any) -> Any:
        return ops.binary_cross_entropy(logits, labels, self.weight, self.reduction)


class NLLLoss(LossBase):
    def __init__(
        self, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.weight, self.ignore_index = weight, ignore_index

    def construct(self, logits: Any, labels: Any) -> Any:
        return ops.nll_loss(logits, labels, self.weight, self.ignore_index, self.reduction)


class GaussianNLLLoss(LossBase):
    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.full, self.eps = full, eps

    def construct(self, logits: Any, labels: Any, var: Any) -> Any:
        return ops.gaussian_nll_loss(logits, labels, var, self.full, self.eps, self.reduction)


class PoissonNLLLoss(LossBase):
    def __init__(
        self, log_input: bool = True, full: bool = False, eps: float = 1e-8, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.log_input, self.full, self.eps = log_input, full, eps

    def construct(self, input: Any, target: Any) -> Any:
        options = self.log_input, self.full, self.eps
        return _reduced("PoissonNLLLoss", poisson, self.reduction, input, target, *options)


class DiceLoss(LossBase):
    def __init__(self, smooth: float = 1e-5) -> None:
        super().__init__()
        self.smooth = within(self, "smooth", smooth, 0)

    def construct(self, logits: Any, label: Any) -> Any:
        if tuple(logits.shape) != tuple(label.shape):
            raise ShapeError(f"{at(self)} needs one shape, not {logits.shape} and {label.shape}.")
        union = (ops.square(logits) + ops.square(label)).sum()
        return 1 - 2 * ops.mul(logits, label).sum() / (union + self.smooth)


class FocalLoss(LossBase):
    """`labels` has the shape of `logits`, or holds class indices along an axis 1 of size 1."""

    def __init__(self, weight: Any = None, gamma: float = 2.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight, self.gamma = weight, gamma

    def construct(self, logits: Any, labels: Any) -> Any:
        logits, labels = (ops.reshape(t, (*t.shape[:2], -1)) for t in (logits, labels))
        logs = ops.log_softmax(logits, 1)
        logs = (1 - ops.exp(logs)) ** self.gamma * logs
        if labels.shape[1] == 1:
            losses = ops.nll_loss(logs, labels[:, 0], self.weight, reduction="none")
        else:
            losses = -logs * (labels if self.weight is None else labels * self.weight[:, None])
        return self.get_loss(losses.mean(-1))


class SoftMarginLoss(LossBase):
    def construct(self, logits: Any, labels: Any) -> Any:
        return ops.soft_margin_loss(logits, labels, self.reduction)


class MarginRankingLoss(LossBase):
    def __init__(self, margin: float = 0.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.margin = margin

    def construct(self, input1: Any, input2: Any, target: Any) -> Any:
        return ops.margin_ranking_loss(input1, input2, target, self.margin, self.reduction)


class HingeEmbeddingLoss(LossBase):
    def __init__(self, margin: float = 1.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.margin = margin

    def construct(self, logits: Any, labels: Any) -> Any:
        return ops.hinge_embedding_loss(logits, labels, self.margin, self.reduction)


class CosineEmbeddingLoss(LossBase):
    def __init__(self, margin: float = 0.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.margin = margin

    def construct(self, logits_x1: Any, logits_x2: Any, labels: Any) -> Any:
        return ops.cosine_embedding_loss(logits_x1, logits_x2, labels, self.margin, self.reduction)


class MultiLabelSoftMarginLoss(LossBase):
    def __init__(self, weight: Any = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight = weight

    def construct(self, x: Any, target: Any) -> Any:
        return ops.multilabel_soft_margin_loss(x, target, self.weight, self.reduction)


class MultilabelMarginLoss(LossBase):
    def construct(self, x: Any, target: Any) -> Any:
        return ops.multilabel_margin_loss(x, target, self.reduction)


class MultiMarginLoss(LossBase):
    def __init__(
        self, p: int = 1, margin: float = 1.0, reduction: str = "mean", weight: Any = None
    ) -> None:
        super().__init__(reduction)
        self.p, self.margin, self.weight = p, margin, weight

    def construct(self, x: Any, target: Any, weight: Any = None) -> Any:
        weight = self.weight if weight is None else weight
        return ops.multi_margin_loss(x, target, self.p, self.margin, weight, self.reduction)


class TripletMarginLoss(LossBase):
    def __init__(
        self,
        p: int = 2,
        swap: bool = False,
        eps: float = 1e-6,
        reduction: str = "mean",
        margin: Any = 1.0,
    ) -> None:
        super().__init__(reduction)
        self.p, self.swap, self.eps, self.margin = p, swap, eps, margin

    def construct(self, x: Any, positive: Any, negative: Any, margin: Any = None) -> Any:
        options = self.margin if margin is None else margin, self.p, self.eps, self.swap
        return ops.triplet_margin_loss(x, positive, negative, *options, self.reduction)


class TripletMarginWithDistanceLoss(LossBase):
    def __init__(
        self,
        distance_function: Any = None,
        swap: bool = False,
        reduction: str = "mean",
        margin: float = 1.0,
    ) -> None:
        super().__init__(reduction)
        self.distance_function, self.swap, self.margin = distance_function, swap, margin

    def construct(self, x: Any, positive: Any, negative: Any) -> Any:
        distance = self.distance_function or (lambda a, b: _length(a - b, 1))
        return _triplet(distance, (x, positive, negative), self.margin, self.swap, self.reduction)


__all__ = defined_in(globals())
