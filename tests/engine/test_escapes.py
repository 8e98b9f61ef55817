"""Calls that go to torch's kernels without asking a tensor's class must not get a bare shard."""

import warnings

import pytest
import torch
from torch import nn

import mstorch as ms
from support import PROGRAMS, close, cut, launch, normal, on_ranks

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # TorchScript is deprecated, and still in use.

    @torch.jit.script
    def centred(x):
        return x - x.mean(0)


BYPASSES = {
    "constructor": torch.FloatTensor,
    "variable": torch.autograd.Variable,
    "set": lambda x: torch.empty(0).set_(x),
    "script": centred,
    "grad": torch.func.grad(lambda t: t.square().sum()),
    "vmap": torch.vmap(torch.sum),
}
each_bypass = pytest.mark.parametrize("bypass", BYPASSES.values(), ids=BYPASSES)


def refused():
    """Through TorchScript, only the text of the error comes back."""
    return pytest.raises(RuntimeError, match=r"at \S+:\d+ would take this rank's part")


class Then(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.linear = fn, nn.Linear(4, 3)

    def forward(self, x):
        return self.fn(self.linear(x))


def net_of(fn):
    torch.manual_seed(0)
    return ms.parallelize(Then(fn), {}), torch.tensor(normal(6, 4))


@each_bypass
def test_a_first_call_refuses(bypass):
    def run():
        net, x = net_of(bypass)
        with refused(), torch.no_grad():
            net(x)

    ms.simulate(run, 2)


@each_bypass
def test_a_result_without_a_gradient_refuses(bypass):
    def run():
        net, x = net_of(torch.relu)
        with torch.no_grad():
            results = [net(x) for _ in range(2)]
        with refused():
            bypass(results[1])
        close(results[1].sum(0), results[0].full_tensor().sum(0))

    ms.simulate(run, 2)


def check_that_everything_refuses():
    x = cut(normal(6, 4), 2, 1)
    for bypass in (*BYPASSES.values(), lambda t: torch.as_tensor(t, dtype=torch.float64)):
        with refused():
            bypass(x)


def test_the_debug_switch_watches_every_call(monkeypatch):
    monkeypatch.setenv("MSTORCH_CHECK_COLLECTIVES", "1")
    on_ranks(check_that_everything_refuses, 2)


def test_verify_refuses():
    ms.set_auto_parallel_context(device_num=2)
    net, x = net_of(lambda y: centred(y))
    with refused():
        ms.verify(net, x)


def test_replicated_tensors_and_full_ones_may_go_anywhere():
    def both(y):
        return centred(y.full_tensor() if hasattr(y, "full_tensor") else y)

    def run():
        net, x = net_of(both)
        return net(x).detach().full_tensor()

    torch.manual_seed(0)
    close(ms.simulate(run, 2)[1], Then(both)(torch.tensor(normal(6, 4))))


def test_a_partial_sum_that_a_net_keeps_is_the_sum_afterwards():
    def run():
        kept = []
        net, x = net_of(lambda y: kept.append(y.sum()) or y)
        net(x)
        with torch.no_grad():
            return torch.full((2,), kept[0].detach()), torch.as_tensor(kept[0], dtype=torch.float64)

    torch.manual_seed(0)
    want = Then(torch.sum)(torch.tensor(normal(6, 4))).detach()
    close(ms.simulate(run, 2)[1], [want.expand(2), want])


@pytest.mark.slow
def test_in_real_processes():
    assert launch(2, PROGRAMS / "edges.py").stdout.count("passed") == 2
