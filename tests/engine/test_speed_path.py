"""What keeps a step fast, as counts: collectives, bytes, plans, autograd nodes and memory."""

import gc
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch._runtime.comm import Transport
from mstorch._runtime.data_parallel import buckets
from mstorch._runtime.dispatch import OpPlan
from mstorch._runtime.dispatch.entry import DispatchCache
from mstorch._runtime.dispatch.op_plan import OpPlans
from mstorch._runtime.redistribute import Redistribution
from mstorch._runtime.state import StepContext, caches, current
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import (
    ROOT,
    Fn,
    close,
    cut,
    kinds,
    leaf,
    matches,
    normal,
    on_ranks,
    same_as_one_device,
)

sys.path.insert(0, str(ROOT / "benchmarks"))
import with_mstorch
import workloads


def workload(key, monkeypatch):
    monkeypatch.setattr(workloads.dist, "get_world_size", lambda: 2)
    w = workloads.WORKLOADS[key]()
    if key == "W4":  # A shorter table, and ids of which each rank needs 100 from the other.
        ids = np.arange(w.x.size).reshape(w.x.shape) % 200
        return replace(w, weights={**w.weights, "table": w.weights["table"][:200]}, x=ids)
    return w


F32 = 4
STEPS = {
    "W1": [("all_reduce", 64 * 256 * F32)] * 15,
    "W2": [("all_reduce", 256 * 1024 * F32)] * 3,
    "W3": [("all_reduce", F32)] + [("all_reduce", 12 * 512 * 512 * F32)] * 2,
    "W4": [
        ("all_to_all", 100 * 64 * F32),
        ("all_reduce", F32),
        ("all_reduce", 513 * 64 * F32),
        ("all_to_all", 100 * 64 * F32),
    ],
    "W5": [
        ("all_to_all", 256 * 2048 * F32),
        ("all_reduce", 2 * F32),
        ("all_to_all", 256 * 2048 * F32),
    ],
    "W6": [("all_reduce", 4 * 64 * 256 * F32)] * 15,
}


@pytest.mark.parametrize("key", STEPS)
def test_each_workloads_collectives_and_no_planning_after_the_first_step(key, monkeypatch):
    w, built = workload(key, monkeypatch), []
    for kind in (OpPlan, Redistribution):
        monkeypatch.setattr(
            kind, "__init__", lambda *a, make=kind.__init__: built.append(current()) or make(*a)
        )

    def run():
        step, x, y = with_mstorch.training_step(w), Tensor(w.x), Tensor(w.y)
        step(x, y)
        before = built.count(current())
        link = current().transport
        link.all_gather_object = None  # A later step on a full batch needs no side channel.
        with ms.record() as real:
            step(x, y)
        del link.all_gather_object
        sent = [(c.kind, c.bytes) for c in real.collectives]
        assert built.count(current()) == before > 0
        assert sent == STEPS[key]
        assert [(c.kind, c.bytes) for c in ms.explain(step, x, y).collectives] == sent

    on_ranks(run, 2)


def nodes(tensor):
    found, queue = set(), [tensor.grad_fn]
    for node in queue:
        if node is not None and node not in found:
            found.add(node)
            queue += [parent for parent, _ in node.next_functions]
    return sorted(node.name() for node in found)


def test_no_node_where_nothing_is_redistributed():
    def run():
        x, w = ms.Parameter(normal(4, 6)), ms.Parameter(normal(4, 6, seed=1))
        for _ in range(2):
            out = ops.tanh(P.Mul().shard(((2, 1), (2, 1)))(x, w) + x)
            assert nodes(out) == nodes(torch.tanh(leaf(normal(1)) * (v := leaf(normal(1))) + v))

    on_ranks(run, 2)


def deep_net(width, strategy=((2, 1), (1, 1)), wrap=lambda fn, *args: fn(*args)):
    def construct(self, x):
        for weight in self.weights:
            x = wrap(lambda x, weight: ops.tanh(self.matmul(x, weight)), x, weight)
        return x.square().sum()

    weights = ms.ParameterTuple(
        ms.Parameter(normal(width, width, seed=i) / width**0.5) for i in range(6)
    )
    return Fn(construct, matmul=P.MatMul().shard(strategy), weights=weights)


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "data_parallel"])
@pytest.mark.parametrize(
    ("options", "buckets"),
    [
        ({}, [6]),
        (
            {"comm_fusion": {"allreduce": {"mode": "size", "config": 4 * 16 * 16 * F32 / 2**20}}},
            [4, 2],
        ),
        ({"comm_fusion": {"allreduce": {"mode": "index", "config": [1, 3]}}}, [1, 2, 3]),
        ({"all_reduce_fusion_config": [2, 4]}, [2, 2, 2]),
    ],
)
def test_buckets_follow_the_fusion_options_and_start_during_backward(mode, options, buckets):
    def run():
        started = []

        def noting(fn, x, weight):
            out = fn(x, weight)
            out.register_hook(lambda _: started.append(len(real.collectives)))
            return out

        net = deep_net(16, wrap=noting)
        with ms.record() as real:
            nn.TrainOneStepCell(net, nn.SGD(net.trainable_params()))(Tensor(normal(4, 16)))
        assert kinds(real)[: started[-1]].count(("backward", "all_reduce")) == len(buckets) - 1
        return [c.bytes // (16 * 16 * F32) for c in real.collectives if c.phase == "backward"]

    assert on_ranks(run, 2, mode, **options) == [buckets] * 2


@pytest.mark.parametrize("width", [16, 512])
def test_a_weight_with_several_readers_is_mirrored_once(width):
    def run():
        def construct(self, x):
            self.matmul(x, self.w)  # This reader leads nowhere.
            for _ in range(3):
                x = ops.tanh(self.matmul(x, self.w) + self.matmul(x, self.v))
            return x.square().sum()

        w, v = normal(2, width, width) / width
        net = Fn(construct, matmul=P.MatMul().shard(((2, 1), (1, 1))), w=w, v=v)
        step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.01))
        with ms.record() as real:
            losses = [step(Tensor(normal(4, width))) for _ in range(3)]
        assert real.bytes_per_rank == (current().world - 1) * 3 * (2 * width**2 + 1) * F32
        return losses, net.w, net.v

    same_as_one_device(run, 2)


@pytest.mark.parametrize("twist", ["none", "inner gradient", "new data", "hook", "unused"])
def test_small_weights_share_one_node(twist):
    x, shapes = normal(6, 4), {"a": (4, 4), "b": (4,), "c": (4, 4), "spare": (4,)}

    def run():
        names, sent = [], []

        def construct(self, x):
            h = (cut(x, current().world, 1) @ self.a + self.b).tanh()
            if twist == "new data":
                self.c.data = self.c.data * 0.9
            if twist == "inner gradient":
                h = h + torch.autograd.grad((h @ self.c).square().sum(), self.c)[0].mean()
            out = (h @ self.c @ self.a).square() + (0 if twist == "unused" else self.spare)
            names.append([name for name in nodes(out) if "ReadWeight" in name])
            return out.mean()

        net = Fn(construct, **{k: normal(*s, seed=i) for i, (k, s) in enumerate(shapes.items())})
        step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.05))
        if twist == "hook":
            net.b.register_hook(lambda grad: grad.square())
        for _ in range(3):
            with ms.record() as plan:
                step(Tensor(x))
            sent.append([(c.kind, c.bytes) for c in plan.collectives])
        if current().world > 1:
            assert names[-1].count("_ReadWeightsBackward") == 1 and sent[0] == sent[2]
            assert len(names[-1]) == 1 + (twist in ("new data", "hook"))
        return net.trainable_params()

    same_as_one_device(run, 2)


def test_gradients_land_in_kept_buckets_with_no_copy(monkeypatch):
    landed, start = [], buckets.Bucket.start

    def watched(bucket, transport, store, *args):
        places = [gradient.data_ptr() for gradient in bucket.gradients]
        start(bucket, transport, store, *args)
        flat, views = store.flats[tuple(bucket.slots)]
        landed.append((get_rank(), flat.data_ptr(), places == [view.data_ptr() for view in views]))

    def run():
        net = deep_net(512)
        step = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.001, 0.9))
        return [step(Tensor(normal(4, 512, seed=i))) for i in range(3)], net.weights

    (want,) = on_ranks(run, 1, "stand_alone")
    monkeypatch.setattr(buckets.Bucket, "start", watched)
    matches(run, want, 2)
    (_, first, _), *later = (entry for entry in landed if entry[0] == 0)
    assert later == [(0, first, True)] * 2


@pytest.mark.parametrize("recompute", [False, True])
def test_an_inputs_sum_runs_while_the_weights_gradient_is_computed(monkeypatch, recompute):
    events, reduce, mm = [], Transport.all_reduce, torch.mm

    def all_reduce(link, *args, **kwargs):
        events.append((link.rank, "start"))
        wait = reduce(link, *args, **kwargs)
        return lambda: events.append((link.rank, "wait")) or wait()

    def wrap(fn, x, weight):
        x = cut(x, 1, 1)
        return checkpoint(fn, x, weight, use_reentrant=False) if recompute else fn(x, weight)

    def run():
        net, x = deep_net(512, ((1, 1), (1, 2)), wrap), Tensor(normal(4, 512))
        return ms.grad(net, None, net.weights)(x), ms.grad(net)(x)

    (want,) = on_ranks(run, 1, "stand_alone")
    monkeypatch.setattr(Transport, "all_reduce", all_reduce)
    monkeypatch.setattr(
        torch, "mm", lambda *a, **k: events.append((get_rank(), "weight")) or mm(*a, **k)
    )
    matches(run, want, 2)
    own = " ".join(event for rank, event in events if rank == 0)
    assert own.count("start weight wait") == 5 and own.count("weight") == 6


def test_caches_stay_bounded_and_nothing_keeps_a_steps_tensors(monkeypatch):
    monkeypatch.setattr(caches, "CACHE_LIMIT", 16)
    monkeypatch.setattr(caches, "SHAPES", 8)

    def run():
        seen = []

        def construct(self, x):
            hidden = self.matmul(x, self.w)
            seen.append(weakref.ref(hidden))
            return cut(hidden, 2, 1).mean()

        net = Fn(construct, matmul=P.MatMul().shard(((1, 2), (2, 1))), w=normal(4, 4))
        step, rank = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params())), current()
        sizes = []
        for batch in range(1, 80):
            step(Tensor(normal(batch + get_rank(), 4)))
            assert seen[-1]() is None
            sizes.append([len(rank.caches[kind]) for kind in (OpPlans, DispatchCache)])
        return sizes

    gc.disable()
    try:
        for sizes in on_ranks(run, 2, full_batch=False):
            assert sizes[0] < sizes[3] < sizes[40] == sizes[-1]
    finally:
        gc.enable()


def test_a_cycle_that_is_too_long_for_a_plan_cache_mostly_hits():
    cache, misses = caches.PlanCache(), []
    keys = range(cache.limit * 5 // 4)
    for _ in range(3):
        misses.append(sum(key not in cache and cache.put(key, 1, None) for key in keys))
    assert len(cache) == caches.CACHE_LIMIT and misses[-1] < len(keys) / 2


def test_a_plan_cache_never_outgrows_its_most():
    cache, step = caches.PlanCache(), StepContext(current().config)
    for key in range(2 * caches.MOST_PLANS):
        cache.put(key, 1, step)
    assert len(cache) == caches.MOST_PLANS


def test_a_cached_rewrite_tells_its_constants_and_tensors_apart():
    q, k, w = (torch.tensor(normal(2, 2, 3, 4, seed=seed)) for seed in range(3))

    def program(q, k):
        attend, results = F.scaled_dot_product_attention, []
        for a, b in ((q, q), (q, k), (k, q)):
            results += [attend(a, b, b, scale=scale) for scale in (0.5, 2.0)]
            results += [torch.cat([a, b], dim) for dim in (2, 3)]
            results += [torch.cat([a, b], axis=2), a[..., 1:], b[..., :2], a[1], a.to(b.double())]
            results += [F.linear(a, w[0, 0], bias) for bias in (None, w[0, 0, :, 0])]
        return [*results, attend(q, k, k, dropout_p=0.0), attend(q, k, k, dropout_p=1.0)]

    def run():
        return program(cut(q, 1, 2, 1, 1), cut(k, 1, 2, 1, 1))

    close(on_ranks(run, 2)[0], program(q, k))


def test_cached_calls_give_what_the_first_gave():
    def run():
        net = deep_net(8, ((2, 2), (2, 1)))
        both = ms.value_and_grad(net, 0, net.weights)
        first, *later = (both(Tensor(normal(5, 8))) for _ in range(3))
        assert current().caches[DispatchCache]
        close(later, [first, first], 0, 0)

    on_ranks(run, 4)
