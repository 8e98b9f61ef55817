"""Batches on their way to the GPU."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, train
from mstorch.communication import get_rank
from support import close, normal, on_ranks

from .ranks import no_syncs
from .test_steps import LABELS, X, trainer

pytestmark = pytest.mark.cuda


def source(read, work=lambda number: None):
    def rows():
        for number, x in enumerate(X[:5]):
            work(number)
            read.append(number)
            yield x

    return ms.dataset.GeneratorDataset(rows, ["x"], shuffle=False)


def test_a_data_set_is_a_batch_ahead_and_never_waits(gpu):
    read = []
    with no_syncs():
        seen = [(x, len(read)) for (x,) in source(read)]
    assert [count for _, count in seen] == [1, 3, 4, 5, 5] and seen[0][0].is_cuda
    close([x for x, _ in seen], [*X[:5]])


@pytest.mark.parametrize("draw", [np.random.rand, lambda _: torch.rand(1)])
def test_reading_that_draws_keeps_its_turn(gpu, draw):
    read = []
    assert [len(read) for _ in source(read, draw)] == [1, 2, 3, 4, 5]


def test_a_batch_that_fails_does_so_in_its_turn(gpu):
    seen = []
    with pytest.raises(ZeroDivisionError):
        for batch in source([], lambda number: 1 / (number - 3)):
            seen.append(batch)
    assert len(seen) == 3


def test_the_caller_may_overwrite_its_buffer_at_once(gpu):
    buffer, copies = torch.empty(2**20, pin_memory=True), []
    for seed in range(3):
        copies.append(Tensor(buffer.copy_(torch.tensor(normal(2**20, seed=seed)))))
    close(copies, [normal(2**20, seed=seed) for seed in range(3)], 0, 0)


def test_a_model_copies_a_loader_s_batches_without_waiting(gpu):
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    model, loader = train.Model(trainer()), torch.utils.data.DataLoader(rows, 8)
    model.train(1, loader)
    before = [weight.asnumpy() for weight in model.train_network.trainable_params()]
    with no_syncs():
        model.train(1, loader)
    assert (model.train_network.trainable_params()[0].asnumpy() != before[0]).any()


@pytest.mark.parametrize("callbacks", [None, train.Callback()])
@pytest.mark.parametrize("made", [np.asarray, torch.tensor, Tensor])
@pytest.mark.parametrize("odd", [1, 2])
def test_full_batches_that_differ_are_refused(gpu_ranks, callbacks, made, odd):
    def run():
        batches = [(X + (get_rank() == 1 and number == odd), LABELS) for number in range(3)]
        with pytest.raises(ms.ParallelError, match=r"test_batches\.py.* different (full )?batches"):
            train.Model(trainer()).train(1, [[*map(made, batch)] for batch in batches], callbacks)

    on_ranks(run, 4)


def test_a_rank_that_runs_out_is_named(gpu_ranks):
    def run():
        train.Model(trainer()).train(1, [(X, LABELS)] * (2 if get_rank() == 3 else 3))

    with pytest.raises(ms.ParallelError, match="rank 3 has run out of batches"):
        on_ranks(run, 4)
