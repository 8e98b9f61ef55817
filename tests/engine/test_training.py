"""Modes, inputs, optimizers and training steps."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import (
    Fn,
    close,
    cut,
    kinds,
    leaf,
    matches,
    normal,
    on_ranks,
    same_as_one_device,
)

X, LABELS = normal(3, 12, 6), np.random.default_rng(0).integers(0, 5, (3, 12)).astype(np.int32)
WEIGHTS = normal(8, 6) / 2, normal(8), normal(5, 8) / 2, normal(5)


def classifier(strategies=True):
    layers = [
        nn.Dense(6, 8, *map(Tensor, WEIGHTS[:2]), activation="tanh"),
        nn.Dense(8, 5, *map(Tensor, WEIGHTS[2:])),
    ]
    if strategies:
        layers[0].matmul.shard(((2, 1), (2, 1)))
        layers[1].matmul.shard(((1, 2), (2, 2)))
    return nn.SequentialCell(layers)


def torch_training(make_optimizer):
    weights, losses = [leaf(w) for w in WEIGHTS], []
    optimizer = make_optimizer(weights)
    for x, y in zip(torch.tensor(X), torch.tensor(LABELS).long()):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(F.linear(F.linear(x, *weights[:2]).tanh(), *weights[2:]), y))
        losses[-1].backward()
        optimizer.step()
    return losses, weights


def train(net, optimizer, rows=slice(None)):
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer).set_train()
    return [
        step(Tensor(x[rows]), Tensor(y[rows])) for x, y in zip(X, LABELS)
    ], net.trainable_params()


WANT = torch_training(lambda w: torch.optim.SGD(w, 0.1, 0.9))


def with_momentum(rows=slice(None), strategies=True):
    net = classifier(strategies)
    return train(net, nn.Momentum(net.trainable_params(), 0.1, 0.9), rows)


def test_stand_alone():
    close(with_momentum(), WANT)


@pytest.mark.parametrize("strategies", [False, True])
@pytest.mark.parametrize("edges", [None, (0, 3, 6, 9, 12), (0, 5, 5, 6, 12)])
@pytest.mark.parametrize("transport", ["threads", "gloo"])
def test_semi_auto_parallel(edges, strategies, transport):
    def run():
        return with_momentum(
            slice(*edges[get_rank() : get_rank() + 2]) if edges else slice(None), strategies
        )

    matches(run, WANT, 4, transport=transport, full_batch=not edges, gradients_mean=True)


@pytest.mark.parametrize("mode", ["data_parallel", "hybrid_parallel"])
def test_per_rank_modes(mode):
    results = on_ranks(
        lambda: with_momentum(slice(get_rank(), None, 3)), 3, mode, gradients_mean=True
    )
    close(list(np.mean([losses for losses, _ in results], 0)), WANT[0])
    for _, weights in results:
        close(weights, WANT[1])
        close(weights, results[0][1], 0, 0)


def test_dataset_strategy_with_a_tuple_for_each_input():
    def run():
        block = Tensor(X[0][:, 3 * (get_rank() % 2) :][:, :3])
        return Fn(lambda _, x, k: (x * k, x.sharding.counts))(block, Tensor(2.0))

    matches(run, [2 * X[0], [1, 2]], 4, dataset_strategy=((1, 2), ()))


def test_a_cell_that_is_not_training_returns_this_ranks_rows():
    edges = (0, 5, 5, 6, 12)
    want = classifier()(Tensor(X[0])).asnumpy()

    def run():
        net, rows = classifier(), slice(*edges[get_rank() : get_rank() + 2])
        close(net(Tensor(X[0][rows])), want[rows])
        close(net(Tensor(X[0][rows])).shape, want[rows].shape)
        grads = Fn(lambda self, x: ms.grad(self.net, None, self.net.trainable_params())(x), net=net)
        assert [g.shape for g in grads.set_train(False)(Tensor(X[0][:4][get_rank()][None]))] == [
            w.shape for w in WEIGHTS
        ]
        whole = net.set_train()(Tensor(X[0][rows]))
        return whole, Fn(lambda _, y: y + 0)(whole)

    matches(run, [want, want], 4, full_batch=False)


def test_a_net_without_strategies_runs_data_parallel():
    def run():
        net = classifier(strategies=False)
        step = nn.TrainOneStepCell(
            nn.WithLossCell(net, nn.CrossEntropyLoss()), nn.SGD(net.trainable_params())
        )
        assert net(Tensor(X[0])).placements == (Shard(0),)
        assert net[0].weight.placements == (Replicate(),)
        with ms.record() as plan:
            step(Tensor(X[0]), Tensor(LABELS[0]))
        assert kinds(plan) == [("forward", "all_reduce"), ("backward", "all_reduce")]

    on_ranks(run, 4)


def test_an_operator_without_a_strategy_keeps_its_inputs_layouts():
    def run():
        x = cut(X[0], 2, 2)
        with ms.record() as plan:
            y = ops.relu(x * 2 + Tensor(X[1][0])).T.reshape(6, 4, 3).astype(ms.float64)
        assert not plan.collectives and y.sharding.counts == (2, 2, 1)
        with ms.record() as plan:
            slopes = torch.gradient(x, dim=0)[0]
        assert [op.fallback for op in plan.ops] == [True]
        x[2:5] = 1.5
        x.cumsum_(1)
        return y, slopes, x

    written = X[0].copy()
    written[2:5] = 1.5
    y = np.maximum(X[0] * 2 + X[1][0], 0).T.reshape(6, 4, 3)
    matches(run, [y, np.gradient(X[0], axis=0), written.cumsum(1)], 4)


@pytest.mark.parametrize(
    ("strategy", "out", "expected", "collectives"),
    [
        (((2, 2), (2, 1)), ((2, 1),), (2, 1), ["all_reduce"]),
        (((2, 2), (2, 1)), ((4, 1),), (4, 1), ["reduce_scatter"]),
        (((1, 4), (4, 1)), ((1, 4),), (1, 4), ["reduce_scatter"]),
        (((4, 1), (1, 1)), ((1, 2),), (1, 2), ["all_to_all"]),
        (((2, 2), (2, 2)), None, (2, 2), []),
    ],
)
def test_out_strategy_and_blockwise_matmul(strategy, out, expected, collectives):
    def run():
        with ms.record() as plan:
            y = P.MatMul().shard(strategy, out)(Tensor(X[0]), Tensor(WEIGHTS[0].T))
        assert y.sharding.counts == expected and [c.kind for c in plan.collectives] == collectives
        return y

    matches(run, X[0] @ WEIGHTS[0].T, 4)


def test_hybrid_parallel_leaves_layerwise_parameters_alone():
    w, v, x = normal(2, 4, 3), normal(3), normal(2, 5, 4)
    leaves = leaf(w), leaf(v)
    loss = ((torch.tensor(x) @ leaves[0]).sum(0).tanh() * leaves[1]).sum() * 2
    dw, dv = torch.autograd.grad(loss, leaves)

    def run():
        reduce = P.AllReduce()
        net = Fn(lambda self, x: (reduce(x @ self.w).tanh() * self.v).sum(), v=v)
        net.w = ms.Parameter(w[get_rank()], layerwise_parallel=True)
        nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 1.0))(Tensor(x[get_rank()]))
        return net.w, net.v

    close(
        on_ranks(run, 2, "hybrid_parallel"),
        [[w[r] - dw[r].numpy(), v - dv.numpy()] for r in range(2)],
    )


def test_parameters_that_some_ranks_do_not_use():
    def run():
        def construct(self, x):
            return (self.shared * x + (self.mine * 3 if get_rank() == 0 else 0)).sum()

        net = Fn(construct, shared=normal(2), mine=normal(2), nobodys=normal(3))
        step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params()), return_grad=True)
        return list(step(Tensor(X[0, get_rank(), :2]))[1].values())

    want = [X[0, :2, :2].sum(0), np.full(2, 3), np.zeros(3)]
    matches(
        run, want, 2, mode="data_parallel", comm_fusion={"allreduce": {"mode": "size", "config": 0}}
    )


def test_replicas_start_equal_or_are_warned_about():
    def run(weight=None):
        torch.manual_seed(get_rank())
        net = nn.Dense(6, 5, weight and weight())
        nn.TrainOneStepCell(net, nn.SGD(net.trainable_params()))(Tensor(X[0, get_rank()][None]))
        return net.weight, net.bias

    first, second = on_ranks(run, 2, "data_parallel")
    close(first, second, 0, 0)
    with pytest.warns(UserWarning, match="different values of weight"):
        on_ranks(lambda: run(lambda: torch.randn(5, 6)), 2, "data_parallel")


def adam(w, g, state, t, nesterov=False):
    m = state["m"] = 0.8 * state.get("m", 0) + 0.2 * g
    v = state["v"] = 0.9 * state.get("v", 0) + 0.1 * g * g
    rate = 0.1 * np.sqrt(1 - 0.9**t) / (1 - 0.8**t)
    return w - rate * (0.8 * m + 0.2 * g if nesterov else m) / (np.sqrt(v) + 0.01)


def momentum(w, g, state, t, dampening=0.0, nesterov=False):
    a = state["a"] = 0.9 * state.get("a", 0) + (1 - dampening * (t > 1)) * g
    return w - 0.1 * (g + 0.9 * a if nesterov else a)


FORMULAS = {
    "sgd": (lambda p, **k: nn.SGD(p, 0.1, **k), lambda w, g, *_: w - 0.1 * g),
    "dampening": (lambda p, **k: nn.SGD(p, 0.1, 0.9, 0.3, **k), lambda *a: momentum(*a, 0.3)),
    "momentum": (lambda p, **k: nn.Momentum(p, 0.1, 0.9, **k), momentum),
    "nesterov": (
        lambda p, **k: nn.Momentum(p, 0.1, 0.9, use_nesterov=True, **k),
        lambda *a: momentum(*a, 0, True),
    ),
    "adam": (lambda p, **k: nn.Adam(p, 0.1, 0.8, 0.9, 0.01, **k), adam),
    "nadam": (
        lambda p, **k: nn.Adam(p, 0.1, 0.8, 0.9, 0.01, use_nesterov=True, **k),
        lambda *a: adam(*a, True),
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_optimizer_formulas_on_sharded_parameters(name):
    make, formula = FORMULAS[name]
    start, grads = {"w": normal(3, 5), "gamma": normal(5)}, normal(4, 3, 5, seed=2)
    want = []
    for key, w in start.items():
        state = {}
        for t, g in enumerate(grads if key == "w" else grads[:, 0], 1):
            w = formula(w, g / 4 + (0.2 * w if key == "w" else 0), state, t)
        want.append(w)

    def run():
        params = [ms.Parameter(value, key) for key, value in start.items()]
        optimizer = make(params, weight_decay=0.2, loss_scale=4.0)
        for t, grad in enumerate(grads):
            optimizer((cut(grad, 1, 2), Tensor(grad[0])))
            if t == 0:  # The state exists before its parameter is sharded.
                P.Neg().shard(((4, 1),))(params[0])
        assert all(slot[0].sharding is params[0].sharding for slot in optimizer._slots)
        return params

    matches(run, want, 4)


def test_a_training_step_resumes_from_a_state_dict_under_another_strategy():
    def make(strategies):
        net = classifier(strategies)
        optimizer = nn.Adam(net.trainable_params(), 0.1)
        return nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer)

    def run():
        batches = [(Tensor(x), Tensor(y)) for x, y in zip(X, LABELS)]
        first, second = make(True), make(False)
        first(*batches[0])
        second.load_state_dict(first.state_dict())
        close([second(*batch) for batch in batches], [first(*batch) for batch in batches])

    on_ranks(run, 4)


def test_groups_schedules_and_assigned_rates():
    a, b, grad = ms.Parameter(normal(3), "a"), ms.Parameter(normal(3), "b"), normal(3, seed=1)
    optimizer = nn.SGD(
        [{"params": [a], "lr": [0.5, 0.25]}, {"params": [b], "weight_decay": 0.0}],
        0.1,
        weight_decay=0.0,
    )
    optimizer([Tensor(grad)] * 2)
    ops.assign(optimizer.learning_rate, 2.0)
    optimizer([Tensor(grad)] * 2)
    close([a, b], [normal(3) - 0.75 * grad, normal(3) - 2.1 * grad])
    with pytest.raises(ValueError, match="only 2 learning rates"):
        optimizer([Tensor(grad)] * 2)
    with pytest.raises(ValueError, match=r"gradient of a at test_training\.py.*shape \(2,\)"):
        nn.SGD([a])([Tensor(grad[:2])])


def test_half_precision_compute_keeps_float32_weights():
    def run():
        net = classifier().to_float(ms.bfloat16)
        losses, weights = train(net, nn.SGD(net.trainable_params(), 0.1))
        assert losses[0].dtype == ms.bfloat16 and weights[0].dtype == ms.float32
        return losses, weights

    for got in on_ranks(run, 4):
        close(got, torch_training(lambda w: torch.optim.SGD(w, 0.1)), 0.05, 0.02)


def test_a_whole_model_from_lazy_weights_with_dropout_and_norms():
    def run():
        ms.set_seed(3)
        layers = [
            nn.Dense(6, 8),
            nn.BatchNorm1d(8),
            nn.PReLU(8),
            nn.Dropout(p=0.3),
            nn.LayerNorm((8,)),
            nn.Dense(8, 5),
        ]
        layers[0].matmul.shard(((3, 1), (2, 1)))
        layers[2].prelu.shard(((2, 3), (3,)))
        layers[3].dropout.shard(((1, 6),))
        net = nn.SequentialCell(layers)
        return *train(net, nn.Momentum(net.trainable_params(), 0.1, 0.9)), layers[1].moving_variance

    same_as_one_device(run, 6)
