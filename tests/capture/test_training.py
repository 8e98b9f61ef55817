"""Whole training steps give the eager numbers, in every kind of parallelism."""

import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from capture.twice import rows, semi, twice
from mstorch import nn
from mstorch.communication import get_group_size, get_rank
from pipelines import nets
from pytorch import small_net
from support import Fn

STEPS = 6


def mlp(dropout=0.0, sharded=True, norm=False):
    ranks = get_group_size() if sharded else 1
    middle = [nn.BatchNorm1d(8)] * norm + [nn.Dropout(p=dropout)] * bool(dropout)
    net = nn.SequentialCell(nn.Dense(6, 8, activation="tanh"), *middle, nn.Dense(8, 3))
    if sharded:
        net[0].matmul.shard(((1, 1), (ranks, 1)))
        net[-1].matmul.shard(((1, ranks), (1, ranks)))
    return net


def cell_steps(capture, net, optimizer, own_rows=False, wrap=nn.TrainOneStepCell, steps=STEPS):
    step = capture(wrap(nn.WithLossCell(net, nn.MSELoss()), optimizer).set_train())
    seeds = (i + 100 * get_rank() * own_rows for i in range(steps))
    losses = [step(ms.Tensor(rows(4, 6, seed=s)), ms.Tensor(rows(4, 3, seed=s))) for s in seeds]
    return [losses, list(net.get_parameters())]


@pytest.mark.parametrize("transport", ["threads", "gloo", "shared_memory"])
def test_a_sharded_cell_with_dropout(transport):
    def program(capture):
        net = mlp(0.3, norm=True)
        return cell_steps(capture, net, nn.Adam(net.trainable_params(), 0.05))

    twice(program, transport=transport, tolerance=0, **semi())


@pytest.mark.parametrize(
    "options",
    [
        {"parallel_mode": "semi_auto_parallel"},
        {"parallel_mode": "data_parallel", "gradients_mean": True},
        {"parallel_mode": "auto_parallel"},
        {
            "parallel_mode": "semi_auto_parallel",
            "enable_parallel_optimizer": True,
            "parallel_optimizer_config": {"parallel_optimizer_threshold": 0},
        },
    ],
    ids=["rows", "replicas", "searched", "sharded optimizer"],
)
def test_each_rank_has_its_rows(options):
    def program(capture):
        net = mlp(0.2, sharded=False)
        return cell_steps(capture, net, nn.Momentum(net.trainable_params(), 0.1, 0.9), True)

    twice(program, **options)


class Sign(nn.Optimizer):
    def construct(self, grads):
        for weight, grad in zip(self.parameters, grads):
            ms.ops.assign_sub(weight, self.get_lr() * grad / grad.abs().max())
        return True


OPTIMIZERS = {
    "listed rates": lambda p: nn.SGD(p, [0.1] * 4 + [0.01, 0.5], 0.9, dampening=0.1),
    "schedule": lambda p: nn.AdamWeightDecay(
        p, nn.ExponentialDecayLR(0.1, 0.5, 1), weight_decay=0.1
    ),
    "norms": lambda p: nn.Lamb(p, 0.05),
    "lars": lambda p: nn.LARS(nn.Momentum(p, 0.1, 0.9)),
    "mint": lambda p: ms.mint.optim.AdamW(p, 0.05),
    "subclass": lambda p: Sign([0.1] * 4 + [0.01, 0.5], p),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_count_their_steps(name):
    def program(capture):
        net = mlp()
        return cell_steps(capture, net, OPTIMIZERS[name](net.trainable_params()))

    twice(program, **semi())


def test_an_overflow_skips_a_replayed_step():
    def program(capture):
        net, scale = mlp(), nn.DynamicLossScaleUpdateCell(1024, 2, 2)
        optimizer = nn.Adam(net.trainable_params(), 0.05)
        loss = nn.WithLossCell(net, nn.MSELoss())
        step = capture(nn.TrainOneStepWithLossScaleCell(loss, optimizer, scale).set_train())
        targets = [rows(4, 3, seed=i) * (1e36 if i == 4 else 1) for i in range(8)]
        found = [step(rows(4, 6, seed=i), y)[1:] for i, y in enumerate(targets)]
        assert [bool(overflow) for overflow, _ in found] == [i == 4 for i in range(8)]
        return [found, net.trainable_params()]

    twice(program, **semi())


def test_recomputation_and_accumulation_repeat_their_masks():
    def program(capture):
        net = mlp(0.4).recompute()
        loss = nn.GradAccumulationCell(nn.WithLossCell(net, nn.MSELoss()), 2)
        step = capture(nn.TrainOneStepCell(loss, nn.SGD(net.trainable_params())).set_train())
        losses = [step(rows(4, 6, seed=i), rows(4, 3, seed=i)) for i in range(STEPS)]
        return [losses, net.trainable_params(), torch.rand(3)]

    twice(program, **semi())


def test_every_kind_of_draw_is_new():
    def noisy(cell, x):
        ours = ms.ops.standard_normal(x.shape) + cell.seeded(x.shape)
        return x * cell.w + torch.randn(x.shape, device=x.device) + ours + torch.rand_like(x)

    def program(capture):
        cell = capture(Fn(noisy, w=rows(6).numpy(), seeded=ms.ops.UniformReal(seed=3)))
        with torch.no_grad():
            return [[cell(rows(4, 6)) for _ in range(STEPS)], torch.rand(3)]

    twice(program, tolerance=0, **semi())


def test_a_gradient_function_and_its_optimizer():
    def program(capture):
        net = mlp()
        optimizer = nn.Adam(net.trainable_params(), 0.05)
        grad = ms.value_and_grad(lambda x, y: F.cross_entropy(net(x), y), 0, optimizer.parameters)

        @capture
        @ms.jit
        def step(x, y):
            loss, (of_x, grads) = grad(x, y)
            optimizer(ms.ops.clip_by_global_norm(grads, 0.1))
            return loss, of_x, grads

        return [step(rows(4, 6, seed=i), (rows(4, seed=i) > 0).long()) for i in range(STEPS)]

    twice(program, **semi())


def module_steps(capture, model, optimizer=None, own_rows=False, steps=STEPS):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)

    @capture
    def step(ids):
        optimizer.zero_grad()
        loss = small_net.loss_of(model, ids)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss, norm

    found = [step(small_net.batch(4, seed=i + 50 * get_rank() * own_rows)) for i in range(steps)]
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return [found, grads, list(model.parameters())]


SIZES = {
    "tensor": (2, small_net.PLAN, {}),
    "data": (2, {}, {}),
    "fsdp": (4, small_net.PLAN, {"tp_size": 2, "fsdp_size": 2}),
    "bfloat16": (2, {}, {"fsdp_size": 2, "compute_dtype": torch.bfloat16}),
    "ddp": (2, {}, {"local_batches": True}),
    "local fsdp": (2, {}, {"local_batches": True, "fsdp_size": 2}),
    "sequences": (2, {}, {"cp_size": 2}),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_module_with_torchs_optimizer(name):
    world, plan, sizes = SIZES[name]

    def program(capture):
        model = ms.parallelize(small_net.net(layers=2), plan, **sizes)
        return module_steps(capture, model, own_rows="local_batches" in sizes)

    twice(program, world)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoints(reentrant):
    def program(capture):
        model = ms.parallelize(small_net.net(reentrant=reentrant, layers=2), small_net.PLAN)
        return module_steps(capture, model)

    twice(program)


@pytest.mark.parametrize("schedule", nets.SCHEDULES)
def test_stages(schedule):
    def program(capture):
        sizes = {"pp_size": 2, "micro_batches": 2, "schedule": schedule}
        model = ms.parallelize(nets.Net(dropout=0.2), {}, **sizes)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)

        @capture
        def step(x, y):
            (loss := model(x, y)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return [[step(*nets.batch(seed=i)) for i in range(STEPS)], list(model.parameters())]

    twice(program)


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_a_scaler_and_a_scheduler(fused):
    def program(capture):
        model = ms.parallelize(nets.Net(depth=1), nets.PLAN)
        kind = next(model.parameters()).device.type
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=fused)
        scaler = torch.amp.GradScaler(kind, 4.0, growth_interval=2)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)

        @capture
        def step(x, y):
            optimizer.zero_grad()
            with torch.autocast(kind, torch.bfloat16):
                loss = model(x, y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

        for i in range(8):
            x, y = nets.batch(seed=i)
            step(x, y * (torch.inf if i == 4 else 1))
        assert scheduler.last_epoch == 8
        return [scaler.get_scale(), list(model.parameters())]

    twice(program)


def test_gradients_add_up_between_calls():
    def program(capture):
        model = ms.parallelize(nets.Net(depth=1), nets.PLAN, tp_size=2)
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.05), []
        backward = capture(lambda x, y: model(x, y).backward())
        for i in range(12):
            backward(*nets.batch(seed=i))
            if i % 2:
                kept.append([p.grad for p in model.parameters()])
                optimizer.step()
                optimizer.zero_grad()
        return kept

    twice(program, 4, runs=5)


@pytest.mark.parametrize("name", ["tensor", "data", "fsdp", "sequences"])
def test_a_module_alone_replays_its_backward_too(name):
    world, plan, sizes = SIZES[name]

    def program(capture):
        model = capture(ms.parallelize(small_net.net(layers=2), plan, **sizes))
        return module_steps(lambda step: step, model)

    twice(program, world)


def test_two_calls_before_one_backward():
    def program(capture):
        model = capture(ms.parallelize(nets.Net(depth=1, dropout=0.3, norm=True), nets.PLAN))
        found = []
        for i in range(4):
            (model(*nets.batch(seed=i)) * model(*nets.batch(seed=9 - i))).backward()
            found.append([p.grad.clone() for p in model.parameters()])
        return [found, list(model.buffers())]

    twice(program, runs=4, tolerance=1e-5)


def test_a_cell_that_was_only_evaluated_still_has_gradients():
    def program(capture):
        net = capture(mlp())
        outputs = [net(rows(4, 6, seed=i)) for i in range(STEPS)]
        outputs[-1].square().sum().backward()
        return [outputs, [p.grad for p in net.trainable_params()]]

    twice(program, runs=4, **semi())
