"""`num_parallel_workers` changes where rows are made, and nothing else."""

import itertools
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import mstorch as ms
import mstorch.dataset as ds
from mstorch import nn
from mstorch.dataset import _spread, vision
from mstorch.mindrecord import FileWriter
from support import Fn, normal
from surface.test_callbacks import saver
from surface.test_model import on_step


@pytest.fixture(autouse=True)
def workers_always_pay_and_always_end(monkeypatch):
    for name, value in {"_START": 0, "_ROW": 0, "_BYTE": 0, "_cores": lambda: 2}.items():
        monkeypatch.setattr(_spread, name, value)
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def epoch(data):
    return [[c.tolist() for c in row] for row in data.create_tuple_iterator(None, 1, True)]


def numbers(count=12):
    return ds.NumpySlicesDataset(np.arange(count), "x", shuffle=False)


def pid(*_):
    return os.getpid()


class Pids:
    def __len__(self):
        return 8

    __getitem__ = pid


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers().map(pid, num_parallel_workers=2),
        lambda: ds.GeneratorDataset(Pids(), "x", num_parallel_workers=2),
        lambda: numbers().batch(2, False, 2, lambda x, info: [os.getpid()]),
        lambda: ds.config.set_num_parallel_workers(2) or numbers().map(pid),
    ],
)
def test_rows_are_made_in_workers(make):
    def run():
        return make()

    (data,) = ms.simulate(run, 1)  # whose settings stay with it
    pids = set(np.ravel(epoch(data)))
    assert len(pids) == 2 and os.getpid() not in pids


def test_a_function_stays_here_unless_workers_are_asked_for():
    data = ds.GeneratorDataset(Pids(), "x", num_parallel_workers=2).map(pid, None, None, 1)
    assert set(np.ravel(epoch(data) + epoch(numbers().map(pid)))) == {os.getpid()}


def test_torchs_batch_sampler_is_read_by_workers():
    sampler = BatchSampler(RandomSampler(range(8)), 2, False)
    data = ds.GeneratorDataset(Pids(), "x", num_parallel_workers=2, batch_sampler=sampler)
    assert len(set(np.ravel(epoch(data))) - {os.getpid()}) == 2


def test_a_generator_that_draws_is_not_read_ahead():
    def run(workers):
        np.random.seed(0)
        data = ds.GeneratorDataset(lambda: (np.random.rand() for _ in range(6)), "x")
        data = data.map(lambda x: -x, num_parallel_workers=workers)
        return [(float(x), np.random.rand()) for (x,) in data]

    with pytest.warns(UserWarning, match="reading ahead"):
        assert run(2) == run(1)


class Noisy:
    def __init__(self):
        self.images = normal(10, 2, 3)

    def __len__(self):
        return 10

    def __getitem__(self, i):
        return self.images[i] + np.random.rand()


def augmented(workers, **shard):
    ms.set_seed(3), random.seed(4)
    data = ds.GeneratorDataset(Noisy(), "x", num_parallel_workers=workers, **shard)
    steps = [vision.RandomHorizontalFlip(), lambda x: x + random.random() + torch.rand(()).item()]
    return data.map(steps, num_parallel_workers=workers)


def test_order_and_draws_do_not_depend_on_the_workers():
    def run(workers):
        data = augmented(workers).filter(lambda x: x.sum() > 5, None, workers)
        data = data.batch(2, False, workers, lambda x, _: np.random.permutation(x))
        return epoch(data), np.random.rand(), epoch(data), random.random(), torch.rand(()).item()

    alone = run(1)
    assert run(3) == alone and alone[0] != alone[2]
    shards = [epoch(augmented(2, num_shards=2, shard_id=i)) for i in range(2)]
    assert [row for pair in zip(*shards) for row in pair] == epoch(augmented(1))


def test_data_sets_and_ranks_that_are_seeded_differently_draw_differently():
    def noise():
        return epoch(numbers(3).map(lambda _: np.random.rand(), num_parallel_workers=1))

    np.random.seed(1)
    first, second = noise(), noise()
    np.random.seed(1)
    assert noise() == first and len(set(np.ravel(first + second))) == 6


def stateful(tmp_path):
    rng, counter, seen = np.random.default_rng(0), itertools.count(), []
    (tmp_path / "bytes").write_bytes(bytes(range(50)))
    with (tmp_path / "bytes").open("rb", buffering=0) as file:
        yield lambda x: rng.random()
        yield lambda x: next(counter)
        yield lambda x: seen.append(x) or len(seen) if x > 4 else 0
        yield lambda x: file.read(1)[0]
        yield lambda x: np.random.rand() if x > 4 else 0.0


def test_a_function_that_keeps_state_gives_the_rows_of_one_thread(tmp_path):
    def run(function, workers):
        np.random.seed(0)
        data = numbers().map(function, num_parallel_workers=workers)
        return epoch(data) + epoch(data)

    for ours, theirs in zip(stateful(tmp_path), stateful(tmp_path)):
        with pytest.warns(UserWarning, match=r"test_workers.py:\d+ has no effect"):
            assert run(ours, 2) == run(theirs, 1)


def test_an_error_comes_in_its_turn_and_with_its_cause():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def fails(x):
        if x == 7:
            raise Odd("a", "b") from KeyError("cause")
        return x

    def source():
        yield from range(7)
        fails(7)

    for data in (numbers().map(fails, None, None, 2), ds.GeneratorDataset(source, "x")):
        seen = []
        with pytest.raises(Odd, match="ab") as caught:
            for (x,) in data.map(lambda x: -x, num_parallel_workers=2):
                seen.append(-int(x))
        assert seen == [*range(7)] and isinstance(caught.value.__cause__, KeyError)


def test_a_worker_that_dies_is_reported():
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        epoch(numbers().map(lambda x: os._exit(3) if x == 11 else x, num_parallel_workers=2))


def test_an_iterator_that_is_dropped_ends_its_workers():
    data = numbers(1000).map(lambda x: time.sleep(0.01) or x, num_parallel_workers=2)
    assert int(next(iter(data))[0]) == 0


def test_work_that_is_not_worth_workers_comes_back(monkeypatch):
    monkeypatch.setattr(_spread, "_ROW", 1.0)
    monkeypatch.setattr(_spread, "_SAMPLE", 4)
    monkeypatch.setattr(_spread, "_CHUNK_ROWS", 2)
    data = numbers(60).map(lambda x: (x, pid()), "x", ["x", "pid"], 2)
    rows = np.array(epoch(data))
    assert (rows[:, 0] == np.arange(60)).all() and rows[0, 1] != rows[-1, 1] == os.getpid()
    assert {pid for _, pid in epoch(data)} == {os.getpid()}


def test_files_are_read_in_workers_and_inside_a_loaders_worker(tmp_path):
    writer = FileWriter(str(tmp_path / "rows"))
    writer.add_schema({"x": {"type": "float32", "shape": [2, 3]}})
    writer.write_raw_data([{"x": x} for x in normal(20, 2, 3)])
    writer.commit()

    def data(workers):
        rows = ds.MindDataset(str(tmp_path / "rows"), None, workers, num_shards=2, shard_id=1)
        return rows.map(vision.RandomVerticalFlip(), num_parallel_workers=workers)

    want, rows = epoch(data(1)), data(2).create_tuple_iterator(None, 1, True)
    got = [[x.tolist() for x in next(rows)] for _ in range(5)]
    assert multiprocessing.active_children()
    assert got + [[x.tolist()] for (x,) in rows] == want
    assert [[x.tolist()] for (x,) in DataLoader(data(2), None, num_workers=1)] == want


def test_a_model_resumes_with_another_number_of_workers(tmp_path):
    def run(workers, load=None):
        data = augmented(workers).batch(2)
        net, losses = Fn(lambda self, x: (x * self.w).square().mean(), w=normal(3)), []
        step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.1))
        note = on_step(lambda _, args: losses.append([float(args.net_outputs), np.random.rand()]))
        if load:
            ms.load_checkpoint(load, step)
        ms.Model(step).train(
            2, data, [note, saver(tmp_path / str(workers), keep_checkpoint_max=10)]
        )
        return losses

    want = run(1)
    assert run(2, str(tmp_path / "1" / "net-1_3.ckpt")) == want[3:]


def test_set_init_step_goes_on_within_an_epoch():
    unbroken, resumed = (ds.NumpySlicesDataset(np.arange(12), "x").batch(3) for _ in "ab")
    resumed.set_init_step(5)
    want = epoch(unbroken) + epoch(unbroken) + epoch(unbroken)
    assert epoch(resumed) + epoch(resumed) == want[5:]


@pytest.mark.parametrize(("workers", "kind"), [(0, ValueError), (1.5, TypeError)])
def test_a_bad_number_of_workers_names_the_line(workers, kind):
    with pytest.raises(kind, match=r"test_workers\.py"):
        numbers().map(pid, num_parallel_workers=workers)
