"""Losses. A sum or mean is that of the global tensor, however it is sharded."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ..._rules.pointwise import losses as formulas
from ..._rules.pointwise.losses import pointwise_loss
from ..._rules.reduction import class_losses
from .._arguments import choice, shape_of, within
from .._types import Result
from ..primitive import Primitive

REDUCTIONS = "mean", "sum", "none"


class _Loss(Primitive):
    _reductions: tuple[str, ...] = REDUCTIONS

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = choice(self, "reduction", reduction, self._reductions)

    def _reduce(self, formula: Any, *args: Any) -> Any:
        return self._run(pointwise_loss, formula, self.reduction, *args)


class L2Loss(Primitive):
    """Half the sum of the squares."""

    def __call__(self, input_x: torch.Tensor) -> Result:
        return self._run(pointwise_loss, formulas.half_square, "sum", input_x)


class SigmoidCrossEntropyWithLogits(Primitive):
    """The binary cross entropy of each logit, without reduction."""

    def __call__(self, logits: torch.Tensor, label: torch.Tensor) -> Result:
        return self._run(pointwise_loss, formulas.logit_entropy, "none", logits, label)


class BCEWithLogitsLoss(_Loss):
    """Binary cross entropy on logits, with optional weights for elements and positives."""

    def __call__(
        self,
        input: torch.Tensor,
        target: torch.Tensor,
        weight: torch.Tensor | None = None,
        posWeight: torch.Tensor | None = None,
    ) -> Result:
        return self._reduce(formulas.logit_entropy, input, target, weight, posWeight)


class BinaryCrossEntropy(_Loss):
    """Binary cross entropy on probabilities, with optional weights."""

    def __call__(
        self, input: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None = None
    ) -> Result:
        return self._reduce(formulas.binary_entropy, input, target, weight)


class SoftMarginLoss(_Loss):
    """The logistic loss `log(1 + exp(-target * input))`, for targets of 1 and -1."""

    def __call__(self, input: torch.Tensor, target: torch.Tensor) -> Result:
        return self._reduce(formulas.soft_margin, input, target)


class SmoothL1Loss(_Loss):
    """A loss that is quadratic for errors below `beta` and linear above. Unreduced by default."""

    def __init__(self, beta: float = 1.0, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.beta = within(self, "beta", beta, 0)

    def __call__(self, prediction: torch.Tensor, target: torch.Tensor) -> Result:
        return self._reduce(formulas.smooth_l1, prediction, target, self.beta)


class KLDivLoss(_Loss):
    """KL divergence from log-probabilities. "batchmean" divides the sum by the batch size."""

    _reductions = (*REDUCTIONS, "batchmean")

    def __call__(self, logits: torch.Tensor, labels: torch.Tensor) -> Result:
        if self.reduction != "batchmean":
            return self._reduce(formulas.divergence, logits, labels)
        total = self._run(pointwise_loss, formulas.divergence, "sum", logits, labels)
        return total / logits.shape[0] if logits.ndim else total


class NLLLoss(_Loss):
    """The negative log-likelihood, and the total weight of the labels that are not ignored."""

    def __init__(self, reduction: str = "mean", ignore_index: int = -100) -> None:
        super().__init__(reduction)
        self.ignore_index = ignore_index

    def __call__(
        self, logits: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor
    ) -> tuple[Result, Result]:
        options = self.ignore_index, self.reduction, 0, True
        return self._run(class_losses.nll_loss, logits, labels, weight, *options)


class SparseSoftmaxCrossEntropyWithLogits(Primitive):
    """The mean loss for class indices, or with `is_grad` its gradient."""

    def __init__(self, is_grad: bool = False) -> None:
        super().__init__()
        self.is_grad = is_grad

    def __call__(self, logits: torch.Tensor, labels: torch.Tensor) -> Result:
        shape_of(self, logits, 2)
        shape_of(self, labels, 1)
        func = class_losses.cross_entropy_slope if self.is_grad else F.cross_entropy
        return self._run(func, logits, labels.to(torch.int64))


__all__ = [
    "BCEWithLogitsLoss",
    "BinaryCrossEntropy",
    "KLDivLoss",
    "L2Loss",
    "NLLLoss",
    "SigmoidCrossEntropyWithLogits",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "SparseSoftmaxCrossEntropyWithLogits",
]
