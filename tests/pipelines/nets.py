"""Small models for pipelines, and a comparison with the same micro-batches in plain torch."""

import copy
import itertools

import torch
from torch import nn

import mstorch as ms
from support import close, whole

SCHEDULES = "1f1b", "gpipe", "interleaved", "zero_bubble"


class Block(nn.Module):
    def __init__(self, width, dropout=0.0, norm=False):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(torch.tanh(self.up(self.norm(x)))))


class Net(nn.Module):
    """Its forward is `fn(self, *inputs)`, by default a regression."""

    def __init__(self, fn=None, depth=4, width=6, block=Block, **options):
        super().__init__()
        self.fn, self.first = fn, nn.Linear(5, width)
        self.blocks = nn.ModuleList(block(width, **options) for _ in range(depth))
        self.last = nn.Linear(width, 3)

    def through(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)

    def forward(self, *inputs):
        if self.fn:
            return self.fn(self, *inputs)
        return (self.through(inputs[0]) - inputs[1]).square().mean()


PLAN = {"*.up": "colwise", "*.down": "rowwise"}


def batch(rows=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 5, generator=generator), torch.randn(rows, 3, generator=generator)


def in_parts(model, count):
    """The mean by rows of a scalar, or the concatenation, over consecutive parts."""

    def call(*inputs):
        rows = len(inputs[0])
        bounds = list(itertools.pairwise(rows * i // count for i in range(count + 1)))
        results = [model(*(x[a:b] for x in inputs)) for a, b in bounds]
        if results[0].ndim:
            return torch.cat(results)
        return sum(result * (b - a) / rows for result, (a, b) in zip(results, bounds))

    return call


def trained(call, model, batches):
    """The results of some steps, the last gradients, and the state afterwards."""
    torch.manual_seed(1)
    optimizer, results = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), []
    for inputs in batches:
        optimizer.zero_grad()
        results.append(call(*inputs))
        (results[-1].square().mean() if results[-1].ndim else results[-1] * 3).backward()
        optimizer.step()
    grads = [torch.zeros(0) if p.grad is None else p.grad for p in model.parameters()]
    return whole([*results, *grads, *model.parameters(), *model.buffers()])


def check(model, world, plan=None, batches=None, reference=None, transport="threads", **sizes):
    """Train copies with and without stages. Masks are compared with mstorch's on one device."""
    sizes = {"pp_size": 2, "micro_batches": 4, **sizes}
    batches = batches or [batch(seed=seed) for seed in range(3)]

    def run(plan, **sizes):
        net = ms.parallelize(copy.deepcopy(model), plan, **sizes)
        return trained(net, net, batches)

    def alone():
        net = copy.deepcopy(model)
        net = ms.parallelize(net, {}) if reference == "mstorch" else net
        return trained(in_parts(net, sizes["micro_batches"]), net, batches)

    (want,) = ms.simulate(alone, 1)
    for got in ms.simulate(lambda: run(plan or {}, **sizes), world, transport):
        close(got, want, 2e-4, 2e-5)
