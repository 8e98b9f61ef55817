"""What a dry run knows of masks and ids, and the memory limit where there is no search."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from mstorch._runtime.state import current
from mstorch.parallel import set_cost_model_context
from support import close, normal, whole

pytestmark = pytest.mark.filterwarnings("error:.*without a search")

X = torch.tensor(normal(6, 1000, 4))
IDS = torch.randint(0, 9, (6, 1000), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    monkeypatch.setattr(current().context, "settings", {"device_target": "CPU"})


class Net(nn.Module):
    def __init__(self, body, width=4):
        super().__init__()
        self.body, self.fc = body, nn.Linear(width, width)
        self.register_buffer("table", torch.arange(5000) % 7)

    def forward(self, x, *args):
        return self.body(self, x, *args)


def written_through_a_view(net, h, ids):
    copy, early = ids.clone(), ids + 1
    before = copy * 2
    copy[1:4].mul_(3)
    copy[:, 2] = ids[:, 5]
    return [copy.sum().item(), before.sum().item(), early.max().item()]


def filled(net, h, ids):
    small = torch.zeros(6, dtype=torch.long)
    small += ids.sum(1)
    large = torch.ones(6, 1000, device=h.device)
    large.masked_fill_(ids > 4, 3)
    return [small.tolist(), large.sum().item(), (ids > 2).type_as(h).mean(0)[:3].tolist()]


def views_of_a_constant(net, h, ids):
    base = torch.zeros(3, 6, dtype=torch.long)
    column = base[:, 1]
    base[0].fill_(2)
    base[2].copy_(ids[:, 0])
    base += 1
    return [base.tolist(), column.tolist()]


READS = {
    "a branch": lambda net, h, ids: [bool((ids >= 0).all()), bool((ids > 0).all())],
    "a sum": lambda net, h, ids: int((ids > 3).cumsum(-1)[:, -1].sum()),
    "positions": lambda net, h, ids: (torch.arange(6, device=h.device) * ids[:, 0]).tolist(),
    "a buffer": lambda net, h, ids: net.table[ids * 500].sum(1).tolist(),
    "a size": lambda net, h, ids: [h[ids > 4].shape, h[:, : ids.max()].shape, ids.unique().shape],
    "a new size": lambda net, h, ids: torch.arange(ids.max(), device=h.device).sum().item(),
    "an index": lambda net, h, ids: [ids[:, ids.max()].tolist(), h[:, h.argmax() % 9].shape],
    "repeats": lambda net, h, ids: h.repeat_interleave(ids[:, 0], 0).shape,
    "an array": lambda net, h, ids: np.asarray(ids.cpu()[:, :3]).tolist(),
    "only a shape": lambda net, h, ids: torch.ones_like(h).sum().item(),
    "equality": lambda net, h, ids: [torch.equal(ids, ids.clone()), torch.equal(ids, ids * 2)],
    "writes": written_through_a_view,
    "fills": filled,
    "a constant's views": views_of_a_constant,
}


def read_in_a_dry_run(read, *inputs):
    seen = SimpleNamespace()

    def body(net, x, *args):
        seen.answer = read(net, h := net.fc(x), *args)
        return h

    ms.explain(ms.parallelize(Net(body), {}), *inputs)
    return seen.answer


@pytest.mark.parametrize("name", READS)
def test_ids_keep_their_values_after_the_batch_is_sharded(name):
    ms.set_auto_parallel_context(device_num=3)
    ids = IDS.clone()
    got, want = read_in_a_dry_run(READS[name], X, ids), READS[name](Net(None), X, IDS)
    assert got == want and torch.equal(ids, IDS)


def test_a_mask_of_floats_and_a_rank_s_own_rows():
    ms.set_auto_parallel_context(device_num=3, dataset_strategy="data_parallel")
    mask = (IDS > 2).float()
    assert read_in_a_dry_run(lambda net, h, m: m.sum().item(), X, mask) == 3 * mask.sum().item()


def overwritten(net, h, ids):
    copy = ids.clone()
    copy[2:].copy_(h[2:].argmax(-1))
    return copy[:1].sum().item()


@pytest.mark.parametrize("read", [lambda net, h, ids: (h.argmax(-1) == ids).nonzero(), overwritten])
def test_what_depends_on_weights_is_refused_at_its_line(read):
    ms.set_auto_parallel_context(device_num=3)
    with pytest.raises(ms.ParallelError, match=r"test_known_values\.py:\d+ needs a tensor's val"):
        read_in_a_dry_run(read, X, IDS)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def test_the_search_goes_around_an_autograd_function():
    model, x = Net(lambda net, x: Cube.apply(net.fc(x)).mean(), 64), torch.tensor(normal(4, 64))

    def gradients(net):
        net(x).backward()
        return [p.grad for p in net.parameters()]

    def run():
        set_cost_model_context(device_memory_capacity=40_000)
        net = ms.parallelize(copy.deepcopy(model), "auto")
        grads = whole(gradients(net))
        assert net.fc.weight.to_local().numel() == 64 * 32
        return grads

    for got in ms.simulate(run, 2):
        close(got, gradients(copy.deepcopy(model)))


UNSEARCHED = {
    "cannot be traced": lambda net, x: net.fc(x) if net.fc(x).sum() > 0 else x,
    "use_reentrant=False": lambda net, x: checkpoint(torch.sin, net.fc(x), use_reentrant=True),
    "needs SciPy": lambda net, x: net.fc(x),
    "nothing is left": lambda net, x: x,
}


@pytest.mark.parametrize("why", UNSEARCHED)
def test_a_limit_is_an_error_where_there_is_no_search(monkeypatch, why):
    if why == "needs SciPy":
        monkeypatch.setitem(sys.modules, "scipy", None)

    def run():
        set_cost_model_context(device_memory_capacity=2**13)
        with pytest.raises(ms.StrategyError, match=rf"values\.py:\d+ .*limit of 8.0 KiB.*{why}"):
            ms.parallelize(copy.deepcopy(model), "auto")(torch.tensor(normal(4, 64)))

    model = Net(UNSEARCHED[why], 64)
    ms.simulate(run, 2)


@pytest.mark.parametrize("world", [1, 2])
def test_a_limit_that_comes_after_the_first_call_counts(world):
    model, x = Net(UNSEARCHED["needs SciPy"], 64), torch.tensor(normal(4, 64))

    def run():
        (net := ms.parallelize(copy.deepcopy(model), "auto"))(x)
        set_cost_model_context(device_memory_capacity=2**13)
        with pytest.raises(ms.StrategyError, match=r"8\.0 KiB"):
            net(x)

    ms.simulate(run, world)


@pytest.mark.parametrize("batches", ["full_batch", "data_parallel"])
def test_a_later_batch_that_is_larger_must_meet_the_limit_too(batches):
    model = Net(lambda net, x: net.fc(x).tanh().mean(), 64)

    def run():
        ms.set_auto_parallel_context(dataset_strategy=batches)
        set_cost_model_context(device_memory_capacity=2**17)
        net, seed = ms.parallelize(copy.deepcopy(model), "auto"), batches != "full_batch"
        for rows in (4, 64, 2):
            net(torch.tensor(normal(rows, 64, seed=seed * current().index))).backward()
        with pytest.raises(ms.StrategyError, match=r"fits in 128\.0 KiB"):
            net(torch.tensor(normal(2048, 64)))

    ms.simulate(run, 2)


def mlp():
    return nn.Sequential(nn.Linear(64, 256, bias=False), nn.Linear(256, 64, bias=False))


WEIGHT, IN, HIDDEN = 64 * 256, 8 * 64, 8 * 256  # elements: of a weight, and of a rank's rows


@pytest.mark.parametrize(
    ("options", "frozen", "memory"),
    [
        ({}, False, 4 * (8 * WEIGHT + IN + HIDDEN)),
        ({"fsdp_size": 4}, False, 4 * (2 * WEIGHT + IN + HIDDEN)),
        ({"fsdp_size": 4, "compute_dtype": torch.bfloat16}, False, 8 * WEIGHT + 2 * (IN + HIDDEN)),
        ({"compute_dtype": torch.bfloat16}, False, 32 * WEIGHT + 2 * (WEIGHT + IN + HIDDEN)),
        ({"fsdp_size": 4}, True, 4 * (WEIGHT + WEIGHT // 4 + IN)),
    ],
)
def test_memory_and_bytes_of_sharded_cast_and_frozen_weights(options, frozen, memory):
    model, x = mlp(), torch.tensor(normal(32, 64))
    model[1].requires_grad_(not frozen)

    def run():
        net = ms.parallelize(copy.deepcopy(model), {}, **options)

        def step(x):
            net(x).sum().backward()

        planned, forward = ms.explain(step, x), ms.explain(net, x)
        step(x)
        with ms.record() as real:
            step(x)
        assert real.parameter_bytes_per_rank == planned.parameter_bytes_per_rank
        return planned.bytes_per_rank, real.bytes_per_rank, forward.memory_per_rank

    planned, real, found = ms.simulate(run, 4)[0]
    assert (planned, found) == (real, memory)
