"""The optimizers: MindSpore's numbers on one device, and the same under any layout."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import nn, ops
from support import Fn, close, kinds, normal, on_ranks, same_as_one_device

_RANDOM = np.random.RandomState(0)
WEIGHTS = [_RANDOM.randn(*shape).astype("f") for shape in [(3, 16), (4,), (2, 3, 4)]]
GRADIENTS = [[_RANDOM.randn(*w.shape).astype("f") for w in WEIGHTS] for _ in range(4)]
COUNTS = [(2, 2), (2,), (1, 4, 1)]  # uneven, held twice, and with an empty shard


class Decay(nn.Cell):
    def construct(self, step):
        return ops.cast(step, ms.float32) * 0.1 + 0.05


def groups(params, **first):
    return [
        {"params": params[:1], "lr": 0.05, **first},
        {"params": params[1:], "weight_decay": 0.2},
    ]


def centred(params):
    return groups(params, grad_centralization=True)


OPTIMIZERS = {
    "adadelta": lambda p: nn.Adadelta(groups(p), 0.7, 0.8, 1e-3, 2.0, 0.1),
    "adamax": lambda p: nn.AdaMax(p, 0.1, weight_decay=0.1, loss_scale=2.0),
    "asgd": lambda p: nn.ASGD(groups(p), 0.1, 0.3, 0.75, 1.0, 0.1),
    "rprop": lambda p: nn.Rprop(p, 0.1, (0.5, 1.2), (0.04, 0.13), 0.1),
    "adafactor": lambda p: nn.AdaFactor(p, weight_decay=0.3),
    "adafactor_plain": lambda p: nn.AdaFactor(
        p, 0.1, relative_step=False, beta1=None, clip_threshold=0.7, scale_parameter=False
    ),
    "adam_weight_decay": lambda p: nn.AdamWeightDecay(groups(p), 0.1, weight_decay=Decay()),
    "decay_schedule": lambda p: nn.Momentum(p, 0.1, 0.9, weight_decay=Decay(), loss_scale=2.0),
    "rmsprop": lambda p: nn.RMSProp(p, 0.1, centered=True),
    "lamb": lambda p: nn.Lamb(p, 0.1, weight_decay=0.2),
    "lars": lambda p: nn.LARS(nn.Momentum(p, 0.1, 0.9, 0.2, 2.0), coefficient=0.1, use_clip=True),
    "centred": lambda p: nn.Adam(centred(p), 0.1),
}

# Five elements of the weights after four steps in MindSpore 2.10.
RECORDED = {
    "adadelta": [-0.885072, -1.977334, 0.267787, 1.229972, -1.138831],
    "adamax": [-1.032834, -1.996222, 0.097804, 1.461705, -1.075174],
    "asgd": [-0.798339, -1.820581, -0.04003, 1.243521, -0.982351],
    "rprop": [-1.047786, -2.030797, 0.036903, 1.489401, -0.954826],
    "adafactor": [-0.879006, -1.954422, 0.376285, 1.134266, -1.223242],
    "adafactor_plain": [-0.824373, -1.967485, 0.223193, 1.303497, -1.190823],
    "adam_weight_decay": [-1.19599, -1.968399, -1.103542, 2.588097, -0.803686],
    "decay_schedule": [-0.958254, -1.715479, -0.214926, 1.485058, -1.07614],
    "rmsprop": [-0.861962, -1.976147, 0.021839, 1.474867, -1.213619],
}


def parameters(counts=None):
    params = [ms.Parameter(w, f"w{i}") for i, w in enumerate(WEIGHTS)]
    for param, entry in zip(params, counts or ()):
        ops.ReLU().shard((entry,))(param)
    return params


def trained(make, counts=None):
    params = parameters(counts)
    optimizer = make(params)
    for grads in GRADIENTS:
        optimizer(tuple(map(ms.Tensor, grads)))
    return params, optimizer


@pytest.mark.parametrize("name", RECORDED)
def test_numbers_are_mindspores(name):
    a, b, c = (p.asnumpy() for p in trained(OPTIMIZERS[name])[0])
    close(np.array([*a[2, :2], b[3], *c[1, 2, :2]]), np.array(RECORDED[name]))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_state_do_not_depend_on_the_layout(name):
    same_as_one_device(lambda: list(trained(OPTIMIZERS[name], COUNTS)[1].get_parameters()), 4)


def test_lamb_and_lars_follow_their_papers():
    norm = np.linalg.norm
    for i, start in enumerate(WEIGHTS):
        lamb, lars, m, v, a = start, start, 0, 0, 0
        for t, g in enumerate((grads[i] for grads in GRADIENTS), 1):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.2 * lamb
            lamb = lamb - 0.1 * norm(lamb) / norm(u) * u
            trust = 0.1 * norm(lars) / (norm(g / 2) + 0.2 * norm(lars) + 1e-5)
            a = 0.9 * a + min(trust / 0.1, 1) * (g / 2 + 0.2 * lars)
            lars = lars - 0.1 * a
        close(trained(OPTIMIZERS["lamb"])[0][i], lamb)
        close(trained(OPTIMIZERS["lars"])[0][i], lars)


def test_centralization_takes_each_rows_mean():
    total = sum(grads[0] for grads in GRADIENTS)
    params, _ = trained(lambda p: nn.SGD(centred(p)))
    close(params[0], WEIGHTS[0] - 0.05 * (total - total.mean(1, keepdims=True)))


@pytest.mark.parametrize("name", ["lamb", "lars", "adafactor", "centred", "adam_weight_decay"])
def test_sparse_gradients_of_sharded_tables_and_their_plan(name):
    def step(gather, counts):
        net = Fn(
            lambda self, ids: (self.gather(self.w0, ids, 0) * self.w1[0]).square().sum(),
            gather=gather.shard((counts, (1,))),
            w0=WEIGHTS[0],
            w1=WEIGHTS[1],
        )
        return nn.TrainOneStepCell(net, OPTIMIZERS[name](net.trainable_params()))

    def run():
        ids, sparse = ms.Tensor([2, 0]), step(ops.SparseGatherV2(), (2, 2))
        dense = step(ops.Gather(), (2, 2))
        planned = ms.explain(dense, ids)
        with ms.record() as real:
            dense(ids)
        assert kinds(planned) == kinds(real)
        assert ms.explain(sparse, ids).ops
        sparse(ids)
        close(sparse.network.w0, dense.network.w0)
        return dense.network.w0

    same_as_one_device(run, 4)


def test_lamb_sums_all_norms_of_one_layout_together():
    def run():
        params = parameters([(1, 4), (4,), (1, 1, 4)])
        optimizer = nn.Lamb(params, 0.1)
        grads = [p.detach() * 2 for p in params]
        with ms.record() as plan:
            optimizer(grads)
        return [c.kind for c in plan.collectives]

    assert on_ranks(run, 4) == [["all_reduce"]] * 4


def test_factored_moments_are_sharded_like_their_weight():
    def run():
        _, optimizer = trained(OPTIMIZERS["adafactor"], COUNTS)
        return [s[2].sharding.counts for s in (optimizer.exp_avg_sq_row, optimizer.exp_avg_sq_col)]

    assert on_ranks(run, 4)[0] == [[1, 4], [1, 1]]


class ByHand(nn.Optimizer):
    def __init__(self, params):
        super().__init__(nn.ExponentialDecayLR(0.1, 0.5, 2), params, 0.1, 4.0)
        self.moments = self.parameters.clone("moments", "zeros")
        self.opt = ops.ApplyMomentum(use_nesterov=True)

    def construct(self, grads):
        grads = self.scale_grad(self.gradients_centralization(self.decay_weight(grads)))
        rates = self.get_lr()
        self.assignadd(self.global_step, self.global_step_increase_tensor)
        update = lambda w, a, lr, g: self.opt(w, a, lr, g, 0.9)  # noqa: E731
        return self.hyper_map(update, self.parameters, self.moments, rates, grads)


def test_a_hand_written_optimizer_equals_the_built_in_one():
    def run(make):
        net = Fn(
            lambda self, x: (self.mm(x, self.w0).square().sum() * self.w1).sum(),
            mm=ops.MatMul().shard(((1, 2), (2, 2))),
            w0=WEIGHTS[0],
            w1=WEIGHTS[1],
        )
        step = nn.TrainOneStepCell(net, make(centred(net.trainable_params())))
        step.compile(ms.Tensor(normal(5, 3)))
        for seed in range(3):
            step(ms.Tensor(normal(5, 3, seed=seed) / 8))
        return net.w0, net.w1, step.optimizer.global_step

    want = run(lambda p: nn.Momentum(p, nn.ExponentialDecayLR(0.1, 0.5, 2), 0.9, 0.1, 4.0, True))
    for got in on_ranks(lambda: run(ByHand), 4):
        close(got, want)


@pytest.mark.parametrize(
    ("make", "slots", "apply"),
    [
        (
            lambda p: nn.Adam(p, 0.1, use_nesterov=True),
            (0, 0),
            lambda w, s, g, t: ops.Adam(use_nesterov=True)(
                w, *s, ms.Tensor([0.9**t]), 0.999**t, 0.1, 0.9, 0.999, 1e-8, g
            ),
        ),
        (
            lambda p: nn.AdamWeightDecay(p, 0.1, weight_decay=0.2),
            (0, 0),
            lambda w, s, g, t: ops.AdamWeightDecay()(w, *s, 0.1, 0.9, 0.999, 1e-6, 0.2, g),
        ),
        (
            lambda p: nn.AdaMax(p, 0.1),
            (0, 0),
            lambda w, s, g, t: ops.ApplyAdaMax()(w, *s, 0.9**t, 0.1, 0.9, 0.999, 1e-8, g),
        ),
        (nn.Adadelta, (0, 0), lambda w, s, g, t: ops.ApplyAdadelta()(w, *s, 1.0, 0.9, 1e-6, g)),
        (nn.Adagrad, (0.1,), lambda w, s, g, t: ops.ApplyAdagrad()(w, *s, 0.001, g)),
        (nn.SGD, (), lambda w, s, g, t: ops.ApplyGradientDescent()(w, ms.Tensor(0.1), g)),
        (nn.RMSProp, (1, 0), lambda w, s, g, t: ops.ApplyRMSProp()(w, *s, 0.1, g, 0.9, 0.0, 1e-10)),
        (
            OPTIMIZERS["rmsprop"],
            (0, 1, 0),
            lambda w, s, g, t: ops.ApplyCenteredRMSProp()(w, *s, g, 0.1, 0.9, 0.0, 1e-10),
        ),
    ],
)
def test_update_primitives_equal_their_optimizers(make, slots, apply):
    def run():
        weight = ms.Parameter(WEIGHTS[0], "w")
        state = [weight.clone(value) for value in slots]
        ops.ReLU().shard(((2, 2),))(weight)
        for t, grads in enumerate(GRADIENTS, 1):
            apply(weight, state, ms.Tensor(grads[0]), t)
        assert all(item.sharding is weight.sharding for item in state)
        return weight

    close(on_ranks(run, 4)[3], trained(make)[0][0])


def test_sgd_names_mindspores_state_and_keeps_no_memory_for_it():
    _, optimizer = trained(lambda p: nn.SGD(p, momentum=0.9))
    optimizer.load_state_dict(saved := optimizer.state_dict())
    assert "accum.w0" in saved and "stat.w0" not in saved
    stat = optimizer.parameters_dict()["stat.w0"]
    assert stat.has_init
    close(stat, np.zeros((3, 16)))


@pytest.mark.parametrize("is_stair", [False, True])
def test_lists_and_cells_agree(is_stair):
    pairs = [
        (
            nn.exponential_decay_lr(0.1, 0.5, 9, 1, 4, is_stair),
            nn.ExponentialDecayLR(0.1, 0.5, 4, is_stair),
        ),
        (
            nn.natural_exp_decay_lr(0.1, 0.5, 9, 1, 4, is_stair),
            nn.NaturalExpDecayLR(0.1, 0.5, 4, is_stair),
        ),
        (
            nn.inverse_decay_lr(0.1, 0.5, 9, 1, 4, is_stair),
            nn.InverseDecayLR(0.1, 0.5, 4, is_stair),
        ),
        (
            nn.polynomial_decay_lr(0.1, 0.01, 9, 1, 4, 2.0, is_stair),
            nn.PolynomialDecayLR(0.1, 0.01, 4, 2.0, is_stair),
        ),
        (nn.cosine_decay_lr(0.01, 0.1, 9, 1, 4), nn.CosineDecayLR(0.01, 0.1, 4)),
        (nn.warmup_lr(0.1, 9, 1, 4), nn.WarmUpLR(0.1, 4)),
    ]
    for rates, cell in pairs:
        close(cell(ms.Tensor(np.arange(9))), np.array(rates))
    x = 1 if is_stair else 1.5
    want = [0.1 * 0.5**x, 0.1 * np.exp(-2 * x), 0.1 / (1 + x / 2), 0.01 + 0.09 / 16 * is_stair]
    close(np.array([rates[6] for rates, _ in pairs]), np.array([*want, 0.01, 0.1]))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda p: nn.AdaFactor(p, 0.1), ValueError, "either a learning_rate or relative_step"),
        (lambda p: nn.Lamb(p, 0.1, beta1=1.0), ValueError, "between 0 and 1"),
        (lambda p: nn.LARS(p), TypeError, "wraps an optimizer"),
        (lambda p: nn.SGD(p, "fast"), TypeError, "a number, a list or a schedule"),
        (lambda p: nn.SGD([{"params": p, "momentum": 1}]), ValueError, "keys among"),
        (lambda p: nn.WarmUpLR(0.1, 0), ValueError, "warmup_steps > 0"),
        (lambda p: ops.ApplyAdagrad()(p[0], p[1], 0.1, torch.ones(3, 16)), ValueError, "shape"),
        (lambda p: nn.thor(p), NotImplementedError, "not implemented in mstorch"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make(parameters())


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (lambda p: nn.SGD(p, 0.1), "weight_decay", 0.5),
        (lambda p: nn.SGD(p, 0.1), "learning_rate", ms.Parameter(0.5)),
        (lambda p: nn.SGD(p, [0.1, 0.2]), "learning_rate", 0.5),
        (lambda p: nn.LARS(nn.SGD(p, 0.1)), "learning_rate", 0.5),
    ],
)
def test_an_option_that_no_step_would_read_warns_when_assigned(make, name, value):
    with pytest.warns(UserWarning, match=rf"{name} assigned at test_optimizers\.py"):
        setattr(make(parameters()), name, value)


@pytest.mark.filterwarnings("error")
def test_a_subclass_may_note_the_options_that_it_has_passed_on():
    class Noting(nn.SGD):
        def __init__(self, params, rate, decay):
            super().__init__(params, rate, weight_decay=decay)
            self.learning_rate, self.weight_decay = rate, decay

    weight = ms.Parameter(WEIGHTS[1], "weight")
    Noting([weight], [0.1], 0.5)([ms.Tensor(GRADIENTS[0][1])])
    close(weight, WEIGHTS[1] - 0.1 * (GRADIENTS[0][1] + 0.5 * WEIGHTS[1]))


def test_a_complex_parameter_is_refused_and_not_passed_over():
    value = ms.Tensor([1 + 2j])
    with pytest.raises(ValueError, match=r"test_optimizers\.py:\d+ needs real parameters"):
        nn.SGD([ms.Parameter(value, "weight")])([value])


def test_a_clone_keeps_a_parameters_options():
    weight = ms.Parameter(WEIGHTS[0], "weight", layerwise_parallel=True, parallel_optimizer=False)
    for clone in (weight.clone(), weight.clone("zeros")):
        assert clone.layerwise_parallel and not clone.parallel_optimizer
