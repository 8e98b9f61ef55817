"""Every feature once, in real processes. `test_processes.py` starts this under torchrun.

With `strict`, the transport is the one that GPUs use, on gloo, behind NCCL's restrictions.
With `adopted`, the process group exists before init(), and every collective is checked.
"""

import os
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from comm import test_collectives
from engine import test_tables, test_training
from mstorch import Tensor, nn, ops
from mstorch._runtime.capture import captured_in
from mstorch._runtime.comm import DebugTransport, NcclTransport, SharedMemoryTransport
from mstorch._runtime.state import current
from mstorch.communication import create_group, get_group_size, get_rank, init
from mstorch.ops import operations as P
from programs.calibrates import calibration
from support import Fn, close, cut, leaf, normal, refuse_what_nccl_refuses, with_spare_cores


def mode(name, **options):
    ms.reset_auto_parallel_context()
    ms.set_auto_parallel_context(parallel_mode=name, **options)


def training(rank, world):
    def net():
        made = test_training.classifier(strategies=False)
        made[0].matmul.shard(((world // 2, 1), (2, 1)))
        made[1].matmul.shard(((1, 2), (world // 2, 2)))
        return made

    def train(rows):
        made = net()
        return test_training.train(made, nn.Momentum(made.trainable_params(), 0.1, 0.9), rows)

    mode("semi_auto_parallel", full_batch=True)
    close(train(slice(None)), test_training.WANT)
    mode("semi_auto_parallel")
    edges = [0, *range(5, 4 + world), 12]
    close(train(slice(edges[rank], edges[rank + 1])), test_training.WANT)
    mode("data_parallel", gradients_mean=True)
    close(train(slice(rank, None, world))[1], test_training.WANT[1])


def large_weights(rank, world):
    """Weights large enough for kept buckets, overlapped sums and gloo's ring."""
    arrays, x = [normal(512, 640, seed=i) / 25 for i in range(2)], normal(6, 512)

    def loss(x, w, v, first=torch.matmul):
        return (first(first(x, w).tanh() @ v.T, w).square().sum(1).sqrt()).mean()

    leaves = [leaf(a) for a in arrays]
    optimizer = torch.optim.SGD(leaves, 0.1, 0.9)
    for _ in range(3):
        optimizer.zero_grad()
        loss(torch.tensor(x), *leaves).backward()
        optimizer.step()
    mode("semi_auto_parallel", full_batch=True)
    for strategy in (((world, 1), (1, 1)), ((world // 2, 1), (1, 2))):
        matmul = P.MatMul().shard(strategy)
        net = Fn(
            lambda self, x: loss(x, self.w, self.v, self.matmul),
            w=arrays[0],
            v=arrays[1],
            matmul=matmul,
        )
        step = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.1, 0.9))
        for _ in range(3):
            step(Tensor(x))
        close(net.trainable_params(), leaves)
        copies = [None] * world
        dist.all_gather_object(copies, net.v.asnumpy())
        close(copies[0], copies[-1], 0, 0)


def tables(rank, world):
    for slice_mode, name in zip(test_tables.MODES * 2, test_tables.OPTIMIZERS):
        mode("semi_auto_parallel", full_batch=name.startswith("A"))
        table = test_tables.train(test_tables.lookup_in(slice_mode), name, not name.startswith("A"))
        close(table, test_tables.numpy_training(name))
    mode("data_parallel")
    close(
        test_tables.train(test_tables.lookup_in("batch_slice"), "FTRL", True),
        test_tables.numpy_training("FTRL"),
    )


def operators(rank, world):
    x, ids = normal(7, 6), np.array([4, 0, 4, 2, 1, 5, 0])

    def everything():
        ms.set_seed(5)
        dense, dropout = nn.Dense(6, 6), nn.Dropout(p=0.4)
        dense.matmul.shard(((1, 2), (world // 2, 2)))
        dropout.dropout.shard(((world, 1),))
        pooled = nn.MultiFieldEmbeddingLookup(6, 6, 2, slice_mode="table_row_slice", operator="MAX")

        def construct(self, x, ids):
            h = checkpoint(lambda x: self.dropout(self.dense(x)), x, use_reentrant=False)
            h = h + self.pooled(ids[:, None], x[:, :1], ids[:, None] % 2).sum(1)
            h = torch.nn.functional.batch_norm(cut(h, world, 1), None, None, training=True) + h
            h = P.Concat().shard(((world, 1),) * 2)((h, h.softmax(0))).reshape(7, 12)
            top = (
                P.ReduceMax().shard(((world, 1),))(h, 0).prod()
                + P.UnsortedSegmentSum()(h, ids, 6).norm()
            )
            shorts = cut(ids.to(torch.int16), world)
            return (
                ops.cross_entropy(cut(h, 1, world), ids) + top,
                shorts.sum(),
                P.Unique()(shorts)[0],
                shorts.asnumpy(),
            )

        net = Fn(construct, dense=dense, dropout=dropout, pooled=pooled)
        results = net(Tensor(x), Tensor(ids))
        results[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(dense.parameters(), 0.1)
        return [
            t if isinstance(t, np.ndarray) else t.asnumpy()
            for t in (*results, norm, *(p.grad for p in net.parameters()))
        ]

    mode("stand_alone")
    (want,) = ms.simulate(everything, 1)
    mode("semi_auto_parallel", full_batch=True)
    close(everything(), want)


def collectives(rank, world):
    mode("hybrid_parallel")
    inputs = normal(world, 2 * world, 3)
    for name, (make, _) in test_collectives.CASES.items():
        collective = P.AlltoAll(world, 0, 1) if name == "all to all" else make()

        def run(collective=collective):
            return [
                t.asnumpy()
                for t in ms.value_and_grad(lambda x: collective(x).sin())(
                    Tensor(inputs[get_rank()])
                )
            ]

        close(run(), ms.simulate(run, world)[rank])
    create_group("half", list(range(rank % 2, world, 2)))
    close(P.AllReduce(group="half")(Tensor(inputs[rank])), inputs[rank % 2 :: 2].sum(0))


def dtensors(rank, world):
    mode("semi_auto_parallel", full_batch=True)
    value = torch.tensor(normal(7, 5))
    for counts in ((world, 1), (1, world), (2, world // 2), (1, 2), (1, 1)):
        ours = cut(value, *counts)
        theirs = distribute_tensor(value, ours.device_mesh, ours.placements)
        close([ours.to_local(), ours.to_dtensor().full_tensor()], [theirs.to_local(), value], 0, 0)
        assert ours.to_dtensor().to_local().data_ptr() == ours.to_local().data_ptr()
    mesh = init_device_mesh("cpu", (2, world // 2))
    for roles in ((Shard(0), Shard(0)), (Shard(1), Shard(0)), (Replicate(), Shard(1))):
        given = distribute_tensor(value, mesh, roles).requires_grad_()
        out = Fn(lambda _, x: cut(x * x, 1, world))(given)
        moved = (given * given).redistribute(placements=[Replicate()] * 2).to_local()
        out.sum().backward()
        close([out, given.grad.full_tensor()], [moved, 2 * value])

    def dense(strategy):
        net = nn.Dense(5, 7)
        net.matmul.shard(strategy)
        net(Tensor(value))
        return net

    saved, other = dense(((1, 1), (2, 1))), dense(((1, world), (1, world)))
    if rank == 0:  # It opens no group, so one rank can ask alone.
        assert isinstance(saved.state_dict()["weight"], DTensor)
    state = saved.state_dict()
    assert state["weight"].to_local().data_ptr() == saved.weight.to_local().data_ptr()
    close(state["weight"].full_tensor(), saved.weight, 0, 0)
    other.load_state_dict(state)
    close(other(Tensor(value)), saved(Tensor(value)))

    gather = P.Gather().shard(((2, 1), (1, 2))).add_prim_attr("manual_split", (1, 6))
    uneven = Fn(lambda self: gather(self.table, Tensor([[0, 3]]), 0), table=value.numpy())
    uneven()
    state = uneven.state_dict()
    assert isinstance(state["table"], Tensor)
    with pytest.raises(ms.ParallelError, match="cannot describe"):
        uneven.table.to_dtensor()
    uneven.load_state_dict({"table": state["table"] * 2})
    close(uneven.table, 2 * value)


def errors_and_plans(rank, world):
    mode("semi_auto_parallel")
    x = Tensor(normal(4, 4, seed=rank))
    with pytest.raises(ms.StrategyError, match="ranks disagree"):
        Fn(lambda self, x: self.relu(x), relu=P.ReLU().shard(((1, 2) if rank else (2, 1),)))(x)
    if x.is_cpu:  # A GPU checks indices itself, and ends the process.
        with pytest.raises(IndexError, match="on rank 1, the index 4"):
            Fn(lambda self, ids: self.table[ids], table=normal(4, 2))(Tensor([3 + rank % 2]))
    net = nn.Dense(4, 4)
    net.matmul.shard(((1, world), (1, world)))
    net(x)
    assert ms.verify(net, Tensor(normal(4, 4))).ok
    assert [c.kind for c in ms.explain(net, x).collectives] == ["all_reduce"]
    ms.set_auto_parallel_context(device_num=world * 2)
    with pytest.raises(ms.ParallelError, match=f"world size is {world}"):
        net(x)


def many_parameters():
    """Twenty sizes, each in a bucket of its own, so that any other order would be noticed."""
    init()
    arrays, x = {f"p{i}": normal(3, i + 1) for i in range(20)}, normal(4, 3)

    def loss(x, weights):
        return sum((x @ w).tanh().sum() for w in weights)

    leaves = [leaf(a) for a in arrays.values()]
    want = torch.autograd.grad(loss(torch.tensor(x), leaves), leaves)
    for name in ("semi_auto_parallel", "data_parallel"):
        mode(name, comm_fusion={"openstate": False})
        net = Fn(lambda self, x: loss(x, self.trainable_params()), **arrays)
        weights = net.trainable_params()
        grads = ms.grad(net, None, weights)(Tensor(np.split(x, 2)[get_rank()]))
        close(nn.DistributedGradReducer(weights)(grads), want)
    sys.stdout.write(f"{set(arrays)}\n")


def captured(rank, world):
    """Replays with messages of every size, one rank that records again, and unequal rows."""
    mode("semi_auto_parallel")

    def trained(wrap):
        ms.set_seed(0)
        net = nn.SequentialCell(nn.Dense(512, 600), nn.Dropout(p=0.2), nn.Dense(600, 2))
        net[2].matmul.shard(((1, world), (1, world)))
        loss = nn.WithLossCell(net, nn.MSELoss())
        step = wrap(nn.TrainOneStepCell(loss, nn.Adam(net.trainable_params())).set_train())
        found = []
        for i in range(7):
            x = Tensor(normal(3 - (i == 5 and rank == 0), 512, seed=10 * i + rank))
            net[0].has_bias = 1 if i == 6 and rank == 0 else net[0].has_bias
            found.append(step(x, x[:, :2]))
        return [found, net.trainable_params()], step

    (got, step), (want, _) = trained(ms.capture), trained(lambda step: step)
    close(got, want, 1e-6, 1e-6)
    (history,) = captured_in(step).histories.values()
    is_checked = isinstance(current().transport, DebugTransport)  # Then every call is eager.
    assert is_checked or any(case.replays for case in history.cases.values()), history.refusal


def main(variant):
    if variant == "adopted":
        dist.init_process_group("gloo")
        with_spare_cores()
    os.environ["MSTORCH_SHARED_MEMORY"] = str(int(variant == "shared_memory"))
    init(check_collectives=variant == "adopted")
    assert isinstance(current().transport, SharedMemoryTransport) == (variant == "shared_memory")
    rank, world = get_rank(), get_group_size()
    draws = [None] * world
    dist.all_gather_object(draws, torch.rand(3))
    assert torch.equal(draws[0], draws[-1])
    if variant == "strict":
        calls = refuse_what_nccl_refuses(setattr)
        current().connect(NcclTransport(current().transport, "cpu"))
    checks = training, large_weights, tables, operators, collectives, errors_and_plans, captured
    for check in checks:
        check(rank, world)
    if variant == "strict":
        assert len(calls) == 5, calls
    else:
        dtensors(rank, world)
        calibration()
    dist.barrier()
    print(f"rank {rank} passed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
