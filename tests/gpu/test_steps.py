"""What a training step asks of the host: no wait for the GPU, and few for the other ranks."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn, ops, train
from mstorch._runtime.comm import pairwise, threads
from mstorch._runtime.state import current
from mstorch.communication import get_rank
from support import Fn, close, normal, on_ranks

pytestmark = pytest.mark.cuda

X, LABELS = normal(48, 6), np.random.default_rng(0).integers(0, 6, 48).astype(np.int32)
ROWS = {"dataset_strategy": "data_parallel"}
MODES = {
    "whole": {},
    "rows": ROWS,
    "sharded optimizer": {
        "enable_parallel_optimizer": True,
        "parallel_optimizer_config": {"parallel_optimizer_threshold": 0},
    },
    "replicas": {"mode": "data_parallel", "gradients_mean": True},
}


def network():
    ms.set_seed(1)
    first, second = nn.Dense(6, 8), nn.Dense(8, 6)
    if current().world > 1:
        first.matmul.shard(((2, 1), (2, 1)))
        second.matmul.shard(((2, 1), (2, 1)))
    layers = first, nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(p=0.2), nn.LayerNorm((8,)), second
    return nn.SequentialCell(*layers)


def trainer(name="SGD"):
    net = nn.WithLossCell(network(), nn.CrossEntropyLoss())
    rate = nn.CosineDecayLR(0.001, 0.01, 9)
    optimizer = getattr(nn, name)(net.trainable_params(), learning_rate=rate)
    return nn.TrainOneStepCell(net, optimizer).set_train()


@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "AdamWeightDecay", "Lamb", "RMSProp"])
def test_a_dense_step_never_waits_for_the_gpu(gpu_ranks, options, optimizer):
    def run():
        step = trainer(optimizer)
        for _ in range(2):
            step(Tensor(X), Tensor(LABELS))
        meet()
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(2):
            loss = step(Tensor(X), torch.from_numpy(LABELS))
        meet()
        torch.cuda.set_sync_debug_mode("default")
        meet()
        return loss

    def meet():
        current().transport.all_gather_object(None)

    try:
        assert np.isfinite(on_ranks(run, 4, **options)).all()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def exchanges(monkeypatch):
    """What rank 0 does on the host: "waits" for the others, or leaves a "note" for later."""
    seen, gather, start = [], threads._Threads._gather_objects, pairwise.PairwiseTransport.start

    def gathering(self, *args):
        seen.extend(["waits"] * (self.rank == 0))
        return gather(self, *args)

    def starting(self, request):
        wait = start(self, request)
        if self.rank or request.sends[0].is_cuda:
            return wait
        seen.append("note")
        posted = len(seen)
        return lambda: (seen.extend(["waits"] * (len(seen) == posted)), wait())[1]

    monkeypatch.setattr(threads._Threads, "_gather_objects", gathering)
    monkeypatch.setattr(pairwise.PairwiseTransport, "start", starting)
    return seen


@pytest.mark.parametrize(
    ("mode", "want"), [("whole", "note"), ("rows", "waits"), ("replicas", "waits")]
)
def test_a_step_with_dropout_makes_one_exchange(gpu_ranks, exchanges, mode, want):
    def run():
        step = trainer()
        for number in range(5):
            if number == 2 and get_rank() == 0:
                exchanges.clear()
            step(Tensor(X), Tensor(LABELS))
        return [*exchanges]

    assert on_ranks(run, 4, **MODES[mode])[0] == [want] * 3


@pytest.mark.parametrize(("mode", "waits"), [("whole", 0), ("rows", 1), ("replicas", 1)])
def test_a_model_s_loop_adds_no_wait(gpu_ranks, exchanges, mode, waits):
    def count(batches):
        def run():
            rows = np.resize(X, (8 * batches, 6)), np.resize(LABELS, 8 * batches)
            shards = {} if mode == "whole" else {"num_shards": 4, "shard_id": get_rank()}
            data = ms.dataset.NumpySlicesDataset(rows, ["x", "y"], **shards)
            train.Model(trainer()).train(1, data.batch(2 if shards else 8))

        exchanges.clear()
        on_ranks(run, 4, **MODES[mode])
        return exchanges.count("waits")

    assert count(6) - count(3) == 3 * waits


def masks(between):
    def run():
        torch.manual_seed(0)
        net, found = Fn(lambda _, x: ops.dropout(x, 0.5)), []
        for _ in range(4):
            found.append(net(Tensor(X)).asnumpy())
            between()
        return found

    return run


@pytest.mark.parametrize(
    "between",
    [
        lambda: None,
        lambda: torch.rand(3),
        lambda: torch.manual_seed(get_rank() + 7),
        lambda: get_rank() == 2 and torch.rand(3),
    ],
)
def test_steps_that_do_not_wait_draw_what_one_device_draws(request, between):
    (want,) = on_ranks(masks(between), 1)
    request.getfixturevalue("gpu_ranks")
    close(on_ranks(masks(between), 3), [want] * 3, 0, 0)


def test_a_draw_by_rank_0_alone_changes_no_mask_and_is_named(gpu_ranks):
    (want,) = on_ranks(masks(lambda: None), 1)
    with pytest.warns(UserWarning, match=r"test_steps\.py.*rank 0 has drawn or seeded"):
        close(on_ranks(masks(lambda: get_rank() or torch.rand(3)), 3), [want] * 3, 0, 0)


@pytest.mark.emulated
@pytest.mark.parametrize("shape", [(24, 4), (5, 4104)], ids=["by row", "by column"])
def test_a_bucket_s_kernels_grow_with_neither_ranks_nor_parameters(gpu_ranks, shape):
    from emulator.counting import counting

    def kernels(world, count):
        def run():
            weights = {f"w{i}": normal(*shape, seed=i) for i in range(count)}
            net = Fn(
                lambda self, x: sum(x @ w for w in self.trainable_params()).tanh().sum(), **weights
            )
            grad, x = ms.grad(net, None, net.trainable_params()), Tensor(normal(12, shape[0]))
            return [grad(x) for _ in range(steps)] and None

        totals = []
        for steps in (2, 3):  # noqa: B007
            with counting() as counts:
                on_ranks(run, world, **MODES["sharded optimizer"])
            moving = "redistribute.coalesced", "base.packing", "comm.nccl", "data_parallel."
            own = (n for (line, _), n in counts.kernels.items() if any(m in line for m in moving))
            totals.append(sum(own) / world)
        return totals[1] - totals[0]

    few = kernels(2, 3)
    assert 0 < few == kernels(6, 3)
    assert kernels(2, 8) - few == (0 if shape[0] == 24 else 5 * 2)
