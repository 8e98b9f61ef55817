"""`parallelize` on plain torch Modules, against the same Module on one device."""

import copy
import pickle
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from support import Fn, close, kinds, normal, whole

PLAN = {"*.up": "colwise", "*.down": "rowwise"}
X, Y = torch.tensor(normal(4, 5, 6)), torch.tensor(normal(4, 5, 6, seed=1))


class Block(nn.Module):
    reentrant = None

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 10), nn.Linear(10, 6)

    def branch(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, x):
        if self.reentrant is None:
            return x + self.branch(x)
        return x + checkpoint(self.branch, x, use_reentrant=self.reentrant)


def blocks():
    return nn.Sequential(Block(), Block())


def compare(program, net, plan, world, tp_size=None, **tolerance):
    """`program` gives the same with `net` as with parallelized copies."""
    want = whole(program(copy.deepcopy(net)))

    def run():
        return whole(program(ms.parallelize(copy.deepcopy(net), plan, tp_size)))

    for got in ms.simulate(run, world):
        close(got, want, **tolerance)


def gradients(net, x=X):
    x = x.clone().requires_grad_(x.is_floating_point())
    out = net(x)
    (out * torch.tensor(normal(*out.shape))).sum().backward()
    return [out, *(t.grad for t in (x, *net.parameters()) if t.requires_grad)]


def steps(net, optimizer, count=2):
    for _ in range(count):
        optimizer.zero_grad()
        F.mse_loss(net(X), Y).backward()
        optimizer.step()
    return list(net.parameters())


def traffic(net, plan, world, tp_size=None, x=X):
    def run():
        cut = ms.parallelize(copy.deepcopy(net), plan, tp_size)
        with ms.record() as seen:
            gradients(cut, x)
        assert not [op.name for op in seen.ops if op.fallback]
        return seen

    return ms.simulate(run, world)[0]


@pytest.mark.parametrize("world, tp_size", [(1, None), (3, None), (6, 2), (4, 1), (12, 12)])
def test_numbers_of_one_device(world, tp_size):
    compare(gradients, blocks(), PLAN, world, tp_size)


def test_a_pair_costs_one_all_reduce_each_way():
    seen = traffic(blocks(), PLAN, 2)
    assert kinds(seen) == [("forward", "all_reduce")] * 2 + [("backward", "all_reduce")] * 2


def test_tensor_parallel_groups_are_neighbours_and_share_the_batch():
    def run():
        net = blocks()
        before = list(net.parameters())
        assert ms.parallelize(net, PLAN, tp_size=4) is net
        assert all(a is b for a, b in zip(before, net.parameters(), strict=True))
        assert type(net[0].norm.weight) is nn.Parameter
        rank = ms.communication.get_rank()
        assert net[0].up.weight.sharding.box(rank)[0].start == rank % 4 * 3
        assert net[0].down.weight.to_local().untyped_storage().nbytes() <= 6 * 3 * 4
        assert net(X).sharding.box(rank)[0] == slice(rank // 4 * 2, rank // 4 * 2 + 2)

    ms.simulate(run, 8)


@pytest.mark.parametrize(
    "plan",
    [
        {"*.up": "colwise_rep", "*.down": "rowwise_rep", "*.norm": "replicate", "0": "gather"},
        {"*.up": "local_colwise", "*.down": "colwise_gather_output", "*.norm": "colwise"},
        {"*.up.weight": "rowwise", "*.down.weight": (2, 1), "*.down.bias": "colwise"},
        {"*.up": ((2, 1), (2, 1)), "*.down": ((1, 2, 2), (1, 2), (1,)), "1": ((1, 1, 4),)},
        {**PLAN, "*.norm": "sequence_parallel"},
        {"*": "rowwise", "0.up": "colwise"},
        {},
    ],
)
@pytest.mark.parametrize("world, tp_size", [(4, None), (8, 4)])
def test_spellings_and_strategies(plan, world, tp_size):
    compare(gradients, blocks(), plan, world, tp_size)


def test_styles_say_where_results_are():
    def counts(plan, tp_size=None):
        def run():
            return ms.parallelize(nn.Sequential(nn.Linear(6, 8)), plan, tp_size)(X).sharding.counts

        return ms.simulate(run, 4)[0]

    assert counts({"0": "colwise"}) == (1, 1, 4)
    assert counts({"0": "colwise_gather_output"}, 2) == (2, 1, 1)
    assert counts({"0": ((2, 1), (2, 1))}) == counts({"0": ((1, 1), (2, 1))}, 2) == (2, 1, 2)
    assert counts({}) == (4, 1, 1)
    net = blocks()
    net[0].down.bias = net[1].down.bias = None
    seen = traffic(net, {**PLAN, "*.norm": "sequence_parallel"}, 2)
    assert Counter(kinds(seen))["forward", "reduce_scatter"] == 2
    assert Counter(kinds(seen))["forward", "all_gather"] == 2


@pytest.mark.parametrize(
    "plan, tp_size, message",
    [
        ({"*.upp": "colwise"}, None, r"'\*.upp'. It matches no submodule.*'[01*].up'"),
        ({"*.up": "columnwise"}, None, "no style 'columnwise'. The nearest are 'colwise'"),
        ({"0": "colwise"}, None, "'0', a Block, has no weight"),
        ({"*.up": 4}, None, "neither a style"),
        ({"*.up": ((1, 2), (2, 1))}, None, "their common dimension"),
        ({"*.up": ((3, 1), (1, 1))}, None, "uses 3 devices"),
        ({"*.up": ((1, 1), (0, 1))}, None, "at least 1"),
        ({"*.up": ((1, 1), (2,))}, None, "2 dimensions but 1 counts"),
        (PLAN, 3, "tp_size that divides the 4 ranks"),
        ("auto", 2, "no tp_size"),
    ],
)
def test_a_bad_plan_is_refused_and_shards_nothing(plan, tp_size, message):
    def run():
        net = blocks()
        with pytest.raises(ms.ParallelError, match=rf"test_parallelize.py:\d+.*{message}"):
            ms.parallelize(net, {"1.down": "rowwise", **plan} if plan != "auto" else plan, tp_size)
        assert all(type(p) is nn.Parameter for p in net.parameters())

    ms.simulate(run, 4)


def test_ranks_must_agree():
    def run():
        rank = ms.communication.get_rank()
        with pytest.raises(ms.StrategyError, match="ranks disagree"):
            ms.parallelize(blocks(), {"*.up": "rowwise" if rank else "colwise"})
        net = ms.parallelize(blocks(), PLAN)
        with pytest.raises(ms.ParallelError, match="must be the same on ranks"):
            net(X + rank)
        with pytest.raises(ms.ParallelError, match=r"0\.up\.weight already sharded"):
            ms.parallelize(net, {"*.up": "rowwise"})
        torch.manual_seed(rank)
        with pytest.raises(ms.ParallelError, match=r"different values of 0\.up\.weight"):
            ms.parallelize(blocks(), PLAN)

    ms.simulate(run, 2)


def test_slices_of_the_batch_with_dataset_strategy():
    net = blocks()

    def run():
        ms.set_auto_parallel_context(dataset_strategy="data_parallel")
        cut = ms.parallelize(copy.deepcopy(net), PLAN, 2)
        out = cut(X[ms.communication.get_rank()][None])
        F.mse_loss(out, Y).backward()
        return whole([out, cut[0].up.weight.grad])

    results = ms.simulate(run, 4)
    F.mse_loss(net(X), Y).backward()
    for got in results:
        close(got, [net(X), net[0].up.weight.grad])


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "foreach": lambda p: torch.optim.AdamW(p, 0.01, amsgrad=True, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.1, foreach=True),
    "adafactor": lambda p: torch.optim.Adafactor(p, 0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_optimizer_built_before_parallelize(name, earlier_steps):
    start = blocks()

    def program(cut):
        net = copy.deepcopy(start)
        optimizer = OPTIMIZERS[name](net.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        steps(net, optimizer, earlier_steps)
        if cut:
            ms.parallelize(net, PLAN, 3)
        steps(net, optimizer, 1)
        scheduler.step()
        resumed = OPTIMIZERS[name](net.parameters())
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return whole(steps(net, resumed, 1))

    for got in ms.simulate(lambda: program(True), 6 if name == "foreach" else 3):
        close(got, program(False))


@pytest.mark.parametrize("order", [2.0, 1.0, torch.inf])
def test_clipping_takes_one_all_reduce(order):
    def program(net):
        gradients(net)
        with ms.record() as seen:
            norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1, order)
        assert len(seen.collectives) <= 1
        nn.utils.clip_grad_value_(net.parameters(), 0.001)
        return [norm, *(p.grad for p in net.parameters())]

    compare(program, blocks(), PLAN, 12, 6)


def test_autocast_and_grad_scaler():
    def program(net):
        optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for overflow in (False, True):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                assert net[0].branch(X).dtype == torch.bfloat16
                loss = F.mse_loss(net(X), Y)
            scaler.scale(loss).backward()
            if overflow:
                net[0].up.weight.grad[9, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        return [scaler.get_scale(), *net.parameters()]

    compare(program, blocks(), PLAN, 4, 2, atol=2e-3)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("outside", [False, True])
def test_checkpointing(reentrant, outside):
    def program(net):
        x = X.clone().requires_grad_()
        net[1].reentrant = None if outside else reentrant
        out = checkpoint(net, x, use_reentrant=reentrant) if outside else net(x)
        F.mse_loss(out, Y).backward()
        return [x.grad, *(p.grad for p in net.parameters())]

    compare(program, blocks(), PLAN, 4, 2)


def test_checkpointing_with_frozen_weights():
    def program(net):
        for block in net:
            block.reentrant = False
            block.up.requires_grad_(False)
        return gradients(net)

    compare(program, blocks(), PLAN, 4, 2)


def test_checkpointing_of_an_input_that_needs_no_gradient():
    def program(net):
        net[0].reentrant = False
        return steps(net, torch.optim.SGD(net.parameters(), 0.1))

    compare(program, blocks(), {}, 2)


def test_strict_refuses_an_operator_without_a_rule():
    def run():
        net = ms.parallelize(blocks(), PLAN, strict=True)
        net(X)
        net[0].up.register_forward_hook(lambda _, __, out: torch.linalg.pinv(out[0]).mT + out)
        with pytest.raises(ms.StrategyError, match="strict=True"):
            net(X)

    ms.simulate(run, 2)


def test_modes_copies_casts_and_hooks():
    def program(net):
        seen = []
        with torch.inference_mode():
            seen.append(net(X))
        with torch.no_grad():
            seen.append(net(X))
        assert not seen[-1].requires_grad
        twin, thawed = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
        net[0].up.weight.data.mul_(2)
        assert not net[0].up.weight.data.requires_grad and net[0].up.weight.clone().grad_fn
        net[0].up.register_forward_hook(lambda _, __, out: out - out.mean())
        net[1].down.register_forward_pre_hook(lambda _, args: seen.append(args[0].std()))
        net.register_forward_hook(lambda _, __, out: out * out.size(0))
        net[0].down.weight.register_hook(lambda grad: grad / grad.norm())
        seen += gradients(net)
        doubled = net.to(torch.float64)(X.double())
        assert doubled.dtype == net[0].up.weight.grad.dtype == torch.float64
        return [*seen, doubled, *gradients(twin), thawed(X), net[0](X.double())]

    compare(program, blocks(), PLAN, 4, 2, atol=1e-4)


@pytest.mark.parametrize("how", ["copy", "assign", "to_empty"])
def test_a_meta_module_takes_only_its_shards(how):
    source = blocks()

    def run():
        with torch.device("meta"):
            net = blocks()
        weight = ms.parallelize(net, PLAN)[0].up.weight
        with pytest.raises(ms.ParallelError, match="meta device"):
            net(X)
        if how == "to_empty":
            net.to_empty(device="cpu")
        net.load_state_dict(copy.deepcopy(source.state_dict()), assign=how == "assign")
        assert how == "to_empty" or net[0].up.weight is weight
        assert net[0].up.weight.to_local().untyped_storage().nbytes() == 5 * 6 * 4
        return whole(gradients(net))

    results, want = ms.simulate(run, 2), whole(gradients(source))
    for got in results:
        close(got, want)


def test_state_dicts():
    source = blocks()
    source[1].up.weight = source[0].up.weight

    def run():
        net = ms.parallelize(copy.deepcopy(source), PLAN, 2)
        other = ms.parallelize(blocks(), {"*.up": "rowwise"})
        other.load_state_dict(net.state_dict())
        state = ms.parallel.full_state_dict(net)
        assert {type(value) for value in state.values()} == {torch.Tensor}
        assert state["0.up.weight"] is state["1.up.weight"]
        torch.testing.assert_close(state, dict(source.state_dict()), rtol=0, atol=0)
        torch.testing.assert_close(ms.parallel.full_state_dict(other), state, rtol=0, atol=0)
        return len(ms.parallel.full_state_dict(net, rank=1))

    assert ms.simulate(run, 4) == [0, 12, 0, 0]


def test_a_cell_in_a_module_and_a_module_in_a_cell():
    inner = nn.Sequential(Block(), ms.nn.Dense(6, 8), ms.nn.ReLU())
    compare(gradients, inner, {**PLAN, "1": "colwise"}, 4, 2)
    start = blocks()

    def program(cut):
        net = ms.parallelize(copy.deepcopy(start), PLAN, 2) if cut else copy.deepcopy(start)
        cell = Fn(lambda self, x: (self.net(x) @ self.w).std(), net=net, w=normal(6, 3))
        return whole(ms.value_and_grad(cell, None, cell.trainable_params())(ms.Tensor(X)))

    for got in ms.simulate(lambda: program(True), 4):
        close(got, program(False))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(6, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


def test_resnet():
    net = nn.Sequential(
        *(nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
        *(Residual(), Residual(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5)),
    )
    plan = {"*.conv1": "colwise", "*.bn1": "colwise", "*.conv2": "rowwise"}
    images = torch.tensor(normal(4, 3, 12, 12))

    def program(net):
        return [*gradients(net, images), *net.buffers(), net.eval()(images)]

    compare(program, net, plan, 3, atol=1e-4)
    compare(program, net, plan, 4, 2, atol=1e-4)
    seen = traffic(net, plan, 2, x=images)
    assert kinds(seen) == [("forward", "all_reduce")] * 2 + [("backward", "all_reduce")] * 2


@pytest.mark.parametrize("plan", [PLAN, "auto"])
def test_explain_and_verify_need_no_ranks(plan):
    ms.set_auto_parallel_context(device_num=4)
    start = blocks()
    net = ms.parallelize(copy.deepcopy(start), plan, 2 if plan == PLAN else None)
    planned = ms.explain(net, X)
    if plan == PLAN:
        assert planned.collectives == traffic(start, PLAN, 4, 2).collectives[:2]
        assert planned.parameter_bytes_per_rank == 2 * 4 * (12 + 35 + 36)
    assert str(ms.verify(net, X)) == "4 ranks give the numbers of one device."
    close(list(net.parameters()), list(start.parameters()))


def test_explain_and_verify_a_module_that_is_sharded():
    def run():
        net = ms.parallelize(blocks(), PLAN)
        assert kinds(ms.explain(net, X)) == [("forward", "all_reduce")] * 2
        assert ms.verify(net, X).ok

    ms.simulate(run, 2)


def test_a_searched_plan():
    compare(lambda net: steps(net, OPTIMIZERS["sgd"](net.parameters())), blocks(), "auto", 4)
