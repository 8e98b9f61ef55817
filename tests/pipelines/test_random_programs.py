"""Seeded programs whose modules are on random stages, with random operators between them."""

import random
import weakref

import pytest
import torch
import torch.nn.functional as F

from mstorch._runtime.data_parallel.prefetch import Prefetcher
from pipelines.nets import PLAN, SCHEDULES, Net, batch, check

pytestmark = pytest.mark.filterwarnings("ignore:.*(one stage at work|without work|follows the)")


def written(a, b):
    a = a.clone()
    a[:, ::2] = b[:, 1::2]
    return a.mul_(0.5).add_(b)


OPERATORS = [
    lambda net, a, b: a * b.sigmoid(),
    lambda net, a, b: torch.cat([a, b], 1).unflatten(1, (6, 2)).mean(2),
    lambda net, a, b: torch.where(a > b, a.T.contiguous().T, b.detach()),
    lambda net, a, b: a - b.mean(0),
    lambda net, a, b: a.gather(1, b.argsort(1)),
    lambda net, a, b: F.dropout(a, 0.3) + b.new_ones(6) + torch.zeros_like(b),
    lambda net, a, b: torch.cat(a.chunk(2, 1)[::-1], 1) / (1 + b.abs().max().item()),
    lambda net, a, b: a @ net.blocks[1].down.weight[:, :6] + net.first.bias,
    lambda net, a, b: a.double().type_as(b).softmax(0),
    lambda net, a, b: written(a, b),
]


def program(rng):
    steps = [(rng.random(), rng.random(), rng.randrange(2 * len(OPERATORS))) for _ in range(7)]

    def fn(net, x, y):
        values = [net.first(x), torch.cat([y, y], 1)]
        for first, second, kind in steps:
            a, b = values[-1 - int(first**3 * len(values))], values[int(second * len(values))]
            is_block = kind >= len(OPERATORS)
            values.append(net.blocks[kind % 4](a) if is_block else OPERATORS[kind](net, a, b))
        return (net.last(values[-1] + net.blocks[0](values[-2])).tanh() - y).square().mean()

    return fn


def check_seed(seed):
    rng = random.Random(seed)
    stages, size = rng.choice([(2, 1), (2, 2), (3, 1), (3, 2), (2, 3)])
    sizes = {
        "pp_size": stages,
        "micro_batches": rng.randint(1, 4),
        "schedule": rng.choice(SCHEDULES),
    }
    sizes["stages"] = {f"blocks.{i}": rng.randrange(stages) for i in range(4)}
    plan, sizes["fsdp_size"] = rng.choice([(PLAN, 1), ({}, 1), ({}, -1)])
    batches = [batch(rng.choice([8, 9]), step) for step in range(3)]
    check(Net(program(rng), dropout=0.1), stages * size, plan, batches, "mstorch", **sizes)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_gives_the_numbers_of_one_device(seed):
    check_seed(seed)


def test_no_gathered_weight_is_filed_under_the_id_of_a_freed_loan(monkeypatch):
    """A new loan with that id would take old values, or skip a gather that its peers wait in."""
    get, asked, alive = Prefetcher.get, {}, []

    def watched(self, request, *args, **kwargs):
        gathered = get(self, request, *args, **kwargs)
        asked[request.key] = weakref.ref(request.weight)
        alive.extend(asked[key]() is not None for key in self.ready)
        return gathered

    monkeypatch.setattr(Prefetcher, "get", watched)
    check_seed(6)  # Fully sharded, with weights that a later stage borrows.
    assert alive
    assert all(alive)
