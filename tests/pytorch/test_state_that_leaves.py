"""Pickles, copies and state_dicts of a parallelized model and of its optimizer."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import mstorch as ms
from mstorch.communication import get_rank
from pytorch.test_parallelize import PLAN, X, blocks, compare, steps
from support import PROGRAMS, close, cut, launch, normal, on_ranks, whole


class Averaging(nn.Module):
    """It replaces its buffers in each call."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 10)
        self.register_buffer("mean", torch.zeros(10))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        y = self.up(x)
        self.mean, self.total = (self.mean + y.detach().mean((0, 1))) / 2, y.detach().sum()
        return y


def seeded(make=blocks):
    torch.manual_seed(0)
    return make()


def both(net):
    return net, torch.optim.AdamW(net.parameters(), 0.01)


def trained(net):
    steps(*(pair := both(net)))
    return pair


def dcp_state(net, optimizer, **options):
    names = "model_state_dict", "optim_state_dict"
    return dict(zip(names, get_state_dict(net, optimizer, **options)))


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def reloaded(value):
    return torch.load(io.BytesIO(saved(value)))


@pytest.mark.parametrize("plan", [PLAN, {}, "auto"])
def test_default_torch_load_opens_a_rank_s_own_state(plan):
    def program(net):
        _, optimizer = trained(net)
        state = reloaded([net.state_dict(), optimizer.state_dict(), list(net.parameters())])
        steps(net, optimizer)
        net.load_state_dict(state[0])
        optimizer.load_state_dict(state[1])
        assert [type(p) for p in state[2]] == [type(p) for p in net.parameters()]
        return [*state[2], *steps(net, optimizer)]

    compare(program, blocks(), plan, 2)


@pytest.mark.parametrize("plan", [PLAN, {}])
def test_a_saved_loss_needs_no_mstorch(plan):
    def program(net):
        loss = net(X).square().mean()
        data = saved({"loss": loss, "again": loss.detach()}, _use_new_zipfile_serialization=False)
        assert b"mstorch" not in data
        assert type(pickle.loads(pickle.dumps(loss))) is type(loss)
        got = torch.load(io.BytesIO(data))
        return [*got.values(), got["loss"].requires_grad]

    compare(program, blocks(), plan, 2)


def test_a_cell_and_its_tensors_stay_what_they_were():
    def run():
        net = ms.nn.Dense(6, 4)
        net.matmul.shard(((1, 1), (2, 1)))
        net.constant, x = ms.Tensor(normal(3)), ms.Tensor(normal(4, 6))
        want = net(x)
        for twin in (torch.load(io.BytesIO(saved(net)), weights_only=False), copy.deepcopy(net)):
            assert (type(twin.weight), type(twin.constant)) == (ms.Parameter, ms.Tensor)
            close(twin(x), want)
        weight = reloaded(net.weight)
        assert (weight.name, weight.sharding) == (net.weight.name, net.weight.sharding)

    on_ranks(run, 2)


VIEWS = {
    "column": lambda x: x[:, 1],
    "row": lambda x: x[4],
    "part of a row": lambda x: x[4][1:3].detach(),
    "rows": lambda x: x[1:4].t(),
    "diagonal": torch.diagonal,
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("view_first", [False, True])
def test_copies_keep_the_aliasing_of_one_device(name, view_first):
    def program(x):
        order = -1 if view_first else 1
        view = VIEWS[name](x)
        base, twin = copy.deepcopy([x, view][::order])[::order]
        base.add_(1)
        twin.mul_(2)
        copy.copy(view).sub_(3)
        return whole([x, view, base, twin, list(twin.stride())])

    start = normal(6, 4)
    for got in on_ranks(lambda: program(cut(torch.tensor(start), 3, 1)), 3):
        close(got, program(torch.tensor(start)))


def test_another_rank_s_shard_is_refused():
    def write():
        return saved(trained(ms.parallelize(seeded(), PLAN))[1].state_dict())

    files = ms.simulate(write, 2)

    def read():
        with pytest.raises(ms.ParallelError, match=f"shard of rank {1 - get_rank()}"):
            torch.load(io.BytesIO(files[1 - get_rank()]))

    ms.simulate(read, 2)


@pytest.mark.parametrize("world", [1, 3])
def test_a_shard_from_another_number_of_ranks_is_refused(world):
    file = ms.simulate(lambda: saved(ms.parallelize(seeded(), PLAN).state_dict()), 2)[0]

    def read():
        with pytest.raises(ms.ParallelError):
            ms.parallelize(seeded(), PLAN).load_state_dict(torch.load(io.BytesIO(file)))

    ms.simulate(read, world)


def test_loaded_state_of_one_device_is_sharded_and_the_caller_s_is_kept():
    def run():
        state = trained(seeded())[1].state_dict()
        net, optimizer = both(ms.parallelize(seeded(), PLAN))
        optimizer.load_state_dict(state)
        assert type(state["state"][2]["exp_avg"]) is torch.Tensor
        assert optimizer.state[net[0].up.weight]["exp_avg"].to_local().shape == (5, 6)
        close(optimizer.state_dict()["state"][2]["exp_avg"], state["state"][2]["exp_avg"])

    ms.simulate(run, 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.slow
def test_in_real_processes(tmp_path):
    dcp.save(dcp_state(*trained(seeded())), checkpoint_id=tmp_path / "one")
    launch(2, PROGRAMS / "with_torch_distributed.py", tmp_path)
    net, optimizer = both(blocks())
    dcp.load(state := dcp_state(net, optimizer), checkpoint_id=tmp_path / "many")
    set_state_dict(net, optimizer, **state)
    close(steps(net, optimizer), steps(*trained(seeded())))
