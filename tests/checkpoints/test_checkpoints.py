"""`checkpoint.save` and `load`: resuming under other strategies and world sizes."""

import random
import warnings

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import checkpoint, nn, ops
from mstorch.checkpoint import _disk, _live, _stored
from mstorch.common.initializer import Normal, initializer
from mstorch.communication import get_group_size, get_rank
from support import SAMPLES, Fn, close, normal, on_ranks, whole


class Net(nn.Cell):
    """A sparse table, dropout, a tied weight and a buffer. `across` shards the other dimensions."""

    def __init__(self, across=False):
        super().__init__()
        n = get_group_size()
        mode = "table_column_slice" if across else "table_row_slice"
        self.embed = nn.EmbeddingLookup(11, 6, Normal(1.0), slice_mode=mode)
        self.w = ms.Parameter(initializer(Normal(0.5), (6, 5)))
        self.tied = self.w
        self.register_buffer("calls", ms.Tensor([0.0]))
        self.matmul = ops.MatMul().shard(((1, 1), (1, n)) if across else ((1, n), (n, 1)))
        self.dropout = nn.Dropout(p=0.4)

    def construct(self, ids):
        self.calls.add_(1)
        x = self.dropout(self.matmul(self.embed(ids), self.w))
        return (x @ self.tied.T).tanh().square().mean()


class Job:
    def __init__(self, kind="mstorch", across=False, seed=0):
        ms.set_seed(seed)
        self.net = net = Net(across).set_train()
        if kind == "mstorch":
            self.optimizer = nn.Adam(net.trainable_params(), 0.05)
            self.cell = nn.TrainOneStepCell(net, self.optimizer)
        else:
            adam = torch.optim.Adam([net.w], 0.05, fused=kind == "fused")
            self.optimizer = [adam, torch.optim.SparseAdam([net.embed.embedding_table], 0.05)]
            self.cell = None

    def step(self):
        ids = ms.Tensor(np.random.randint(0, 11, 7))
        if self.cell:
            return self.cell(ids)
        self.net.zero_grad()
        loss = self.net(ids)
        loss.backward()
        for optimizer in self.optimizer:
            optimizer.step()
        return loss.detach()

    def run(self, steps):
        return whole([[self.step() for _ in range(steps)], *self.net.parameters(), self.net.calls])

    def save(self, folder, steps, **options):
        self.run(steps)
        checkpoint.save(folder, self.net, self.optimizer, **options)


@pytest.mark.parametrize("kind", ["mstorch", "torch", "fused"])
def test_three_steps_and_three_more_end_where_six_do(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(_stored, "BLOCK", 12)
    monkeypatch.setattr(_live, "_WORTH_DEFERRING", 0)
    ((losses, *want),) = on_ranks(lambda: Job(kind).run(6), 1, "stand_alone")
    on_ranks(lambda: Job(kind).save(tmp_path, 3), 4)

    def resume(across, steps_before):
        job = Job(kind, across, seed=5)
        job.run(steps_before)
        assert checkpoint.load(tmp_path, job.net, job.optimizer) == (3, None)
        return job.run(3)

    for world, *how in ((1, False, 0), (3, True, 1), (8, True, 0)):
        for got in on_ranks(lambda how=how: resume(*how), world):
            close(got, [losses[3:], *want])


def test_plain_pytorch_reads_it(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def run():
        job = Job("torch")
        job.save(tmp_path / "a", 2, extra={"note": "hi", "none": torch.zeros(0, 2)})
        return job.net.w, job.optimizer[0].state[job.net.w]["exp_avg"]

    w, moment = on_ranks(run, 4)[0]
    state = {"model": {"w": torch.zeros(6, 5), "tied": torch.zeros(6, 5)}, "step": 0}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(state, checkpoint_id=tmp_path / "a")
        dcp_to_torch_save(tmp_path / "a", tmp_path / "a.pt")
    close([*state["model"].values(), state["step"]], [w, w, 2], 0, 0)
    everything = torch.load(tmp_path / "a.pt", weights_only=True)
    close(everything["optimizer"]["state"]["w"]["exp_avg"], moment, 0, 0)
    assert everything["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)
    assert everything["extra"]["note"] == "hi" and everything["extra"]["none"].shape == (0, 2)


def negating(weight, *counts):
    return Fn(lambda self: ops.Neg().shard((counts,))(self.w) if counts else -self.w, w=weight)


def lazy(*shape):
    return ms.Parameter(initializer(Normal(1.0), shape))


def saved_after_a_call(folder, net):
    net()
    checkpoint.save(folder, net)


def loaded(folder, net):
    checkpoint.load(folder, net)
    return -net()


def test_an_empty_shard(tmp_path):  # U03
    weight = np.arange(6, dtype=np.float32).reshape(3, 2)
    on_ranks(lambda: saved_after_a_call(tmp_path, negating(weight, 4, 1)), 4)
    close(loaded(tmp_path, negating(lazy(3, 2))), weight, 0, 0)


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "data_parallel"])
def test_a_weight_or_state_that_is_sharded_twice(tmp_path, mode):  # U21
    def build(counts):
        ms.set_seed(0)
        square, dropout = ops.Square().shard((counts,)), nn.Dropout(p=0.5)
        weight = np.arange(64, dtype=np.float32).reshape(8, 8)
        net = Fn(lambda self: self.dropout(square(self.w)).mean(), w=weight, dropout=dropout)
        return net, nn.TrainOneStepCell(net, nn.Adam(net.trainable_params(), 0.1))

    def save():
        net, step = build((2, 1))
        step(), step()
        assert step.optimizer.moment1[0].sharding.counts == (4, 1)
        checkpoint.save(tmp_path, net, step.optimizer)
        saved = whole(list(step.parameters()))
        return saved, step(), list(step.parameters())

    def resume():
        net, step = build((1, get_group_size()))
        step()
        checkpoint.load(tmp_path, net, step.optimizer)
        saved = whole(list(step.parameters()))
        return saved, step(), list(step.parameters())

    config = {"parallel_optimizer_threshold": 0}
    options = {"enable_parallel_optimizer": True, "parallel_optimizer_config": config}
    options["gradients_mean"] = True
    want = on_ranks(save, 4, mode, **options)[0]
    for world in (1, 2, 8):
        for got in on_ranks(resume, world, mode, **options):
            close(got[0], want[0], 0, 0)
            close(got, want)


def test_manual_split(tmp_path):
    def lookup(rows):
        layer = nn.EmbeddingLookup(8, 3, slice_mode="field_slice", manual_shapes=rows)
        ids = np.cumsum([0, *rows[:-1]])[None]
        return layer, ms.Tensor(ids)

    def save():
        layer, ids = lookup((1, 7))
        layer(ids)
        checkpoint.save(tmp_path, layer)
        return layer.embedding_table

    def load():
        layer, ids = lookup((5, 1, 2))
        layer(ids)
        checkpoint.load(tmp_path, layer)
        assert layer.embedding_table.sharding.cuts[0].bounds == (0, 5, 6, 8)
        return layer.embedding_table

    want = on_ranks(save, 2)[0]
    close(on_ranks(load, 3), [want] * 3, 0, 0)


def test_ranks_write_and_read_only_their_shards(tmp_path, monkeypatch):
    table, read = normal(1024, 512), {}
    on_ranks(lambda: saved_after_a_call(tmp_path, negating(table, 2, 1)), 4)
    sizes = [path.stat().st_size for path in tmp_path.iterdir()]
    assert max(sizes) < 0.52 * table.nbytes and sum(sizes) < 1.03 * table.nbytes
    read_into = _disk.FileReader.read_into

    def counted(source, out, start):
        read[get_rank()] = read.get(get_rank(), 0) + len(out)
        read_into(source, out, start)

    def load():
        net = negating(lazy(1024, 512), 8, 1)
        checkpoint.load(tmp_path, net)
        assert _live.is_lazy(net.w)
        checkpoint.save(tmp_path, net)  # This removes the files that it waits to read.
        read[get_rank()] = 0
        net()
        assert read[get_rank()] == table.nbytes // 8
        return net.w

    monkeypatch.setattr(_disk.FileReader, "read_into", counted)
    close(on_ranks(load, 8), [table] * 8, 0, 0)
    close(loaded(tmp_path, negating(lazy(1024, 512))), table, 0, 0)


@pytest.mark.parametrize("kind", [nn.Adam, torch.optim.Adam])
def test_what_each_rank_has_of_its_own(tmp_path, kind):
    weight = normal(2, 12)

    def build(scale):
        part = np.array_split(weight * scale, get_group_size(), 1)[get_rank()]
        net = Fn(None, own=ms.Parameter(part, "own", layerwise_parallel=True), common=normal(3))
        net.register_buffer("seen", torch.tensor([scale * get_rank() + 1.0]))
        return net, kind(net.trainable_params(), 0.1)

    def step(net, optimizer):
        if kind is nn.Adam:
            return optimizer([p.detach().sin() for p in net.parameters()])
        for parameter in net.parameters():
            parameter.grad = parameter.detach().sin()
        return optimizer.step()

    def finish(net, optimizer):
        step(net, optimizer)
        return net.own, net.common, net.seen, [torch.rand(()), np.random.rand(), random.random()]

    def save():
        net, optimizer = build(1)
        ms.set_seed(get_rank())
        step(net, optimizer)
        checkpoint.save(tmp_path, net, optimizer, step=9, extra={"row": get_rank()})
        return finish(net, optimizer)

    def load():
        net, optimizer = build(0)
        progress = checkpoint.load(tmp_path, net, optimizer)
        assert progress == (9, {"row": get_rank() if get_group_size() == 2 else 0})
        return finish(net, optimizer)

    want = on_ranks(save, 2, "hybrid_parallel")
    close(on_ranks(load, 2, "hybrid_parallel"), want, 0, 0)
    for world in (1, 5):
        got = on_ranks(load, world, "hybrid_parallel")
        close(np.hstack([own for own, *_ in got]), np.hstack([own for own, *_ in want]))
        close([rest for _, *rest, _ in got], [want[0][1:3]] * world)


def test_a_plain_module_with_a_scheduler_and_extra_state(tmp_path):
    class Counting(torch.nn.BatchNorm1d):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    def build():
        net = torch.nn.Sequential(torch.nn.Linear(3, 4), Counting(4), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(net.parameters(), 0.1)
        return net, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])

    def train(net, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            net(torch.randn(5, 3)).sin().sum().backward()
            optimizer.step()
            schedule.step()
            net[1].count += 1
        return net.state_dict(), optimizer.state_dict()

    first, second = build(), build()
    train(*first)
    checkpoint.save(tmp_path, *first[:2], extra=first[2].state_dict())
    want = train(*first)
    second[2].load_state_dict(checkpoint.load(tmp_path, *second[:2]).extra)
    np.testing.assert_equal(*(str(state) for state in (train(*second), want)))
    close(list(second[0].parameters()), list(first[0].parameters()), 0, 0)


def test_a_training_cell_and_its_parts_load_each_other(tmp_path):
    job, other, third = Job(), Job(seed=1), Job(seed=2)
    job.run(2)
    checkpoint.save(tmp_path, job.cell)
    with pytest.raises(checkpoint.CheckpointError, match=r"lacks model\.calls"):
        checkpoint.load(tmp_path, other.net)
    assert checkpoint.load(tmp_path, other.net, other.optimizer, strict=False).step == 2
    checkpoint.load(tmp_path, third.cell)
    for loaded in (other, third):
        close(list(loaded.cell.parameters()), list(job.cell.parameters()), 0, 0)


def test_the_stored_sample_of_version_1():
    net = negating(lazy(3, 2))
    folder = SAMPLES / "sharded_v1"
    assert checkpoint.load(folder, net, random_state=False) == (7, {"epoch": (1, "a")})
    assert net.w.asnumpy().tolist() == [[0, 1], [2, 3], [4, 5]]
