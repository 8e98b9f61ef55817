"""Data sets, samplers and transforms. Orders and shapes are those that MindSpore 2.10 gives."""

import gzip
import io
import itertools

import numpy as np
import pytest
import torch

import mstorch as ms
import mstorch.dataset as ds
from mstorch.communication import get_rank
from mstorch.dataset import transforms, vision
from support import on_ranks

Image = pytest.importorskip("PIL.Image")

IMAGE = np.random.RandomState(0).randint(0, 256, (5, 7, 3)).astype(np.uint8)


def table(data):
    return [[value.tolist() for value in row] for row in data]


def column(data):
    return [row[0] for row in table(data)]


def numbers(count=10, **options):
    return ds.NumpySlicesDataset(np.arange(count), ["a"], **options)


def three():
    arrays = {name: np.arange(3) + 10 * i for i, name in enumerate("abc")}
    return ds.NumpySlicesDataset(arrays, shuffle=False)


def counting(count=10):
    buffer = np.zeros((), int)
    for buffer[()] in range(count):
        yield buffer


@pytest.mark.parametrize("source", [lambda: list(range(10)), lambda: counting, counting])
def test_shards_take_turns_and_are_padded_with_the_first_rows(source):
    shards = [
        ds.GeneratorDataset(source(), "a", shuffle=False, num_shards=4, shard_id=i).batch(5)
        for i in range(4)
    ]
    assert [len(shard) for shard in shards] == [1] * 4
    for _ in range(2):
        assert [column(s)[0] for s in shards] == [[0, 4, 8], [1, 5, 9], [2, 6, 0], [3, 7, 1]]


def test_more_shards_than_rows():
    for source in [0, 1], lambda: counting(2):
        shards = [
            ds.GeneratorDataset(source, "a", shuffle=False, num_shards=5, shard_id=i)
            for i in range(5)
        ]
        assert [column(shard) for shard in shards] == [[0], [1], [0], [1], [0]]


def test_the_shards_of_an_augmented_data_set_join_to_one_device_s():
    images = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 3), dtype=np.uint8)

    def epochs(**shard):
        steps = [vision.RandomCrop(4, 1), vision.RandomHorizontalFlip(), vision.CutOut(2)]
        data = ds.NumpySlicesDataset(images, **shard).map(steps)
        if shard.get("shard_id") == 0:
            next(iter(data)), data.output_shapes()
        return np.array([column(data), column(data)])

    want = epochs()
    assert not np.array_equal(np.sort(want[0], 0), np.sort(want[1], 0))
    for rank, got in enumerate(on_ranks(lambda: epochs(num_shards=3, shard_id=get_rank()), 3)):
        np.testing.assert_array_equal(got, want[:, rank::3])


def test_the_seed_decides_the_order():
    def order(seed, setter):
        setter(seed)
        return column(numbers(30).shuffle(4))

    for setter in ms.set_seed, ds.config.set_seed:
        a, b, c = (ms.simulate(lambda: order(s, setter), 1)[0] for s in (1, 1, 2))  # noqa: B023
        assert a == b != c and sorted(c) == list(range(30))


def test_samplers():
    class Backwards(ds.Sampler):
        def __iter__(self):
            return iter(range(self.dataset_size - 1, -1, -3))

    def picked(sampler):
        data = numbers(sampler=sampler)
        assert len(data) == len(column(data))
        return column(data)

    assert picked(Backwards()) == [9, 6, 3, 0]
    assert picked(ds.SequentialSampler(7, 2)) == [7, 8]
    assert picked(iter([4, 2])) == picked(ds.SubsetSampler([4, 2])) == [4, 2]
    assert sorted(picked(ds.SubsetRandomSampler([5, 1, 3]))) == [1, 3, 5]
    assert picked(ds.DistributedSampler(4, 0, False, offset=1)) == [3, 7]
    assert set(picked(ds.WeightedRandomSampler([0, 1, 0, 1]))) == {1, 3}
    assert len(set(picked(ds.RandomSampler(True)))) < 10
    chained = numbers(sampler=Backwards())
    chained.add_sampler(ds.DistributedSampler(2, 1, False))
    assert column(chained) == [6, 0]


@pytest.mark.parametrize(
    ("step", "names", "rows"),
    [
        (lambda d: d.map(lambda x: x * 2).skip(2), "abc", [[4, 12, 22]]),
        (lambda d: d.map(lambda x: x * 2, "b", "z").take(1), "azc", [[0, 20, 20]]),
        (
            lambda d: d.map(transforms.Duplicate(), "b", ["y", "z"]).take(1),
            "yzac",
            [[10, 10, 0, 20]],
        ),
        (lambda d: d.map([np.add, np.negative], ["c", "b"], "y").take(1), "ya", [[-30, 0]]),
        (lambda d: d.filter(lambda b: b > 11, "b"), "abc", [[2, 12, 22]]),
        (lambda d: d.project(["c", "a"]).rename("a", "x").skip(2), "cx", [[22, 2]]),
        (lambda d: d.project("a").repeat(2).batch(4), "a", [[[0, 1, 2, 0]], [[1, 2]]]),
        (lambda d: d.project("a").batch(2, True).repeat(2), "a", [[[0, 1]], [[0, 1]]]),
        (lambda d: d.project("a").repeat().take(4), "a", [[0], [1], [2], [0]]),
        (lambda d: d.project("a").batch(lambda i: i.get_batch_num() + 1), "a", [[[0]], [[1, 2]]]),
        (
            lambda d: d.project("b").batch(
                3, per_batch_map=lambda b, i: b[::-1], output_columns="r"
            ),
            "r",
            [[[12, 11, 10]]],
        ),
        (lambda d: ds.zip((d.project("c"), numbers(2, shuffle=False))), "ca", [[20, 0], [21, 1]]),
        (lambda d: (d.take(1) + d.skip(2)).project("b"), "b", [[10], [12]]),
        (
            lambda d: d.project("a").skip(1).flat_map(lambda a: numbers(a, shuffle=False)),
            "a",
            [[0], [0], [1]],
        ),
    ],
)
def test_steps(step, names, rows):
    data = step(three())
    assert (data.get_col_names(), table(data), len(data)) == (list(names), rows, len(rows))


@pytest.mark.parametrize("data", [numbers(), numbers().map(np.positive)])
def test_the_parts_of_a_split_never_mix(data):
    parts = data.split([0.33, 0.33, 0.34])
    first = [set(column(part)) for part in parts]
    assert [len(part) for part in first] == [4, 3, 3] and set().union(*first) == set(range(10))
    assert [set(column(part)) for part in parts] == first


def test_iterators_and_descriptions():
    data = ds.GeneratorDataset(
        [(np.ones(2, "f"), "word", {"k": i}) for i in range(4)],
        ["x", "text", "more"],
        shuffle=False,
    ).batch(2)
    row = next(data.create_dict_iterator())
    assert isinstance(row["x"], ms.Tensor) and row["x"].dtype == ms.float32
    assert (row["text"].tolist(), row["more"]["k"].tolist()) == (["word"] * 2, [0, 1])
    assert (data.output_shapes()[:2], data.output_types()[0]) == ([[2, 2], [2]], np.float32)
    twice = data.create_tuple_iterator(["x"], num_epochs=2, output_numpy=True)
    assert [len(list(twice)) for _ in range(3)] == [2, 2, 0]


def test_torch_data_sets_are_sources():
    source = torch.utils.data.TensorDataset(torch.arange(4), torch.arange(4.0) * 2)
    assert table(ds.GeneratorDataset(source, ["a", "b"], sampler=[3])) == [[3, 6.0]]
    batched = ds.GeneratorDataset(source, ["a", "b"], batch_sampler=[[0, 2], [1]])
    assert table(batched) == [[[0, 2], [0.0, 4.0]], [[1], [2.0]]]


def test_writing_to_a_row_leaves_the_source_as_it_was():
    data = numbers(3, shuffle=False).map(lambda x: x.__iadd__(1))
    for (value,) in numbers(3).create_tuple_iterator(output_numpy=True):
        value += 1
    assert column(data) == column(data) == [1, 2, 3]


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    pack = gzip.compress if path.suffix == ".gz" else bytes
    path.write_bytes(pack(header + array.tobytes()))


@pytest.fixture
def digits(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (5, 28, 28), dtype=np.uint8)
    for name, part, ending in ("t10k", slice(2), ".gz"), ("train", slice(2, 5), ""):
        write_idx(tmp_path / f"{name}-images-idx3-ubyte{ending}", images[part])
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte{ending}", np.arange(5, dtype="u1")[part])
    return images


def test_mnist(tmp_path, digits):
    steps = [vision.Rescale(1 / 255, 0), vision.Normalize((0.1,), (0.3,)), vision.HWC2CHW()]
    data = ds.MnistDataset(tmp_path, "train", shuffle=False)
    assert (data.output_shapes(), data.output_types()) == ([[28, 28, 1], []], [np.uint8, np.uint32])
    ((images, labels),) = data.map(steps).map(transforms.TypeCast(ms.int32), "label").batch(4)
    np.testing.assert_allclose(images[:, 0], (digits[2:] / 255 - 0.1) / 0.3, atol=1e-6)
    assert (labels.tolist(), labels.dtype) == ([2, 3, 4], ms.int32)
    assert len(ds.MnistDataset(str(tmp_path))) == 5


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("train-images-idx3-ubyte", lambda data: data[:-1]),
        ("train-images-idx3-ubyte", lambda data: data[:6]),
        ("train-images-idx3-ubyte", lambda data: data[:4] + b"\xff" * 4 + data[8:]),
        ("train-labels-idx1-ubyte", lambda data: b"text" + data[4:]),
        ("train-labels-idx1-ubyte", lambda data: data[:7] + b"\2" + data[8:-1]),
        ("t10k-images-idx3-ubyte.gz", lambda data: data[:-9]),
    ],
)
def test_a_damaged_file_is_named(tmp_path, digits, name, damage):
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(RuntimeError, match=rf"test_dataset\.py.*{name}"):
        ds.MnistDataset(tmp_path)


def test_cifar(tmp_path):
    records = np.random.default_rng(0).integers(0, 10, (3, 3074), dtype=np.uint8)
    records[:, 1:].tofile(tmp_path / "data_batch_1.bin")
    records.tofile(tmp_path / "train.bin")
    ((images, labels),) = ds.Cifar10Dataset(tmp_path, shuffle=False).batch(3)
    assert labels.tolist() == records[:, 1].tolist()
    assert images[2, 4, 5].tolist() == records[2, 2 + 4 * 32 + 5 :: 1024].tolist()
    hundred = ds.Cifar100Dataset(tmp_path, shuffle=False).project(["coarse_label", "fine_label"])
    assert table(hundred) == records[:, :2].tolist()
    records.tofile(tmp_path / "test_batch.bin")
    with pytest.raises(RuntimeError, match=r"3073 bytes in .*test_batch\.bin"):
        ds.Cifar10Dataset(tmp_path)


def test_a_folder_of_images(tmp_path):
    stream = io.BytesIO()
    Image.fromarray(IMAGE).save(stream, "png")
    for name, data in ("cat", stream.getvalue()), ("dog", stream.getvalue()[:60]):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").write_bytes(data)
    data = ds.ImageFolderDataset(tmp_path, shuffle=False)
    assert data.get_class_indexing() == {"cat": 0, "dog": 1}
    assert table(data.take(1).map(vision.Decode())) == [[IMAGE.tolist(), 0]]
    assert data.map(vision.RandomCropDecodeResize(4)).output_shapes()[0] == [4, 4, 3]
    with pytest.raises(RuntimeError, match=r"dog.1\.png"):
        table(ds.ImageFolderDataset(tmp_path, decode=True))


@pytest.mark.parametrize(
    ("mode", "want"),
    [
        ("LINEAR", [[139, 139, 100, 150], [146, 148, 135, 178], [69, 125, 96, 89]]),
        ("NEAREST", [[172, 192, 211, 216], [39, 88, 9, 254], [114, 34, 38, 105]]),
        ("CUBIC", [[137, 134, 89, 157], [141, 156, 129, 182], [60, 132, 90, 85]]),
        ("AREA", [[132, 131, 130, 163], [109, 112, 133, 164], [69, 104, 89, 90]]),
    ],
)
def test_resize_is_within_one_level_of_mindspore_s(mode, want):
    resized = vision.c_transforms.Resize(3, vision.Inter[mode])(IMAGE)
    assert resized.dtype == np.uint8
    np.testing.assert_allclose(resized[..., 0].astype(int), want, atol=1)


@pytest.mark.parametrize(
    ("transform", "want"),
    [
        (vision.CenterCrop(2), IMAGE[1:3, 2:4]),
        (vision.CenterCrop(8), np.pad(IMAGE, ((2, 1), (1, 0), (0, 0)))),
        (vision.Crop((1, 2), (3, 4)), IMAGE[1:4, 2:6]),
        (vision.Pad((1, 2), 9), np.pad(IMAGE, ((2, 2), (1, 1), (0, 0)), constant_values=9)),
        (vision.Pad((0, 1, 0, 0), 0, vision.Border.EDGE), IMAGE[[0, 0, 1, 2, 3, 4]]),
        (vision.RandomHorizontalFlip(1), IMAGE[:, ::-1]),
        (vision.RandomVerticalFlip(0), IMAGE),
        (vision.RandomResizedCrop((5, 7), (1, 1), (1.4, 1.4)), IMAGE),
        (vision.RandomColorAdjust(brightness=(2, 2)), np.minimum(2 * IMAGE.astype(int), 255)),
        (vision.SlicePatches(2, 1, vision.SliceMode.DROP), [IMAGE[:2], IMAGE[2:4]]),
        (vision.Normalize([1, 2, 3], [2, 4, 8]), (IMAGE - [1.0, 2, 3]) / [2, 4, 8]),
        (
            transforms.Compose([vision.ToPIL(), vision.VerticalFlip(), vision.ToTensor()]),
            IMAGE[::-1].transpose(2, 0, 1) / 255,
        ),
        (transforms.RandomApply([transforms.Fill(3)], 0), IMAGE),
        (
            transforms.RandomOrder([vision.VerticalFlip(), vision.HorizontalFlip()]),
            IMAGE[::-1, ::-1],
        ),
        (transforms.PadEnd([2, None, 4], 1), np.dstack([IMAGE[:2], np.ones((2, 7))])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_transforms(transform, want):
    np.testing.assert_allclose(transform(IMAGE), want, rtol=1e-6)


def test_one_hot():
    assert transforms.OneHot(3)(np.array([[1], [2]])).tolist() == [[0, 1, 0], [0, 0, 1]]
    np.testing.assert_allclose(transforms.OneHot(2, 0.2)(1), [0.1, 0.9])


def test_random_crops_reach_every_place():
    data = ds.NumpySlicesDataset(np.tile(np.arange(9).reshape(3, 3), (60, 1, 1)))
    corners = {crop[0][0] for crop in column(data.map(vision.RandomCrop(2)))}
    assert corners == {3 * i + j for i, j in itertools.product((0, 1), repeat=2)}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: numbers(num_shards=2), "both num_shards and shard_id"),
        (lambda: numbers(num_shards=2, shard_id=2), "shard_id below 2"),
        (lambda: numbers(sampler=[1], shuffle=True), "either a sampler"),
        (lambda: numbers(sampler=[10]), "indices from 0 to 9"),
        (lambda: numbers().batch(0), "batch_size to be at least 1"),
        (lambda: numbers().map(abs, "b"), r"one of \['a'\], not 'b'"),
        (lambda: numbers().map(lambda x: (x, x)), "a value for each of the columns"),
        (lambda: numbers().map(np.arange).batch(3), "rows of one shape in 'a'"),
        (lambda: numbers().map(transforms.OneHot(4)), "labels from 0 to 3"),
        (lambda: numbers().map(vision.Resize(4)), "a decoded image"),
        (lambda: numbers().zip(numbers()), "column names that differ"),
        (lambda: numbers().split([3, 3]), "add up to 10"),
        (lambda: ds.NumpySlicesDataset(([1, 2], [1])), "the same positive number of rows"),
        (lambda: ds.GeneratorDataset([1.5], "a", [ms.int32]), "column_types"),
        (lambda: ds.MnistDataset(None), "a folder as dataset_dir"),
        (lambda: vision.RandomCrop(6)(IMAGE), "room for"),
    ],
)
def test_bad_arguments_name_the_line(make, words):
    with pytest.raises(ValueError, match=rf"test_dataset\.py.*{words}"):
        table(make())


def test_map_takes_a_callable_whose_class_has_no_module_name():
    class Compiled:  # So are the functions of many packages that Cython has built.
        __module__ = property(lambda _: "elsewhere")

        def __call__(self, value):
            return value + 1

    assert column(numbers(3, shuffle=False).map(Compiled())) == [1, 2, 3]
