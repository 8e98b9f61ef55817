"""Hooks, parametrizations, adapters and new weights, before and after `parallelize`."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.nn.utils import parametrizations, parametrize, prune

import mstorch as ms
from mstorch.communication import get_rank
from pytorch.test_parallelize import PLAN, X, blocks, compare, gradients, steps
from pytorch.tiny_models import IDS, llama
from support import close, normal, whole


def around(program, world=2, plan=PLAN, tp_size=None, make=blocks, **tolerance):
    """`program(net, shard)` gives the same whether `shard` parallelizes the net or does nothing."""
    start = make()

    def run(shard):
        torch.manual_seed(1)
        return whole(program(copy.deepcopy(start), shard))

    want = run(lambda net: net)
    for got in ms.simulate(lambda: run(lambda net: ms.parallelize(net, plan, tp_size)), world):
        close(got, want, **tolerance)


def sgd(net):
    return whole(steps(net, torch.optim.SGD(net.parameters(), 0.1)))


def share(tensor):
    return tensor.to_local().numel() / tensor.numel() if hasattr(tensor, "to_local") else 1


@pytest.mark.parametrize("plan, tp_size", [(PLAN, 2), ({}, None), ("auto", None)])
def test_hooks_from_before_see_global_values(plan, tp_size):
    def program(net, shard):
        seen, block = [], net[0]
        for p in (block.up.weight, block.down.weight, block.norm.weight):
            p.register_hook(lambda grad: grad / grad.norm())
            p.register_hook(lambda grad: grad + grad.mean())
            p.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum()))
        handle = block.up.bias.register_hook(lambda grad: grad * 0)
        block.up.register_forward_hook(lambda _, __, out: out - out.mean())
        block.down.register_forward_pre_hook(lambda _, args: args[0] / args[0].std())
        net.register_forward_hook(lambda _, __, out: out * len(out))
        block.up.register_state_dict_post_hook(
            lambda _, state, prefix, __: seen.append(state[f"{prefix}weight"].sum())
        )
        shard(net)
        handle.remove()
        results = gradients(net)
        seen[:] = sorted(seen[-3:])
        net.state_dict()
        return [*results, *seen]

    around(program, 4, plan, tp_size, atol=1e-4)


@pytest.mark.parametrize("plan", [PLAN, {}])
def test_the_deprecated_backward_hook_is_refused(plan):
    def run():
        net = blocks()
        net[0].up.register_backward_hook(lambda *_: None)
        with pytest.raises(ms.ParallelError, match=r"test_\w+.py:\d+.*hook"):
            gradients(ms.parallelize(net, plan))

    ms.simulate(run, 2)


def test_a_multi_grad_hook_must_come_after_parallelize():
    def program(net, shard):
        seen, weights = [], list(shard(net).parameters())
        register_multi_grad_hook(weights, lambda grads: seen.append(whole(grads)))
        gradients(net)
        return seen

    def early():
        register_multi_grad_hook(list((net := blocks()).parameters()), print)
        with pytest.raises(ms.ParallelError, match="Register it afterwards"):
            ms.parallelize(net, PLAN)

    around(program, 4, tp_size=2, atol=1e-4)
    ms.simulate(early, 2)


CHANGES = {
    "weight_norm": parametrizations.weight_norm,
    "weight_norm_hook": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "spectral_norm_hook": nn.utils.spectral_norm,
    "orthogonal": lambda layer: parametrizations.orthogonal(layer, orthogonal_map="householder"),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "softplus": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("when", ["before", "after", "after a call"])
def test_reparametrized_weights(name, when):
    def program(net, shard):
        is_plain = when != "before" and shard(net) and not share(net[0].up.weight) < 1
        if when == "after a call":
            net(X)
        for layer in (net[0].up, net[0].down):
            CHANGES[name](layer)
        if when == "before":
            is_plain = shard(net) and not share(net[1].up.weight) < 1
        weights = sgd(net)
        for layer in (net[0].up, net[0].down):
            assert is_plain or share(max(layer.parameters(), key=torch.numel)) == 0.5
        return [*weights, *net.state_dict().values()]

    around(program, atol=1e-4)


@pytest.mark.parametrize("called", [False, True])
def test_new_weights_and_layers_follow_the_plan(called):
    def program(net, shard):
        shard(net)
        half = share(net[0].up.weight)
        if called:
            sgd(net)
        net[0].up.weight = nn.Parameter(torch.tensor(normal(10, 6)))
        net[0].down = nn.Linear(10, 6)
        net[1].up.weight = nn.Parameter(net[1].up.weight * 2)
        net[1].down.weight = nn.Parameter(net[1].down.weight)
        weights = sgd(net)
        assert {share(layer.weight) for b in net for layer in (b.up, b.down)} == {half}
        net[0].up = net[0].down = nn.Identity()
        del net[1]
        return [*weights, *sgd(net)]

    around(program)


def test_new_weights_that_differ_between_ranks_are_refused():
    def run():
        net = ms.parallelize(blocks(), PLAN)
        net(X)
        net[0].norm.bias = nn.Parameter(torch.full((6,), float(get_rank())))
        with pytest.raises(ms.ParallelError, match=r"different values of 0\.norm\.bias"):
            net(X)

    ms.simulate(run, 2)


def test_weights_from_one_vector():
    def program(net, shard):
        vector = nn.utils.parameters_to_vector(shard(net).parameters())
        nn.utils.vector_to_parameters(vector.detach() / 2, net.parameters())
        return sgd(net)

    around(program)


def test_swapped_tensors():
    def program(net, shard):
        shard(net)
        torch.utils.swap_tensors(net[0].up.weight, net[1].up.weight)
        torch.utils.swap_tensors(net[0].down.weight, nn.Parameter(torch.tensor(normal(6, 10))))
        return sgd(net)

    around(program)


@pytest.mark.parametrize("mode", ["swap", "overwrite"])
def test_torch_s_future_ways_to_convert_and_load(mode):
    def program(net, shard):
        state, half = copy.deepcopy(net.state_dict()), share(shard(net)[0].up.weight)
        net.double().float().load_state_dict({name: value * 2 for name, value in state.items()})
        weights = sgd(net)
        assert share(net[0].up.weight) == half
        return weights

    switch = getattr(torch.__future__, f"set_{mode}_module_params_on_conversion")
    switch(True)
    try:
        around(program, atol=1e-4)
    finally:
        switch(False)


def test_a_meta_model_is_initialized_in_its_shards():
    def program(net, shard):
        half = share(shard(net.to("meta"))[0].up.weight)
        for module in net.to_empty(device="cpu").modules():
            getattr(module, "reset_parameters", int)()
        assert share(net[0].up.weight) == half
        return sgd(net)

    around(program)


@pytest.mark.parametrize("before", [False, True])
def test_lora(before):
    pytest.importorskip("peft")
    from peft import LoraConfig, get_peft_model

    def program(net, shard):
        config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        net = shard(get_peft_model(net, config)) if before else get_peft_model(shard(net), config)
        net(IDS, labels=IDS).loss.backward()
        grads = [p.grad for p in net.parameters() if p.requires_grad]
        layer = net.get_base_model().model.layers[0]
        assert share(layer.mlp.down_proj.weight) == share(layer.mlp.up_proj.weight)
        assert (share(layer.mlp.up_proj.weight) == 1) == (type(net(IDS).logits) is torch.Tensor)
        return [*grads, net.merge_and_unload()(IDS).logits]

    around(program, 2, llama(layers=1).tp_plan, make=lambda: llama(layers=1), atol=1e-4)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 2))


@pytest.mark.parametrize("plan, tp_size", [({"0": "colwise", "2": "rowwise"}, 2), ({}, None)])
@pytest.mark.parametrize("before", [False, True])
def test_fused_optimizers_on_channels_last_weights(plan, tp_size, before):
    images, last = torch.tensor(normal(4, 3, 6, 6)), torch.channels_last

    def program(net, shard):
        net = shard(net.to(memory_format=last)) if before else shard(net).to(memory_format=last)
        optimizer = torch.optim.Adam(net.parameters(), 0.1, fused=True)
        for _ in range(2):
            optimizer.zero_grad()
            net(images).square().mean().backward()
            for p in (net[0].weight, net[2].weight):
                local = [getattr(t, "to_local", t.detach)() for t in (p, p.grad)]
                assert all(t.is_contiguous(memory_format=last) for t in local)
            optimizer.step()
        return list(net.parameters())

    around(program, 4, plan, tp_size, convolutions, atol=1e-4)


def test_the_gradient_of_a_transposed_weight_has_its_strides():
    net = blocks()
    for layer in (net[0].up, net[1].down):
        layer.weight = nn.Parameter(layer.weight.detach().t().contiguous().t())

    def program(net):
        weights = whole(steps(net, torch.optim.SGD(net.parameters(), 0.1, 0.9, fused=True)))
        assert all(p.grad.stride() == p.stride() for p in net.parameters())
        assert net[0].up.weight.stride(0) == 1
        return weights

    compare(program, net, PLAN, 4, 2)
    compare(program, net, {}, 2)
