"""`ep_size` on models in plain torch, against one device."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import mstorch as ms
from mstorch.communication import get_rank
from mstorch.parallel import data_shard
from support import close, whole

from .expert_nets import DENSE, ROUTED, Dense, Grouped, Listed, Looped, mixture, training, unrouted
from .small_net import batch, held_bytes, on_ranks, trained

pytestmark = [
    pytest.mark.usefixtures("small_buckets"),
    pytest.mark.filterwarnings("error:.*expert"),
]
IDS = batch(6)


def share(model):
    weights = [*model.layers[0].experts.parameters()]
    return held_bytes(weights) / sum(weight.numel() * weight.itemsize for weight in weights)


def check(model, world, plan=ROUTED, ids=IDS, **sizes):
    """Returns the largest share of the experts that a rank holds."""
    want = whole(training(copy.deepcopy(model), [ids]))
    results = on_ranks(lambda m: [training(m, [ids]), share(m)], model, world, plan, **sizes)
    for got, _ in results:
        close(got, want)
    return max(held for _, held in results)


def check_own_batches(model, world, plan=ROUTED, **sizes):
    count = world // sizes.get("tp_size", 1) // sizes.get("cp_size", 1)
    batches = [batch(1 + i % 3, 9 + i, i) for i in range(count)]
    want = whole(training(copy.deepcopy(model), batches))

    def program(net):
        return [training(net, [batches[data_shard(net)[0]]]), share(net)]

    results = on_ranks(program, model, world, plan, local_batches=True, **sizes)
    for got, _ in results:
        close(got, want)
    return max(held for _, held in results)


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([2.0, 3.0]))

    def forward(self, x, ids, gates):
        return x * self.w[ids] * gates


@pytest.mark.parametrize("sizes", [{}, {"tp_size": 2}, {"local_batches": True}])
@pytest.mark.parametrize(
    ("ids", "loss", "experts", "router"),
    [([0, 1, 1, 1], 14.5, [0.5, 4.5], [2, 6, 9, 12]), ([1] * 4, 15, [0, 5], [3, 6, 9, 12])],
)
def test_u59_gradients_are_not_doubled_and_an_expert_may_get_nothing(
    sizes, ids, loss, experts, router
):
    def program(model):
        index, count = data_shard(model)
        x, chosen = (t.chunk(count)[index] for t in (torch.arange(1.0, 5), torch.tensor(ids)))
        gates = torch.full([len(x)], 0.5, device=model.w.device, requires_grad=True)
        (total := model(x, chosen, gates).sum()).backward()
        assert held_bytes([model.w]) == 4
        return total, model.w.grad * count, gates.grad

    plan = {"": "ep_dispatch_experts", "w": "grouped_gemm"}
    results = on_ranks(program, Scales(), 2, plan, ep_size=2, **sizes)
    if "local_batches" in sizes:
        totals, grads, gates = zip(*results)
        results = [[sum(totals), grad, [*gates[0], *gates[1]]] for grad in grads]
    for total, grad, gates in results:
        assert (total, list(grad), list(gates)) == (loss, experts, router)


def drawn(seed):
    rng = random.Random(seed)

    def divisor(of, least=1):
        return rng.choice([n for n in range(least, of + 1) if of % n == 0])

    world = rng.choice([2, 4, 4, 6, 8])
    tp_size = divisor(world)
    sizes = {"tp_size": tp_size, "ep_size": divisor(world, 2)}
    sizes |= {"fsdp_size": rng.choice([1, -1, divisor(world // tp_size)])}
    sizes |= {
        "cpu_offload": rng.random() < 0.2,
        "cp_size": rng.choice([1, divisor(world // tp_size)]),
    }
    # A reentrant checkpoint opens its gradients' groups in backward, which tests/gpu refuses.
    reentrant = rng.choice([None, False, not torch.cuda.is_available()])
    return (
        world,
        sizes,
        {"count": rng.randint(4, 8), "reentrant": reentrant, "layers": 1 + (world < 6)},
    )


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(2, 5))
def test_any_sizes_train_as_one_device(seed):
    world, sizes, shape = drawn(seed)
    held = check(mixture(**shape), world, DENSE | ROUTED, batch(1 + seed % 7, 9), **sizes)
    assert held < -(-shape["count"] // sizes["ep_size"]) / shape["count"] + 0.02


@pytest.mark.parametrize("seed", seeds(2, 5))
def test_any_sizes_with_local_batches(seed):
    world, sizes, shape = drawn(100 + seed)
    held = check_own_batches(mixture(**shape), world, DENSE | ROUTED, **sizes)
    assert held < -(-shape["count"] // sizes["ep_size"]) / shape["count"] + 0.02


def test_ranks_with_no_expert_gather_the_same_blocks():
    check_own_batches(mixture(count=4), 6, tp_size=2, ep_size=6, fsdp_size=-1)


def test_fsdp_size_divides_an_expert_among_its_copies():
    assert check(mixture(), 4, ep_size=2, fsdp_size=2) < 0.26
    assert check_own_batches(mixture(), 4, ep_size=2, fsdp_size=-1) < 0.26


@pytest.mark.parametrize("kind", [Looped, Grouped, Dense, Listed])
def test_experts_stay_also_if_their_code_runs_operator_by_operator(kind):
    """Here the tokens are larger than the experts."""
    assert check(mixture(unrouted(kind)), 2, {}, batch(20, 9), ep_size=2) < 0.51


@pytest.mark.parametrize("kind", [Grouped, Dense])
def test_the_module_s_own_code_runs_on_a_rank_s_experts(kind):
    assert check(mixture(kind), 3, {}, ep_size=3) < 0.34


def test_the_plan_alone_places_experts():
    stacks = dict.fromkeys(["*.first", "*.bias", "*.second"], "grouped_gemm")
    assert check(mixture(), 4, stacks | ROUTED, tp_size=2) < 0.51


def test_only_tokens_travel():
    ms.set_auto_parallel_context(device_num=2)
    model = ms.parallelize(mixture(layers=2), ROUTED, ep_size=2)
    plan = ms.explain(lambda ids: model(ids).backward(), IDS, strict=True)
    moves = [c for c in plan.collectives if c.kind == "all_to_all"]
    # A rank sends half of its 12 tokens' two choices. The counts of three experts go first.
    rows, counts = 12 * 8 * 4, (3 + 1) * 8
    assert [c.bytes for c in moves] == [counts, rows, rows] * 2 + [rows] * 4
    assert {c.kind for c in plan.collectives} == {"all_to_all", "all_reduce"}


def test_verify_spreads_the_experts():
    ms.set_auto_parallel_context(device_num=4)
    for sizes in ({"tp_size": 2}, {"local_batches": True}):
        assert ms.verify(ms.parallelize(mixture(), ROUTED, ep_size=4, **sizes), IDS)


@pytest.mark.parametrize("sizes", [{}, {"local_batches": True}])
def test_frozen_experts_other_types_and_accumulation(sizes):
    def program(net):
        def backward(step):
            with getattr(net, "no_sync", torch.enable_grad)():
                net(IDS[:1]).backward()
            net(IDS[1:4]).backward()

        return trained(net, backward, 2)

    model = mixture()
    model.layers[0].experts.first.requires_grad_(False)
    want = whole(program(copy.deepcopy(model)))
    for got in on_ranks(program, model, 4, ROUTED, ep_size=2, compute_dtype=torch.float64, **sizes):
        close(got, want)


@pytest.mark.parametrize("sizes", [{}, {"local_batches": True}])
def test_autocast(sizes):
    def program(net):
        with torch.autocast(net.head.weight.device.type, torch.bfloat16):
            loss = net(IDS)
        loss.backward()
        return loss, net.layers[0].experts.second.grad

    (want,) = on_ranks(program, mixture(), 1)
    for got in on_ranks(program, mixture(), 3, ROUTED, ep_size=3, **sizes):
        close(got, want, rtol=0.02, atol=0.003)


@pytest.mark.parametrize("sizes", [{}, {"local_batches": True}])
def test_copies_of_the_model_have_their_own_experts(sizes):
    def program(net):
        net(IDS)
        twins = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
        with torch.no_grad():
            net.layers[0].experts.first.zero_()
        return [twin(IDS) for twin in twins]

    for got in on_ranks(program, mixture(), 2, ROUTED, ep_size=2, **sizes):
        close(got, [mixture()(IDS)] * 2)


def test_a_parametrization_may_come_later():
    def program(net):
        net(IDS)
        parametrize.register_parametrization(net.layers[0].experts, "first", nn.Tanh())
        return training(net, [IDS])

    want = whole(program(mixture()))
    for got in on_ranks(program, mixture(), 2, ROUTED, ep_size=2):
        close(got, want)


@pytest.mark.parametrize("kind", [Looped, pytest.param(Listed, marks=pytest.mark.slow)])
def test_a_checkpoint_resumes_on_other_sizes(kind, tmp_path):
    def stepped(net, saves=False, loads=False):
        optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
        if loads:
            ms.checkpoint.load(tmp_path, net, optimizer)
        for _ in range(1 if saves or loads else 2):
            optimizer.zero_grad()
            net(IDS).backward()
            optimizer.step()
        if saves:
            ms.checkpoint.save(tmp_path, net, optimizer)
        return list(net.parameters())

    model = mixture(kind)
    on_ranks(lambda m: stepped(m, saves=True), model, 4, ROUTED, ep_size=4)
    results = on_ranks(lambda m: stepped(m, loads=True), model, 3, ROUTED, ep_size=3)
    close(results[0], stepped(model))


class Capped(Looped):
    """An expert takes only its first five tokens."""

    def forward(self, x, ids, gates):
        places = nn.functional.one_hot(ids.flatten(), self.count).cumsum(0)
        fits = places.gather(1, ids.reshape(-1, 1)).view_as(ids) <= 5
        return super().forward(x, ids, gates * fits)


def test_a_module_whose_tokens_depend_on_each_other_is_not_taken_apart():
    with pytest.warns(UserWarning, match="tokens cannot travel to the experts in 'layers.*experts"):
        assert check(mixture(Capped), 2, ep_size=2) < 0.51
    with pytest.raises(ms.ParallelError, match=r"expert_nets.py.*ep_size must then divide"):
        check_own_batches(mixture(Capped), 2, ep_size=2)


@pytest.mark.parametrize("kind", [Dense, Listed])
def test_experts_that_no_token_can_reach_from_another_replica(kind):
    with pytest.warns(UserWarning, match="They are gathered for use"):
        assert check_own_batches(mixture(unrouted(kind)), 2, {}, ep_size=2) < 0.51


class Picked(Looped):
    def forward(self, x, ids, gates):
        return torch.einsum("ti,tkih,tk->th", x, self.first[ids], gates)[:, :8]


def test_code_that_fetches_experts_is_named():
    with pytest.warns(UserWarning, match=r"test_experts.py:\d+ sends layers.0.experts.first"):
        check(mixture(unrouted(Picked)), 2, {}, ep_size=2)
    with pytest.raises(ms.StrategyError, match="ep_size is to keep experts in place"):
        on_ranks(lambda net: net(IDS), mixture(unrouted(Picked)), 2, ep_size=2, strict=True)


def test_refusals():
    def program():
        with pytest.raises(ms.ParallelError, match=r"test_experts.py.*no experts in this Linear"):
            ms.parallelize(nn.Linear(2, 2), {}, ep_size=2)
        with pytest.raises(ms.ParallelError, match="ep_size to be a number that divides the 2"):
            ms.parallelize(mixture(), {}, ep_size=3)
        model = ms.parallelize(Scales(), {"": "ep_dispatch_experts"}, ep_size=2)
        with pytest.raises(IndexError, match="not among the 2 experts"):
            model(torch.ones(4), torch.tensor([0, 1, 1, 2]), torch.ones(4))
        return get_rank()

    assert ms.simulate(program, 2) == [0, 1]
