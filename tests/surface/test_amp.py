"""Mixed precision, and loss scales whose overflows all ranks share."""

import copy

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import amp, nn
from mstorch.communication import get_rank
from support import Fn, close, normal, on_ranks
from surface.test_model import MODES, W1, W2, X, Y, by_torch, model_of, network, rows, slices


class Layers(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(6, 8, ms.Tensor(W1.T), "zeros")
        self.norm = nn.LayerNorm((8,))
        self.weight = ms.Parameter(W2)
        self.matmul = ms.ops.MatMul().shard(((1, 2), (2, 1)))

    def construct(self, x):
        return self.matmul(torch.tanh(self.norm(self.dense(x))), self.weight)


def by_hand(level, half):
    """Layers in torch, with the casts of a level written out."""
    x, w1, w2 = (torch.tensor(a).to(half) for a in (X, W1, W2))
    hidden = torch.nn.functional.layer_norm((x @ w1).float(), (8,), eps=1e-7)
    hidden = torch.tanh(hidden).to(half) if level == "O1" else torch.tanh(hidden.to(half))
    return (hidden @ w2).float()


@pytest.mark.parametrize("half", [ms.float16, ms.bfloat16])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_level_casts_where_it_should(level, half):
    net = copy.deepcopy(amp.auto_mixed_precision(Layers(), level, half))
    result = net(ms.Tensor(X))
    assert result.dtype == ms.float32
    close(result, by_hand(level, half), 1e-6, 1e-6)


def test_custom_lists():
    seen = []
    net = Layers()
    net.norm.register_forward_hook(lambda cell, x, y: seen.append(y.dtype))
    amp.custom_mixed_precision(copy.deepcopy(net), white_list=[nn.Dense])(ms.Tensor(X))
    amp.custom_mixed_precision(copy.deepcopy(net), black_list=[nn.Dense])(ms.Tensor(X))
    amp.auto_mixed_precision(net, "O3")(ms.Tensor(X))
    assert seen == [ms.float32, ms.float16, ms.float16]
    function = amp.auto_mixed_precision(lambda x: x @ x.T, "auto", ms.bfloat16)
    assert function(ms.Tensor(X)).dtype == ms.bfloat16


@pytest.mark.parametrize("level", ["O1", "O2", "O3", "auto"])
def test_training_keeps_float32_weights_under_a_strategy(level):
    def run(level):
        net = Layers()
        manager = amp.FixedLossScaleManager(64)
        model_of(net, amp_level=level, loss_scale_manager=manager).train(1, rows(8))
        assert {p.dtype for p in net.get_parameters()} == {ms.float32}
        return net.dense.weight, net.weight

    (full,) = on_ranks(lambda: run("O0"), 1, "stand_alone")
    for got in on_ranks(lambda: run(level), 2):
        close(got, full, 0, 2e-3)
        assert not np.array_equal(got[1], full[1]) and abs(got[1] - W2).max() > 0.02


def scaled_step(net, scale):
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    with_loss = nn.WithLossCell(net, nn.CrossEntropyLoss())
    return nn.TrainOneStepWithLossScaleCell(with_loss, optimizer, scale).set_train()


@pytest.mark.parametrize(("mode", "options", "shards"), MODES)
def test_an_overflow_in_one_row_skips_the_step_everywhere(mode, options, shards):
    bad = X[:8].copy()
    bad[1, 2] = np.inf

    def run():
        net = network()
        step = scaled_step(net, nn.DynamicLossScaleUpdateCell(1024, 2, 2))
        own = slice(get_rank(), None, 2) if shards else slice(None)
        inputs = X[:8], bad, X[:8], X[:8], X[:8]
        results = [step(ms.Tensor(x[own]), ms.Tensor(Y[:8][own])) for x in inputs]
        return [(bool(flag), float(scale)) for _, flag, scale in results], net.w1, net.w2

    for flags, *weights in on_ranks(run, 2, mode, **options):
        assert flags == [[False, 1024], [True, 1024], [False, 512], [False, 512], [False, 1024]]
        close(weights, by_torch([slice(8)] * 4))


@pytest.mark.parametrize("kind", ["sharded", "sparse", "layerwise"])
def test_an_overflow_that_only_one_rank_holds(kind):
    table = normal(5, 3)

    def run():
        weight = ms.Parameter(table, "table", layerwise_parallel=kind == "layerwise")
        gather = (ms.ops.SparseGatherV2 if kind == "sparse" else ms.ops.Gather)()
        gather.shard(((4, 1), (1,)))
        net = Fn(lambda c, i, k: (c.gather(c.table, i, 0) * k).sum(), table=weight, gather=gather)
        step = nn.TrainOneStepWithLossScaleCell(net, nn.SGD([weight], 1.0), ms.Tensor([8.0]))
        large = 3e38 if kind != "layerwise" or get_rank() == 2 else 1.0
        flags = [bool(step(ms.Tensor([4]), ms.Tensor(k))[1]) for k in (large, 1.0)]
        return flags, weight

    for flags, weight in on_ranks(
        run, 4, "hybrid_parallel" if kind == "layerwise" else MODES[0][0]
    ):
        assert flags == [True, False]
        close(weight, table - np.eye(5)[4][:, None])


def test_a_subclass_with_the_hooks_trains_and_plans():
    class Own(nn.TrainOneStepWithLossScaleCell):
        def construct(self, x, y):
            loss = self.network(x, y)
            status, scale = self.start_overflow_check(loss, self.scale_sense)
            grads = self.grad(self.network, self.weights)(x, y, torch.ones_like(loss) * scale)
            grads = self.grad_reducer(self.hyper_map(lambda grad: grad / scale, grads))
            if not self.process_loss_scale(self.get_overflow_status(status, grads)):
                self.optimizer(grads)
            return loss

    def run():
        net = network()
        step = scaled_step(net, nn.DynamicLossScaleUpdateCell(16, 2, 1))
        step.__class__ = Own
        plan = ms.explain(step, ms.Tensor(X), ms.Tensor(Y))
        ms.Model(step).train(1, rows(8))
        return net.w1, net.w2, float(step.scale_sense), plan.collectives[-1].kind

    for *weights, scale, last in on_ranks(run, 2):
        close(weights, by_torch(slices(8)))
        assert (scale, last) == (128, "all_reduce")


def test_a_scaled_step_verifies():
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    step = scaled_step(network(), nn.DynamicLossScaleUpdateCell(16, 2, 1))
    assert ms.verify(step, ms.Tensor(X), ms.Tensor(Y)).ok


@pytest.mark.parametrize(("mode", "options", "shards"), MODES)
def test_a_scaler_in_a_step_of_ones_own(mode, options, shards):
    def run():
        net, loss, scaler = network(), nn.CrossEntropyLoss(), amp.DynamicLossScaler(4, 2, 2)
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
        grad = ms.value_and_grad(
            lambda x, y: scaler.scale(loss(net(x), y)), None, optimizer.parameters
        )
        reducer, scales = nn.DistributedGradReducer(optimizer.parameters), []
        for x, y in rows(8 // (shards or 1), shards):
            optimizer(reducer(scaler.unscale(grad(x, y)[1])))
            scaler.adjust(amp.all_finite([net.w1, {"x": x}]))
            scales.append(float(scaler.scale_value))
        scaler.adjust(amp.all_finite(ms.Tensor([np.nan if get_rank() else 0.0])))
        return [*scales, float(scaler.scale_value)], net.w1, net.w2

    for scales, *weights in on_ranks(run, 2, mode, **options):
        assert scales == [4, 8, 8, 4]
        close(weights, by_torch(slices(8)))


def test_a_manager_follows_its_cell_down_to_a_scale_that_fits():
    net, manager = Layers(), amp.DynamicLossScaleManager(2**24, 16, 3)
    model = model_of(net, amp_level="O2", loss_scale_manager=manager)
    model.train(3, rows(8))
    assert manager.get_loss_scale() == float(model.train_network.scale_sense) < 2**24
    assert np.isfinite(net.weight.asnumpy()).all() and abs(net.weight.asnumpy() - W2).max() > 0.02


def test_a_fixed_scale_that_the_optimizer_undoes():
    net = network()
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9, loss_scale=32.0)
    manager = amp.FixedLossScaleManager(32.0, drop_overflow_update=False)
    ms.Model(net, nn.CrossEntropyLoss(), optimizer, loss_scale_manager=manager).train(1, rows(8))
    close([net.w1, net.w2], by_torch(slices(8)))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: amp.auto_mixed_precision(Layers(), "O4"), ValueError),
        (lambda: amp.auto_mixed_precision(Layers(), "O1", ms.int32), ValueError),
        (lambda: amp.auto_mixed_precision(torch.nn.ReLU(), "O2"), TypeError),
        (lambda: amp.custom_mixed_precision(Layers()), ValueError),
        (lambda: amp.custom_mixed_precision(Layers(), black_list=[ms.ops.MatMul]), TypeError),
        (
            lambda: amp.build_train_network(Layers(), None, level="o2", cast_model_type=ms.float16),
            ValueError,
        ),
        (lambda: amp.StaticLossScaler(0.5), ValueError),
        (lambda: scaled_step(Layers(), 8.0), TypeError),
        (lambda: scaled_step(Layers(), ms.Tensor([1.0, 2.0])), ValueError),
    ],
)
def test_bad_arguments_name_the_line(call, error):
    with pytest.raises(error, match=r"test_amp\.py"):
        call()
