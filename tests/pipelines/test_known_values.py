"""Faults that other pipelines have had, each as a small case whose values are known."""

import copy

import pytest
import torch
from torch import nn

import mstorch as ms
from pipelines.nets import SCHEDULES, Net, batch, check
from support import close, whole


class Scale(nn.Module):
    def __init__(self, value, shape=(1,)):
        super().__init__()
        self.w = nn.Parameter(torch.full(shape, float(value)))

    def forward(self, x):
        return self.w * x


class Chain(nn.Module):
    def __init__(self, fn, *values, shape=(1,)):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(Scale(value, shape) for value in values)

    def forward(self, *inputs):
        return self.fn(*self.layers, *inputs)


def grads(net):
    return [p.grad.sum().item() for p in net.parameters()]


def everywhere(fn, world, want):
    for got in ms.simulate(lambda: whole(fn()), world):
        close(got, want)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("parts", [1, 2, 4])
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zero_bubble"])
def test_gradients_do_not_depend_on_the_number_of_parts(schedule, parts, shape):
    def run():
        net = Chain(lambda a, b, x: b(a(x)).sum() / 4, 2, 3, shape=shape)
        options = {"micro_batches": parts, "schedule": schedule, "loss_reduction": "sum"}
        ms.parallelize(net, {}, pp_size=2, **options)
        loss = net(torch.arange(1.0, 5))
        loss.backward()
        once = grads(net)
        net(torch.arange(1.0, 5)).backward()
        return loss, once, grads(net)

    everywhere(run, 2, [15, [7.5, 5], [15, 10]])


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_tied_weight_counts_once_and_is_saved_once(shape, tmp_path):
    def run():
        net = Chain(lambda a, b, x: b(a(x)).sum(), 3, 3, shape=shape)
        net.layers[1].w = net.layers[0].w
        ms.parallelize(net, {}, pp_size=2, micro_batches=2, loss_reduction="sum")
        net(torch.tensor([0.5, 1.5])).backward()
        found = grads(net), nn.utils.clip_grad_norm_(net.parameters(), 100.0)
        torch.optim.SGD(net.parameters(), 0.1).step()
        held = ms.communication.get_rank() == 0 or not shape
        assert net.layers[0].w is net.layers[1].w and net.layers[1].w.to_local().numel() == held
        return *found, [layer.w.sum() for layer in net.layers]

    everywhere(run, 2, [[12], 12, [1.8, 1.8]])


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zero_bubble"])
def test_a_skip_and_ids_pass_over_a_stage(schedule):
    def skip(first, second, third, x):
        a = first(x)
        ids = (a > 0).long()
        return ((third(second(a)) + a) * ids).sum()

    def run():
        net = Chain(skip, 2, 3, 4)
        ms.parallelize(net, {}, pp_size=3, micro_batches=2, loss_reduction="sum", schedule=schedule)
        with ms.record() as plan:
            loss = net(torch.tensor([1.0, 2]))
            loss.backward()
        sent = [c.phase for c in plan.collectives if c.kind == "send" and c.bytes]
        want = [(6, 0), (2, 2), (0, 4)][ms.communication.get_rank()]
        assert (sent.count("forward"), sent.count("backward")) == want
        return loss, grads(net)

    everywhere(run, 3, [78, [39, 24, 18]])


def test_unequal_parts_and_a_new_shape_keep_the_gradients():
    def run():
        net = Chain(lambda a, b, x: b(a(x)).mean(), 2, 3)
        ms.parallelize(net, {}, pp_size=2, micro_batches=3)
        loss = net(torch.arange(1.0, 9))
        loss.backward()
        first = grads(net)[0]
        net(torch.arange(1.0, 5)).backward()
        return loss, first, grads(net)[0]

    everywhere(run, 2, [27, 13.5, 21])


def checkpointed(net, x, y):
    x = net.first(x)
    for block in net.blocks:
        x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
    return (net.last(x) - y).square().mean()


@pytest.mark.filterwarnings("ignore:.*needs two blocks")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("stages, fn", [(1, None), (2, None), (2, checkpointed), (4, None)])
def test_dropout_masks_do_not_depend_on_the_stages(stages, fn, schedule):
    check(Net(fn, dropout=0.4), stages, reference="mstorch", pp_size=stages, schedule=schedule)


def test_no_two_layers_or_parts_share_a_mask():
    class Masked(Scale):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), 0.5)

    class Masks(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Masked(1) for _ in range(4))

        def forward(self, x):
            return torch.stack([layer(x) for layer in self.layers], 1)

    def run():
        with torch.no_grad():
            return whole(
                ms.parallelize(Masks(), {}, pp_size=2, micro_batches=4)(torch.rand(4, 64) + 1)
            )

    masks = ms.simulate(run, 2)[0].reshape(16, 64) > 0
    assert len({mask.tobytes() for mask in masks}) == 16


def test_clipping_and_overflow_span_the_stages():
    def run():
        net = Chain(lambda a, b, x, y: (a(x) + b(y)).sum(), 1, 1)
        ms.parallelize(net, {}, pp_size=2, micro_batches=2, loss_reduction="sum")
        x, y = torch.tensor([1.0, 2]), torch.tensor([1.5, 2.5])
        net(x, y).backward()
        clipped = nn.utils.clip_grad_norm_(net.parameters(), 1.0), grads(net)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        scaler = torch.amp.GradScaler(net.layers[0].w.device.type, init_scale=8.0)
        optimizer.zero_grad()
        scaler.scale(net(x * 1e38, y)).backward()
        scaler.step(optimizer)
        scaler.update()
        return *clipped, [p.sum() for p in net.parameters()], scaler.get_scale()

    everywhere(run, 2, [5, [0.6, 0.8], [1, 1], 4])


@pytest.mark.parametrize("stages", [1, 4])
def test_a_run_resumes_on_another_number_of_stages(stages, tmp_path):
    model = Net()

    def made(stages):
        net = ms.parallelize(copy.deepcopy(model), {}, pp_size=stages, micro_batches=2)
        others = [p for name, p in net.named_parameters() if not name.startswith("last")]
        groups = [{"params": others}, {"params": net.last.parameters(), "lr": 0.03}]
        return net, torch.optim.Adam(groups, 0.01)

    def step(net, optimizer, seed):
        optimizer.zero_grad()
        net(*batch(seed=seed)).backward()
        optimizer.step()

    def state(net, optimizer):
        moments = [
            optimizer.state[p][k] for p in net.parameters() for k in ("exp_avg", "exp_avg_sq")
        ]
        return whole(
            [*net.parameters(), *moments, [group["lr"] for group in optimizer.param_groups]]
        )

    def unbroken():
        net, optimizer = made(2)
        for seed in range(2):
            step(net, optimizer, seed)
        optimizer.param_groups[1]["lr"] = 0.02
        ms.checkpoint.save(tmp_path / "saved", net, optimizer)
        saved = state(net, optimizer)
        step(net, optimizer, 2)
        return saved, state(net, optimizer)

    def resumed():
        net, optimizer = made(stages)
        ms.checkpoint.load(tmp_path / "saved", net, optimizer)
        loaded = state(net, optimizer)
        step(net, optimizer, 2)
        return loaded, state(net, optimizer)

    saved, after = ms.simulate(unbroken, 2)[0]
    for loaded, got in ms.simulate(resumed, stages):
        close(loaded, saved, 0, 0)
        close(got, after)


def test_batch_norm_sees_the_parts_in_order_and_once():
    class Normed(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.norm, self.scale = nn.BatchNorm1d(1), Scale(2)
            self.first = ms.nn.SequentialCell(self.norm).recompute()
            self.first.pipeline_stage, self.scale.pipeline_stage = 0, 1

        def construct(self, x):
            return self.scale(self.first(x)).square().sum()

    def run():
        options = {"parallel_mode": "semi_auto_parallel", "full_batch": True}
        ms.set_auto_parallel_context(pipeline_stages=2, **options)
        net = Normed().set_train()
        ms.nn.PipelineCell(net, 2)(ms.Tensor([[0.0], [2], [10], [12]])).backward()
        return [buffer.sum() for buffer in net.norm.buffers()]

    everywhere(run, 2, [1.19, 1.19, 2])
