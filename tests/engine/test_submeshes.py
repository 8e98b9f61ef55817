"""Parts of the world that run different programs, and what passes between and within them."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn
from mstorch._runtime.redistribute import Peers
from mstorch._runtime.state import acting_as, current
from mstorch.communication import get_group_size, get_rank
from support import PROGRAMS, close, cut, launch, leaf, normal, whole

TRANSPORTS = ["threads", "gloo", "shared_memory"]
SPLITS = [((0, 1), (2, 3)), ((0, 2), (1, 3)), ((1, 2, 3), (0,)), ((3,), (0, 1, 2))]
STEPS = 3


def encoder():
    """Tensor-parallel."""
    ms.set_seed(1)
    net, ranks = nn.SequentialCell(nn.Dense(5, 7, activation="tanh"), nn.Dense(7, 6)), mesh_size()
    net[0].matmul.shard(((1, 1), (ranks, 1)))
    net[1].matmul.shard(((1, ranks), (1, ranks)))
    return net, nn.Momentum(net.trainable_params(), 0.1, 0.9)


def head():
    """Data-parallel, with another optimizer."""
    ms.set_seed(2)
    net = nn.Dense(6, 2)
    net.matmul.shard(((mesh_size(), 1), (1, 1)))
    return net, nn.Adam(net.trainable_params(), 0.1)


def mesh_size():
    return current().world


def update(net, optimizer):
    optimizer(tuple(p.grad for p in net.trainable_params()))
    net.zero_grad()


def loss_of(net, hidden, step):
    return (net(hidden) - Tensor(normal(8, 2, seed=step))).square().mean()


def on_one_device():
    (first, first_optimizer), (second, second_optimizer) = encoder(), head()
    for step in range(STEPS):
        loss_of(second, first(Tensor(normal(8, 5, seed=step))), step).backward()
        update(first, first_optimizer), update(second, second_optimizer)
    return whole([first.trainable_params(), second.trainable_params()])


def in_two_stages(parts):
    """This rank's stage and its trained weights. Activations go one way, and gradients back."""
    world = current()
    stage = int(world.index in parts[1])
    part, other = world.within(parts[stage]), parts[1 - stage]

    def pass_on(tensor):
        value = tensor.full_tensor().detach().as_subclass(torch.Tensor)
        for peer in other[part.index :: part.world]:
            world.transport.send(value, peer, None)()

    def take():
        value = torch.empty(8, 6, device=world.device)
        world.transport.receive(value, other[part.index % len(other)], None)()
        return Tensor(value)

    with acting_as(part):
        ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
        assert (get_rank(), get_group_size()) == (parts[stage].index(world.index), part.world)
        net, optimizer = head() if stage else encoder()
        for step in range(STEPS):
            if stage:
                hidden = take().requires_grad_()
                loss_of(net, hidden, step).backward()
                pass_on(hidden.grad)
            else:
                hidden = cut(net(Tensor(normal(8, 5, seed=step))), 1, part.world)
                pass_on(hidden)
                hidden.backward(take())
            update(net, optimizer)
        return stage, net


def check_two_stages(parts, want):
    stage, net = in_two_stages(parts)
    with acting_as(current().within(parts[stage])):
        close(net.trainable_params(), want[stage])
    return stage, net


@pytest.mark.parametrize("parts", SPLITS)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_stages_train_as_one_device(transport, parts):
    want = on_one_device()
    stages = ms.simulate(lambda: check_two_stages(parts, want)[0], 4, transport)
    assert stages == [int(rank in parts[1]) for rank in range(4)]


@pytest.mark.parametrize("transport", TRANSPORTS[1:])
@pytest.mark.slow
def test_in_real_processes(transport):
    assert launch(4, PROGRAMS / "submeshes.py", transport).stdout.count("passed") == 4


@pytest.mark.parametrize("ranks", [(1,), (1, 0), (0, 0), (0, 2)])
def test_a_submesh_needs_ascending_ranks_that_include_this_one(ranks):
    def run():
        if get_rank() == 0:
            current().within(ranks)

    with pytest.raises(ms.ParallelError, match=r"sub-mesh at test_submeshes\.py:\d+ needs"):
        ms.simulate(run, 2)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_all_to_all_whose_sizes_only_the_senders_know(transport):
    sizes = np.array([[2, 0, 3], [0, 0, 0], [1, 4, 0]])
    rows = [normal(total, 2, seed=r) for r, total in enumerate(sizes.sum(1))]
    pieces = [np.split(own, counts.cumsum()[:-1]) for own, counts in zip(rows, sizes)]

    def run():
        peers = Peers(current(), (0, 1, 2), "is a test")
        x = leaf(rows[peers.index])
        got = peers.all_to_all(x, sizes[peers.index].tolist())
        close(got, np.concatenate([theirs[peers.index] for theirs in pieces]))
        (got.square() * (peers.index + 1)).sum().backward()
        close(x.grad, 2 * rows[peers.index] * np.repeat([1, 2, 3], sizes[peers.index])[:, None])

    ms.simulate(run, 3, transport)
