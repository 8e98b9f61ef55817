"""Metrics of classifiers. Scores have the classes along axis 1."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._runtime.base import user_line
from ._base import Tally, one_of, require


def _share(part: Any, total: Any) -> Any:
    """A quotient that is 0 where the divisor is."""
    return part / np.where(total == 0, 1, total)


class _Classified(Tally):
    _classes = 0

    def __init__(self, eval_type: str = "classification") -> None:
        if eval_type not in ("classification", "multilabel"):
            raise TypeError(
                f"{type(self).__name__} at {user_line()} takes 'classification' or 'multilabel', "
                f"not {eval_type!r}."
            )
        self._multilabel = eval_type == "multilabel"

    def _labels(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Checks a batch. One-hot labels become indices, except with several labels a row."""
        require(self, scores.ndim > 1, f"scores with an axis of classes, not shape {scores.shape}")
        same = not self._totals or scores.shape[1] == self._classes
        require(self, same, f"{self._classes} classes as before, not {scores.shape[1]}")
        self._classes, shape = scores.shape[1], scores.shape[:1] + scores.shape[2:]
        if self._multilabel:
            require(self, np.isin(scores, (0, 1)).all() and np.isin(labels, (0, 1)).all(), "0 or 1")
            shape = scores.shape
        elif labels.shape == scores.shape:
            is_one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
            labels = labels.argmax(1) if is_one_hot else labels
        elif labels.shape == (shape[0], 1, *shape[1:]):
            labels = labels[:, 0]
        require(self, labels.shape == shape, f"labels of shape {shape}, not {labels.shape}")
        return labels


class Accuracy(_Classified):
    """The fraction of predictions that are right.

    With "multilabel", a row is right if all of its labels are.
    """

    def _measure(self, scores: np.ndarray, labels: np.ndarray) -> Any:
        labels = self._labels(scores, labels)
        right = (scores == labels).all(1) if self._multilabel else scores.argmax(1) == labels
        return right.sum(), right.size


class TopKCategoricalAccuracy(_Classified):
    """The fraction of labels that are among the `k` classes with the highest scores."""

    def __init__(self, k: int) -> None:
        super().__init__()
        if not isinstance(k, int):
            raise TypeError(f"{type(self).__name__} at {user_line()} takes an int, not {k!r}.")
        require(self, k > 0, f"a positive k, not {k}")
        self.k = k

    def _measure(self, scores: np.ndarray, labels: np.ndarray) -> Any:
        labels = self._labels(scores, labels)
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self.k]
        return (best == labels[:, None]).sum(), labels.size


class Top1CategoricalAccuracy(TopKCategoricalAccuracy):
    """The fraction of labels that are the class with the highest score."""

    def __init__(self) -> None:
        super().__init__(1)


class Top5CategoricalAccuracy(TopKCategoricalAccuracy):
    """The fraction of labels that are among the 5 classes with the highest scores."""

    def __init__(self) -> None:
        super().__init__(5)


class _Hits(_Classified):
    """Counts hits, predictions and labels: for each class, or with "multilabel" for each row."""

    def _measure(self, scores: np.ndarray, labels: np.ndarray) -> Any:
        labels, classes = self._labels(scores, labels), scores.shape[1]
        if self._multilabel:
            return [part.sum(1).ravel() for part in (scores * labels, scores, labels)]
        require(self, ((labels >= 0) & (labels < classes)).all(), f"labels below {classes}")
        chosen, labels = scores.argmax(1).ravel(), labels.ravel().astype(np.int64)
        counted = labels[chosen == labels], chosen, labels
        return [np.bincount(part, minlength=classes) for part in counted]

    def _combine(self, total: Any, new: Any) -> Any:
        return np.concatenate([total, new]) if self._multilabel else total + new

    def _score(self, hits: Any, predicted: Any, actual: Any) -> Any:
        raise NotImplementedError

    def eval(self, average: bool = False) -> Any:
        """A score for each class, or with "multilabel" each row. `average` gives their mean."""
        scores = self._score(*(total.astype(np.float64) for total in self._read()))
        return scores.mean() if average else scores


class Precision(_Hits):
    """True positives over predicted positives, for each class, or with "multilabel" each row."""

    def _score(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return _share(hits, predicted)


class Recall(_Hits):
    """True positives over actual positives, for each class, or with "multilabel" each row."""

    def _score(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return _share(hits, actual)


class Fbeta(_Hits):
    """Each class's harmonic mean of precision and recall, with recall weighted by `beta ** 2`."""

    def __init__(self, beta: float) -> None:
        super().__init__()
        require(self, beta > 0, f"a positive beta, not {beta}")
        self.beta = beta

    def _score(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return _share((1 + self.beta**2) * hits, self.beta**2 * actual + predicted)


class F1(Fbeta):
    """Each class's harmonic mean of precision and recall."""

    def __init__(self) -> None:
        super().__init__(1.0)


class ConfusionMatrix(Tally):
    """Counts of samples, with a row for each label and a column for each prediction."""

    def __init__(
        self, num_classes: int, normalize: str = "no_norm", threshold: float = 0.5
    ) -> None:
        self.num_classes, self.threshold = num_classes, threshold
        self.normalize = one_of(
            self, "normalize", normalize, ("no_norm", "target", "prediction", "all")
        )

    def _measure(self, scores: np.ndarray, labels: np.ndarray) -> Any:
        chosen, classes = scores, self.num_classes
        if scores.ndim == labels.ndim + 1:
            chosen = scores.argmax(1)
        elif scores.dtype.kind == "f":
            chosen = scores >= self.threshold
        fits = chosen.shape == labels.shape
        require(self, fits, f"a label for each prediction, not {labels.shape} for {scores.shape}")
        pairs = np.stack([labels.ravel(), chosen.ravel()]).astype(np.int64)
        require(self, ((pairs >= 0) & (pairs < classes)).all(), f"classes below {classes}")
        cells = np.bincount(pairs[0] * classes + pairs[1], minlength=classes**2)
        return (cells.reshape(classes, classes),)

    def eval(self) -> Any:
        matrix = self._read()[0].astype(np.float64)
        if self.normalize == "no_norm":
            return matrix
        axis = {"target": 1, "prediction": 0, "all": None}[self.normalize]
        return _share(matrix, matrix.sum(axis, keepdims=True))


class ROC(Tally):
    """False positive rates, true positive rates and thresholds, over all updates.

    With `class_num` above 1 each is a list, with an entry for each class against the rest.
    """

    def __init__(self, class_num: int | None = None, pos_label: int | None = None) -> None:
        self.class_num, self.pos_label = class_num, pos_label

    def _measure(self, scores: np.ndarray, labels: np.ndarray) -> Any:
        classes = scores.shape[1] if scores.ndim > labels.ndim else 1
        require(self, (self.class_num or 1) == classes, f"class_num={classes} for these scores")
        require(self, classes == 1 or self.pos_label is None, "no pos_label with several classes")
        require(self, scores.size == labels.size * classes, "a label for each prediction")
        scores = np.moveaxis(scores, 1, -1) if classes > 1 else scores
        return scores.reshape(-1, classes).copy(), labels.flatten()

    def _combine(self, total: Any, new: Any) -> Any:
        return np.concatenate([total, new])

    def _curve(self, scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, ...]:
        require(self, positive.any() and not positive.all(), "positive and negative examples")
        levels, level_of = np.unique(scores, return_inverse=True)
        rates = []
        for chosen in (~positive, positive):
            above = np.bincount(level_of[chosen], minlength=len(levels))[::-1].cumsum()
            rates.append(np.append(0, above) / above[-1])
        return *rates, np.concatenate([levels[-1:] + 1, levels[::-1]])

    def eval(self) -> Any:
        scores, labels = self._read()
        if scores.shape[1] == 1:
            wanted = 1 if self.pos_label is None else self.pos_label
            return self._curve(scores[:, 0], labels == wanted)
        curves = [self._curve(column, labels == i) for i, column in enumerate(scores.T)]
        return tuple(map(list, zip(*curves)))


def auc(x: ArrayLike, y: ArrayLike, reorder: bool = False) -> Any:
    """The area under a curve, by trapezoids."""
    x, y = np.ravel(x), np.ravel(y)
    require(auc, len(x) == len(y) > 1, f"two or more points, not {len(x)} x and {len(y)} y")
    if reorder:
        order = np.lexsort((y, x))
        x, y = x[order], y[order]
    steps = np.diff(x.astype(np.result_type(x, np.int8)))
    require(auc, (steps >= 0).all() or (steps <= 0).all(), "x in order, or reorder=True")
    return (abs(steps) * (y[1:] + y[:-1]) / 2).sum()
