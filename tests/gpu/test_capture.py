"""Replays on a GPU, with and without CUDA graphs."""

import pytest
import torch

import mstorch as ms
from capture import test_training
from capture.twice import semi, twice
from gpu.test_steps import LABELS, X, trainer
from mstorch import nn
from pytorch import small_net
from support import is_emulated

pytestmark = pytest.mark.cuda


@pytest.fixture
def graphs(monkeypatch):
    """An entry for each replay of a graph."""
    monkeypatch.setenv("MSTORCH_CUDA_GRAPHS", "1")
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replayed.append(1) or replay(g))
    return replayed


def cell(capture):
    net = test_training.mlp(0.3, norm=True)
    return test_training.cell_steps(capture, net, nn.Adam(net.trainable_params(), 0.05))


def module(capture):
    model = ms.parallelize(small_net.net(layers=2), small_net.PLAN)
    return test_training.module_steps(capture, model)


@pytest.mark.parametrize(("program", "options"), [(cell, semi()), (module, {})])
def test_cuda_graphs_give_the_eager_numbers(gpu_ranks, graphs, program, options):
    twice(program, 2 if is_emulated() else 1, tolerance=1e-5, **options)
    assert graphs


def test_graphs_are_off_by_default(gpu_ranks, graphs, monkeypatch):
    monkeypatch.delenv("MSTORCH_CUDA_GRAPHS")
    twice(cell, 1, **semi())
    assert not graphs


def test_a_replay_never_waits_for_the_gpu(gpu):
    ms.set_auto_parallel_context(**semi())
    step = ms.capture(trainer("Adam"))
    losses = [step(ms.Tensor(X), torch.from_numpy(LABELS)) for _ in range(4)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses.append(step(ms.Tensor(X), torch.from_numpy(LABELS)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    (history,) = step._captured.histories.values()
    assert all(case.replays for case in history.cases.values()) and losses[-1] < losses[0]
