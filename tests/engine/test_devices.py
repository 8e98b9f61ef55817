"""The GPU path: what can be checked with neither a GPU nor the emulator."""

import pytest
import torch

import mstorch as ms
from engine import test_training
from mstorch import Tensor, nn, ops
from mstorch._runtime.state import acting_as, current, new_rank, process_group
from mstorch.communication import init
from support import close, on_ranks


@pytest.fixture
def two_gpus(monkeypatch):
    """A host on which torch reports two GPUs. Returns the list of those that get bound."""
    bound = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", bound.append)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with acting_as(new_rank(None, {}, {})):
        yield bound


@pytest.mark.parametrize(
    ("backend", "target", "device"),
    [
        (None, None, "cuda:1"),
        ("hccl", "Ascend", "cuda:1"),
        ("gloo", None, "cpu"),
        ("gloo", "GPU", "cuda:1"),
        ("mccl", "GPU", "cpu"),
        ("nccl", "CPU", "cpu"),
    ],
)
def test_init_chooses_the_device(two_gpus, backend, target, device):
    if target:
        ms.set_context(device_target=target)
    init(backend)
    assert str(current().device) == device
    assert device == "cpu" or two_gpus[-1] == current().device


def test_init_picks_nccl_with_cuda(two_gpus, monkeypatch):
    def opened(backend, timeout):
        raise ConnectionError(backend)

    place = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in place.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(process_group.dist, "init_process_group", opened)
    with pytest.raises(ConnectionError, match="nccl"):
        init()


def test_more_ranks_than_gpus(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(ms.ParallelError, match=r"test_devices\.py.*2 GPU\(s\) for 4 ranks"):
        init()
    with pytest.raises(ValueError, match="takes one of"):
        init("mpi")


def test_a_dense_step_stays_on_the_ranks_device_and_reads_nothing_back():
    """With `meta` in the GPU's place, a stray CPU tensor or an `.item()` raises."""

    with acting_as(new_rank(None, {}, {})) as rank:
        rank.mesh.device = torch.device("meta")
        assert Tensor([1.0]).is_meta and ops.zeros(2).is_meta
        more = nn.LayerNorm((5,)), nn.PReLU(), nn.Dropout(0.5), nn.Dense(5, 5)
        net = nn.SequentialCell(*test_training.classifier(), *more)
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9, weight_decay=0.1)
        loss_net = nn.WithLossCell(net, nn.CrossEntropyLoss()).set_train()
        grad = ms.value_and_grad(loss_net, None, optimizer.parameters)
        loss, grads = grad(torch.tensor(test_training.X[0]), torch.tensor(test_training.LABELS[0]))
        assert all(
            t.is_meta for t in (loss, *ops.clip_by_global_norm(grads), *net.get_parameters())
        )


def test_backward_on_another_thread_reads_no_thread_local():
    """CUDA runs backward on a thread of its own."""
    from concurrent.futures import ThreadPoolExecutor

    def run():
        net = test_training.classifier()
        loss = net(Tensor(test_training.X[0])).square().sum().to_local()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result()
        return [p.grad for p in net.get_parameters()]

    (want,) = on_ranks(run, 1, "stand_alone")
    close(on_ranks(run, 4)[3], want, atol=1e-4)


def test_a_gpu_that_is_asked_for_and_absent_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with acting_as(new_rank(None, {}, {})), pytest.warns(UserWarning, match="finds no GPU"):
        ms.set_context(device_target="GPU")
