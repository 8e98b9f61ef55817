"""`local_batches=True`, against the mean of the replicas' losses on one device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mstorch as ms
from mstorch.parallel import data_shard
from support import PROGRAMS, close, launch, whole

from . import tiny_models
from .small_net import PLAN, batch, loss_of, net, on_ranks, trained

pytestmark = pytest.mark.usefixtures("small_buckets")
SIZES = [
    (3, None, {}),
    (4, None, {"fsdp_size": 2}),
    (4, PLAN, {"tp_size": 2}),
    (4, PLAN, {"tp_size": 2, "fsdp_size": -1}),
    (2, None, {"cpu_offload": True}),
]


def compare(loss, model, world, plan=None, steps=2, **options):
    """`loss(model, replica, step)` trains like the replicas' mean of it."""
    count = world // options.get("tp_size", 1)

    def mean(step):
        (sum(loss(plain, index, step) for index in range(count)) / count).backward()

    def program(model):
        index, replicas = data_shard(model)
        assert replicas == count
        return trained(model, lambda step: loss(model, index, step).backward(), steps)

    want = whole(trained(plain := copy.deepcopy(model), mean, steps))
    for got in on_ranks(program, model, world, plan, local_batches=True, **options):
        close(got, want)


def ragged(model, index, step):
    return loss_of(model, batch(1 + index, 4 + index + step, seed=index))


@pytest.mark.parametrize(("world", "plan", "options"), SIZES)
def test_batches_of_any_shape(world, plan, options):
    compare(ragged, net(), world, plan, **options)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("world", "plan", "options"), SIZES[:4])
def test_frozen_weights_checkpoints_and_two_calls(world, plan, options, reentrant):
    def twice(model, index, step):
        return ragged(model, index, step) * ragged(model, index + 1, step)

    compare(twice, net(True, reentrant, layers=2), world, plan, steps=1, **options)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))

    def forward(self, x, chosen):
        return x + self.experts[chosen](x).tanh()


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Routed() for _ in range(3))

    def forward(self, x, chosen):
        for layer in self.layers:
            x = layer(x, chosen)
        return x.square().mean()


@pytest.mark.parametrize("options", [{}, {"fsdp_size": 2}])
def test_replicas_use_other_experts_and_one_that_none_uses_gets_no_gradient(options):
    x = torch.randn(5, 6)
    compare(lambda model, index, step: model(x[index:], index + step), Mixture(), 2, **options)


def test_sparse_gradients_stay_sparse():
    def program(model):
        model(batch(2, seed=data_shard(model)[0])).square().sum().backward()
        assert model.weight.grad.is_sparse
        return model.weight.grad

    table = nn.Embedding(30, 3, sparse=True)
    got = on_ranks(program, table, 2, local_batches=True)
    (sum(table(batch(2, seed=i)).square().sum() for i in range(2)) / 2).backward()
    close(got, [table.weight.grad] * 2)


@pytest.mark.parametrize("options", [{}, {"fsdp_size": 2}])
def test_batch_norm_is_each_replicas_own_and_all_keep_the_first_ones_statistics(options):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(2, 5, 3)

    def program(model):
        out = model(x[data_shard(model)[0]])
        out.square().sum().backward()
        return out, model[1].running_var

    got = on_ranks(program, model, 2, local_batches=True, **options)
    second, first = copy.deepcopy(model)(x[1]), model(x[0])
    close(got, [[first, model[1].running_var], [second, model[1].running_var]])


@pytest.mark.parametrize(
    ("world", "options"), [(2, {}), (3, {"fsdp_size": 3}), (4, {"fsdp_size": 2, "tp_size": 2})]
)
def test_each_replica_generates_from_its_own_prompts_for_as_long_as_it_likes(world, options):
    def tokens(model, index):
        ids = tiny_models.IDS[index : 2 * index + 1, index:].to(model.device)
        return model.generate(ids, max_new_tokens=1 + 2 * index, num_beams=1 + index % 2)

    def program(model):
        found = tokens(model, data_shard(model)[0])
        assert type(found) is torch.Tensor
        return found

    model, size = tiny_models.llama().eval(), options.get("tp_size", 1)
    plan = model.tp_plan if size > 1 else {}
    got = on_ranks(program, model, world, plan, local_batches=True, **options)
    close(got, [tokens(model, rank // size) for rank in range(world)])


def test_with_whole_weights_one_replica_may_evaluate_alone():
    def program(model):
        with torch.no_grad():
            return model(batch(2)) if data_shard(model)[0] == 1 else None

    got = on_ranks(program, net(), 4, PLAN, tp_size=2, local_batches=True)
    close(got[2:], [net()(batch(2))] * 2)


def test_a_shared_weight_refuses_a_replicas_own_tensor_outside_the_model():
    def program(model):
        hidden = model.table(batch(2, seed=data_shard(model)[0]))
        close(model.table.weight[torch.tensor([3, 1])], net().table.weight[[3, 1]])
        hidden @ model.table.weight.T

    with pytest.raises(ms.ParallelError, match=r"test_local_batches.py.*differs between them"):
        on_ranks(program, net(), 2, fsdp_size=2, local_batches=True)


def test_replicas_that_call_other_blocks_raise():
    def program(model):
        model.layers[data_shard(model)[0]](torch.randn(2, 8))

    with pytest.raises(ms.ParallelError, match="out of step"):
        on_ranks(program, net(), 2, fsdp_size=2, local_batches=True)


@pytest.mark.parametrize("options", [{}, {"fsdp_size": 2}])
def test_training_goes_on_after_a_failure_and_a_new_layer(options):
    def fail(_):
        raise KeyError

    def loss(model, index, step):
        if not hasattr(model, "extra"):
            model.extra = copy.deepcopy(extra)
            with pytest.raises(KeyError):
                hidden = model.table(batch(2))
                hidden.register_hook(fail)
                model.layers[0](hidden).sum().backward()
            model.zero_grad()
        return F.softplus(model.extra(model(batch(2, seed=index)))).mean()

    extra = nn.Linear(22, 2)
    compare(loss, net(), 2, **options)


def test_explain_and_verify_take_the_batches_together():
    ms.set_auto_parallel_context(device_num=4)
    model = ms.parallelize(net(), PLAN, fsdp_size=2, local_batches=True)
    assert {"all_gather", "all_reduce"} <= {c.kind for c in ms.explain(model, batch(4)).collectives}
    assert ms.verify(model, batch(4)).ok


@pytest.mark.parametrize("options", [{}, {"fsdp_size": 2}])
def test_a_cell(options):
    ms.set_seed(1)
    cell = ms.nn.SequentialCell(ms.nn.Dense(3, 8, activation="tanh"), ms.nn.Dense(8, 2))
    x = ms.Tensor(torch.randn(5, 3))
    compare(lambda model, index, step: model(x[index:]).square().mean(), cell, 2, **options)


def test_an_unused_weight_of_the_only_replica_gets_no_gradient():
    def program(model):
        loss_of(model, batch(2)).backward()
        return model.layers[0].spare.grad is None

    plain = net(layers=3)
    plain.layers[0].spare = nn.Parameter(torch.ones(3))
    assert all(on_ranks(program, plain, 2, PLAN, local_batches=True, cpu_offload=True))


def test_data_shard_of_other_models():
    assert on_ranks(data_shard, net(), 2) == [[0, 1], [0, 1]]
    with pytest.raises(TypeError, match="needs a model that parallelize has returned"):
        data_shard(net())


@pytest.mark.slow
def test_in_real_processes():
    assert launch(4, PROGRAMS / "modules_in_processes.py").stdout.count("passed") == 4


def test_parameters_that_to_empty_has_replaced_are_averaged_too():
    def run():
        with torch.device("meta"):
            model = type(plain)()
        ms.parallelize(model, {}, local_batches=True).to_empty(device=ms.Tensor(0).device)
        model.load_state_dict(plain.state_dict())
        ragged(model, data_shard(model)[0], 0).backward()
        return whole(model.table.weight.grad)

    plain = net()
    got = ms.simulate(run, 2)
    ((ragged(plain, 0, 0) + ragged(plain, 1, 0)) / 2).backward()
    close(got, [plain.table.weight.grad] * 2)
