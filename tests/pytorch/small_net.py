"""A small language model in plain torch, with the parts that weight sharding has to get right."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from support import whole

PLAN = {"table": "rowwise", "*.up": "colwise", "*.down": "rowwise"}
WORDS = 22


class Layer(nn.Module):
    reentrant = None

    def __init__(self, width):
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(width), nn.Parameter(torch.tensor(0.7))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.turn = nn.Parameter(torch.randn(width, width) / width)

    def branch(self, x):
        return self.down(F.gelu(self.up(self.norm(x) @ self.turn.T)))

    def forward(self, x):
        if self.reentrant is None:
            return x + self.gain * self.branch(x)
        return x + self.gain * checkpoint(self.branch, x, use_reentrant=self.reentrant)


class Net(nn.Module):
    """Its table is also its head, which it reads itself."""

    def __init__(self, width=8, layers=3):
        super().__init__()
        self.table = nn.Embedding(WORDS, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        self.unused = nn.Linear(3, 5)

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x)
        return F.linear(x, self.table.weight)


def net(frozen=False, reentrant=None, **sizes):
    torch.manual_seed(0)
    model = Net(**sizes)
    for layer in model.layers:
        layer.reentrant = reentrant
        layer.up.requires_grad_(not frozen)
        layer.turn.requires_grad_(not frozen)
    return model


def batch(rows, length=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(WORDS, (rows, length), generator=generator)


def loss_of(model, ids):
    logits = model(ids[:, :-1]).float()
    return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten().to(logits.device))


def trained(model, backward, steps=3):
    """The gradients' norms, and then the weights. `backward(step)` leaves a step's gradients."""
    optimizer, norms = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1), []
    for step in range(steps):
        optimizer.zero_grad()
        backward(step)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
    return [norms, list(model.parameters())]


def on_ranks(program, model, world, plan=None, **options):
    """`program` on each rank's parallelized copy."""

    def run():
        return whole(program(ms.parallelize(copy.deepcopy(model), plan or {}, **options)))

    return ms.simulate(run, world)


def held_bytes(tensors):
    return sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)
