"""A program that knows nothing of capture. `capture/test_resources.py` starts it with --capture."""

import copy

import numpy as np
import torch

import mstorch as ms
from mstorch import nn
from mstorch.communication import init
from pipelines import nets
from support import Fn, close, normal

init()
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
runs, batches = [], [(normal(4, 3, seed=i), normal(4, 2, seed=i)) for i in range(6)]


def loss_of(cell, x, y):
    runs.append("cell")
    return (x @ cell.w - y).square().mean()


want = normal(3, 2)
for x, y in batches:
    want = want - 0.1 * x.T @ (x @ want - y) / 4
net = Fn(loss_of, w=normal(3, 2))
data = ms.dataset.GeneratorDataset(batches, ["x", "y"], shuffle=False)
ms.Model(net, optimizer=nn.SGD([net.w], 0.1)).train(1, data)
close(net.w, want)


@ms.jit
def doubled(x):
    runs.append("jit")
    return 2 * x


close([doubled(ms.Tensor(x)) for x, _ in batches], [2 * x for x, _ in batches])


def forward(model, x, y):
    runs.append("module")
    return (model.through(x) - y).square().mean()


torch.manual_seed(0)
plain, data = nets.Net(depth=1), [nets.batch(seed=i) for i in range(6)]
model = copy.deepcopy(plain)
model.fn = forward
model = ms.parallelize(model, nets.PLAN)
close(nets.trained(model, model, data), nets.trained(plain, plain, data))
assert np.unique(runs, return_counts=True)[1].tolist() == [3, 3, 3], runs
print("passed")
