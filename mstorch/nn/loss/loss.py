"""Losses. A mean is over the global batch, however it is sharded."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ... import ops
from ..._rules.pointwise.losses import poisson
from ..._runtime.base import ShapeError
from ..._runtime.dispatch import dispatch
from ...ops import operations as P
from ...ops._arguments import at, within
from ...ops.function.loss_func import _reduced
from .._types import Network, Sizes
from ..layer.activation import get_activation
from ._base import LossBase
from ._margin import (
    CosineEmbeddingLoss,
    HingeEmbeddingLoss,
    MarginRankingLoss,
    MultilabelMarginLoss,
    MultiLabelSoftMarginLoss,
    MultiMarginLoss,
    SoftMarginLoss,
    TripletMarginLoss,
    TripletMarginWithDistanceLoss,
)

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CTCLoss",
    "CosineEmbeddingLoss",
    "CrossEntropyLoss",
    "DiceLoss",
    "FocalLoss",
    "GaussianNLLLoss",
    "HingeEmbeddingLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "LossBase",
    "MAELoss",
    "MSELoss",
    "MarginRankingLoss",
    "MultiClassDiceLoss",
    "MultiLabelSoftMarginLoss",
    "MultiMarginLoss",
    "MultilabelMarginLoss",
    "NLLLoss",
    "PoissonNLLLoss",
    "RMSELoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "SoftmaxCrossEntropyWithLogits",
    "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
]

_Loss = LossBase  # its name before MindSpore 1.3


class MSELoss(LossBase):
    """The squared error, by default its mean over all elements."""

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return ops.mse_loss(logits, labels, self.reduction)


class L1Loss(LossBase):
    """The absolute error, by default its mean over all elements."""

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return ops.l1_loss(logits, labels, self.reduction)


class BCEWithLogitsLoss(LossBase):
    """The binary cross entropy of `sigmoid(logits)`. `pos_weight` scales the positive term."""

    def __init__(
        self,
        reduction: str = "mean",
        weight: torch.Tensor | None = None,
        pos_weight: torch.Tensor | None = None,
    ) -> None:
        super().__init__(reduction)
        self.weight, self.pos_weight = weight, pos_weight

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        options = self.weight, self.pos_weight, self.reduction
        return ops.binary_cross_entropy_with_logits(logits, labels, *options)


class CrossEntropyLoss(LossBase):
    """The cross entropy of logits, with classes on axis 1, against indices or probabilities."""

    def __init__(
        self,
        weight: torch.Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction)
        self.weight, self.ignore_index, self.label_smoothing = weight, ignore_index, label_smoothing

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        options = self.weight, self.ignore_index, self.reduction, self.label_smoothing
        return ops.cross_entropy(logits, labels, *options)


class SoftmaxCrossEntropyWithLogits(LossBase):
    """The cross entropy of logits against rows of probabilities, or with `sparse` class indices.

    By default it does not reduce. Its primitive is `softmax_cross_entropy`. Indices are never
    expanded to one-hot rows, so a strategy for `one_hot` has no effect.
    """

    def __init__(self, sparse: bool = False, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.sparse, self.softmax_cross_entropy = sparse, P.SoftmaxCrossEntropyWithLogits()
        self.sparse_softmax_cross_entropy = P.SparseSoftmaxCrossEntropyWithLogits()
        self.one_hot = P.OneHot()

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        primitive = self.softmax_cross_entropy
        if not self.sparse:
            return self.get_loss(primitive(logits, labels)[0])
        if self.reduction == "mean" and self.sparse_softmax_cross_entropy.in_strategy:
            return self.sparse_softmax_cross_entropy(logits, labels)
        if primitive.in_strategy:
            logits = P.Identity().shard(primitive.in_strategy[:1])(logits)
        return ops.cross_entropy(logits, labels, reduction=self.reduction)


class RMSELoss(LossBase):
    """The square root of the mean squared error."""

    def __init__(self) -> None:
        super().__init__()

    def construct(self, logits: torch.Tensor, label: torch.Tensor) -> Any:
        return ops.sqrt(ops.mse_loss(logits, label))


class SmoothL1Loss(LossBase):
    """Quadratic in errors below `beta`, and linear above. By default it does not reduce."""

    def __init__(self, beta: float = 1.0, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.beta, self.smooth_l1_loss = beta, P.SmoothL1Loss(beta, reduction)

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return self.smooth_l1_loss(logits, labels)


class KLDivLoss(LossBase):
    """`labels * (log(labels) - logits)`, where `logits` are log-probabilities."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__("sum" if reduction == "batchmean" else reduction)
        self.reduction = reduction

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return ops.kl_div(logits, labels, self.reduction)


class MAELoss(LossBase):
    """The same as L1Loss: the absolute error, by default its mean."""

    def construct(self, logits: torch.Tensor, label: torch.Tensor) -> Any:
        return ops.l1_loss(logits, label, self.reduction)


class HuberLoss(LossBase):
    """Half the squared error up to `delta`, and linear with the slope `delta` beyond it."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction)
        self.delta = delta

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return ops.huber_loss(logits, labels, self.reduction, self.delta)


class BCELoss(LossBase):
    """The binary cross entropy. Despite its name, `logits` holds probabilities."""

    def __init__(self, weight: torch.Tensor | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight = weight

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return ops.binary_cross_entropy(logits, labels, self.weight, self.reduction)


class NLLLoss(LossBase):
    """The negative log-probability of each label. `logits` holds log-probabilities."""

    def __init__(
        self, weight: torch.Tensor | None = None, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.weight, self.ignore_index = weight, ignore_index

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return ops.nll_loss(logits, labels, self.weight, self.ignore_index, self.reduction)


class GaussianNLLLoss(LossBase):
    """The negative log-likelihood of `labels` under normals of mean `logits` and variance `var`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.full, self.eps = full, eps

    def construct(self, logits: torch.Tensor, labels: torch.Tensor, var: torch.Tensor) -> Any:
        return ops.gaussian_nll_loss(logits, labels, var, self.full, self.eps, self.reduction)


class PoissonNLLLoss(LossBase):
    """The negative Poisson log-likelihood. With `log_input`, `input` is the log of the rate."""

    def __init__(
        self, log_input: bool = True, full: bool = False, eps: float = 1e-8, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.log_input, self.full, self.eps = log_input, full, eps

    def construct(self, input: torch.Tensor, target: torch.Tensor) -> Any:
        options = self.log_input, self.full, self.eps
        return _reduced("PoissonNLLLoss", poisson, self.reduction, input, target, *options)


class DiceLoss(LossBase):
    """One minus the Dice coefficient of `logits` and `label`, taken over all their elements."""

    def __init__(self, smooth: float = 1e-5) -> None:
        super().__init__()
        self.smooth = within(self, "smooth", smooth, 0)

    def construct(self, logits: torch.Tensor, label: torch.Tensor) -> Any:
        if tuple(logits.shape) != tuple(label.shape):
            raise ShapeError(f"{at(self)} needs one shape, not {logits.shape} and {label.shape}.")
        union = (ops.square(logits) + ops.square(label)).sum()
        return 1 - 2 * ops.mul(logits, label).sum() / (union + self.smooth)


class MultiClassDiceLoss(LossBase):
    """The mean of the classes' Dice losses. `weights` has a row for each class."""

    def __init__(
        self,
        weights: torch.Tensor | None = None,
        ignore_indiex: int | None = None,
        activation: str | Network = "softmax",
    ) -> None:
        super().__init__()
        self.weights, self.ignore_indiex, self.binarydiceloss = weights, ignore_indiex, DiceLoss()
        self.activation = get_activation(activation) if isinstance(activation, str) else activation

    def construct(self, logits: torch.Tensor, label: torch.Tensor) -> Any:
        logits = logits if self.activation is None else self.activation(logits)
        total, classes = 0, label.shape[1]
        for i in range(classes):
            if i != self.ignore_indiex:
                loss = self.binarydiceloss(logits[:, i], label[:, i])
                total = total + (loss if self.weights is None else loss * self.weights[i])
        return total / classes


class FocalLoss(LossBase):
    """Cross entropy times `(1 - p) ** gamma`, so that confident predictions count for less.

    `labels` has the shape of `logits`, or holds class indices along an axis 1 of size 1.
    """

    def __init__(
        self, weight: torch.Tensor | None = None, gamma: float = 2.0, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.weight, self.gamma = weight, gamma

    def construct(self, logits: torch.Tensor, labels: torch.Tensor) -> Any:
        logits, labels = (ops.reshape(t, (*t.shape[:2], -1)) for t in (logits, labels))
        logs = ops.log_softmax(logits, 1)
        logs = (1 - ops.exp(logs)) ** self.gamma * logs
        if labels.shape[1] == 1:
            losses = ops.nll_loss(logs, labels[:, 0], self.weight, reduction="none")
        else:
            losses = -logs * (labels if self.weight is None else labels * self.weight[:, None])
        return self.get_loss(losses.mean(-1))


class CTCLoss(LossBase):
    """The connectionist temporal classification loss.

    It takes log-probabilities by time, sample and class. Sharded inputs are gathered.
    """

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction)
        self.blank, self.zero_infinity = blank, zero_infinity

    def construct(
        self,
        log_probs: torch.Tensor,
        targets: torch.Tensor,
        input_lengths: Sizes | torch.Tensor,
        target_lengths: Sizes | torch.Tensor,
    ) -> Any:
        args = log_probs, ops.cast(targets, torch.int64), input_lengths, target_lengths
        return dispatch(F.ctc_loss, (*args, self.blank, self.reduction, self.zero_infinity))
