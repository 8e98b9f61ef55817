"""Weights and optimizer state that are stored finer than they are used."""

import gc
import weakref

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch._runtime.data_parallel import prefetch
from mstorch.parallel.nn import GradAccumulation
from support import PROGRAMS, Fn, close, launch, matches, normal, on_ranks

LEVELS = ["level1", "level2", "level3"]


def sharded(level="level1", **config):
    config = {"parallel_optimizer_threshold": 0, "optimizer_level": level, **config}
    return {"enable_parallel_optimizer": True, "parallel_optimizer_config": config}


class Net(nn.Cell):
    """Its first weight is also used transposed, and its middle layer may have a strategy."""

    def __init__(self, strategy=None):
        super().__init__()
        self.first, self.middle = nn.Dense(8, 24, activation="tanh"), nn.Dense(24, 24)
        self.scale, self.drop = ms.Parameter(normal(24)), nn.Dropout(p=0.2)
        self.middle.matmul.shard(strategy)

    def construct(self, x):
        x = self.drop(self.scale * self.middle(self.first(x)))
        return ops.matmul(x, self.first.weight.T.T)


def train(strategy=None, micro=0, recompute=False, half=False, steps=3):
    ms.set_seed(3)
    net = Net(strategy)
    if recompute:
        net.middle.recompute()
    if half:
        net.middle.to_float(ms.bfloat16)
    loss = nn.WithLossCell(net, nn.MSELoss())
    optimizer = nn.Momentum(net.trainable_params(), 0.02, 0.9, weight_decay=0.1)
    step = nn.TrainOneStepCell(GradAccumulation(loss, micro) if micro else loss, optimizer)
    step.set_train()
    losses = [step(*(Tensor(normal(18, 8, seed=i + j)) for j in (0, 9))) for i in range(steps)]
    return step, [losses, net.trainable_params(), list(optimizer.moments)]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"strategy": ((2, 1), (2, 1))},
        {"strategy": ((1, 2), (1, 2))},
        {"micro": 3, "recompute": True},
        {"micro": 2, "half": True, "strategy": ((2, 2), (1, 2))},
    ],
    ids=str,
)
def test_training_equals_one_device(level, form):
    (want,) = on_ranks(lambda: train(**form)[1], 1, "stand_alone")
    for got in on_ranks(lambda: train(**form)[1], 4, **sharded(level)):
        close(got, want, **{"rtol": 0.03, "atol": 0.02} if form.get("half") else {})


@pytest.mark.parametrize(("world", "size"), [(4, 2), (6, 3), (6, 2), (4, 3)])
def test_a_shard_size_splits_within_groups_of_neighbours(world, size):
    (want,) = on_ranks(lambda: train()[1], 1, "stand_alone")

    def run():
        step, values = train()
        moment = step.optimizer.moments[1]
        return values, moment.sharding.box(ms.communication.get_rank())[0].start

    used = size if world % size == 0 else world
    for rank, (got, start) in enumerate(
        on_ranks(run, world, **sharded(optimizer_weight_shard_size=size))
    ):
        close(got, want)
        assert start == rank % used * 24 // used


def test_small_frozen_and_exempt_parameters_stay_and_odd_ones_are_sharded():
    def run():
        net = Fn(
            lambda s, x: (x @ s.odd @ s.small @ s.exempt @ s.frozen).sum(),
            odd=normal(131, 129),
            small=normal(129, 4),
            exempt=ms.Parameter(normal(4, 4096), parallel_optimizer=False),
            frozen=ms.Parameter(normal(4096, 4), requires_grad=False),
        )
        net(Tensor(normal(8, 131)))
        return [np.array(p.sharding.counts) for p in net.get_parameters()]

    matches(run, [[4, 1], [1, 1], [1, 1], [1, 1]], 4, enable_parallel_optimizer=True)


def test_a_plain_modules_weights_are_sharded_too():
    def run():
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 12).to(Tensor(0).device)
        net = Fn(lambda s, x: s.layer(x).square().mean(), layer=layer)
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        for seed in range(2):
            net(Tensor(normal(8, 8, seed=seed))).backward()
            optimizer.step()
        moment = optimizer.state[layer.weight]["exp_avg"]
        assert ms.communication.get_group_size() == 1 or moment.to_local().shape == (3, 8)
        return layer.weight, layer.bias

    (want,) = on_ranks(run, 1, "stand_alone")
    matches(run, want, 4, **sharded())


def deep_step(micro=0):
    net = nn.SequentialCell([nn.Dense(8, 8, activation="tanh") for _ in range(12)])
    loss = nn.WithLossCell(net, nn.MSELoss())
    loss = GradAccumulation(loss, micro) if micro else loss
    return nn.TrainOneStepCell(loss, nn.Adam(net.trainable_params())), Tensor(normal(24, 8))


def counts(plan):
    found = [(c.phase, c.kind) for c in plan.collectives]
    kinds = [("forward", "all_gather"), ("backward", "all_gather"), ("backward", "reduce_scatter")]
    return np.array([found.count(kind) for kind in kinds])


@pytest.mark.parametrize(
    ("level", "micro", "want"),
    [
        ("level1", 0, [1, 0, 1]),
        ("level3", 0, [1, 1, 1]),
        ("level1", 3, [1, 0, 1]),
        ("level2", 3, [1, 0, 3]),
        ("level3", 3, [3, 3, 3]),
    ],
)
def test_gathers_and_sums_are_bucketed_as_explain_says(level, micro, want):
    def run():
        step, x = deep_step(micro)
        planned = ms.explain(step, x, x)
        step(x, x)
        with ms.record() as real:
            step(x, x)
        assert planned.bytes_per_rank == real.bytes_per_rank
        return counts(planned), counts(real)

    matches(run, [want, want], 4, **sharded(level))


def test_the_next_bucket_starts_before_its_operator():
    def run():
        step, x = deep_step()
        step(x, x)
        with ms.record() as plan:
            step(x, x)
        names = [getattr(s, "kind", None) or s.name for s in plan.steps]
        return names[: names.index("MatMul")].count("all_gather"), names.count("all_gather")

    fusion = {"allgather": {"mode": "size", "config": 500 / 2**20}}
    for before, in_all in on_ranks(run, 4, comm_fusion=fusion, **sharded()):
        assert before == 2 < in_all < 24


@pytest.mark.parametrize(("level", "held"), [("level1", 24), ("level3", 0)])
def test_level_3_keeps_no_gathered_weight_for_backward(level, held, monkeypatch):
    gathered = []

    def noting(*args, start=prefetch.start_gathers):
        def wait(results=start(*args)):  # noqa: B008
            wholes = results()
            if ms.communication.get_rank() == 0:
                gathered.extend(weakref.ref(whole.untyped_storage()) for whole in wholes)
            return wholes

        return wait

    def run():
        step, x = deep_step()
        alive = []

        def forward(x):
            loss = step.network(x, x)
            gc.collect()
            alive.append(sum(ref() is not None for ref in gathered))
            return loss

        ms.grad(forward, None, step.weights)(x)
        return alive[0]

    monkeypatch.setattr(prefetch, "start_gathers", noting)
    assert on_ranks(run, 2, **sharded(level))[0] == held


@pytest.mark.parametrize("level", ["level1", "level3"])
def test_a_weight_that_is_written_after_it_was_fetched_is_fetched_again(level):
    def construct(self, x):
        x = x @ self.a
        stale = self.b.to(ms.float64)
        with torch.no_grad():
            self.b[0].mul_(3) if self.rows else self.b.mul_(2)
        return (x @ self.b + x.double() @ stale).sum()

    def run():
        net = Fn(construct, a=normal(4, 4), b=normal(4, 4, seed=1), rows=False)
        x = Tensor(normal(8, 4))
        return [ms.value_and_grad(net, None, net.trainable_params())(x) for _ in range(3)]

    (want,) = on_ranks(run, 1, "stand_alone")
    matches(run, want, 2, **sharded(level))


def test_level_3_still_notices_a_saved_tensor_that_was_overwritten():
    def construct(self, x):
        y = torch.exp(x @ self.w)
        return y.mul_(2).sum()

    def run():
        net = Fn(construct, w=normal(4, 4))
        ms.grad(net, None, net.trainable_params())(Tensor(normal(8, 4)))

    with pytest.raises(RuntimeError, match=r"in-?place operation"):
        on_ranks(run, 2, **sharded("level3"))


@pytest.mark.parametrize("level", ["level1", "level3"])
def test_backward_torch_optim_clipping_and_second_order(level):
    def run():
        ms.set_seed(1)
        net = Net().set_train()
        optimizer, x = torch.optim.AdamW(net.parameters(), 0.01), Tensor(normal(3, 8))
        for _ in range(3):
            optimizer.zero_grad()
            loss = net(x).square().sum()
            (slope,) = torch.autograd.grad(loss, net.scale, create_graph=True)
            (loss + slope.square().sum()).backward()
            norm = torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
        return norm, net.trainable_params()

    (want,) = on_ranks(run, 1, "stand_alone")
    matches(run, want, 4, **sharded(level))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", ["batch_slice", "table_row_slice", "table_column_slice"])
def test_tables(mode, sparse):
    def run():
        ms.set_seed(2)
        table = nn.EmbeddingLookup(16, 8, target="DEVICE", slice_mode=mode, sparse=sparse)
        net = Fn(lambda s, ids: s.table(ids).square().sum(), table=table)
        step = nn.TrainOneStepCell(net, nn.LazyAdam(net.trainable_params(), 0.1))
        ids = np.random.default_rng(0).integers(16, size=(3, 8, 2))
        return [step(Tensor(batch)) for batch in ids], table.embedding_table

    (want,) = on_ranks(run, 1, "stand_alone")
    matches(run, want, 4, **sharded())


def train_wide(optimizer):
    """Three steps on this rank's rows. Returns the values, and how much state the rank holds."""
    ms.set_seed(4)
    net = nn.SequentialCell(nn.Dense(256, 131, activation="tanh"), nn.Dense(131, 256))
    options = {"relative_step": False} if optimizer == "AdaFactor" else {}
    chosen = getattr(nn, optimizer)(net.trainable_params(), learning_rate=0.01, **options)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), chosen)
    rank, world = ms.communication.get_rank(), ms.communication.get_group_size()
    for i in range(3):
        x = Tensor(np.split(normal(8, 256, seed=i), world)[rank])
        step(x, x)
    state = [*getattr(chosen, "moment1", ()), *getattr(chosen, "moment2", ())]
    return [net.trainable_params(), state], sum(t.to_local().numel() for t in state)


@pytest.mark.parametrize("optimizer", ["Adam", "Lamb", "AdaFactor"])
@pytest.mark.parametrize("mode", ["data_parallel", "semi_auto_parallel"])
def test_a_rank_holds_its_share_of_the_state(mode, optimizer):
    ((want, in_all),) = on_ranks(lambda: train_wide(optimizer), 1, "stand_alone")
    options = {"gradients_mean": True, "dataset_strategy": "data_parallel"}
    for got, held in on_ranks(
        lambda: train_wide(optimizer), 4, mode, enable_parallel_optimizer=True, **options
    ):
        close(got, want, atol=1e-4)
        assert held <= 0.26 * in_all


@pytest.mark.slow
def test_in_real_processes():
    assert launch(4, PROGRAMS / "sharding_in_processes.py").stdout.count("passed") == 4


@pytest.mark.parametrize("mode", ["data_parallel", "semi_auto_parallel"])
def test_with_accumulation_recomputation_a_loss_scale_and_a_checkpoint(mode, tmp_path):
    def run(steps, folder=None):
        ms.set_seed(6)
        net = nn.SequentialCell(nn.Dense(8, 24, activation="tanh"), nn.Dense(24, 8))
        net[0].to_float(ms.float16).recompute()
        net[1].to_float(ms.float32)
        loss = GradAccumulation(nn.WithLossCell(net, nn.MSELoss()), 2)
        optimizer = nn.Momentum(net.trainable_params(), 0.05, 0.9)
        step = nn.TrainOneStepWithLossScaleCell(loss, optimizer, Tensor(256.0))
        if folder and ms.checkpoint.exists(folder):
            ms.checkpoint.load(folder, net, optimizer)
        rank, world = ms.communication.get_rank(), ms.communication.get_group_size()
        for i in steps:
            x = Tensor(np.split(normal(24, 8, seed=i), world)[rank])
            step(x, x)
        if folder:
            ms.checkpoint.save(folder, net, optimizer)
        assert optimizer.moments[0].sharding.counts == (world, 1)
        return net.trainable_params(), list(optimizer.moments)

    (want,) = on_ranks(lambda: run(range(4)), 1, "stand_alone")
    options = {"gradients_mean": True, "dataset_strategy": "data_parallel", **sharded("level3")}
    on_ranks(lambda: run(range(2), tmp_path), 4, mode, **options)
    for got in on_ranks(lambda: run(range(2, 4), tmp_path), 3, mode, **options):
        close(got, want, atol=2e-3)
