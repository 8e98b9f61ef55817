"""MindRecord and TFRecord files."""

import gzip
import json
import os
import sqlite3
import struct
import tracemalloc
import zipfile
import zlib
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import mstorch as ms
import mstorch.dataset as ds
from mstorch.dataset._records import order
from mstorch.dataset._records.crc32c import crc32c
from mstorch.mindrecord import FileReader, FileWriter
from support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SCHEMA = {
    "id": {"type": "int32"},
    "offset": {"type": "int64"},
    "score": {"type": "float32"},
    "ratio": {"type": "float64"},
    "name": {"type": "string"},
    "payload": {"type": "bytes"},
    "tokens": {"type": "int32", "shape": [-1]},
    "grid": {"type": "int64", "shape": [2, 3]},
    "points": {"type": "float32", "shape": [-1, 2]},
}
ID = {"id": {"type": "int32"}}


def random_rows(count, seed=0):
    """Integers of every width, text of several lengths, and enough bytes to fill pages."""
    rng = np.random.RandomState(seed)

    def integers(shape, kind):
        limits = np.iinfo(kind)
        values = rng.randint(limits.min, limits.max, shape, kind)
        return values >> rng.randint(0, limits.bits, shape).astype(kind)

    return [
        {
            "id": i,
            "offset": int(integers(1, np.int64)[0]),
            "score": float(np.float32(rng.randn())),
            "ratio": rng.randn(),
            "name": "é中x" * rng.choice([0, 1, 6, 50]),
            "payload": rng.bytes(4) * rng.randint(1, 2000) + b"\0",
            "tokens": integers(rng.randint(1, 12), np.int32),
            "grid": integers((2, 3), np.int64),
            "points": rng.randn(rng.randint(1, 4), 2).astype(np.float32),
        }
        for i in range(count)
    ]


def write(path, schema, rows, files=1, **options):
    writer = FileWriter(str(path), files, **options)
    writer.set_header_size(2**14)
    writer.set_page_size(2**15)
    writer.add_schema(schema)
    writer.write_raw_data(rows)
    writer.commit()
    return str(path) + ("0" * len(str(files - 1)) if files > 1 else "")


def numbered(path, count, files=1):
    return write(path, ID, [{"id": i} for i in range(count)], files)


def read(data):
    return list(data.create_dict_iterator(num_epochs=1, output_numpy=True))


def ids(data):
    found = [row["id"].item() for row in read(data)]
    assert len(found) == data.get_dataset_size()
    return found


def assert_rows(data, rows):
    for got, want in zip(read(data), rows, strict=True):
        assert list(got) == sorted(SCHEMA)
        assert got["payload"].shape == (1,) and got.pop("payload").tobytes() == want["payload"]
        for name, value in got.items():
            kind = SCHEMA[name]["type"].replace("string", "str")
            np.testing.assert_array_equal(value, np.array(want[name], kind), strict=True)


@contextmanager
def refused(*parts):
    with pytest.raises(RuntimeError, match=r"test_records\.py:\d+") as caught:
        yield
    assert all(part in str(caught.value) for part in parts), caught.value


@contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def patch(path, at, data):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(data)


@pytest.fixture
def theirs(tmp_path):
    """MindSpore 2.10 wrote `random_rows(24)` into two files, with the settings of `write`."""
    with zipfile.ZipFile(ROOT / "tests/samples/mindspore_records.zip") as archive:
        archive.extractall(tmp_path / "theirs")
    return tmp_path / "theirs/rows"


def test_mindspores_files_are_read(theirs):
    rows = random_rows(24)
    assert_rows(ds.MindDataset(f"{theirs}1", shuffle=False), rows)
    assert_rows(ds.MindDataset([f"{theirs}1"], shuffle=False), rows[12:])
    assert_rows(ds.MindDataset([f"{theirs}1", f"{theirs}0"], shuffle=False), rows[12:] + rows[:12])
    data = ds.MindDataset(f"{theirs}0", ["tokens", "id"])
    assert data.get_col_names() == ["tokens", "id"]
    assert data[17][0].tolist() == rows[17]["tokens"].tolist()


def test_written_files_have_mindspores_layout(theirs, tmp_path):
    def layout(path):
        content = Path(path).read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        blobs = [page for page in header.pop("page") if page["page_type"] == "BLOB_DATA"]
        starts = [2**14 + 2**15 * page.pop("page_id") for page in blobs]
        pages = [content[at : at + page["page_size"]] for at, page in zip(starts, blobs)]
        with closing(sqlite3.connect(f"{path}.db")) as index:
            columns = [column[1] for column in index.execute("PRAGMA table_info(INDEXES)")]
            name = index.execute("SELECT * FROM SHARD_NAME").fetchall()
        return header | {"compression_size": 0}, blobs, pages, columns, name

    write(tmp_path / "rows", SCHEMA, random_rows(24), 2)
    assert layout(tmp_path / "rows1") == layout(f"{theirs}1")


def test_written_rows_are_read_back(tmp_path):
    rows = random_rows(500, seed=1)  # They fill several pages of both kinds.
    rows[3]["offset"] = -(2**63)
    rows[4]["tokens"] = np.array([127, 128, -128, -129, 2**15, -(2**15), 2**31 - 1], np.int32)
    path = write(tmp_path / "rows", SCHEMA, rows, 2)
    assert_rows(ds.MindDataset(path, shuffle=False), rows)
    reader = FileReader(path, columns=["payload", "name", "grid"])
    assert (reader.len(), reader.schema()) == (500, SCHEMA)
    for want in rows[:3]:
        np.testing.assert_equal(
            next(reader.get_next()), {name: want[name] for name in ("payload", "name", "grid")}
        )
    reader.close()
    assert list(reader.get_next()) == []


def test_rows_are_appended_at_commit(theirs):
    rows, more, path = random_rows(24), random_rows(20, seed=2), f"{theirs}0"
    FileWriter.open_for_append(path).write_raw_data(random_rows(6, seed=3))
    writer = FileWriter.open_for_append(path)
    writer.write_raw_data(more)
    assert_rows(ds.MindDataset(path, shuffle=False), rows)
    writer.commit()
    assert_rows(ds.MindDataset(path, shuffle=False), rows[:12] + more[:10] + rows[12:] + more[10:])


@pytest.mark.parametrize("parallel", [False, True])
def test_files_take_single_rows_in_turn(tmp_path, parallel):
    writer = FileWriter(tmp_path / "x", 11)
    writer.add_schema(ID)
    for i in range(13):
        writer.write_raw_data([{"id": i}], parallel)
    writer.commit()
    whole = [0, 11, 1, 12, *range(2, 11)]
    assert ids(ds.MindDataset(tmp_path / "x01", shuffle=False)) == ([1, 12] if parallel else whole)


@pytest.mark.parametrize(
    "change",
    [{"id": 2**31}, {"id": 1.5}, {"id": "1"}, {"name": b"x"}, {"grid": range(5)}, {"tokens": []}],
    ids=str,
)
def test_a_row_that_does_not_fit_is_refused(tmp_path, change):
    good, bad = random_rows(2)
    with refused("row 1", *change):
        write(tmp_path / "rows", SCHEMA, [good, bad | change])
    assert not list(tmp_path.iterdir())


def test_the_writer_refuses_what_would_lose_data(tmp_path):
    path = numbered(tmp_path / "x", 3)
    with refused("overwrite=True"):
        numbered(path, 2)
    assert ids(ds.MindDataset(write(path, ID, [{"id": 7}], overwrite=True))) == [7]
    with refused("set_page_size"):
        write(tmp_path / "y", {"x": {"type": "bytes"}}, [{"x": bytes(2**15)}])
    with refused("header size"):
        write(tmp_path / "y", {"x": {"type": "bytes"}}, [{"x": bytes(2**14)}] * 120)
    with refused("'uint8'"):
        write(tmp_path / "z", {"x": {"type": "uint8"}}, [])


@pytest.mark.parametrize("shuffle", [None, *ds.Shuffle])
def test_shards_join_to_what_one_device_reads(tmp_path, shuffle):
    path = numbered(tmp_path / "x", 50, 5)
    whole = ds.MindDataset(path, shuffle=shuffle)
    shards = [ds.MindDataset(path, shuffle=shuffle, num_shards=4, shard_id=i) for i in range(4)]
    epochs = [ids(whole) for _ in range(3)]
    for rows in epochs:
        assert sorted(rows) == list(range(50))
        assert [ids(shard) for shard in shards] == [(rows + rows[:2])[i::4] for i in range(4)]
        files, within = np.divmod(np.reshape(rows, (5, 10)), 10)
        if shuffle in (ds.Shuffle.FILES, ds.Shuffle.FALSE):
            assert (within == np.arange(10)).all() and (files == files[:, :1]).all()
        if shuffle in (ds.Shuffle.INFILE, ds.Shuffle.FALSE):
            assert (np.arange(5) == files.T).all()
    assert (epochs[0] == epochs[1] == epochs[2]) == (shuffle == ds.Shuffle.FALSE)


def test_long_orders_are_permutations_that_mix(monkeypatch):
    size = 70_001
    rows = order.FileOrder([size], ds.Shuffle.GLOBAL, None, None)._indices(size, (0, 0))
    assert np.array_equal(np.sort(rows), np.arange(size))
    assert abs(np.corrcoef([rows, np.roll(rows, 1), np.arange(size)]) - np.eye(3)).max() < 0.02
    monkeypatch.setattr(order, "_PART", 100)
    rows = order.FileOrder([130, 120], ds.Shuffle.PARTIAL, None, None)._indices(250, (0, 0))
    assert (rows // 100 == np.arange(250) // 100).all() and (np.diff(rows) < 0).mean() > 0.3


def test_samples_samplers_padding_and_splits(tmp_path):
    path = numbered(tmp_path / "x", 11, 3)
    assert ids(ds.MindDataset(path, shuffle=False, num_samples=20)) == list(range(11))
    assert sorted(ids(ds.MindDataset(path, num_samples=22))) == sorted([*range(11)] * 2)
    assert ids(ds.MindDataset(path, None, 1, False, 2, 1, num_samples=2)) == [1, 3]
    data = ds.MindDataset(path, sampler=ds.SubsetSampler([9, 2, 9]))
    assert ids(data) == [9, 2, 9]
    data = ds.MindDataset(path, shuffle=False)
    data.add_sampler(ds.SequentialSampler(8))
    assert ids(data) == [8, 9, 10]
    first, second = ds.MindDataset(path).split([7, 4])
    assert sorted(ids(first) + ids(second)) == list(range(11))
    padding = {"padded_sample": {"id": -1}, "num_padded": 5, "shuffle": False}
    assert ids(ds.MindDataset(path, num_shards=4, shard_id=3, **padding)) == [3, 7, -1, -1]
    for words, arguments in {
        "multiple of its 3": padding | {"num_shards": 3, "shard_id": 0},
        "num_padded": {"padded_sample": {"id": -1}},
        "['id'] in padded_sample": padding | {"padded_sample": {}},
        "either a sampler": {"sampler": [1], "shuffle": ds.Shuffle.FILES},
        "not 'label'": {"columns_list": ["label"]},
        "cache=None": {"cache": object()},
    }.items():
        with refused(words):
            ds.MindDataset(path, **arguments)
    with refused("one schema"):
        ds.MindDataset([path, write(tmp_path / "y", SCHEMA, random_rows(1))])


def test_memory_and_open_files_do_not_grow_with_the_rows(tmp_path):
    path = numbered(tmp_path / "x", 140, 70)
    before = len(os.listdir("/dev/fd"))
    rows = ds.MindDataset(path).create_tuple_iterator(num_epochs=1)
    assert max(len(os.listdir("/dev/fd")) for _ in rows) <= before + 64
    assert len(os.listdir("/dev/fd")) <= before
    with memory_below(2**21):
        data = ds.MindDataset(path, padded_sample={"id": -1}, num_padded=10**10)
        assert len(list(islice(data, 10))) == 10 and len(data) == 10**10 + 140


def shorten(path, size):
    os.truncate(path, size % os.path.getsize(path))


def edit_index(path, statement):
    with closing(sqlite3.connect(f"{path}.db")) as index, index:
        index.execute(statement)


HUGE = (2**26).to_bytes(8, "little")
DAMAGES = {
    "empty": lambda path: shorten(path, 0),
    "cut in the header": lambda path: shorten(path, 100),
    "cut in a page": lambda path: shorten(path, -1),
    "missing": os.remove,
    "header's length": lambda path: patch(path, 0, HUGE),
    "header's text": lambda path: patch(path, 20, b"\xff"),
    "blob's length": lambda path: patch(path, 2**14, HUGE),
    "column's length": lambda path: patch(path, 2**14 + 8, HUGE[::-1]),
    "count of integers": lambda path: patch(path, 2**14 + 16, b"\x7f"),
    "scalars": lambda path: patch(path, 2**14 + 2**15 + 9, b"\xdb\x7f"),
    "no index": lambda path: os.remove(f"{path}.db"),
    "cut index": lambda path: shorten(f"{path}.db", 5000),
    "lost row": lambda path: edit_index(path, "DELETE FROM INDEXES WHERE ROW_ID = 3"),
    "index's length": lambda path: edit_index(path, "UPDATE INDEXES SET PAGE_OFFSET_RAW_END = 1e9"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_mindrecord_file_is_named(theirs, damage):
    read(ds.MindDataset(f"{theirs}0"))
    DAMAGES[damage](f"{theirs}1")
    with memory_below(2**21), refused(f"cannot read {theirs}1"):
        read(ds.MindDataset(f"{theirs}0"))


def bitwise_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def test_the_checksum_is_crc32c():
    assert crc32c(b"123456789") == 0xE3069283
    for size in (0, 63, 64, 511, 512, 514, 33_000):
        data = np.random.default_rng(size).bytes(size)
        assert crc32c(data) == bitwise_crc(data)


def checked(data):
    crc = crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values):
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    if len(values) == 1:  # Protobuf allows numbers without packing too.
        return field(3, b"\x08" + varint(values[0]))
    return field(3, field(1, b"".join(map(varint, values))))


def write_examples(path, rows, compress=bytes):
    content = b""
    for row in rows:
        entries = (field(1, name.encode()) + field(2, feature(row[name])) for name in row)
        example = field(1, b"".join(field(1, entry) for entry in entries))
        content += checked(struct.pack("<Q", len(example))) + checked(example)
    path.write_bytes(compress(content))
    return path


COMPRESSORS = {"": bytes, "GZIP": gzip.compress, "ZLIB": zlib.compress}


def test_examples_take_the_types_and_shapes_of_a_schema(tmp_path):
    (row,) = random_rows(1)
    grid, points = row["grid"].ravel().tolist(), row["points"].ravel().tolist()
    example = {"points": points, "grid": grid, "id": [-5], "text": [b"ab", "éd".encode()]}
    path = write_examples(tmp_path / "x", [example] * 3)

    def check(data, count, **want):
        rows = read(data)
        assert len(rows) == len(data) == count and list(rows[0]) == list(want)
        for name, value in want.items():
            np.testing.assert_array_equal(rows[0][name], value, strict=True)

    text = np.frombuffer("ab éd".encode(), np.uint8)
    check(ds.TFRecordDataset(path), 3, grid=grid, id=[-5], points=np.float32(points), text=text)
    schema = ds.Schema()
    schema.add_column("text", "string")
    schema.add_column("id", ms.int32, [])
    schema.add_column("grid", ms.int64, [-1, 3])
    check(ds.TFRecordDataset(path, schema), 3, text=["ab", "éd"], id=np.int32(-5), grid=row["grid"])
    file = tmp_path / "schema.json"
    file.write_text(schema.to_json())
    check(ds.TFRecordDataset(path, file, ["grid", "id"]), 3, grid=row["grid"], id=np.int32(-5))
    file.write_text(json.dumps({"numRows": 2, "columns": {"id": {"type": "int8", "rank": 0}}}))
    check(ds.TFRecordDataset(path, str(file)), 2, id=np.int8(-5))
    for column in [("grid", "int64", [5]), ("text", "int32"), ("label", "int32")]:
        schema = ds.Schema()
        schema.add_column(*column)
        with refused(str(path), repr(column[0])):
            read(ds.TFRecordDataset(path, schema))


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_examples_are_sharded_and_shuffled(tmp_path, compression):
    files = [[0, 1, 2, 3, 4], [10, 11], [20, 21, 22, 23]]
    for number, rows in enumerate(files):
        write_examples(
            tmp_path / f"x{number}", [{"id": [i]} for i in rows], COMPRESSORS[compression]
        )
    every = [i for rows in files for i in rows]

    def data(**options):
        return ds.TFRecordDataset(f"{tmp_path}/x*", compression_type=compression, **options)

    def shards(count, **options):
        return [ids(data(num_shards=count, shard_id=i, **options)) for i in range(count)]

    assert ids(data(shuffle=False, num_samples=6)) == every[:6]
    assert shards(2, shuffle=False) == [files[0] + files[2], files[1]]
    equal = shards(4, shuffle=False, shard_equal_rows=True)
    assert equal == [[0, 1, 2], [3, 4, 10], [11, 20, 21], [22, 23, 0]]
    assert set(np.ravel(shards(4, shard_equal_rows=True))) == set(every)
    for shuffle, mixes_rows in ((ds.Shuffle.FILES, False), (True, True)):
        source = data(shuffle=shuffle)
        epochs = [ids(source) for _ in range(6)]
        assert all(sorted(rows) == every for rows in epochs) and len(set(map(tuple, epochs))) > 1
        assert any([i for i in rows if i < 10] != files[0] for rows in epochs) == mixes_rows
    with refused("shard_equal_rows=True"):
        shards(4)
    with refused("INFILE"):
        data(shuffle=ds.Shuffle.INFILE)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_damaged_tfrecord_file_is_named(tmp_path, compression):
    rows = [{"id": row["grid"].ravel().tolist()} for row in random_rows(4)]
    path, compress = write_examples(tmp_path / "x", rows), COMPRESSORS[compression]
    good = path.read_bytes()
    flipped = good[:-6] + bytes([good[-6] ^ 1]) + good[-5:]
    not_an_example = checked(struct.pack("<Q", 2)) + checked(b"\x0a\x7f")
    contents = [good[:-1], good + b"abc", flipped, HUGE + good[8:], checked(HUGE) + good[12:]]
    for content in [*map(compress, [*contents, good + not_an_example]), compress(good)[:-3]]:
        path.write_bytes(content)
        with memory_below(2**21), refused(f"cannot read {path}"):
            read(ds.TFRecordDataset(path, compression_type=compression))


def test_a_forked_worker_reads_while_its_parent_does(tmp_path):
    records = numbered(tmp_path / "x", 40, 2)
    examples = write_examples(tmp_path / "y", [{"id": [i]} for i in range(40)])
    for source, path in ((ds.MindDataset, records), (ds.TFRecordDataset, examples)):
        twin, data = source(path), source(path)
        want = [ids(twin), ids(twin)]
        started = iter(data)
        next(started)
        loader = DataLoader(data, batch_size=None, num_workers=1)
        assert [[int(row) for (row,) in loader] for _ in range(2)] == want
        assert [int(row) for (row,) in started] == want[0][1:]
