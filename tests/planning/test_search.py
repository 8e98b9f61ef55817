"""The search for strategies: its optimum, its memory limit, and the numbers of its plans."""

import json
import re
import sys
import warnings
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from mstorch import nn, ops
from mstorch._planning import search, solver
from mstorch._runtime.dispatch import entry
from mstorch._runtime.state import current
from mstorch.common.initializer import initializer
from mstorch.parallel import set_cost_model_context
from support import PROGRAMS, ROOT, Fn, close, kinds, launch, normal, on_ranks

pytestmark = pytest.mark.filterwarnings("error:.*without a search")

# On this machine even tiny tensors are worth sharding.
SLOW = {"flops": 1e6, "memory_bandwidth": 1e8, "bandwidth": 1e6, "latency": 1e-6}


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    monkeypatch.setattr(current().context, "settings", {"device_target": "CPU"})


def lazy(*shape):
    return ms.Parameter(initializer("normal", shape))


def training(net):
    return nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.01, 0.9)).set_train()


def explained(net, *shapes, mode="auto_parallel", devices=4):
    ms.set_auto_parallel_context(parallel_mode=mode, device_num=devices)
    return ms.explain(net, *(initializer(0, shape) for shape in shapes))


def chain(sizes, first=None, second=None):
    def loss(self, x):
        return self.second(self.first(x, self.a), self.b)

    operators = {"first": ops.MatMul().shard(first), "second": ops.MatMul().shard(second)}
    return training(Fn(loss, a=lazy(*sizes[1:3]), b=lazy(*sizes[2:]), **operators))


def fork(sizes, first=None, second=None):
    """Two readers of one partial sum, who may share a redistribution."""

    def loss(self, x):
        h = self.first(x, self.a)
        return self.second(h, self.b), self.second(h, self.c)

    operators = {"first": ops.MatMul().shard(first), "second": ops.MatMul().shard(second)}
    weights = {"a": lazy(*sizes[1:3]), "b": lazy(*sizes[2:]), "c": lazy(*sizes[2:])}
    return training(Fn(loss, **weights, **operators))


PRODUCTS = [((m, k), (k, n)) for m, k, n in product((1, 2, 4), repeat=3) if m * k * n <= 4]


@pytest.mark.parametrize(
    ("net", "sizes"),
    [(chain, (64, 1024, 4096, 1024)), (chain, (16384, 64, 64, 64)), (fork, (512, 4096, 256, 512))],
)
def test_no_strategies_by_hand_are_better(net, sizes):
    by_hand = min(
        explained(net(sizes, *pair), sizes[:2], mode="semi_auto_parallel").seconds
        for pair in product(PRODUCTS, repeat=2)
    )
    assert 0 < explained(net(sizes), sizes[:2]).seconds <= by_hand * (1 + 1e-9)


@pytest.mark.parametrize("share", [None, 0.999])
def test_the_optimum_is_that_of_brute_force(monkeypatch, share):
    """Over every combination of the candidates, with the costs added up without the solver."""

    def loss(self, x):
        h = x @ self.a
        return torch.t(h) @ (h @ self.b)

    net, seen, build = training(Fn(loss, a=lazy(512, 128), b=lazy(128, 256))), [], solver.Program
    set_cost_model_context(memory_bandwidth=1e14)  # or else sharding would be quicker anyway
    limit = share and share * explained(net, (2048, 512), devices=2).memory_per_rank
    if limit:
        set_cost_model_context(device_memory_capacity=limit)
    init = build.__init__
    monkeypatch.setattr(build, "__init__", lambda self, *a: (init(self, *a), seen.append(self))[0])
    found, (program,) = explained(net, (2048, 512), devices=2), seen
    costs = []
    for options in product(*program.options.values()):
        option_of = dict(zip(program.options, options))
        plan = {node: option_of[kind] for node, kind in program.kind_of.items()}
        follows = [(plan[node.reads[0].node], o.after) for node, o in plan.items() if o.after]
        if all(source.layouts.outputs[0].summed is after for source, after in follows):
            costs.append(program.prices.total({node: o.layouts for node, o in plan.items()}))
    fitting = [cost.seconds for cost in costs if not limit or cost.memory <= limit]
    assert len(costs) > 500 and (len(fitting) < len(costs) or not limit)
    assert found.seconds == pytest.approx(min(fitting), rel=1e-6)
    assert not limit or found.memory_per_rank <= limit


def test_wide_layers_are_sharded_as_in_megatron_and_long_batches_by_rows():
    wide = explained(chain((64, 1024, 8192, 1024)), (64, 1024))
    assert [op.inputs[1] for op in wide.ops] == ["f32[1024, 8192/4]", "f32[8192/4, 1024]"]
    long = explained(chain((65536, 64, 64, 64)), (65536, 64))
    assert [op.inputs for op in long.ops] == [("f32[65536/4, 64]", "f32[64, 64]")] * 2
    assert {phase for phase, _ in kinds(long)} == {"backward"}


def test_tiny_operators_are_repeated_unless_all_devices_must_be_used():
    assert not explained(chain((8, 8, 8, 8)), (8, 8)).collectives
    ms.parallel.set_algo_parameters(fully_use_devices=True)
    assert explained(chain((8, 8, 8, 8)), (8, 8)).flops_per_rank == 5 * 2 * 8**3 // 4


@pytest.mark.parametrize(
    "search_mode", ["sharding_propagation", "dynamic_programming", "recursive_programming"]
)
def test_a_strategy_is_kept_and_its_neighbours_follow_it(search_mode):
    def net(self, x):
        return torch.tanh(self.own(torch.relu(x * self.scale)))

    ms.set_auto_parallel_context(search_mode=search_mode)
    own = ops.Sigmoid().shard(((4, 2, 8),))
    plan = explained(Fn(net, own=own, scale=lazy(256)).eval(), (256, 256, 256), devices=64)
    assert [op.outputs for op in plan.ops] == [("f32[256/4, 256/2, 256/8]",)] * 4
    assert plan.ops[2].strategy == ((4, 2, 8),) and not plan.collectives


def test_the_error_says_how_much_memory_is_needed_and_that_is_enough():
    sizes = (4096, 256, 256, 256)
    free = explained(chain(sizes), sizes[:2])
    ms.set_context(max_device_memory="0.001GB")
    with pytest.raises(ms.StrategyError, match=r"test_search.py:\d+ fits in 1.0 MiB") as error:
        explained(chain(sizes), sizes[:2])
    needed = int(re.search(r"\((\d+) bytes\)", str(error.value))[1])
    set_cost_model_context(device_memory_capacity=needed)
    tight = explained(chain(sizes), sizes[:2])
    assert tight.memory_per_rank == needed < free.memory_per_rank and tight.seconds > free.seconds
    set_cost_model_context(device_memory_capacity=needed - 64)
    with pytest.raises(ms.StrategyError, match=f"{needed} bytes"):
        explained(chain(sizes), sizes[:2])


def test_every_rank_hears_that_nothing_fits():
    def run():
        set_cost_model_context(device_memory_capacity=10)
        with pytest.raises(ms.StrategyError, match="The smallest needs"):
            Fn(lambda self, x: x @ self.w, w=normal(8, 8))(ms.Tensor(normal(4, 8)))
        return True

    assert on_ranks(run, 3, "auto_parallel", full_batch=True) == [True] * 3


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device_memory_capacity": -1}, ValueError),
        ({"device_memory_capacity": "1GB"}, TypeError),
        ({"machine": "tpu"}, ValueError),
        ({"latencies": 1.0}, ValueError),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match=r"set_cost_model_context at test_search.py"):
        set_cost_model_context(**options)


def test_options_are_read_back_and_reset_apart():
    ms.parallel.set_algo_parameters(tensor_slice_align_size=32)
    set_cost_model_context(machine="gpu", costmodel_beta=60.0)
    assert ms.parallel.get_cost_model_context("ranks_per_host") == 8
    ms.parallel.reset_cost_model_context()
    assert ms.parallel.get_cost_model_context("costmodel_beta") == 400
    assert ms.parallel.get_algo_parameters("tensor_slice_align_size") == 32
    ms.parallel.reset_algo_parameters()
    assert ms.parallel.get_algo_parameters("tensor_slice_align_size") == 16


def test_a_small_llama_is_planned_at_least_as_well_as_by_hand(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from search_llama import Size, planned, plans_by_hand

    size = Size(3, 2048, 4096, 8, 2, 8192, batch=8, length=1024, devices=4, memory=1.4 * 2**30)
    found, by_hand = planned(size, None), [planned(size, plan) for plan in plans_by_hand(size)]
    fitting = [plan.seconds for plan in by_hand if plan.memory_per_rank <= size.memory]
    assert found.memory_per_rank <= size.memory and 0 < len(fitting) < len(by_hand)
    assert found.seconds <= min(fitting)


# Running a plan


def block(self, x):
    h = F.layer_norm(x, (12,), self.gain)
    q, k = (torch.transpose((h @ w).unflatten(-1, (4, 3)), 1, 2) for w in (self.q, self.k))
    mixed = torch.softmax(q @ torch.transpose(k, -1, -2), -1) @ k
    x = x + F.linear(torch.flatten(torch.transpose(mixed, 1, 2), 2), self.out.double().float())
    x += 1
    return x + F.gelu(x @ self.up) @ self.down


def model(body=block):
    shapes = {"q": (12, 12), "k": (12, 12), "out": (12, 12), "up": (12, 26), "down": (26, 12)}
    shapes |= {"gain": (12,), "table": (19, 12)}
    weights = {name: normal(*shape, seed=i) / 4 for i, (name, shape) in enumerate(shapes.items())}

    def loss(self, ids):
        x = body(self, self.table[ids])
        return F.cross_entropy(torch.flatten(F.linear(x, self.table), 0, 1), torch.flatten(ids))

    return Fn(loss, **weights)


def ids_of(rows, length=5):
    return np.random.default_rng(rows).integers(0, 19, (rows, length))


def trained(net, batches, own=lambda batch: batch):
    step = training(net)
    return [[step(ms.Tensor(own(batch))) for batch in batches], net.trainable_params()]


def searched_like_one_device(fn, world, costs=SLOW, **options):
    def run():
        set_cost_model_context(**costs)
        return fn()

    (want,) = on_ranks(fn, 1, "stand_alone")
    for got in on_ranks(run, world, "auto_parallel", **(options or {"full_batch": True})):
        close(got, want)


@pytest.mark.parametrize("world", [3, 4])
def test_training_gives_the_numbers_of_one_device_also_for_later_shapes(world):
    batches = [ids_of(8), ids_of(8), ids_of(7, 3), ids_of(1), ids_of(8)]
    searched_like_one_device(lambda: trained(model(), batches), world)


def test_ranks_may_pass_rows_of_different_lengths():
    def own(batch):
        return np.array_split(batch, current().world)[current().index]

    batches = [ids_of(7), ids_of(9), ids_of(2)]
    searched_like_one_device(lambda: trained(model(), batches, own), 3, full_batch=False)


def test_a_memory_limit_shards_parameters_that_are_used_replicated():
    def run():
        if current().world > 1:
            set_cost_model_context(**SLOW, device_memory_capacity=75_000)
        net = Fn(lambda self, x: torch.tanh(x @ self.w).mean(), w=normal(32, 32))
        result = trained(net, [normal(1024, 32)] * 3, own)
        assert current().world == 1 or net.w.sharding.in_use
        return result

    def own(batch):
        return np.split(batch, current().world)[current().index]

    searched_like_one_device(run, 4, full_batch=False)


def test_a_later_call_may_take_another_branch():
    def run():
        net = model(lambda self, x: block(self, x) if x.shape[0] == 8 else x.exp() @ self.k + x)
        return trained(net, [ids_of(8), ids_of(6), ids_of(8)])

    searched_like_one_device(run, 4)


def test_recomputation_takes_the_layouts_of_forward_even_after_another_net():
    def run():
        first, second = (
            model(lambda self, x: checkpoint(block, self, x, use_reentrant=False)),
            model(),
        )
        (first(ms.Tensor(ids_of(8))) + second(ms.Tensor(ids_of(4, 8)))).backward()
        return [p.grad for net in (first, second) for p in net.trainable_params()]

    searched_like_one_device(run, 4)


def test_ranks_run_the_plan_that_explain_shows_from_the_dispatch_cache(monkeypatch):
    set_cost_model_context(**SLOW)
    sizes, calls, operate = (8, 16, 32, 16), [], entry.operate
    want = explained(chain(sizes), sizes[:2])
    monkeypatch.setattr(entry, "operate", lambda *a, **k: calls.append(a[1]) or operate(*a, **k))

    def run():
        step, x = chain(sizes), ms.Tensor(normal(8, 16))
        with ms.record() as plan:
            step(x)
        for _ in range(3):
            current().transport.all_gather_object(calls.clear())
            step(x)
        return [[op.inputs for op in plan.ops] == [op.inputs for op in want.ops], len(calls)]

    assert on_ranks(run, 4, "auto_parallel", full_batch=True) == [[True, 0]] * 4
    assert want.collectives


def test_a_function_that_is_made_anew_for_each_step_is_searched_once(monkeypatch):
    searches, find = [], search.search
    monkeypatch.setattr(search, "search", lambda *a: searches.append(1) or find(*a))

    def run():
        net = model()
        steps = (ms.value_and_grad(lambda i: net(i), None, net.trainable_params()) for _ in "abc")
        return [step(ms.Tensor(ids_of(8))) for step in steps]

    searched_like_one_device(run, 2)
    assert len(searches) == 1


def test_the_program_does_not_notice_the_trace(capsys):
    def run():
        seen, calls, own, cache = [], 0, np.random.default_rng(1), SimpleNamespace(length=0)

        def body(self, x, cache):
            nonlocal calls
            print("called")
            calls, cache.length = calls + 1, cache.length + 1
            seen.extend([np.random.rand(), own.random()])
            return x @ self.w

        np.random.seed(0)
        Fn(body, w=normal(8, 8))(ms.Tensor(normal(4, 8)), cache)
        return [*seen, calls, cache.length]

    searched_like_one_device(run, 2)
    assert capsys.readouterr().out == "called\n" * 3


@pytest.mark.parametrize("why", ["cannot be traced", "needs SciPy", "autograd.Function"])
def test_without_a_search_the_net_runs_and_warns_once(monkeypatch, why):
    bodies = {
        "cannot be traced": lambda self, x: block(self, x) if x.sum().item() else x,
        "autograd.Function": lambda self, x: block(
            self, checkpoint(torch.sin, x, use_reentrant=True)
        ),
    }
    if why == "needs SciPy":
        monkeypatch.setitem(sys.modules, "scipy", None)

    def run():
        net = model(bodies.get(why, block))
        return [net(ms.Tensor(ids_of(8))) for _ in range(2)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        searched_like_one_device(run, 2)
    assert [why in str(w.message) for w in caught if "search" in str(w.message)] == [True] * 2


def test_a_net_that_cannot_be_traced_runs_under_max_device_memory_and_is_told():
    def run():
        ms.set_context(max_device_memory="1GB")
        return model(lambda self, x: block(self, x) if x.sum().item() else x)(ms.Tensor(ids_of(8)))

    with pytest.warns(UserWarning) as caught:
        searched_like_one_device(run, 2)
    assert any("not checked against max_device_memory" in str(w.message) for w in caught)


@pytest.mark.slow
def test_in_processes(tmp_path):
    assert (
        launch(2, PROGRAMS / "search.py", tmp_path / "plan.json").stdout.count("as on one device")
        == 2
    )


def test_a_solver_that_runs_out_of_time_does_not_say_that_nothing_fits(monkeypatch):
    monkeypatch.setitem(solver._LIMITS, "time_limit", 1e-9)
    set_cost_model_context(device_memory_capacity=2**30)
    with (
        pytest.warns(UserWarning, match="no quickest plan within its limit of 1e-09 s"),
        pytest.raises(ms.StrategyError, match=r"test_search\.py.*although there may be one"),
    ):
        explained(chain((4096, 256, 256, 256)), (4096, 256))


def test_the_cost_model_reads_a_calibration(tmp_path):
    sample, sizes = ROOT / "tests" / "samples" / "machine_v1.json", (256, 256, 256)
    record = json.loads(sample.read_text())
    used = "flops", "memory_bandwidth", "bandwidth", "latency"
    set_cost_model_context(machine="cpu", **{k: record["measured"][k] for k in used})
    by_hand = explained(chain(sizes), sizes[:2]).seconds
    ms.parallel.reset_cost_model_context()
    set_cost_model_context(machine=sample)
    assert explained(chain(sizes), sizes[:2]).seconds == by_hand
    set_cost_model_context(machine="cpu")
    assert explained(chain(sizes), sizes[:2]).seconds != by_hand
    for change, said in (
        ({"version": 2}, "has version 2"),
        ({"measured": {"flops": 0}}, "flops must be a number"),
        ({"measured": {"flop": 1}}, "no figure 'flop'"),
    ):
        (path := tmp_path / "machine.json").write_text(json.dumps(record | change))
        with pytest.raises(ValueError, match=said):
            set_cost_model_context(machine=path)
