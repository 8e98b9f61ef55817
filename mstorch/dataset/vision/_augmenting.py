"""Transforms that pick among others, erase a part of an image, or mix the images of a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import sqrt
from typing import Any

import numpy as np

from .._checks import count, require
from .._random import draws
from .._rows import as_array
from ..transforms import Compose, RandomApply, RandomChoice
from .utils import ImageBatchFormat

Transform = Callable[..., Any]


class RandomSelectSubpolicy(RandomChoice):
    """Picks one list of pairs (transform, probability), and applies each with its probability."""

    def __init__(self, policy: Sequence[Sequence[tuple[Transform, float]]]) -> None:
        super().__init__([Compose([RandomApply([t], p) for t, p in pairs]) for pairs in policy])


class UniformAugment(Compose):
    """Picks `num_ops` of the transforms, and applies each with a probability of one half."""

    def __init__(self, transforms: Sequence[Transform], num_ops: int = 2) -> None:
        super().__init__(transforms)
        self.num_ops = count(self, "num_ops", num_ops)
        require(self, num_ops <= len(transforms), f"at least {num_ops} transforms")

    def _chosen(self) -> Sequence[Transform]:
        picked = draws().choice(len(self.transforms), self.num_ops, replace=False)
        return [self.transforms[i] for i in sorted(picked) if draws().random() < 0.5]


class RandomErasing:
    """With probability `prob`, fills a random box of an image that has its channels first.

    `value` is a number, one for each channel, or "random" for standard normal noise.
    """

    def __init__(
        self,
        prob: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | str | Sequence[float] = 0,
        inplace: bool = False,
        max_attempts: int = 10,
    ) -> None:
        require(self, 0 <= prob <= 1, f"a prob from 0 to 1, not {prob}")
        ordered = 0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]
        require(self, ordered, "scale and ratio as (least, most), both positive")
        require(self, not isinstance(value, str) or value == "random", "numbers or 'random'")
        self.prob, self.scale, self.ratio, self.value = prob, scale, ratio, value
        self.inplace, self.max_attempts = inplace, count(self, "max_attempts", max_attempts)

    def __call__(self, image: Any) -> np.ndarray:
        image, rng = as_array(image), draws()
        require(self, image.ndim == 3, f"an image with 3 axes, not shape {image.shape}")
        _, height, width = image.shape
        for _ in range(self.max_attempts if rng.random() < self.prob else 0):
            share, ratio = (rng.uniform(ends[0], ends[1]) for ends in (self.scale, self.ratio))
            wide = round(sqrt(height * width * share * ratio))
            if (tall := round(wide / ratio)) < height and wide < width:
                image = image if self.inplace else image.copy()
                top, left = rng.integers((height - tall, width - wide), endpoint=True)
                box = image[:, top : top + tall, left : left + wide]
                is_noise = isinstance(self.value, str)
                box[...] = (
                    rng.normal(size=box.shape) if is_noise else np.reshape(self.value, (-1, 1, 1))
                )
                break
        return image


class MixUpBatch:
    """Blends each image of a batch, and its one-hot label, with another. Map it over both."""

    def __init__(self, alpha: float = 1.0) -> None:
        require(self, alpha > 0, f"a positive alpha, not {alpha}")
        self.alpha = alpha

    def __call__(self, images: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
        images, labels = as_array(images), as_array(labels)
        fits = images.ndim == 4 and labels.ndim > 1 and len(images) == len(labels)
        require(self, fits, f"a batch with one-hot labels, not {images.shape} and {labels.shape}")
        others = draws().permutation(len(images))
        mixed, kept = self._mixed(images, others)
        kept = np.reshape(kept, (-1, *[1] * (labels.ndim - 1)))
        return mixed, (kept * labels + (1 - kept) * labels[others]).astype(np.float32)

    def _mixed(self, images: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The new images, and the share of each that is its own."""
        kept, own = draws().beta(self.alpha, self.alpha), images.astype(np.float32)
        return (own + (1 - kept) * (own[others] - own)).astype(images.dtype), np.array(kept)


class CutMixBatch(MixUpBatch):
    """With probability `prob`, gives an image a box of another, and as much of its label."""

    def __init__(
        self, image_batch_format: ImageBatchFormat, alpha: float = 1.0, prob: float = 1.0
    ) -> None:
        super().__init__(alpha)
        require(self, 0 <= prob <= 1, f"a prob from 0 to 1, not {prob}")
        self.image_batch_format, self.prob = ImageBatchFormat(image_batch_format), prob

    def _mixed(self, images: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        result, kept, rng = images.copy(), np.ones(len(images)), draws()
        channels = 1 if self.image_batch_format == ImageBatchFormat.NCHW else 3
        new, old = np.moveaxis(result, channels, 3), np.moveaxis(images, channels, 3)
        size = np.array(old.shape[1:3])
        for i in np.flatnonzero(rng.random(len(images)) < self.prob):
            reach = (size * sqrt(1 - rng.beta(self.alpha, self.alpha))).astype(int) // 2
            centre = rng.integers(size)
            low, high = np.maximum(centre - reach, 0), np.minimum(centre + reach, size)
            box = tuple(map(slice, low, high))
            new[i][box], kept[i] = old[others[i]][box], 1 - (high - low).prod() / size.prod()
        return result, kept
