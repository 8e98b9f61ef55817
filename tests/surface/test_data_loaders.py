"""Data sets in the worker processes of torch's DataLoader."""

import copy

import numpy as np
import pytest
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

import mstorch as ms
import mstorch.dataset as ds

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def shuffled():
    return ds.NumpySlicesDataset((np.arange(24),), num_shards=2, shard_id=1).batch(5)


def epochs(batches, count=3):
    return [[int(row) for (rows,) in batches for row in rows] for _ in range(count)]


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda data: data, {"num_workers": 1}),
        (lambda data: data, {"num_workers": 3, "persistent_workers": True}),
        (lambda data: ChainDataset([data]), {"num_workers": 2}),
    ],
)
def test_workers_give_the_epochs_that_the_data_set_gives(wrap, options):
    want, data = epochs(shuffled(), 5), shuffled()
    loader = DataLoader(wrap(data), batch_size=None, **options)
    assert epochs(data, 1) + epochs(loader) + epochs(data, 1) == want
    assert len({tuple(rows) for rows in want}) == 5


def test_a_source_with_an_order_of_its_own_gives_each_row_once():
    data = ds.GeneratorDataset(lambda: iter(np.random.permutation(12)), "x").batch(2)
    (rows,) = epochs(DataLoader(data, batch_size=None, num_workers=2), 1)
    assert sorted(rows) == list(range(12))


def test_a_deep_copy_counts_its_own_epochs():
    data = shuffled()
    epochs(DataLoader(data, batch_size=None, num_workers=1), 1)
    twin = copy.deepcopy(data)
    assert epochs(twin) == epochs(data) == epochs(shuffled(), 4)[1:]


def test_a_source_that_may_deal_its_rows_to_workers_is_refused():
    class Rows(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    data = ds.GeneratorDataset(Rows(), "x").batch(2)
    assert epochs(DataLoader(data, batch_size=None, num_workers=1), 1) == [[0, 1, 2, 3]]
    with pytest.raises(ms.ParallelError, match="num_workers=1"):
        epochs(DataLoader(data, batch_size=None, num_workers=2), 1)
