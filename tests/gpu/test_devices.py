"""Where tensors are: which GPU a rank takes, what moves there, and what may stay on the host."""

import copy
import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import mstorch as ms
from engine import test_tables, test_training
from mstorch import Tensor, ops
from mstorch._runtime.state import acting_as, current, new_rank
from mstorch.communication import get_rank, init
from support import Fn, close, cut, normal, on_ranks

pytestmark = pytest.mark.cuda

X = normal(6, 4)


@pytest.fixture
def before_init(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with acting_as(new_rank(None, {}, {})), torch.cuda.device(0):
        yield


def test_training_on_one_gpu(gpu):
    losses, weights = test_training.with_momentum()
    assert all(t.is_cuda for t in (*losses, *weights))
    close([losses, weights], test_training.WANT, 1e-3, 1e-4)


@pytest.mark.parametrize("name", test_tables.OPTIMIZERS)
def test_sparse_training_on_one_gpu(gpu, name):
    table = test_tables.train(test_tables.lookup_in("table_row_slice"), name, False)
    close(table, test_tables.numpy_training(name), 1e-3, 1e-4)


@pytest.mark.parametrize("target", ["GPU", "Ascend"])
def test_a_script_without_init_takes_the_gpu_that_it_names(before_init, target):
    last = torch.cuda.device_count() - 1
    ms.set_context(device_target=target, device_id=last)
    losses, weights = test_training.with_momentum(strategies=False)
    assert {t.device for t in (*losses, *weights)} == {torch.device("cuda", last)}
    close([losses, weights], test_training.WANT, 1e-3, 1e-4)
    ms.set_device("GPU")
    init()
    assert Tensor(X).device.index == last
    ms.set_device("CPU")
    assert Tensor(X).is_cpu


def test_the_launcher_s_choice_wins_and_a_gpu_that_is_not_there_is_refused(
    before_init, monkeypatch
):
    with pytest.raises(ValueError, match=r"test_devices\.py.*device_id is 99, but torch finds"):
        ms.set_context(device_target="GPU", device_id=99)
    assert ms.get_context("device_target") == "CPU"
    monkeypatch.setenv("LOCAL_RANK", "0")
    ms.set_context(device_target="GPU", device_id=99)
    assert current().device == torch.device("cuda", 0)


def test_operands_on_the_host_go_to_the_gpu(before_init):
    early, weight = Tensor(X), ms.Parameter(X, "w")
    init()
    x, ids, plain = Tensor(X), np.array([4, 0, 4]), torch.tensor(X, requires_grad=True)
    results = [x - early, early - x, x * Tensor.from_numpy(X), ops.cat([early, x]), x * weight]
    results += [x[torch.tensor(ids)], ops.gather(x, Tensor.from_numpy(ids), 0), early[Tensor(ids)]]
    results += [ops.stack([early.sum(), x.sum()]), plain.T @ x]
    assert all(t.is_cuda for t in (*results, weight)) and early.is_cpu
    want = [0 * X, 0 * X, X * X, np.vstack([X, X]), X * X, *[X[ids]] * 3, np.array([X.sum()] * 2)]
    close(results, [*want, X.T @ X])
    results[-1].sum().backward()
    close(plain.grad, X.sum(1, keepdims=True).repeat(4, 1))


def test_a_target_on_the_host_stays_there(gpu):
    array, x = X.copy(), Tensor(X)
    shared = Tensor.from_numpy(array)
    shared += x
    shared[0] = x[1]
    close(array, np.vstack([X[1:2], 2 * X[1:]]))
    assert x.to(shared).is_cpu and shared.type_as(x).is_cuda


def test_results_meet_the_host_s_batch_and_come_back(gpu_ranks):
    layer, x = torch.nn.Linear(4, 4), torch.tensor(X)

    def run():
        model = ms.parallelize(torch.nn.Sequential(copy.deepcopy(layer)), {"0": "colwise"})
        out = model(x)
        assert out.is_cuda and (out - x).is_cuda and out.cpu().is_cpu
        weight = ms.full_state_dict(model.cpu())["0.weight"]
        return out - x, out.detach().cpu().numpy(), weight, model(x)

    for got in on_ranks(run, 3):
        close(got, [layer(x) - x, layer(x), layer.weight, layer(x)])


@pytest.mark.parametrize("plan", [{"0": "colwise", "1": "rowwise", "2": "colwise"}, "auto"])
def test_parallelize_moves_only_shards(gpu_ranks, plan):
    """The ranks share this GPU, so all their shards together are the model, once."""
    if plan == "auto":
        pytest.importorskip("scipy")
    plain = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(3)))
    x, size = torch.tensor(normal(2, 256)), plain[0].weight.nbytes

    def run():
        model = ms.parallelize(copy.deepcopy(plain), plan)
        assert all(weight.is_cuda for weight in model.parameters())
        ops.AllReduce()(Tensor([0.0]))  # Until here, every rank has kept its model.
        return torch.cuda.max_memory_allocated() - before, model(x).asnumpy()

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for peak, out in ms.simulate(run, 4):
        assert peak <= (3 * size if plan != "auto" else 0) + size // 4
        close(out, plain(x))


def test_a_cell_made_on_the_host_moves_only_its_shard(gpu_ranks):
    values = normal(256, 256)

    def run():
        net = Fn(lambda self, x: self.matmul(x, self.w), w=values).cpu()
        net.matmul = ops.MatMul().shard(((1, 1), (1, 4)))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = net(Tensor(values[:1]))
        return torch.cuda.max_memory_allocated() - before, out

    for growth, out in on_ranks(run, 4):
        assert growth < 1.25 * values.nbytes
        close(out, values[:1] @ values, atol=1e-4)


def test_a_gradient_moves_with_its_weight(gpu):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3))
    model(torch.tensor(X)).sum().backward()
    once = model[0].weight.grad.clone()
    ms.parallelize(model, {"0": "colwise"})(torch.tensor(X)).sum().backward()
    close(model[0].weight.grad, 2 * once)


def test_gpu_tensors_on_ranks_of_the_cpu_go_through_the_host():
    def run():
        torch.manual_seed(get_rank())
        x = cut(Tensor(X).cuda(), 3, 1)
        drawn = torch.randn_like(x.sum(0))
        assert x.is_cuda and drawn.is_cuda
        return x.sum(0), cut(x, 1, 3), drawn.to_local()

    for transport in ("gloo", "shared_memory"):
        first, *others = on_ranks(run, 3, transport=transport)
        close([first[:2], *others], [[X.sum(0), X], first, first])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_loader_s_worker_stays_on_the_host(gpu):
    data = ms.dataset.NumpySlicesDataset({"x": X}, shuffle=False).batch(2)
    loader = DataLoader(data, None, num_workers=1, multiprocessing_context="fork")
    batches = [x for (x,) in loader]
    assert all(x.is_cpu for x in batches)
    close(batches, np.split(X, 3))


def test_an_error_on_autograd_s_own_thread_names_the_user_s_line(gpu):
    x = torch.tensor(X[0, 0]).cuda().requires_grad_()
    x.register_hook(init)  # It fails, with no frame of the user's around it.
    with pytest.raises(TypeError, match=r"init at test_devices\.py:\d+"):
        (2 * x).backward()
