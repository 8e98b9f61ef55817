"""A small mixture of experts in plain torch, in the ways in which people write one."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .small_net import WORDS, trained

WIDTH = 8
DENSE = {"*.up": "colwise", "*.down": "rowwise"}
ROUTED = {"*.experts": "ep_dispatch_experts"}


class Looped(nn.Module):
    """It skips the experts that have no token, and has a weight that they all share."""

    def __init__(self, count):
        super().__init__()
        self.count, self.gain = count, nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.first = nn.Parameter(torch.randn(count, WIDTH, 12) / 3)
        self.bias = nn.Parameter(torch.randn(count, 12) / 3)
        self.second = nn.Parameter(torch.randn(count, 12, WIDTH) / 3)

    def forward(self, x, ids, gates):
        out = torch.zeros_like(x)
        for expert in range(self.count):
            rows, slots = torch.where(ids == expert)
            if len(rows):
                hidden = torch.tanh(x[rows] @ self.first[expert] + self.bias[expert])
                term = hidden @ self.second[expert] * self.gain * gates[rows, slots, None]
                out = out.index_add(0, rows, term.to(out.dtype))
        return out


class Grouped(Looped):
    def forward(self, x, ids, gates):
        chosen, order = ids.flatten().sort(stable=True)
        ends = F.one_hot(chosen, self.count).sum(0).cumsum(0).int()
        rows = order // ids.shape[1]
        hidden = torch.tanh(torch._grouped_mm(x[rows], self.first, ends))
        terms = torch._grouped_mm(hidden, self.second, ends) * gates.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, rows, terms)


class Dense(Looped):
    """Every expert gets every token."""

    def forward(self, x, ids, gates):
        each = torch.tanh(torch.einsum("ti,eih->eth", x, self.first) + self.bias[:, None])
        shares = (F.one_hot(ids, self.count) * gates[..., None]).sum(1)
        return (each @ self.second * shares.T[..., None]).sum(0)


class Listed(nn.ModuleList):
    def __init__(self, count):
        super().__init__(
            nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH))
            for _ in range(count)
        )

    def forward(self, x, ids, gates):
        out = torch.zeros_like(x)
        for number, expert in enumerate(self):
            rows, slots = torch.where(ids == number)
            out.index_add_(0, rows, expert(x[rows]) * gates[rows, slots, None])
        return out


def unrouted(kind):
    """Its call does not show which tensors are the tokens' choices, so it cannot be taken apart."""

    class Paired(kind):
        takes_pair = True

        def forward(self, x, routing):
            return super().forward(x, *routing)

    return Paired


class Layer(nn.Module):
    """The router never chooses the last two experts, so some ranks get no token."""

    reentrant = None

    def __init__(self, kind, count):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        self.router, self.experts = nn.Linear(WIDTH, count), kind(count)

    def run(self, x):
        x = x + self.down(self.up(x).tanh())
        tokens = x.flatten(0, 1)
        odds = self.router(tokens).softmax(-1)
        gates, ids = odds[:, :-2].topk(2)
        balance = (F.one_hot(ids, odds.shape[1]).sum(1).to(x.dtype).mean(0) * odds.mean(0)).sum()
        routing = [(ids, gates)] if hasattr(self.experts, "takes_pair") else [ids, gates]
        return x + self.experts(tokens, *routing).view_as(x), balance

    def forward(self, x):
        if self.reentrant is None:
            return self.run(x)
        return checkpoint(self.run, x, use_reentrant=self.reentrant)


class Mixture(nn.Module):
    def __init__(self, kind, count, layers):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Layer(kind, count) for _ in range(layers))

    def forward(self, ids):
        x, loss = self.table(ids[:, :-1]), 0
        for layer in self.layers:
            x, balance = layer(x)
            loss = loss + balance
        return loss + F.cross_entropy(self.head(x).flatten(0, 1), ids[:, 1:].flatten())


def mixture(kind=Looped, count=6, reentrant=None, layers=1):
    torch.manual_seed(0)
    model = Mixture(kind, count, layers)
    for layer in model.layers:
        layer.reentrant = reentrant
    return model


def training(model, batches):
    """Two steps on the mean loss of `batches`."""
    return trained(model, lambda _: (sum(map(model, batches)) / len(batches)).backward(), 2)
