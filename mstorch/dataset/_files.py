"""Data sets from files: MNIST, CIFAR and folders of images."""

from __future__ import annotations

import gzip
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ._checks import listed, require
from ._rows import Row
from ._sources import Indexed, sampler_for
from .samplers import Sampler
from .vision import Decode


def _folder(caller: Any, dataset_dir: Any) -> Path:
    exists = isinstance(dataset_dir, (str, os.PathLike)) and Path(dataset_dir).is_dir()
    require(caller, exists, f"a folder as dataset_dir, and {dataset_dir!r} is none")
    return Path(dataset_dir)


class VisionBaseDataset(Indexed):
    """A source of images."""


class _InMemoryImages(VisionBaseDataset):
    """Images and labels in a few files, which are read into memory at once."""

    _names: tuple[str, ...] = ("image", "label")
    _patterns: dict[str, str]  # of the file names, by usage

    def __init__(
        self,
        dataset_dir: str | os.PathLike[str],
        usage: str | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[Any] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: Any = None,
    ) -> None:
        folder = _folder(self, dataset_dir)
        known = usage in (None, "all", *self._patterns)
        require(self, known, f"'train', 'test' or 'all' as usage, not {usage!r}")
        patterns = [p for name, p in self._patterns.items() if usage in (None, "all", name)]
        paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
        paths = [p for p in paths if p.suffix != ".gz" or p.with_suffix("") not in paths]
        require(self, paths, f"files named {' or '.join(patterns)} in {folder}")
        arrays = [np.concatenate(parts) for parts in zip(*map(self._read, paths))]
        order = sampler_for(self, num_samples, shuffle, sampler, num_shards, shard_id)
        super().__init__(
            self._names,
            lambda i: tuple(a[i, ...] for a in arrays),
            len(arrays[0]),
            order,
            num_parallel_workers,
        )

    def _read(self, path: Path) -> Sequence[np.ndarray]:
        raise NotImplementedError


class MnistDataset(_InMemoryImages):
    """Reads MNIST's IDX files, plain or gzipped.

    The columns are "image", 28 x 28 x 1 of uint8, and "label", of uint32.
    """

    _patterns = {"train": "train-images*", "test": "t10k-images*"}  # noqa: RUF012

    def _read(self, path: Path) -> Sequence[np.ndarray]:
        beside = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
        require(self, beside.is_file(), f"the labels of {path} in {beside}")
        images, labels = self._idx(path, 3), self._idx(beside, 1)
        require(self, images.shape[1:] == (28, 28), f"images of 28 x 28 pixels in {path}")
        same = len(labels) == len(images)
        require(self, same, f"{len(images)} labels in {beside}, not {len(labels)}")
        return images[..., None], labels.astype(np.uint32)

    def _idx(self, path: Path, dims: int) -> np.ndarray:
        data, start = path.read_bytes(), 4 + 4 * dims
        try:
            data = gzip.decompress(data) if path.suffix == ".gz" else data
        except (OSError, EOFError, zlib.error) as error:
            require(self, False, f"an intact gzip file, and {path} is none: {error}")
        is_idx = data[:4] == bytes([0, 0, 8, dims]) and len(data) >= start
        require(self, is_idx, f"an IDX file of bytes with {dims} axes, and {path} is none")
        shape = np.frombuffer(data[4:start], ">u4").tolist()
        size = start + prod(shape)
        require(self, len(data) == size, f"{size} bytes in {path}, which has {len(data)}")
        return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


class FashionMnistDataset(MnistDataset):
    """Reads Fashion-MNIST, which has the files and columns of MnistDataset."""


class Cifar10Dataset(_InMemoryImages):
    """Reads the binary CIFAR-10. "image" is 32 x 32 x 3 of uint8, and "label" is of uint32."""

    _patterns = {"train": "data_batch*.bin", "test": "test_batch*.bin"}  # noqa: RUF012
    _label_counts: tuple[int, ...] = (10,)

    def _read(self, path: Path) -> Sequence[np.ndarray]:
        data, start = np.fromfile(path, np.uint8), len(self._label_counts)
        width = start + 3 * 32 * 32
        complete = len(data) and len(data) % width == 0
        require(self, complete, f"records of {width} bytes in {path}, which has {len(data)} bytes")
        records = data.reshape(-1, width)
        labels = records[:, :start].astype(np.uint32)
        known = (labels < self._label_counts).all()
        require(self, known, f"labels below {self._label_counts[-1]} in {path}")
        return records[:, start:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), *labels.T


class Cifar100Dataset(Cifar10Dataset):
    """Like Cifar10Dataset, with the columns "image", "coarse_label" and "fine_label"."""

    _names = ("image", "coarse_label", "fine_label")
    _patterns = {"train": "train*.bin", "test": "test*.bin"}  # noqa: RUF012
    _label_counts = (20, 100)


class ImageFolderDataset(VisionBaseDataset):
    """A folder for each class. "image" is a file's bytes unless decoded, and "label" is int32."""

    def __init__(
        self,
        dataset_dir: str | os.PathLike[str],
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[Any] | None = None,
        extensions: Sequence[str] | None = None,
        class_indexing: dict[str, int] | None = None,
        decode: bool = False,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: Any = None,
        decrypt: Callable[[str], bytes] | None = None,
    ) -> None:
        folder = _folder(self, dataset_dir)
        names = sorted(path.name for path in folder.iterdir() if path.is_dir())
        classes = class_indexing or {name: label for label, name in enumerate(names)}
        files = [
            (path, classes[name])
            for name in names
            if name in classes
            for path in sorted((folder / name).iterdir())
            if path.is_file() and (not extensions or path.suffix in extensions)
        ]
        require(self, files, f"a folder of images for each class in {folder}")

        def fetch(index: int) -> Row:
            path, label = files[index]
            image = np.frombuffer(decrypt(str(path)) if decrypt else path.read_bytes(), np.uint8)
            return Decode()._of(image, str(path)) if decode else image, np.array(label, np.int32)

        order = sampler_for(self, num_samples, shuffle, sampler, num_shards, shard_id)
        how = num_parallel_workers, tuple(listed(decrypt))
        super().__init__(("image", "label"), fetch, len(files), order, *how)
        self._classes = classes
