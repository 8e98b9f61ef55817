"""A parallelized model among torch.distributed's tools, which need real processes.

test_state_that_leaves.py starts this, with a folder that holds a checkpoint from one device.
"""

import copy
import io
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from safetensors.torch import save as to_safetensors
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import mstorch as ms
from programs import pickles
from pytorch.test_parallelize import PLAN, X, gradients, steps
from pytorch.test_state_that_leaves import Averaging, both, dcp_state, reloaded, seeded, trained
from support import close, whole

ms.communication.init()
FOLDER, RANK, WORLD = Path(sys.argv[1]), dist.get_rank(), dist.get_world_size()
HERE = r"with_torch_distributed.py:\d+"


def sharded(plan=PLAN):
    return ms.parallelize(seeded(), plan, 2 if plan else None)


def from_rank_0(value):
    torch.save(value, file := io.BytesIO())
    dist.broadcast_object_list(files := [file.getvalue()])
    return torch.load(io.BytesIO(files[0]))


def resumes_like_one_device(net, optimizer):
    close(steps(net, optimizer), steps(*trained(seeded())))


def dcp_between_numbers_of_ranks():
    dcp.async_save(dcp_state(*trained(sharded())), checkpoint_id=FOLDER / "many").result()
    for name in ("one", "many"):
        net, optimizer = both(sharded({"*.up": "rowwise"}))
        dcp.load(state := dcp_state(net, optimizer), checkpoint_id=FOLDER / name)
        states.set_state_dict(net, optimizer, **state)
        resumes_like_one_device(net, optimizer)


def full_state_dicts():
    for broadcast in (False, True):
        options = states.StateDictOptions(full_state_dict=True, cpu_offload=broadcast)
        state = dcp_state(*trained(sharded()), options=options)
        state = state if broadcast else from_rank_0(state)
        options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        net, optimizer = both(sharded())
        states.set_model_state_dict(net, state["model_state_dict"], options=options)
        states.set_optimizer_state_dict(net, optimizer, state["optim_state_dict"], options=options)
        resumes_like_one_device(net, optimizer)


def each_rank_s_own_file():
    net, optimizer = trained(sharded())
    state = reloaded([net.state_dict(), optimizer.state_dict()])
    assert type(state[1]["state"][2]["exp_avg"]) is DTensor
    for plan in (PLAN, {"*.down": "colwise"}, {}):
        for built_first in (False, True):
            net, optimizer = both(seeded() if built_first else sharded(plan))
            if built_first:
                ms.parallelize(net, plan, 2 if plan else None)
            net.load_state_dict(state[0])
            optimizer.load_state_dict(copy.deepcopy(state[1]))
            resumes_like_one_device(net, optimizer)


def another_rank_s_file():
    net, optimizer = trained(sharded())
    weights, moments, block = from_rank_0([m.state_dict() for m in (net, optimizer, net[0])])
    net, optimizer = both(sharded())
    for target, state in ((net, weights), (optimizer, moments), (net[0], block)):
        with pytest.raises(ms.ParallelError, match=f"{HERE}, rank 1 .* the shard of rank 0"):
            target.load_state_dict(state)
    close(steps(net, optimizer), steps(*both(seeded())))
    if RANK == 1:
        with pytest.raises(ms.ParallelError, match="the shard of rank 0"):
            net[0].up.weight.data.copy_(weights["0.up.weight"])
    with pytest.raises(ms.ParallelError, match=f"{HERE}.*full_state_dict"):
        to_safetensors(net.state_dict())


def dcp_takes_any_tensor_of_ours():
    def tensors(net):
        gradients(net)
        uneven = torch.arange(8.0).view(8, 1) * net[0].up.weight.sum()
        return {"w": dict(net.named_parameters()), "g": net[0].up.weight.grad, "t": uneven}

    dcp.save(tensors(sharded()), checkpoint_id=FOLDER / "ours")
    for net in (sharded({"*.up": "rowwise"}), seeded()):
        got = tensors(net)
        with torch.no_grad():
            for tensor in (*got["w"].values(), got["g"], got["t"]):
                tensor.zero_()
        dcp.load(got, checkpoint_id=FOLDER / "ours")
        want = tensors(seeded())
        close([*got["w"].values(), got["g"], got["t"]], [*want["w"].values(), want["g"], want["t"]])


def reassigned_buffers():
    def run(net):
        net(X)
        return net.state_dict()

    state = run(ms.parallelize(seeded(Averaging), {"up": "colwise"}, 2))
    assert (type(state["mean"]), type(state["total"])) == (DTensor, torch.Tensor)
    dcp.save(state, checkpoint_id=FOLDER / "buffers")
    net = ms.parallelize(seeded(Averaging), {"up": "colwise"}, 2)
    net.load_state_dict(reloaded(state))
    dcp.load(plain := seeded(Averaging).state_dict(), checkpoint_id=FOLDER / "buffers")
    want = run(seeded(Averaging))
    close([plain["mean"], net.mean, net.total], [want["mean"], want["mean"], want["total"]])


def collectives():
    net = sharded()
    out, *_ = gradients(net)
    grad, world, peer = net[0].up.weight.grad, dist.group.WORLD, RANK ^ 1
    calls = [
        lambda t: dist.all_reduce(t, async_op=True),
        lambda t: dist.broadcast(t, 0),
        lambda t: dist.all_gather([torch.empty(t.shape) for _ in range(WORLD)], t),
        lambda t: dist.all_reduce_coalesced([torch.ones(1), t]),
        lambda t: dist.all_to_all_single(torch.empty(t.shape), t),
        lambda t: dist.send(t, peer),
        lambda t: dist.batch_isend_irecv([dist.P2POp(dist.irecv, t, peer)]),
        lambda t: functional.all_reduce(t, "sum", world),
        lambda t: functional.all_reduce_coalesced([t], "sum", world),
    ]
    for call in calls:
        with pytest.raises(ms.ParallelError, match=f"{HERE}.*full_tensor"):
            call(grad)
    with pytest.raises(ms.ParallelError, match="unpickles the shard"):
        dist.all_gather_object([None] * WORLD, grad)
    close(gradients(sharded())[4], grad)

    loss = out.detach().sum()
    want = loss.item()
    dist.all_gather(losses := [torch.empty(()) for _ in range(WORLD)], loss)
    dist.all_gather_object(objects := [None] * WORLD, loss)
    total = functional.all_reduce(loss, "sum", world) + 0
    dist.all_reduce(loss)
    close([*losses, *objects, total / WORLD, loss / WORLD], [want] * (2 * WORLD + 2))


def a_partial_sum_in_a_collective():
    def averaged(_, __, out):
        dist.all_reduce(out)
        return out / WORLD

    net = sharded({"*.up": "rowwise"}) if WORLD == 2 else seeded()
    net[0].up.register_forward_hook(averaged)
    with torch.no_grad():
        close(net(X), seeded()(X))


def wrappers():
    mesh, cpu = init_device_mesh("cpu", (WORLD,)), torch.device("cpu")
    wraps = [
        DistributedDataParallel,
        lambda net: DistributedDataParallel(nn.Sequential(net)),
        lambda net: DistributedDataParallel(net[0]),
        lambda net: fully_shard(net, mesh=mesh),
        lambda net: fully_shard(net[1], mesh=mesh),
        lambda net: FullyShardedDataParallel(net, device_id=cpu),
        lambda net: parallelize_module(net[0].up, mesh, ColwiseParallel()),
        Accelerator(cpu=True).prepare,
    ]
    for plan in (PLAN, {}):
        net = sharded(plan)
        for wrap in wraps:
            with pytest.raises(ms.ParallelError, match=r"cannot wrap.*tp_size"):
                wrap(net)
        close(gradients(net), gradients(seeded()))
    for wrap in (DistributedDataParallel, lambda net: fully_shard(net, mesh=mesh)):
        with pytest.raises(ms.ParallelError, match="cannot wrap"):
            ms.parallelize(wrap(seeded()), {})
    wrapped = DistributedDataParallel(seeded())
    ms.parallelize(wrapped.module, PLAN)
    with pytest.raises(ms.ParallelError, match="cannot wrap"):
        wrapped(X)
    # torch's own sharding of another model goes on as if mstorch were not there.
    net, optimizer = trained(fully_shard(seeded(), mesh=mesh))
    optimizer.load_state_dict(optimizer.state_dict())
    got = [p.full_tensor() for p in steps(net, optimizer)]
    close(got, steps(*trained(seeded())))


def cells_and_their_optimizers():
    batch = ms.Tensor(pickles.X), ms.Tensor(pickles.Y)
    one = pickles.training_step(1)
    want = whole([one(*batch) for _ in range(3)])
    pickles.spread()
    step = pickles.training_step(2)
    with pytest.raises(ms.ParallelError, match="cannot wrap"):
        DistributedDataParallel(step.network)
    step(*batch)
    assert any(type(value) is DTensor for value in step.optimizer.state_dict().values())
    dcp.save(step.state_dict(), checkpoint_id=FOLDER / "cells")
    by_dcp, by_file = pickles.training_step(2), pickles.training_step(2)
    dcp.load(state := by_dcp.state_dict(), checkpoint_id=FOLDER / "cells")
    by_dcp.load_state_dict(state)
    with pytest.raises(ms.ParallelError, match="the shard of rank 0"):
        by_file.load_state_dict(from_rank_0(step.state_dict()))
    by_file.load_state_dict(reloaded(step.state_dict()))
    for resumed in (by_dcp, by_file):
        close([resumed(*batch) for _ in range(2)], want[1:])


dcp_between_numbers_of_ranks()
full_state_dicts()
each_rank_s_own_file()
another_rank_s_file()
dcp_takes_any_tensor_of_ours()
reassigned_buffers()
collectives()
a_partial_sum_in_a_collective()
wrappers()
cells_and_their_optimizers()
