"""Draws in a call are those of one device, whatever other threads draw meanwhile."""

import threading
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from mstorch import Tensor, ops
from mstorch._runtime.state import current
from mstorch.communication import get_rank
from support import Fn, close, cut, normal, on_ranks, whole

X = normal(4, 6)
DRAWS = {
    "dropout": lambda x: ops.dropout(x, 0.5),
    "seeded": lambda x: x * ops.standard_normal(x.shape, seed=3),
    "rand": lambda x: x * torch.rand(4, 6),
    "randn_like": lambda x: x * torch.randn_like(x),
    "in_place": lambda x: x * torch.empty(4, 6).uniform_(),
    "multinomial": lambda x: x * torch.multinomial(torch.ones(4, 9), 6),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.5, True),
}


def in_thread(found):
    thread = threading.Thread(target=lambda: found.extend(torch.rand(5).tolist()))
    thread.start()
    thread.join()


def steps(draw, disturb, around=lambda fn, x: fn(x)):
    """Outputs and gradients of three calls. `disturb` runs before, between and after the draws."""

    def block(x):
        disturb()
        x = draw(x).tanh()
        disturb()
        return draw(x).tanh()

    def construct(self, x):
        disturb()
        x = around(block, around(block, cut(x * self.w, 1, current().world)))
        disturb()
        return x

    ms.set_seed(0)
    net, found = Fn(construct, w=normal(6)), []
    for _ in range(3):
        (out := net(Tensor(X))).sum().backward()
        found += [whole(out), whole(net.w.grad)]
    return found


def on_one_device(*args):
    return on_ranks(lambda: steps(*args), 1, "stand_alone")[0]


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("noisy", [0, 1])
def test_another_thread_changes_no_draw(name, noisy):
    theirs = []

    def disturb():
        if get_rank() == noisy:
            in_thread(theirs)

    want = on_one_device(DRAWS[name], lambda: None)
    close(on_ranks(lambda: steps(DRAWS[name], disturb), 2), [want] * 2)
    assert len(set(theirs)) == len(theirs) > 0  # Nor is that thread given any number twice.


@pytest.mark.parametrize("name", ["dropout", "seeded", "rand"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_beside_another_thread(name, reentrant):
    def again(fn, x):
        return checkpoint(fn, x, use_reentrant=reentrant)

    want = on_one_device(DRAWS[name], lambda: None)
    close(on_ranks(lambda: steps(DRAWS[name], lambda: in_thread([]), again), 2), [want] * 2)


def test_seeding_and_forking_inside_a_call_work_as_in_torch():
    def draw(x):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            x = x * torch.rand(4, 6)
        own = torch.Generator().manual_seed(torch.initial_seed())
        return ops.dropout(x, 0.5) + torch.rand(6) + torch.rand(6, generator=own)

    def run():
        return steps(draw, lambda: None), torch.initial_seed(), torch.rand(2)

    close(on_ranks(run, 2), on_ranks(run, 1, "stand_alone") * 2)


def test_draws_in_inference_mode():
    def run():
        ms.set_seed(0)
        net = Fn(lambda self, x: (get_rank() and in_thread([]), DRAWS["alpha_dropout"](x))[1])
        with torch.inference_mode():
            return net(Tensor(X)), net(Tensor(X))

    close(on_ranks(run, 2), on_ranks(run, 1, "stand_alone") * 2)


def test_a_resumed_run_goes_on_with_the_same_draws(tmp_path):
    def run():
        net = Fn(lambda self, x: (in_thread([]), ops.dropout(x * self.w, 0.5))[1], w=normal(6))
        net(Tensor(X))
        ms.checkpoint.save(tmp_path, net)
        want = net(Tensor(X))
        torch.manual_seed(9)
        net(Tensor(X))
        ms.checkpoint.load(tmp_path, net)
        close(net(Tensor(X)), want, 0, 0)

    on_ranks(run, 2)


@contextmanager
def drawing_thread():
    stop = threading.Event()

    def draw():
        while not stop.is_set():
            torch.rand(3)

    (thread := threading.Thread(target=draw)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_copies_agree_beside_a_thread_that_never_stops():
    def run():
        net = Fn(lambda self, x: [draw(cut(x, 1, 1)).to_local() for draw in DRAWS.values()])
        return [net(Tensor(X)) for _ in range(3)]

    with drawing_thread():
        close(*on_ranks(run, 2), 0, 0)
