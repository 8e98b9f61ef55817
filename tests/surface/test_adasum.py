"""AdaSum, against NumPy's combination of the gradients that plain torch gives for each host."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import nn, ops
from mstorch.communication import create_group, get_rank
from support import PROGRAMS, Fn, close, normal, on_ranks, program_environment, whole

BY_GRAD, BY_DELTA = nn.AdaSumByGradWrapCell, nn.AdaSumByDeltaWeightWrapCell
RATE, MOMENTUM, STEPS = 0.05, 0.9, 2
START = {"a": normal(6, 10) / 2, "b": normal(10, 3) / 2, "bias": normal(3), "gain": normal() + 2}
BATCHES = [normal(32, 6, seed=step) + 0.5 for step in range(STEPS)]


def adasum(terms):
    if len(terms) == 1:
        return terms[0]
    a, b = adasum(terms[: len(terms) // 2]), adasum(terms[len(terms) // 2 :])
    return sum((1 - np.sum(a * b) / (2 * np.sum(t * t))) * t for t in (a, b) if t.any()) + 0 * a


def plain_loss(w, x):
    return (((torch.tanh(x @ w["a"]) @ w["b"] + w["bias"]) * w["gain"] - 1) ** 2).sum() / 32


def host_gradients(weights, x, hosts, loss):
    found = []
    for rows in np.split(x, hosts):
        leaves = {name: torch.tensor(w, requires_grad=True) for name, w in weights.items()}
        grads = torch.autograd.grad(loss(leaves, torch.tensor(rows).double()), [*leaves.values()])
        found.append({name: grad.numpy() for name, grad in zip(leaves, grads)})
    return found


def reference(wrapper, hosts, loss=plain_loss, summed=(), change=lambda g: g, start=START):
    """The weights after all batches. Those in `summed` have no copies on other hosts."""
    weights = {name: value.astype(np.float64) for name, value in start.items()}
    moments = {name: np.zeros((hosts, *value.shape)) for name, value in start.items()}
    for x in BATCHES:
        found = [change(grads) for grads in host_gradients(weights, x, hosts, loss)]
        for name in weights:
            terms = np.stack([grads[name] for grads in found])
            if name in summed or wrapper is BY_GRAD:
                terms = terms.sum(0) if name in summed else adasum(terms)
            moments[name] = MOMENTUM * moments[name] + terms
            weights[name] = weights[name] - RATE * adasum(moments[name])
    return list(weights.values())


def net_of(first=None, second=None, weight=lambda net: net.a, extra=lambda net: 0):
    def loss(net, x):
        out = net.second(ops.tanh(net.first(x, weight(net))), net.b) + net.bias
        return ((out * net.gain - 1) ** 2).sum() / 32 + extra(net)

    products = {"first": ops.MatMul(), "second": ops.MatMul()}
    for product, strategy in zip(products.values(), (first, second)):
        if strategy:
            product.shard(strategy)
    return Fn(loss, **products, **{name: np.asarray(value) for name, value in START.items()})


def momentum(weights):
    return nn.Momentum(weights, RATE, MOMENTUM)


def trained(wrapper, step_of=nn.TrainOneStepCell, rows=lambda x: x, **options):
    net = net_of(**options)
    step = step_of(net, wrapper(momentum(net.trainable_params())))
    for x in BATCHES:
        step(ms.Tensor(rows(x)))
    return net.trainable_params()


def check(fn, want, world=16, **options):
    first, *others = on_ranks(fn, world, **options)
    close(first, want)
    for got in others:
        close(got, first, 0, 0)


def own_rows(x):
    return np.split(x, 16)[get_rank()]


def test_the_reference_is_neither_a_sum_nor_a_mean():
    got = reference(BY_GRAD, 2)
    halved = lambda grads: {name: grad / 2 for name, grad in grads.items()}  # noqa: E731
    for other in (reference(BY_GRAD, 1), reference(BY_GRAD, 1, change=halved)):
        assert np.abs(got[0] - other[0]).max() > 1e-3
    assert np.abs(got[0] - reference(BY_DELTA, 2)[0]).max() > 1e-4


@pytest.mark.parametrize(
    ("wrapper", "world", "first", "second", "hosts"),
    [
        (BY_DELTA, 16, None, None, 2),
        (BY_GRAD, 16, ((4, 1), (1, 4)), ((4, 4), (4, 1)), 2),  # in uneven shards
        pytest.param(BY_GRAD, 32, ((16, 1), (1, 2)), ((8, 1), (1, 1)), 4, marks=pytest.mark.slow),
        (BY_DELTA, 32, ((8, 1), (1, 4)), ((4, 1), (1, 8)), 4),  # with empty shards
    ],
)
def test_steps_on_sharded_weights(wrapper, world, first, second, hosts):
    check(lambda: trained(wrapper, first=first, second=second), reference(wrapper, hosts), world)


@pytest.mark.slow
def test_hosts_that_share_a_copy_of_a_weight_act_as_one():
    def run():
        return trained(BY_DELTA, first=((2, 1), (1, 16)), second=((2, 16), (16, 1)))[:2]

    # The bias and the gain are on all four hosts, two of which compute each half's gradient alike.
    def change(grads):
        return grads | {name: grads[name] / 2 for name in ("bias", "gain")}

    check(run, reference(BY_DELTA, 2, change=change)[:2], 32)


def test_a_weight_without_copies_on_other_hosts_gets_its_gradient():
    # The first step reads it whole, before the product shards it.
    def weight(net):
        return (net.a * 2 + ops.Identity().shard(((1, 16),))(net.a).sum() * 0) / 2

    want = reference(BY_DELTA, 2, summed="a")
    check(lambda: trained(BY_DELTA, first=((16, 1), (1, 1)), weight=weight), want)


def test_weights_that_are_computed_and_penalized():
    def normalized(a):
        return a / (a * a).sum(1, keepdim=True).sqrt()

    def loss(w, x):
        return plain_loss(w | {"a": normalized(w["a"])}, x) + (w["b"] ** 2).sum() / 10 / 2

    def run():
        return trained(
            BY_GRAD,
            first=((8, 1), (1, 2)),
            weight=lambda net: normalized(ops.Identity().shard(((1, 1),))(net.a)),
            extra=lambda net: (net.b**2).sum() / 10,
        )

    check(run, reference(BY_GRAD, 2, loss))


def test_a_weight_of_which_each_host_reads_other_rows():
    start = {"w": normal(32, 6)}

    def loss(net, x):
        return ((net.product(x, net.w, transpose_b=True)).sin().sum() + (net.w * x).cos().sum()) / 9

    def run():
        product = ops.MatMul(transpose_b=True).shard(((16, 1), (1, 1)))
        net = Fn(loss, product=lambda a, b, **_: product(a, b), strategy=product, **start)
        step = nn.TrainOneStepCell(net, BY_GRAD(momentum(net.trainable_params())))
        for x in BATCHES:
            step(ops.Identity().shard(((16, 1),))(ms.Tensor(x)))
        return [net.w]

    calls = iter(range(2 * STEPS))

    def of_host(w, x):
        rows = w["w"].chunk(2)[next(calls) % 2]
        return ((x @ w["w"].T).sin().sum() + (rows * x).cos().sum()) / 9

    check(run, reference(BY_GRAD, 2, of_host, start=start))


def test_the_hosts_parts_add_up_whatever_the_net_does():
    """Statistics of the whole batch, an inner gradient, recomputation, and other gradients."""

    def loss(net, x):
        hidden = net.layer(x)
        hidden = hidden * (net.gain / hidden.var(0).sqrt()).sum()
        slope = ms.grad(lambda a: (x @ a).tanh().sum())(net.layer.a * net.gain)
        return (hidden @ (net.b * net.bias)).tanh().mean() + (x @ slope).sin().mean() / 9

    def parts(step, x):
        return step.gradients(x)

    def run(wrap=BY_GRAD):
        layer = Fn(lambda layer, x: (x @ layer.a).tanh(), a=START["a"]).recompute()
        net = Fn(loss, layer=layer, **{k: np.asarray(START[k]) for k in ("b", "bias", "gain")})
        weights = [layer.a, net.b, net.gain, net.bias]
        gradients = ms.grad(net, None, weights)
        step = Fn(parts, gradients=gradients, optimizer=wrap(momentum(weights[:3])))
        return step(ms.Tensor(BATCHES[0]))

    (want,) = on_ranks(lambda: run(lambda optimizer: optimizer), 1, "stand_alone")
    first, *_, last = on_ranks(run, 16)
    close([a + b for a, b in zip(first[:3], last)], want[:3], 1e-3, 1e-4)
    close([first[3], last[3]], [want[3]] * 2, 1e-3, 1e-4)
    assert all(np.abs(a - b).max() > 1e-4 for a, b in zip(first[:2], last))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [((16, 1, 1, 1), (1, 1, 1, 1)), ((2, 1, 4, 1), (2, 1, 1, 1))])
def test_the_hosts_parts_add_up_in_rules_that_communicate(strategy):
    def loss(net, x):
        rows = net.lookup(net.table, (x.abs() * 3).int(), 0).reshape(32, 2, 8, 3)
        image = net.convolve(rows, net.kernel)
        image = torch.nn.functional.batch_norm(image, None, None, net.gain, training=True)
        return image.flatten(1).log_softmax(1).sin().mean()

    def run(wrap=BY_GRAD):
        start = {"table": normal(20, 8), "kernel": normal(4, 2, 3, 3), "gain": normal(4)}
        convolve = ops.Conv2D(4, 3, pad_mode="same").shard(strategy)
        net = Fn(loss, lookup=ops.Gather().shard(((4, 1), (4, 1))), convolve=convolve, **start)
        gradients = ms.grad(net, None, weights := net.trainable_params())
        step = Fn(lambda step, x: step.of(x), of=gradients, optimizer=wrap(momentum(weights)))
        return step(ms.Tensor(BATCHES[0]))

    (want,) = on_ranks(lambda: run(lambda optimizer: optimizer), 1, "stand_alone")
    first, *_, last = on_ranks(run, 16)
    close([a + b for a, b in zip(first, last)], want, 1e-3, 1e-5)


def test_a_step_by_hand_clips_each_hosts_gradients():
    def by_hand(net, optimizer):
        gradients = ms.value_and_grad(net, None, optimizer.parameters)

        @ms.jit
        def step(x):
            loss, grads = gradients(x)
            optimizer(ops.clip_by_global_norm(grads, 0.5))
            return loss

        return step

    def clipped(grads):
        norm = np.sqrt(sum(np.sum(grad**2) for grad in grads.values()))
        return {name: grad * 0.5 / max(norm, 0.5) for name, grad in grads.items()}

    want = reference(BY_GRAD, 2, change=clipped)
    check(lambda: trained(BY_GRAD, by_hand, first=((8, 1), (1, 2))), want)


def test_a_loss_scale_and_an_overflow_on_one_host():
    def scaled(net, optimizer):
        manager = nn.DynamicLossScaleUpdateCell(2.0**40, 2, 100)
        step, bad = nn.TrainOneStepWithLossScaleCell(net, optimizer, manager), BATCHES[0].copy()
        bad[-1] = np.inf
        assert step(ms.Tensor(bad))[1]
        return step

    check(lambda: trained(BY_DELTA, scaled), reference(BY_DELTA, 2))


def test_micro_batches():
    def rows(x):  # Each part is spread over both hosts.
        return x.reshape(2, 2, 8, 6).swapaxes(0, 1).reshape(32, 6)

    def accumulating(net, optimizer):
        return nn.TrainOneStepCell(nn.GradAccumulationCell(net, 2), optimizer)

    check(lambda: trained(BY_GRAD, accumulating, rows), reference(BY_GRAD, 2))


@pytest.mark.parametrize(("wrapper", "mean"), [(BY_GRAD, True), (BY_DELTA, False)])
def test_data_parallel_mode(wrapper, mean):
    want = reference(wrapper, 2, change=lambda g: {k: v / 8**mean for k, v in g.items()})
    check(lambda: trained(wrapper, rows=own_rows), want, mode="data_parallel", gradients_mean=mean)


def test_a_reducer_of_the_programs_must_stay_within_a_host():
    def by_hand(net, optimizer):
        create_group("host", [get_rank() // 8 * 8 + i for i in range(8)])
        gradients = ms.grad(net, None, optimizer.parameters)
        everyone = nn.DistributedGradReducer(optimizer.parameters)
        with pytest.raises(ms.ParallelError, match=r"test_adasum.py.*over several hosts"):
            optimizer(everyone(gradients(ms.Tensor(own_rows(BATCHES[0])))))
        reducer = nn.DistributedGradReducer(optimizer.parameters, group="host")
        return lambda x: optimizer(reducer(gradients(x)))

    check(lambda: trained(BY_GRAD, by_hand, own_rows), reference(BY_GRAD, 2), mode="data_parallel")


def test_model_resumes_with_each_hosts_moments(tmp_path):
    def model_of():
        net = net_of(first=((8, 1), (1, 2)))
        return net, ms.Model(net, optimizer=BY_DELTA(momentum(net.trainable_params())))

    def run():
        config = ms.train.CheckpointConfig(save_checkpoint_steps=1)
        callbacks = [
            ms.train.LearningRateScheduler(lambda rate, step: rate),
            ms.train.ModelCheckpoint("net", str(tmp_path), config),
        ]
        data = [(ms.Tensor(x),) for x in BATCHES]
        model_of()[1].train(1, data, callbacks)
        net, model = model_of()
        stored = ms.load_checkpoint(str(tmp_path / "net-1_1.ckpt"), model.train_network)
        assert stored["moments.a"].shape == (2, 6, 10)
        model.train(1, data, initial_epoch=0)
        return net.trainable_params()

    check(run, reference(BY_DELTA, 2))


class Signs(nn.Optimizer):
    def __init__(self, weights):
        super().__init__(0.1, weights)
        self.trend = self.parameters.clone("trend", "ones")

    def construct(self, grads):
        for weight, trend, grad in zip(self.parameters, self.trend, grads):
            ops.assign_add(trend, grad)
            ops.assign_sub(weight, trend.tanh() / 10)


@pytest.mark.parametrize("make", [lambda w: nn.AdaFactor(w, 0.1, relative_step=False), Signs])
def test_any_optimizers_state_is_each_hosts_and_is_saved(make, tmp_path):
    def each_host_alone():
        nets, weights = [net_of(), net_of()], list(START.values())
        steps = [nn.TrainOneStepCell(net, make(net.trainable_params())) for net in nets]
        for x in BATCHES:
            for net, step, rows in zip(nets, steps, np.split(x, 2)):
                for parameter, value in zip(net.trainable_params(), weights):
                    parameter.set_data(ms.Tensor(value))
                step(ms.Tensor(rows))
            moved = zip(weights, *(whole(net.trainable_params()) for net in nets))
            weights = [np.asarray(w + adasum([a - w, b - w])) for w, a, b in moved]
        return weights

    def run():
        for x in BATCHES:
            net = net_of(first=((8, 1), (1, 2)))
            optimizer = BY_DELTA(make(net.trainable_params()))
            if x is not BATCHES[0]:
                ms.checkpoint.load(tmp_path, net, optimizer)
            nn.TrainOneStepCell(net, optimizer)(ms.Tensor(x))
            if x is BATCHES[0]:
                ms.checkpoint.save(tmp_path, net, optimizer)
        return net.trainable_params()

    check(run, on_ranks(each_host_alone, 1, "stand_alone")[0])


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gloo", "shared_memory"])
def test_in_processes(variant):
    command = [sys.executable, PROGRAMS / "adasum_in_processes.py", variant]
    done = subprocess.run(command, capture_output=True, text=True, env=program_environment())
    assert (done.returncode, done.stdout.count("passed")) == (0, 16), done.stderr[-3000:]


def planned(fn, **options):
    def run():
        defaults = {"parallel_mode": "semi_auto_parallel", "device_num": 32}
        ms.set_auto_parallel_context(**defaults | options)
        return fn()

    return ms.simulate(run, 1)[0]


def step_with(wrapper, net=None):
    net = net or net_of()
    return nn.TrainOneStepCell(net, wrapper(momentum(net.trainable_params())))


@pytest.mark.parametrize("wrapper", [BY_GRAD, BY_DELTA])
def test_plans_show_what_passes_between_hosts(wrapper):
    def run():
        step, x = step_with(wrapper), ms.Tensor(BATCHES[0])
        step.compile(x)
        with pytest.raises(NotImplementedError, match=r"AdaSum.*no meaning on one device"):
            ms.verify(step, x)
        return ms.explain(step, x).collectives

    found = [(c.kind, c.group_size) for c in planned(run)[1:]]
    dots = [("all_reduce", 32)] * 2
    assert found == [
        ("all_reduce", 8),
        ("all_to_all", 4),
        *dots,
        *[("all_gather", n) for n in (4, 8)],
    ]


@pytest.mark.filterwarnings("error")
def test_a_searched_plan_of_adasum():
    def kinds(rows):
        plan = ms.explain(step_with(BY_DELTA), ms.Tensor(normal(rows, 6)))
        return [collective.kind for collective in plan.collectives]

    assert "all_to_all" in planned(lambda: kinds(2**19), parallel_mode="auto_parallel")
    with pytest.raises(ms.ParallelError, match="nothing to combine"):  # Too small to be sharded
        planned(lambda: kinds(32), parallel_mode="auto_parallel")


def outside_the_step():
    step = step_with(BY_GRAD)
    ms.set_auto_parallel_context(device_num=1)
    step.optimizer([ms.Tensor(value) for value in START.values()])


def explained(step):
    ms.explain(step, ms.Tensor(BATCHES[0]))


def with_a_sparse_table():
    net = Fn(lambda net, x: ops.SparseGatherV2()(net.a, (x > 0).int(), 0).sum(), a=START["a"])
    explained(step_with(BY_GRAD, net))


def with_a_hook():
    step = step_with(BY_GRAD)
    step.network.a.register_hook(torch.sign)
    explained(step)


def past_the_wrapper():
    step = step_with(BY_GRAD)
    step.unused, step.optimizer = step.optimizer, step.optimizer.optimizer
    explained(step)


def with_other_gradients():
    explained(
        Fn(
            lambda step, x: step.wrapper(step.wrapper.parameters),
            wrapper=step_with(BY_GRAD).optimizer,
        )
    )


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (lambda: step_with(BY_GRAD), {"parallel_mode": "stand_alone"}, "needs a parallel_mode"),
        (lambda: step_with(BY_GRAD), {"device_num": 8}, "power of two, not 8"),
        (lambda: step_with(BY_DELTA), {"device_num": 24}, "power of two, not 24"),
        (lambda: step_with(BY_DELTA), {"enable_parallel_optimizer": True}, "Switch off"),
        (lambda: step_with(BY_GRAD), {"pipeline_stages": 2}, "Switch off"),
        (lambda: BY_GRAD(net_of()), {}, "wraps an optimizer"),
        (lambda: BY_GRAD(step_with(BY_DELTA).optimizer.optimizer), {}, "state for each host"),
        (lambda: explained(step_with(BY_GRAD, net_of(((1, 1), (1, 1))))), {}, "nothing to combine"),
        (outside_the_step, {}, "power of two, not 1"),
        (with_a_sparse_table, {}, "only dense"),
        (with_a_hook, {}, "gradient hook"),
        (past_the_wrapper, {}, "weights apart"),
        (with_other_gradients, {}, "sums over all ranks"),
    ],
)
def test_refusals(fn, options, words):
    with pytest.raises((ms.ParallelError, TypeError), match=rf"test_adasum.py:\d+.*{words}"):
        planned(fn, **options)
