"""What an unedited forward may do between the stages' modules, and inside them."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import mstorch as ms
from pipelines.nets import PLAN, Block, Net, batch, check
from support import close, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*(follows the schedule|keeps only one stage)")


def loss(net, h, y):
    return (net.last(h) - y).square().mean()


def blocks(net, h):
    for block in net.blocks:
        h = block(h)
    return h


def long_skips(net, x, y):
    seen = [net.first(x)]
    for block in net.blocks:
        seen.append(block(seen[-1]))
    return loss(net, torch.stack(seen).mean(0), y)


def writes(net, x, y):
    h = net.first(x)
    kept = h.clone()
    kept *= 2
    h = blocks(net, h)
    kept += h
    kept[:, 0] = h[:, 1]
    return loss(net, kept, y)


def writes_to_a_constant(net, x, y):
    h, total = net.first(x), torch.zeros(())
    for block in net.blocks:
        h = block(h)
        total += h.square().mean()
    return loss(net, h, y) + total / 10


def branches_on_a_value(net, x, y):
    h = net.first(x)
    for block in net.blocks:
        h = block(h) if h.mean() > -0.05 else block(-h) * h.abs().max().item()
    return loss(net, h, y)


def branches_on_an_input(net, x, y):
    h = net.first(x)
    for i, block in enumerate(net.blocks):
        h = block(h) if x[0, i] > 0 else block(h[:, :1].expand_as(h) + h)
    return loss(net, h, y) if x[0, 4] > 0 else loss(net, h + net.first(x), y)


def selects_rows(net, x, y):
    out = net.through(x) - y
    return out[out > 0].sum() + out[y > 0].sum() / 2 + out[:, : (y[0] > 0).sum()].sum() / 3


def draws_between_the_stages(net, x, y):
    h = net.first(x)
    for block in net.blocks:
        h = F.dropout(block(h), 0.2) + torch.randn(h.shape) / 10
    return loss(net, h, y)


def goes_back(net, x, y):
    return loss(net, blocks(net, blocks(net, net.first(x)) / 2), y)


def uses_weights_itself(net, x, y):
    h = blocks(net, F.linear(x, net.first.weight) + net.blocks[3].down.bias)
    return loss(net, h @ net.blocks[0].up.weight.T[:, :6], y) + net.blocks[1].up.bias.square().sum()


def leaves_a_branch_unused(net, x, y):
    h = net.first(x)
    net.blocks[3](net.blocks[0](h))
    return loss(net, net.blocks[2](net.blocks[1](h).detach()), y)


def spans_stages_with_a_checkpoint(net, x, y):
    h = checkpoint(lambda h: blocks(net, h).tanh(), net.first(x), use_reentrant=False)
    return loss(net, h, y)


def checkpoints_reentrantly(net, x, y):
    return loss(net, checkpoint_sequential(net.blocks, 3, net.first(x), use_reentrant=True), y)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 9

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]  # Not the true one.


def hooks_and_functions(net, x, y):
    h = net.blocks[1](net.blocks[0](net.first(x)))
    h.register_hook(lambda grad: grad * 2)
    return loss(net, net.blocks[3](Cube.apply(net.blocks[2](h)) + h.data), y)


FORWARDS = [
    long_skips,
    writes,
    writes_to_a_constant,
    branches_on_a_value,
    branches_on_an_input,
    selects_rows,
    goes_back,
    uses_weights_itself,
    leaves_a_branch_unused,
    spans_stages_with_a_checkpoint,
    checkpoints_reentrantly,
    hooks_and_functions,
]


@pytest.mark.parametrize("fn", FORWARDS)
@pytest.mark.parametrize("schedule, world", [("1f1b", 4), ("interleaved", 2)])
def test_code_between_the_stages(fn, schedule, world):
    check(Net(fn), world, PLAN if world > 2 else {}, schedule=schedule)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_random_operators_between_the_stages(schedule):
    check(Net(draws_between_the_stages, dropout=0.2), 4, reference="mstorch", schedule=schedule)


class Noisy(Block):
    """Its draws take no token, so the other stages must be told where the generators are."""

    def forward(self, x):
        noise = torch.empty(x.shape, device="cpu").exponential_().to(x.device)
        return F.dropout(super().forward(x), 0.2) + noise * random.random() * np.random.rand()


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_draws_that_take_no_token(schedule):
    check(Net(block=Noisy), 2, reference="mstorch", schedule=schedule)


@dataclass
class State:
    h: torch.Tensor
    notes: list


class Noting(Block):
    def forward(self, state, extras):
        h = super().forward(state.h)
        state.notes.append(h.mean())
        extras["last"], self.penalty = h + extras.get("last", 0), h.square().mean()
        return State(h, state.notes)


def passes_objects(net, x, y):
    state, extras = State(net.first(x), []), {}
    for block in net.blocks:
        state = block(state, extras)
    penalties = sum(block.penalty for block in net.blocks)
    return loss(net, state.h + extras["last"] / 4, y) + sum(state.notes) / 9 + penalties / 20


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_modules_change_their_arguments_and_attributes(schedule):
    check(Net(passes_objects, block=Noting), 2, schedule=schedule)


class Pruning(Block):
    def forward(self, x):
        x = super().forward(x)
        return x[x[:, 0] > x[:, 0].min()] if len(x) > 4 else x, x.sum().item()


def test_a_module_whose_result_depends_on_values_is_asked_each_time():
    def fn(net, x, y):
        h, total = net.first(x), 0
        for block in net.blocks:
            h, number = block(h)
            total += number
        return net.last(h).square().mean() * np.tanh(total)

    check(Net(fn, block=Pruning), 2, batches=[batch(24, seed) for seed in range(2)])


def same_gradients(make_loss, world=2, model=None, **sizes):
    """`make_loss(net, x, y)` on a pipeline, against the whole batch in plain torch."""
    model = model or Net(
        lambda net, x, y: {"loss": net.through(x).square().mean(), "out": net.through(x)}
    )

    def run(is_staged):
        net, (x, y) = copy.deepcopy(model), batch()
        if is_staged:
            ms.parallelize(net, {}, **{"pp_size": 2, "micro_batches": 4, **sizes})
        values = [make_loss(net, x.requires_grad_(), y) for _ in range(2)]
        return whole([*values, x.grad, *(p.grad for p in net.parameters())])

    want = run(False)
    for got in ms.simulate(lambda: run(True), world):
        close(got, want)


@pytest.mark.parametrize("world", [2, 4])
def test_a_gradient_for_another_result_runs_the_call_again(world):
    def make_loss(net, x, y):
        result = net(x, y)
        (total := result["loss"] + (result["out"] - y).abs().mean()).backward()
        return total

    same_gradients(make_loss, world)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_two_backward_passes_through_one_call(schedule):
    def make_loss(net, x, y):
        value = net(x, y)["loss"]
        value.backward(retain_graph=True)
        found = torch.autograd.grad(value * 2, net.last.weight)
        with pytest.raises(RuntimeError, match="second time"):
            value.backward()
        return found

    same_gradients(make_loss, schedule=schedule)


def test_calls_may_be_combined_before_backward_or_left_without():
    def make_loss(net, x, y):
        net(x * 3, y)
        (total := net(x, y)["loss"] * net(x.flip(0) + 1, y)["loss"]).backward()
        return total

    same_gradients(make_loss)


def test_hooks_on_weights_see_the_whole_gradient_once():
    def make_loss(net, x, y):
        calls = []
        handle = net.blocks[2].up.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        after = net.first.bias.register_post_accumulate_grad_hook(calls.append)
        net(x, y)["loss"].backward()
        handle.remove(), after.remove()
        return len(calls)

    same_gradients(make_loss, 4)


def test_no_sync_sums_among_the_replicas_once():
    def make_loss(net, x, y):
        if not hasattr(net, "no_sync"):
            return [(net(x * i, y)["loss"] / i).backward() or 0 for i in (1, 2, 3)]
        with ms.record() as plan, net.no_sync():
            for i in (1, 2):
                (net(x * i, y)["loss"] / i).backward()
        assert not [c for c in plan.collectives if "gradients of parameters" in c.cause]
        (net(x * 3, y)["loss"] / 3).backward()
        return [0] * 3

    same_gradients(make_loss, 4)


def test_a_dataclass_is_joined_and_a_large_result_stays_on_its_stage():
    def fn(net, x, y):
        return State(net.through(x).repeat(1, 1000), [(y > 0).sum(), "text"])

    def make_loss(net, x, y):
        state = net(x, y)
        if hasattr(state.h, "to_local"):
            assert state.h.to_local().numel() == 24000 * ms.communication.get_rank()
        assert state.notes[1] == "text"
        state.h.square().mean().backward()
        return state.h, state.notes[0]

    same_gradients(make_loss, model=Net(fn))


@pytest.mark.parametrize("world", [2, 4])
def test_a_sparse_table(world):
    model = Net(lambda net, x, y: loss(net, blocks(net, net.first((x * 2).abs().long()).sum(1)), y))
    model.first = nn.Embedding(12, 6, sparse=True)
    check(model, world)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_before_training(mode):
    def make_loss(net, x, y):
        with mode():
            result = net(x, y)
        net(x, y)["loss"].backward()
        return result["loss"], result["out"]

    same_gradients(make_loss, 4)


def test_halves_get_their_loss_scale_before_backward():
    """Unscaled, these gradients would vanish in float16."""
    model = Net(lambda net, x, y: net.through(x.half()).float().square().mean() * 1e-8).half()

    def run(is_staged):
        net, found = copy.deepcopy(model), []
        if is_staged:
            ms.parallelize(net, {}, pp_size=2, micro_batches=2)
        for scale in (2.0**24, 2.0**24, 2.0**50, 2.0**25):
            net.zero_grad()
            (net(*batch()) * scale).backward()
            grad = net.first.weight.grad.float()
            found.append(grad if grad.isfinite().all() else np.inf)
        return whole(found)

    want = run(False)
    assert np.abs(want[0]).max() > 1e-3 and np.all(want[2] == np.inf)
    for got in ms.simulate(lambda: run(True), 2):
        close(got, want, 3e-2, 1e-3)
