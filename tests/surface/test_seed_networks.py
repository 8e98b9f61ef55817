"""The networks that mstorch exists to run, run with random data on their full device counts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.ops import operations as P
from support import Fn, close, leaf, matches, normal, on_ranks

by_list = ops.GradOperation(get_by_list=True)
of_inputs = ops.GradOperation(get_all=True)


@pytest.mark.parametrize("sliced", [False, True])
def test_matmul_into_cross_entropy_on_8(sliced):
    x, w = normal(64, 32), normal(32, 64)
    labels = torch.softmax(torch.tensor(normal(64, 64)), 1)
    weight = leaf(w)
    losses = F.cross_entropy(torch.tensor(x) @ weight, labels, reduction="none")

    def run():
        def construct(self, x, y):
            logits = self.matmul(x, self.w)
            assert logits.placements == (Shard(0), Shard(1))
            return self.loss(logits, y)[0]

        net = Fn(
            construct,
            w=w,
            matmul=P.MatMul().shard(((4, 1), (1, 2))),
            loss=P.SoftmaxCrossEntropyWithLogits().shard(((8, 1), (8, 1))),
        )
        rank = ms.communication.get_rank()
        rows = slice(8 * rank, 8 * rank + 8) if sliced else slice(None)
        inputs = Tensor(x[rows]), Tensor(labels[rows])
        out, (grad,) = net(*inputs), by_list(net, net.trainable_params())(*inputs)
        assert out.placements == (Shard(0),)
        assert net.w.placements == grad.placements == (Replicate(), Shard(1))
        assert net.w.device_mesh.mesh.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
        close(net.w.to_local(), np.split(w, 2, 1)[rank % 2], 0, 0)
        return out, grad

    want = [losses, *torch.autograd.grad(losses.sum(), weight)]
    matches(run, want, 8, full_batch=not sliced)


def test_labels_that_do_not_sum_to_one_get_mindspores_gradient():
    logits, labels = normal(6, 8), normal(6, 8, seed=1)
    log_p = torch.log_softmax(torch.tensor(logits), 1).numpy()

    def run():
        loss = P.SoftmaxCrossEntropyWithLogits().shard(((2, 2), (2, 2)))
        return ms.value_and_grad(lambda x, y: loss(x, y)[0], (0, 1))(Tensor(logits), Tensor(labels))

    matches(run, [-(labels * log_p).sum(1), [np.exp(log_p) - labels, 0 * labels]], 4)


def test_manual_split_into_reduce_scatter_on_2():
    ids = np.array([[0, 0, 3, 7], [0, 0, 1, 3]], np.int32)
    arrays = {"table": normal(8, 64), "scale": normal(2, 4, 64), "w": normal(256, 16)}
    table, scale, w = weights = [leaf(a) for a in arrays.values()]
    out = (table[ids] * scale).reshape(2, 256) @ w
    grads = torch.autograd.grad(out.sum(), weights)

    def run():
        def construct(self, ids):
            scaled = self.mul(self.gather(self.table, ids, 0), self.scale)
            return self.matmul(P.Reshape()(scaled, (2, 256)), self.w)

        gather = P.GatherV2().set_strategy(((2, 1), (1, 2)))
        matmul = P.MatMul().set_strategy(((1, 2), (2, 1)))
        gather.add_prim_attr("manual_split", ((1, 0), (7, 1)))
        matmul.add_prim_attr("forward_reduce_scatter", True)
        mul = P.Mul().set_strategy(((1, 2, 1), (1, 2, 1)))
        net = Fn(construct, gather=gather, mul=mul, matmul=matmul, **arrays)
        step = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.1, 0.9))
        with ms.record() as plan:
            result = step.set_train()(Tensor(ids))
        assert [c.kind for c in plan.collectives] == ["reduce_scatter", "all_gather"]
        assert result.placements == net.w.placements == (Shard(0),)
        assert net.scale.placements == (Shard(1),)
        assert len(net.table.to_local()) == (1, 7)[ms.communication.get_rank()]
        with pytest.raises(ms.ParallelError, match="cannot describe"):
            _ = net.table.placements
        return result, net.trainable_params()

    matches(run, [out, [p - 0.1 * g for p, g in zip(weights, grads)]], 2)


@pytest.mark.parametrize(
    ("world", "shape", "channels", "strategy", "placements"),
    [
        (8, (4, 4, 32, 64), 4, ((1, 1, 1, 1), (1,)), (Replicate(),)),
        (64, (4, 4, 32, 64), 4, ((2, 1, 4, 8), (1,)), (Shard(0), Shard(2), Shard(3))),
        (64, (4, 16, 32, 64), 16, ((2, 4, 4, 2), (4,)), tuple(map(Shard, range(4)))),
        (64, (4, 16, 32, 64), 1, ((2, 4, 4, 2), (1,)), tuple(map(Shard, range(4)))),
    ],
)
def test_prelu(world, shape, channels, strategy, placements):
    x, w = normal(*shape, dtype=np.float64), normal(channels, dtype=np.float64)
    inputs = leaf(x), leaf(w)
    total = F.prelu(*inputs).sum()

    def run():
        def construct(self, x, w):
            out = self.prelu(x, w)
            assert out.placements == placements
            return P.ReduceSum()(out)

        net = Fn(construct, prelu=P.PReLU().shard(strategy))
        return ms.value_and_grad(net, (0, 1))(Tensor(x), Tensor(w))

    matches(run, [total, torch.autograd.grad(total, inputs)], world)


def test_matmul_into_prelu_on_64():
    arrays = normal(128, 64), normal(64, 16), normal(16)
    x, y, w = inputs = [leaf(a) for a in arrays]
    want = torch.autograd.grad(F.prelu(x @ y, w).sum(), inputs)

    def run():
        matmul, prelu = P.MatMul().shard(((2, 4), (4, 2))), P.PReLU().shard(((32, 1), (1,)))
        return of_inputs(lambda x, y, w: prelu(matmul(x, y), w).sum())(*map(Tensor, arrays))

    for got in on_ranks(run, 64):
        close(got, want, atol=1e-3)


IDS = np.random.default_rng(0).integers(0, 64, (8, 8, 8)).astype(np.int32)


def test_sparse_gather_after_all_reduce_on_8():
    tables = normal(8, 64, 64)

    def run():
        rank, reduce, gather = ms.communication.get_rank(), P.AllReduce(), P.SparseGatherV2()
        net = Fn(lambda _, x: gather(reduce(x), Tensor(IDS[rank]), 0))
        (grad,) = of_inputs(net)(Tensor(tables[rank]))
        assert isinstance(grad, ms.RowTensor)
        close(grad.indices, IDS.ravel())
        return net(Tensor(tables[rank])) - tables.sum(0)[IDS[rank]], grad

    counts = np.bincount(IDS.ravel(), minlength=64)[:, None] * np.ones(64)
    matches(run, [np.zeros((8, 8, 64)), counts], 8, mode="hybrid_parallel")


def adam_on_rows(table, ids, rows, steps):
    """MindSpore's Adam at rate 0.1, with loss_scale 1024 and a decay of 0.9 for each lookup."""
    table, m, v = table.astype(np.float64), 0, 0
    for t in range(1, steps + 1):
        grad = np.zeros_like(table)
        np.add.at(grad, ids, rows / 1024 + 0.9 * table[ids])
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        table = table - 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8)
    return table


def train_with_adam(net, *inputs):
    optimizer = nn.Adam(net.trainable_params(), 0.1, loss_scale=1024.0, weight_decay=0.9)
    step = nn.TrainOneStepCell(net, optimizer)
    for _ in range(3):
        step(*inputs)
    return net.trainable_params()[0]


def test_sparse_mirror_on_8():
    table, scale = normal(64, 64), normal(8, 8, 64) * 500

    def run():
        lookup = nn.EmbeddingLookup(64, 64, param_init=Tensor(table))
        lookup.embeddinglookup.shard(((1, 1), (8, 1)))
        net = Fn(lambda self, ids: self.lookup(ids) * Tensor(scale), lookup=lookup)
        assert net(Tensor(IDS[0])).placements == (Shard(0),)
        assert lookup.embedding_table.placements == (Replicate(),)
        return train_with_adam(net, Tensor(IDS[0]))

    matches(run, adam_on_rows(table, IDS[0], scale, 3), 8)


def test_sparse_data_parallel_on_8():
    table, scale = normal(64, 64), normal(8, 8, 8, 64) * 500

    def run():
        rank, gather = ms.communication.get_rank(), P.SparseGatherV2()
        net = Fn(lambda self, ids: gather(self.w, ids, 0) * Tensor(scale[rank]), w=table)
        return train_with_adam(net, Tensor(IDS[rank]))

    matches(run, adam_on_rows(table, IDS, scale, 3), 8, mode="data_parallel")


@pytest.mark.parametrize("world", [1, 4])
def test_var_args_with_sens(world):
    arrays = [normal(3, 4, 5, seed=i) for i in range(5)]
    x, y, w, b, sens = map(leaf, arrays)
    want = torch.autograd.grad(
        torch.cat([(x + y) * w + b, x], 1), [x, y, w, b], sens.repeat(1, 2, 1)
    )

    def run():
        concat = P.Concat(1).shard(((1, world, 1), (1, world, 1)))
        net = Fn(
            lambda self, *xs: concat(((xs[0] + xs[1]) * self.w + self.b, xs[0])),
            w=arrays[2],
            b=arrays[3],
        )
        grad = ops.GradOperation(get_all=True, get_by_list=True, sens_param=True)
        wrapper = Fn(lambda self, *xs: grad(self.net, self.net.trainable_params())(*xs), net=net)
        return wrapper(Tensor(arrays[0]), Tensor(arrays[1]), Tensor(np.tile(arrays[4], (1, 2, 1))))

    matches(run, [want[:2], want[2:]], world)
