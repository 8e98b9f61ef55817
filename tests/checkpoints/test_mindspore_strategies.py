"""Per-rank files that MindSpore wrote, and its strategy files.

MindSpore 2.10 serialized the samples' strategies, and its `transform_checkpoints` cut the weights.
"""

import json
import shutil
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

import mstorch as ms
from mstorch.checkpoint import CheckpointError, _command
from mstorch.checkpoint._protobuf import field, varint
from mstorch.communication import get_rank
from support import SAMPLES, Fn, close, normal, on_ranks

REAL = SAMPLES / "mindspore_slices"
WHOLE = dict(np.load(REAL / "whole.npz"))
KINDS = ["model_parallel", "optimizer_parallel"]


class Entry(NamedTuple):
    matrix: list
    tensor_map: list
    step: int = 0
    size: int = 0
    rows: tuple = ()
    fields: int = 0

    def slice(self, array, rank):
        """By MindSpore's definitions, with none of mstorch's layouts."""

        def block(rank, places):
            at, index, count = np.unravel_index(rank, self.matrix)[::-1], 0, 1
            for place in np.atleast_1d(places):
                size = self.matrix[::-1][place] if place >= 0 else 1
                index, count = index * size + (at[place] if place >= 0 else 0), count * size
            return index, count

        for dim, places in enumerate(self.tensor_map):
            index, count = block(rank, places)
            ends = np.cumsum(self.rows)[:-1] if self.rows and not dim else count
            array = np.split(array, ends, dim)[index]
        blocks = [[block(r, p) for p in self.tensor_map] for r in range(np.prod(self.matrix))]
        copies = [r for r, own in enumerate(blocks) if own == blocks[rank]]
        size = len(copies) if self.size == -1 else self.size or 1
        return np.split(array, size)[copies.index(rank) % size]


def number(key, value):
    return varint(key << 3) + varint(value % 2**64)


def write_strategy(path, entries, stage=0, shapes=None):
    def dims(key, values):
        return field(key, b"".join(number(1, value) for value in values))

    path.parent.mkdir(exist_ok=True)
    layouts, data = {}, number(1, 1) + field(2, field(1, b"MatMul") + field(2, number(1, stage)))
    for name, entry in entries.items():
        is_nested = isinstance(entry.tensor_map[0], list)
        maps = [*entry.tensor_map, []] if is_nested else [entry.tensor_map]
        body = dims(1, entry.matrix) + b"".join(dims(2, places) for places in maps)
        body += dims(3, entry.rows) + dims(4, ()) + number(5, entry.fields)
        body += number(6, entry.step) + number(7, entry.size)
        data += field(3, field(1, name.encode()) + field(2, body))
        keys = "dev_matrix tensor_map opt_weight_shard_step opt_weight_shard_size param_split_shape"
        layouts[name] = dict(zip([*keys.split(), "field"], entry))
        layouts[name] |= {"tensor_shape": shapes[name]} if shapes else {}
    if path.suffix == ".json":
        operators = {"MatMul": {"stage": stage, "parallel_strategy": [[1, 1]]}}
        content = {"parallel_strategy_item": operators, "parallel_layout_item": layouts}
        data = json.dumps({"current_stage": 1, **content}).encode()
    path.write_bytes(data)
    return path


def write_ranks(folder, world, values_of):
    paths = [folder / f"rank_{rank}" / "net.ckpt" for rank in range(world)]
    for rank, path in enumerate(paths):
        ms.save_checkpoint(values_of(rank), path)
    return paths


def write_job(folder, entry, arrays, **more):
    """All of `arrays` are cut by one entry, and `more` gives other values by rank."""

    def values_of(rank):
        slices = {name: entry.slice(array, rank) for name, array in arrays.items()}
        return slices | {name: value(rank) for name, value in more.items()}

    return write_ranks(folder, np.prod(entry.matrix), values_of)


def holds(path, want):
    got = ms.load_checkpoint(path)
    assert got.keys() == want.keys()
    for name, array in want.items():
        np.testing.assert_array_equal(got[name].asnumpy(), array, strict=True)


def merged(folder, strategy=None):
    ms.transform_checkpoints(folder, folder / "out", "all", strategy)
    return folder / "out" / "rank_0" / "all0.ckpt"


def real_files(kind):
    return [REAL / kind / f"rank_{rank}" / f"net{rank}.ckpt" for rank in range(4)]


def real_strategy(kind):
    return REAL / f"{kind}.strategy.ckpt"


def net_for(strategy):
    split = ms.ops.Neg().shard((strategy,))
    net = Fn(lambda self: split(self.w), w=normal(8, 16, seed=9))
    net.w.name = "up.weight"
    net()
    return net


@pytest.mark.parametrize("kind", KINDS)
def test_real_files_merge(tmp_path, kind):
    out, strategy = tmp_path / "a.safetensors", real_strategy(kind)
    _command.main(["merge", str(REAL / kind), str(out), "--strategy", str(strategy)])
    holds(out, WHOLE)
    layouts = ms.build_searched_strategy(strategy)
    for name, want in WHOLE.items():
        slices = [ms.load_checkpoint(path)[name] for path in real_files(kind)]
        close(ms.merge_sliced_parameter(slices, layouts), want, 0, 0)

    def load():
        net = net_for((1, 2))
        ms.load_distributed_checkpoint(net, real_files(kind), train_strategy_filename=strategy)
        return net.w

    close(on_ranks(load, 2), [WHOLE["up.weight"]] * 2, 0, 0)


@pytest.mark.parametrize(("old", "new"), [KINDS, KINDS[::-1]])
def test_a_transform_gives_mindspores_slices(tmp_path, old, new):
    strategies = real_strategy(old), real_strategy(new)
    ms.transform_checkpoints(REAL / old, tmp_path, "a", *strategies)
    for rank, path in enumerate(real_files(new)):
        want = {name: value.asnumpy() for name, value in ms.load_checkpoint(path).items()}
        holds(tmp_path / f"rank_{rank}" / f"a{rank}.ckpt", want)
        needed = {i: real_files(old)[i] for i in ms.rank_list_for_transform(rank, *strategies)}
        assert len(needed) < 4
        ms.transform_checkpoint_by_rank(rank, needed, tmp_path / "b.ckpt", *strategies)
        holds(tmp_path / "b.ckpt", want)
    holds(merged(tmp_path), WHOLE)


@pytest.mark.parametrize("kind", KINDS)
def test_real_files_without_their_strategy_are_refused(tmp_path, kind):
    paths, out = real_files(kind), tmp_path / "a.ckpt"
    with pytest.raises(SystemExit, match=r"differ in up\.weight.*--strategy"):
        _command.main(["merge", str(REAL / kind), str(out)])
    other = real_strategy(KINDS[kind == KINDS[0]])
    for strategy in (None, other):
        with pytest.raises(CheckpointError, match=r"strategies\.py.*up\.weight"):
            ms.transform_checkpoints(REAL / kind, tmp_path, "a", strategy)
        with pytest.raises(CheckpointError, match=r"up\.weight"):
            ms.load_distributed_checkpoint(net_for((1, 1)), paths, None, strategy)
        slices = [ms.load_checkpoint(path)["up.weight"] for path in paths]
        told = pytest.warns(UserWarning, match=r"up\.weight are joined on axis 0")
        with pytest.raises(CheckpointError, match=r"up\.weight") if strategy else told:
            ms.merge_sliced_parameter(slices, strategy and ms.build_searched_strategy(strategy))
    with pytest.raises(CheckpointError, match="lack rank 1's"):
        ms.transform_checkpoint_by_rank(0, {0: paths[0], 2: paths[2]}, out)
    with pytest.raises(CheckpointError, match="order of the ranks"):
        ms.load_distributed_checkpoint(net_for((1, 1)), paths[::-1], None, real_strategy(kind))
    with pytest.raises(SystemExit, match="are missing"):
        _command.main(["merge", str(paths[0]), str(out), "--strategy", str(real_strategy(kind))])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("entry", "strategy", "loads"),
    [
        (Entry([2], [-1, 0]), (1, 2), True),
        (Entry([4], [-1, 0]), (1, 4), True),
        (Entry([2, 2], [-1, 0]), (1, 2), False),  # mstorch's copies are neighbours
        (Entry([2, 2], [0, 1]), (2, 2), False),
    ],
)
def test_a_rank_loads_its_own_slice_only_if_its_place_is_certain(tmp_path, entry, strategy, loads):
    def load():
        ms.load_checkpoint(paths[get_rank()], net := net_for(strategy))
        return net.w

    paths = write_job(tmp_path, entry, {"up.weight": normal(8, 16)})
    if loads:
        close(on_ranks(load, len(paths)), [normal(8, 16)] * len(paths), 0, 0)
    else:
        with pytest.raises(CheckpointError, match="does not say which slice"):
            on_ranks(load, len(paths))


@pytest.mark.parametrize("name", ["s.ckpt", "s.json"])
@pytest.mark.parametrize(
    "entry",
    [
        Entry([2, 2, 2], [0, 2]),
        Entry([2, 2, 2], [[0, 2], [-1]]),
        Entry([4, 2], [0, -1], 2, -1),
        Entry([4, 2], [-1, 0], 2, 2),
        Entry([2, 2, 2], [1, -1], 1, -1),
        Entry([2, 2, 2], [-1, 1], 1, 2),
        Entry([2, 3], [0, -1], rows=(1, 9, 6)),
    ],
    ids=str,
)
def test_layouts_with_their_optimizer_state(tmp_path, entry, name):
    arrays = {"w": normal(16, 4), "moment1.w": normal(16, 4, seed=1)}
    arrays["moment2.w"] = np.zeros((16, 4), np.float32)
    paths = write_job(tmp_path, entry, arrays, global_step=lambda _: np.array([3]))
    strategy = write_strategy(tmp_path / name, {"w": entry, "moment1.w": entry})
    holds(merged(tmp_path, strategy), {**arrays, "global_step": np.array([3])})
    rank = len(paths) - 2
    assert ms.rank_list_for_transform(rank, strategy, strategy) == [rank]
    ms.transform_checkpoint_by_rank(rank, {rank: paths[rank]}, tmp_path / "a.ckpt", *[strategy] * 2)
    want = {key: entry.slice(array, rank) for key, array in arrays.items()}
    holds(tmp_path / "a.ckpt", {**want, "global_step": np.array([3])})


def test_gradient_sums_that_the_optimizer_does_not_shard(tmp_path):
    entry, zeros = Entry([2, 2], [0, -1], 2, -1), np.zeros((8, 4), np.float32)
    write_job(tmp_path, entry, {"w": normal(8, 4)}, **{"accu_grads.w": lambda _: zeros[:4]})
    strategy = write_strategy(tmp_path / "s.ckpt", {"w": entry, "accu_grads.w": entry})
    holds(merged(tmp_path, strategy), {"w": normal(8, 4), "accu_grads.w": zeros})


def test_copies_that_were_left_out_as_redundant(tmp_path):
    entry = Entry([2, 2], [0, -1])
    values = [{"w": entry.slice(normal(8, 4), rank)} for rank in (0, 1)] + [{"b": normal(4)}]
    write_ranks(tmp_path, 3, values.__getitem__)
    strategy = write_strategy(tmp_path / "s.ckpt", {"w": entry, "b": Entry([4], [-1])})
    holds(merged(tmp_path, strategy), {"w": normal(8, 4), "b": normal(4)})


def test_a_pipeline(tmp_path):
    arrays = {name: normal(4, 4, seed=i) for i, name in enumerate(["a", "b", "shared"])}
    stages = [
        {"a": Entry([2], [0, -1]), "shared": Entry([2], [-1, 0])},
        {"b": Entry([2], [-1, -1], 1, -1), "shared": Entry([2], [-1, 0])},
    ]

    def values_of(rank, stale=1):
        slices = {n: entry.slice(arrays[n], rank % 2) for n, entry in stages[rank // 2].items()}
        return slices | {"shared": slices["shared"] + stale * (rank // 2)}

    paths, folder = write_ranks(tmp_path, 4, values_of), tmp_path / "strategy"
    for rank in range(4):
        write_strategy(folder / f"{rank}.ckpt", stages[rank // 2], rank // 2)
    named = {f"{i}-{n}": entry for i, stage in enumerate(stages) for n, entry in stage.items()}
    for stage, entries in enumerate(stages):
        write_strategy(tmp_path / "json" / f"{stage}.json", entries, stage)
    joined = [folder / "merged.ckpt", tmp_path / "merged.json"]
    for source, target in [*zip((folder, tmp_path / "json"), joined)] * 2:
        ms.merge_pipeline_strategys(source, target)
    for strategy in (folder, *joined, write_strategy(tmp_path / "all.ckpt", named)):
        holds(merged(tmp_path, strategy), arrays)
        assert ms.rank_list_for_transform(3, strategy, strategy) == [3, 1]
        out, needed = tmp_path / "a.ckpt", {i: paths[i] for i in (1, 3)}
        ms.transform_checkpoint_by_rank(3, needed, out, strategy, strategy)
        holds(out, values_of(3, stale=0))
    with pytest.raises(CheckpointError, match="rank 2's, which the strategy does not cover"):
        merged(tmp_path, folder / "0.ckpt")
    with pytest.raises(CheckpointError, match=r"only the pipeline stages \[1\]"):
        ms.rank_list_for_transform(2, folder, folder / "2.ckpt")
    with pytest.raises(CheckpointError, match="none of pipeline stage 1"):
        ms.transform_checkpoint_by_rank(0, dict(enumerate(paths[:2])), out, folder)


def test_whole_files_are_not_taken_for_slices(tmp_path):
    entries = {"w": Entry([2], [0, -1])}
    for array in (normal(4, 4), np.ones((4, 4))):
        write_ranks(tmp_path, 2, lambda _, array=array: {"w": array})
        with pytest.raises(CheckpointError, match=r"\bw\b.*the same.*no strategy"):
            merged(tmp_path, write_strategy(tmp_path / "s.ckpt", entries))
        holds(merged(tmp_path), {"w": array})
        with_shapes = write_strategy(tmp_path / "s.json", entries, shapes={"w": [4, 4]})
        holds(merged(tmp_path, with_shapes), {"w": array})


def test_slices_that_differ_only_in_the_middle_are_refused(tmp_path):
    tables = np.stack([normal(3000, 16)] * 2)
    tables[1, 1500, 3] += 1
    write_ranks(tmp_path, 2, lambda rank: {"table": tables[rank]})
    with pytest.raises(CheckpointError, match="differ in table"):
        merged(tmp_path)
    strategy = write_strategy(tmp_path / "s.ckpt", {"table": Entry([2], [0, -1])})
    holds(merged(tmp_path, strategy), {"table": np.concatenate(tables)})


def test_statistics_may_differ_unless_they_are_slices(tmp_path):
    statistics = {"bn.moving_mean": lambda rank: normal(4, seed=rank)}
    write_job(tmp_path, Entry([2], [-1]), {"bn.gamma": normal(4)}, **statistics)
    with pytest.warns(UserWarning, match=r"differ in bn\.moving_mean"):
        holds(merged(tmp_path), {"bn.gamma": normal(4), "bn.moving_mean": normal(4)})
    write_job(tmp_path, entry := Entry([2], [0]), {"bn.gamma": normal(8)}, **statistics)
    with pytest.raises(CheckpointError, match=r"bn\.moving_mean.*does not list"):
        merged(tmp_path, write_strategy(tmp_path / "s.ckpt", {"bn.gamma": entry}))


def test_drifted_copies(tmp_path, monkeypatch):
    entry = Entry([2, 2], [0])
    write_ranks(tmp_path, 4, lambda rank: {"w": entry.slice(normal(8), rank) + rank // 2 * 1e-6})
    strategy = write_strategy(tmp_path / "s.ckpt", {"w": entry})
    with pytest.raises(CheckpointError, match="ranks 0 and 2 should hold the same slice of w"):
        merged(tmp_path, strategy)
    monkeypatch.setenv("MSTORCH_ALLOW_DRIFT", "1")
    with pytest.warns(UserWarning, match="takes the first"):
        holds(merged(tmp_path, strategy), {"w": normal(8)})


def test_a_uniform_tensor_that_is_not_listed_needs_a_net(tmp_path):
    entry = Entry([2], [0, -1])
    paths = write_job(tmp_path, entry, {"w": normal(4, 4)}, b=lambda _: np.ones(3, np.float32))
    strategy = write_strategy(tmp_path / "s.ckpt", {"w": entry})
    with pytest.raises(CheckpointError, match="b holds one value throughout"):
        merged(tmp_path, strategy)
    net = Fn(None, w=normal(4, 4, seed=1), b=normal(3))
    ms.load_distributed_checkpoint(net, paths, None, strategy)
    close([net.w, net.b], [normal(4, 4), np.ones(3)], 0, 0)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (Entry([2], [0, -1], fields=2), "w cannot be placed.*sharded by field"),
        (Entry([2], [0]), "w cannot be placed.*1 dimensions"),
        (Entry([2], [-1, -1], 1, 4), "w cannot be placed.*optimizer shards"),
        (Entry([2], [-1, -1], 2, 2), "w cannot be placed.*optimizer shards"),
        (Entry([2], [0, -1], rows=(1, 1, 2)), "w cannot be placed.*manual split"),
        (Entry([2], [0, -1], rows=(1, 3)), "slice of w.*does not fit"),
        (Entry([2], [0, 0]), "entry of w, its tensor map"),
        (Entry([2], [1, -1]), "entry of w, its tensor map"),
        (Entry([2**31, 2], [1, 0]), "entry of w.*no device matrix"),
        (Entry([0], [0, -1]), "entry of w.*no device matrix"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, entry, message):
    write_job(tmp_path, Entry([2], [0, -1]), {"w": normal(4, 4)})
    with pytest.raises((CheckpointError, ms.StrategyError), match=message):
        merged(tmp_path, write_strategy(tmp_path / "s.ckpt", {"w": entry}))


def test_a_damaged_strategy_is_named_or_harmless(tmp_path):
    shutil.copytree(REAL / KINDS[1], tmp_path, dirs_exist_ok=True)
    data, path = real_strategy(KINDS[1]).read_bytes(), tmp_path / "bad.ckpt"
    text = write_strategy(tmp_path / "s.json", {"w": Entry([2], [0])}).read_bytes()
    for content in (data[:-1], data[:2], b"", text[:-9], text.replace(b"[2]", b'["2"]')):
        path.write_bytes(content)
        with pytest.raises(ms.StrategyError, match=r"bad\.ckpt, read at test_mindspore_strat"):
            ms.build_searched_strategy(path)
    for at in range(0, len(data), 3):
        for content in (data[:at], data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :]):
            path.write_bytes(content)
            try:
                out = merged(tmp_path, path)
            except (ms.StrategyError, CheckpointError):
                continue
            holds(out, WHOLE)


def test_a_false_length_allocates_nothing(tmp_path):
    (tmp_path / "s.ckpt").write_bytes(number(1, 1) + field(3, b"", 2**31))
    tracemalloc.start()
    try:
        with pytest.raises(ms.StrategyError, match="2147483648 bytes should follow"):
            ms.build_searched_strategy(tmp_path / "s.ckpt")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
