"""Metrics of losses, regressions and text."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._base import Latest, Tally, one_of, require


class Loss(Tally):
    """The mean of the batches' mean losses."""

    _inputs = ("the loss",)

    def _measure(self, loss: np.ndarray) -> Any:
        return np.float64(loss.mean()), 1


class MAE(Tally):
    """The sum of the absolute errors, divided by the number of rows."""

    _power = 1

    def _measure(self, predicted: np.ndarray, labels: np.ndarray) -> Any:
        fits = predicted.size == labels.size
        require(self, fits, f"labels like the predictions, {predicted.shape}, not {labels.shape}")
        errors = abs(labels.reshape(predicted.shape).astype(np.float64) - predicted)
        return (errors**self._power).sum(), len(labels)


class MSE(MAE):
    """The sum of the squared errors, divided by the number of rows."""

    _power = 2


class Dice(Tally):
    """The Dice coefficient, which measures the overlap of predictions and labels.

    As in MindSpore, the sum of the batches' coefficients, divided by the number of rows.
    """

    def __init__(self, smooth: float = 1e-5) -> None:
        require(self, smooth > 0, f"a positive smooth, not {smooth}")
        self.smooth = smooth

    def _measure(self, predicted: np.ndarray, labels: np.ndarray) -> Any:
        fits = predicted.shape == labels.shape
        require(self, fits, f"labels like the predictions, {predicted.shape}, not {labels.shape}")
        a, b = (part.ravel().astype(np.float64) for part in (predicted, labels))
        return float(2 * (a @ b) / (a @ a + b @ b + self.smooth)), len(labels)


class Perplexity(Tally):
    """The exponential of the mean cross entropy, from probabilities with the classes last."""

    def __init__(self, ignore_label: int | None = None) -> None:
        self.ignore_label = ignore_label

    def _measure(self, chances: np.ndarray, labels: np.ndarray) -> Any:
        chances, labels = chances.reshape(-1, chances.shape[-1]), labels.ravel().astype(np.int64)
        require(self, len(chances) == len(labels), f"{len(chances)} labels, not {len(labels)}")
        rows = np.flatnonzero(labels != self.ignore_label)
        known = ((labels[rows] >= 0) & (labels[rows] < chances.shape[1])).all()
        require(self, known, f"labels below {chances.shape[1]}")
        return -np.log(np.maximum(chances[rows, labels[rows]], 1e-10)).sum(dtype=float), len(rows)

    def eval(self) -> float:
        require(self, self._read()[1], "a label that is not ignored")
        return math.exp(super().eval())


class CosineSimilarity(Latest):
    """The cosines, or dot products, of all pairs of rows in the last update."""

    _inputs = ("the rows",)

    def __init__(
        self, similarity: str = "cosine", reduction: str = "none", zero_diagonal: bool = True
    ) -> None:
        self.similarity = one_of(self, "similarity", similarity, ("cosine", "dot"))
        self.reduction = one_of(self, "reduction", reduction, ("none", "sum", "mean"))
        self.zero_diagonal = zero_diagonal

    def _measure(self, rows: np.ndarray) -> Any:
        if self.similarity == "cosine":
            rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        pairs = rows @ rows.T
        if self.zero_diagonal:
            np.fill_diagonal(pairs, 0)
        return (pairs if self.reduction == "none" else getattr(pairs, self.reduction)(-1),)


def _grams(words: Sequence[Any], length: int) -> Counter[Any]:
    return Counter(zip(*(words[start:] for start in range(length))))


class BleuScore(Tally):
    """The BLEU score of sentences given as lists of words, each against a list of references."""

    _inputs = ("the candidates", "their references")

    def __init__(self, n_gram: int = 4, smooth: bool = False) -> None:
        self.n_gram, self.smooth = one_of(self, "n_gram", n_gram, range(1, 5)), smooth

    def _prepared(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [part.tolist() if hasattr(part, "tolist") else part for part in inputs]

    def _measure(self, candidates: Sequence[Any], references: Sequence[Any]) -> Any:
        require(self, len(candidates) == len(references), "references for each candidate")
        matched, total, expected = np.zeros(self.n_gram), np.zeros(self.n_gram), 0
        for words, options in zip(candidates, references):
            expected += min(map(len, options), key=lambda n: abs(n - len(words)))
            for i in range(self.n_gram):
                own, allowed = _grams(words, i + 1), Counter[Any]()
                for option in options:
                    allowed |= _grams(option, i + 1)
                matched[i] += (own & allowed).total()
                total[i] += own.total()
        return matched, total, expected

    def eval(self) -> Any:
        matched, total, expected = self._read()
        if not matched.all():
            return np.float64(0)
        precisions = (matched + self.smooth) / (total + self.smooth)
        return np.exp(np.log(precisions).mean() + min(0, 1 - expected / total[0]))
