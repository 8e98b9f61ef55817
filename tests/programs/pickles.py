"""Objects as users pickle them. Under a release, `python pickles.py FOLDER` writes its samples."""

import sys
from pathlib import Path

import numpy as np
import torch

import mstorch as ms
from mstorch import nn
from mstorch.communication import get_rank

X, Y = np.random.default_rng(0).standard_normal((2, 4, 4)).astype(np.float32)


def spread():
    sharding = {"parallel_optimizer_threshold": 0}
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
    ms.set_auto_parallel_context(enable_parallel_optimizer=True, parallel_optimizer_config=sharding)


def training_step(ranks):
    ms.set_seed(0)
    net = nn.SequentialCell(nn.Dense(4, 6, activation="tanh"), nn.Dense(6, 4))
    net[0].matmul.shard(((1, 1), (ranks, 1)))
    net[1].matmul.shard(((ranks, 1), (1, 1)))
    optimizer = nn.Adam(net.trainable_params(), 0.1)
    return nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)


def module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 4))


def write(folder):
    parallelized = ms.parallelize(module(), {"0": "colwise", "2": "rowwise"})
    parallelized(torch.from_numpy(X))
    spread()
    step = training_step(2)
    plan = ms.explain(step, ms.Tensor(X), ms.Tensor(Y))
    losses = [step(ms.Tensor(X), ms.Tensor(Y)) for _ in range(2)]
    objects = {"step": step, "loss": losses[-1], "module": parallelized, "plan": plan}
    objects |= {"untrained": nn.Dense(4, 4), "error": ms.StrategyError("no")}
    torch.save(objects, Path(folder, f"pickles_{get_rank()}.pt"))


if __name__ == "__main__":
    ms.simulate(lambda: write(sys.argv[1]), 2)
