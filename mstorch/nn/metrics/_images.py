"""Metrics of segmentations and images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._runtime.base import user_line
from ...common.tensor import Tensor
from ._base import Latest, Tally, one_of, require

# The first name in each line is the key in `_rates`.
_SYNONYMS = """
tpr sensitivity recall hit_rate true_positive_rate
tnr specificity selectivity true_negative_rate
ppv precision positive_predictive_value
npv negative_predictive_value
fnr miss_rate false_negative_rate
fpr fall_out false_positive_rate
fdr false_discovery_rate
for false_omission_rate
pt prevalence_threshold
ts threat_score critical_success_index csi
acc accuracy
ba balanced_accuracy
f1 f1_score
mcc matthews_correlation_coefficient
fm fowlkes_mallows_index
bm informedness bookmaker_informedness
mk markedness deltap
"""
_KEYS = {name: line.split()[0] for line in _SYNONYMS.splitlines() for name in line.split()}

# The axes, of a batch by channels, that each way to decrease reduces in turn.
_AXES = {"": (1, 0), "batch": (0,), "channel": (1,)}
_DECREASES = ("none", "mean", "sum", "mean_batch", "sum_batch", "mean_channel", "sum_channel")


def _over(part: Any, total: Any) -> Any:
    return part / np.where(total == 0, np.nan, total)


def _rates(tp: Any, fp: Any, tn: Any, fn: Any) -> dict[str, Any]:
    """From true and false positives and negatives. An undefined rate is NaN."""
    tpr, tnr = _over(tp, tp + fn), _over(tn, tn + fp)
    ppv, npv = _over(tp, tp + fp), _over(tn, tn + fn)
    return {
        "tpr": tpr,
        "tnr": tnr,
        "ppv": ppv,
        "npv": npv,
        "fnr": 1 - tpr,
        "fpr": 1 - tnr,
        "fdr": 1 - ppv,
        "for": 1 - npv,
        "pt": _over(np.sqrt(tpr * (1 - tnr)) + tnr - 1, tpr + tnr - 1),
        "ts": _over(tp, tp + fn + fp),
        "acc": _over(tp + tn, tp + fp + tn + fn),
        "ba": (tpr + tnr) / 2,
        "f1": _over(2 * tp, 2 * tp + fn + fp),
        "mcc": _over(tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))),
        "fm": np.sqrt(ppv * tpr),
        "bm": tpr + tnr - 1,
        "mk": ppv + npv - 1,
    }


class ConfusionMatrixMetric(Tally):
    """A rate from binary masks, with a channel for each class.

    As in MindSpore, it is `skip_channel=False` that leaves the first channel out. With
    `calculation_method`, the rate is taken for each row and channel, and `decrease` joins those.
    """

    def __init__(
        self,
        skip_channel: bool = True,
        metric_name: str = "sensitivity",
        calculation_method: bool = False,
        decrease: str = "mean",
    ) -> None:
        self.skip_channel, self.calculation_method = skip_channel, calculation_method
        self.metric_name = one_of(
            self, "metric_name", metric_name.lower().replace(" ", "_"), [*_KEYS]
        )
        self.decrease = one_of(self, "decrease", decrease, _DECREASES)

    def _measure(self, predicted: np.ndarray, labels: np.ndarray) -> Any:
        fits = predicted.shape == labels.shape and labels.ndim > 1
        require(self, fits, f"masks of one shape, not {predicted.shape} and {labels.shape}")
        require(self, np.isin(labels, (0, 1)).all(), "labels of 0 and 1")
        first = 0 if self.skip_channel or labels.shape[1] == 1 else 1
        predicted, labels = (a.reshape(*a.shape[:2], -1)[:, first:] for a in (predicted, labels))
        right, positive = predicted == labels, labels == 1
        kinds = right & positive, ~right & ~positive, right & ~positive, ~right & positive
        counts = [kind.sum(2, dtype=np.float64) for kind in kinds]
        if not self.calculation_method:
            return [count.sum().reshape(1) for count in counts]
        rates = _rates(*counts)[_KEYS[self.metric_name]]
        rates, defined = np.nan_to_num(rates), ~np.isnan(rates)
        how, _, along = self.decrease.partition("_")
        for axis in () if how == "none" else _AXES[along]:
            defined = (defined > 0 if how == "mean" else defined).sum(axis)
            rates = rates.sum(axis) / (np.maximum(defined, 1) if how == "mean" else 1)
        return (rates * defined).sum(), defined.sum()

    def eval(self) -> Any:
        if self.calculation_method:
            return _over(*self._read())
        return _rates(*self._read())[_KEYS[self.metric_name]]


class _Surfaces(Latest):
    """A distance between the edges of one label's regions in two masks. It needs SciPy."""

    _inputs = ("the prediction", "the truth", "a label")
    crop = False

    def __init__(self, symmetric: bool = False, distance_metric: str = "euclidean") -> None:
        choices = "euclidean", "chessboard", "taxicab"
        self.distance_metric = one_of(self, "distance_metric", distance_metric, choices)
        self.symmetric = symmetric

    def _prepared(self, inputs: Sequence[Any]) -> Sequence[Any]:
        masks, label = super()._prepared(inputs[:2]), inputs[2]
        shapes = [mask.shape for mask in masks]
        require(self, shapes[0] == shapes[1], f"masks of one shape, not {shapes}")
        require(self, any(label in mask for mask in masks), f"a mask with the label {label}")
        return [mask == label for mask in masks]

    def _measure(self, *masks: np.ndarray) -> Any:
        try:
            from scipy import ndimage
        except ImportError as error:
            raise ImportError(
                f"{type(self).__name__} at {user_line()} needs SciPy: pip install scipy"
            ) from error
        if self.crop:
            (box,) = ndimage.find_objects((masks[0] | masks[1]).astype(np.uint8))
            masks = tuple(np.atleast_1d(mask[box].squeeze()) for mask in masks)
        edges = [mask ^ ndimage.binary_erosion(mask) for mask in masks]
        if not all(edge.any() for edge in edges):
            return (np.inf,)
        ways = []
        for start, end in [edges, edges[::-1]][: 1 + self.symmetric]:
            if self.distance_metric == "euclidean":
                ways.append(ndimage.distance_transform_edt(~end)[start])
            else:
                ways.append(ndimage.distance_transform_cdt(~end, self.distance_metric)[start])
        return (self._distance(ways),)

    def _distance(self, ways: list[np.ndarray]) -> Any:
        """From the distances of one edge's points to the other edge, one way or both."""
        raise NotImplementedError


class MeanSurfaceDistance(_Surfaces):
    """The mean distance from the edge of a predicted region to that of the true one.

    `update` takes two masks and the region's label, and only the last update counts. It needs
    SciPy.
    """

    def _distance(self, ways: list[np.ndarray]) -> Any:
        return np.mean([way.mean() for way in ways])


class RootMeanSquareDistance(_Surfaces):
    """Like MeanSurfaceDistance, with the mean of the squared distances.

    As in MindSpore, the root is taken only if it is `symmetric`.
    """

    def _distance(self, ways: list[np.ndarray]) -> Any:
        square = np.mean([(way**2).mean() for way in ways])
        return np.sqrt(square) if self.symmetric else square


class HausdorffDistance(_Surfaces):
    """Like MeanSurfaceDistance, with the largest distance, or a `percentile` of the distances.

    It measures both ways unless it is `directed`.
    """

    def __init__(
        self,
        distance_metric: str = "euclidean",
        percentile: float | None = None,
        directed: bool = False,
        crop: bool = True,
    ) -> None:
        super().__init__(not directed, distance_metric)
        require(self, 0 <= (percentile or 0) <= 100, "a percentile from 0 to 100")
        self.percentile, self.crop = percentile, crop

    def _distance(self, ways: list[np.ndarray]) -> Any:
        return max(np.percentile(way, self.percentile or 100) for way in ways)


class OcclusionSensitivity(Latest):
    """For each position in an image, how far a class's score falls when it is covered there."""

    _inputs = ("a network", "a batch of one image", "its label")

    def __init__(
        self,
        pad_val: float = 0.0,
        margin: Any = 2,
        n_batch: int = 128,
        b_box: Sequence[int] | None = None,
    ) -> None:
        self.pad_val, self.margin, self.n_batch, self.b_box = pad_val, margin, n_batch, b_box

    def _prepared(self, inputs: Sequence[Any]) -> Sequence[Any]:
        label = [inputs[2]] if isinstance(inputs[2], int) else inputs[2]
        return inputs[0], self._convert_data(inputs[1]), self._convert_data(label)

    def _measure(self, network: Any, image: np.ndarray, label: np.ndarray) -> Any:
        require(self, len(image) == label.size == 1, "one image and one label")
        shape = np.array(image.shape[1:])
        box = np.array(self.b_box or [-1] * 2 * len(shape))
        require(self, len(box) == 2 * len(shape), "a first and a last position for each axis")
        first, last = np.maximum(box[::2], 0), np.where(box[1::2] < 0, shape - 1, box[1::2])
        require(self, ((first <= last) & (last < shape)).all(), "a b_box within the image")

        def scores(images: np.ndarray) -> np.ndarray:
            return self._convert_data(network(Tensor(images)))[:, int(label.item())]

        def covered(centre: np.ndarray) -> np.ndarray:
            result = image[0].copy()
            starts = np.maximum(centre - self.margin, 0)
            result[tuple(map(slice, starts, centre + self.margin))] = self.pad_val
            return result

        centres = first + np.array(list(np.ndindex(*(last - first + 1))))
        batches = np.split(centres, range(self.n_batch, len(centres), self.n_batch))
        left = np.concatenate([scores(np.stack([*map(covered, batch)])) for batch in batches])
        return ((scores(image)[0] - left).reshape(last - first + 1).squeeze(),)
