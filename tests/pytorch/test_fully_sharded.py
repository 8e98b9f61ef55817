"""`fsdp_size`, `compute_dtype`, `cpu_offload` and `no_sync` on global batches."""

import copy
import gc
import pickle
import weakref
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import mstorch as ms
from mstorch._runtime.data_parallel import prefetch
from mstorch.communication import get_rank
from support import close, normal, whole

from .small_net import PLAN, batch, held_bytes, loss_of, net, on_ranks, trained

pytestmark = pytest.mark.usefixtures("small_buckets")
SIZES = [
    (4, None, {"fsdp_size": 4}),
    (4, None, {"fsdp_size": 2}),
    (3, None, {"fsdp_size": -1}),
    (4, PLAN, {"fsdp_size": 2}),
    (4, PLAN, {"fsdp_size": -1, "tp_size": 2}),
    (2, None, {"cpu_offload": True, "fsdp_size": 2}),
    (2, PLAN, {"cpu_offload": True}),
]


def training(model, rows=8):
    return trained(model, lambda step: loss_of(model, batch(rows, seed=step)).backward())


@pytest.mark.parametrize(("world", "plan", "options"), SIZES)
def test_training_equals_one_device(world, plan, options):
    want = whole(training(net()))
    for got in on_ranks(training, net(), world, plan, **options):
        close(got, want)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("frozen", "reentrant"), [(True, None), (True, False), (False, True)])
def test_frozen_weights_checkpoints_and_short_batches(frozen, reentrant, rows):
    want = whole(training(net(frozen, reentrant), rows))
    for got in on_ranks(lambda m: training(m, rows), net(frozen, reentrant), 4, fsdp_size=4):
        close(got, want)


def test_a_rank_holds_its_share_of_weights_gradients_and_state():
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters())
        loss_of(model, batch(4)).backward()
        optimizer.step()
        state = [t for each in optimizer.state.values() for t in each.values() if t.ndim]
        tensors = [*model.parameters(), *(p.grad for p in optimizer.state), *state]
        return held_bytes(tensors) / sum(t.nbytes for t in tensors)

    assert max(on_ranks(program, net(frozen=True, width=16), 4, fsdp_size=4)) < 0.26


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(("frozen", "reentrant"), [(True, None), (False, False), (True, True)])
def test_few_gathered_weights_are_alive_at_any_time(frozen, reentrant, local, monkeypatch):
    model, gathered, alive = net(frozen, reentrant, width=16, layers=10), [], [0]

    def noting(*args, start=prefetch.start_gathers):
        def wait(results=start(*args)):  # noqa: B008
            wholes = results()
            if args[0][0].rank.index == 0:
                gathered.extend((weakref.ref(t.untyped_storage()), t.nbytes) for t in wholes)
                alive.append(sum(size for ref, size in gathered if ref() is not None))
            return wholes

        return wait

    monkeypatch.setattr(prefetch, "start_gathers", noting)
    gc.disable()
    try:
        on_ranks(lambda m: training(m)[0], model, 2, fsdp_size=2, local_batches=local)
    finally:
        gc.enable()
    assert 0 < max(alive) < 0.3 * held_bytes(model.parameters())


@pytest.mark.parametrize(("plan", "tp_size"), [({}, None), (PLAN, 2)])
def test_a_plan_has_the_same_flops_with_it_and_explain_has_the_real_bytes(plan, tp_size):
    def step(model):
        return lambda ids: loss_of(model, ids).backward()

    def program(model):
        planned = ms.explain(step(model), batch(8))
        step(model)(batch(8))
        with ms.record() as real:
            step(model)(batch(8))
        products = [op.flops for op in real.ops if op.name == "matmul"]
        return sum(products), planned.bytes_per_rank, real.bytes_per_rank

    plain = on_ranks(program, net(), 4, plan, tp_size=tp_size)[0]
    flops, planned, real = on_ranks(program, net(), 4, plan, tp_size=tp_size, fsdp_size=-1)[0]
    assert flops == plain[0] > 0 and planned == real


@pytest.mark.parametrize("plan", [{}, PLAN])
@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("early", [False, True])
def test_the_contexts_optimizer_sharding_reaches_every_weight(plan, early, local):
    def switch_on():
        config = {"parallel_optimizer_threshold": 0}
        ms.set_auto_parallel_context(
            enable_parallel_optimizer=True, parallel_optimizer_config=config
        )

    def run():
        model = copy.deepcopy(plain)
        early and switch_on()
        ms.parallelize(model, plan, 2 if plan else None, local_batches=local)
        switch_on()
        return whole(training(model)), held_bytes(model.parameters())

    plain, want = net(frozen=True, width=16), whole(training(net(frozen=True, width=16)))
    for got, held in ms.simulate(run, 4):
        close(got, want)
        assert held < 0.27 * held_bytes(plain.parameters())


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(
    ("plan", "options"),
    [(None, {}), (None, {"fsdp_size": 2, "cpu_offload": True}), (PLAN, {"fsdp_size": 2})],
)
def test_compute_dtype(plan, options, local):
    def program(model):
        seen = []
        model.layers[0].up.register_forward_hook(lambda m, x, y: seen.extend([m.weight, y]))
        for _ in range(2):
            loss_of(model, batch(8)).backward()
        assert {t.dtype for t in seen} == {torch.float64}
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        assert {t.dtype for t in (*grads, *model.parameters())} == {torch.float32}
        return grads

    plain, options = net(), {"compute_dtype": torch.float64, "local_batches": local, **options}
    (2 * loss_of(plain.double(), batch(8))).backward()
    want = [p.grad for p in plain.parameters() if p.grad is not None]
    for got in on_ranks(program, net(reentrant=False), 4, plan, **options):
        close(got, want, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("frozen", [False, True])
def test_under_autocast_a_product_gathers_the_narrow_type_and_keeps_no_weight(frozen):
    def program(model):
        shapes, x = [], torch.tensor(normal(4, 8)).to(model.weight.device).requires_grad_()
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: shapes.append(t.numel()) or t, lambda t: t
        )
        with torch.autocast(x.device.type, torch.bfloat16), hooks, ms.record() as plan:
            out = model(x)
        out.float().square().sum().backward()
        if plan.collectives:
            assert plan.bytes_per_rank == 12 * 8 // 2 * 2 and 12 * 8 not in shapes
        return [t.grad for t in (x, model.weight) if t.requires_grad]

    model = nn.Linear(8, 12, bias=False).requires_grad_(not frozen)
    got = on_ranks(program, model, 2, fsdp_size=2)
    close(got, [program(model)] * 2, rtol=0.02, atol=0.03)


def test_compute_dtype_reaches_a_cells_weights():
    def program(cell):
        out = cell(torch.tensor(normal(4, 3)))
        assert out.dtype == torch.float64
        return out

    cell = ms.nn.Dense(3, 2, weight_init=ms.Tensor(normal(2, 3)), has_bias=False)
    got = on_ranks(program, cell, 2, compute_dtype=torch.float64)
    close(got, [normal(4, 3) @ normal(2, 3).T] * 2)


def test_compute_dtype_casts_inputs_and_leaves_batch_norm_its_type():
    model = nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.Conv1d(4, 2, 1))
    x = torch.randn(6, 3, 5)
    want = copy.deepcopy(model)(x)
    for got in on_ranks(lambda m: m(x), model, 2, fsdp_size=2, compute_dtype=torch.bfloat16):
        close(got, want, rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    "sizes", [{}, {"local_batches": True}, {"local_batches": True, "fsdp_size": 2}]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [lambda w: w.data.mul_(2), lambda w: w.detach().zero_()])
def test_a_write_to_a_cast_weight_is_refused(write, mode, sizes):
    def program(model):
        model.layers[1].up.register_forward_pre_hook(lambda m, _: [write(m.weight), None][1])
        with mode():
            model(batch(4))

    # A gathered block is checked when the net's forward goes on to the next one.
    file = "small_net" if "fsdp_size" in sizes else "test_fully_sharded"
    with pytest.raises(ms.ParallelError, match=rf"{file}\.py.*writes to a parameter"):
        on_ranks(program, net(), 2, compute_dtype=torch.bfloat16, **sizes)


def sums_in(plan):
    return sum(c.phase == "backward" and "sums the gradients" in c.cause for c in plan.collectives)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(("plan", "options"), [(None, {}), (PLAN, {"fsdp_size": 2})])
def test_no_sync_sums_once(plan, options, local):
    def program(model):
        def backward(step):
            for part in range(3):
                waits = part < 2 and hasattr(model, "no_sync")
                with model.no_sync() if waits else nullcontext(), ms.record() as seen:
                    loss_of(model, batch(4, seed=3 * step + part)).backward()
                sums[waits] += sums_in(seen)

        sums = Counter()
        values = trained(model, backward, 2)
        assert not hasattr(model, "no_sync") or (sums[False] and not sums[True])
        return values

    want = whole(program(net()))
    for got in on_ranks(program, net(), 4, plan, local_batches=local, **options):
        close(got, want)


@pytest.mark.parametrize("options", [{}, {"fsdp_size": 2}, {"fsdp_size": 2, "local_batches": True}])
def test_gradients_that_wait_are_complete_when_read_and_gone_when_cleared(options):
    def program(model):
        with getattr(model, "no_sync", nullcontext)():
            loss_of(model, batch(4, seed=1)).backward()
            model.zero_grad()
            loss_of(model, batch(4, seed=2)).backward()
            model.layers[0].turn.grad = None
        return [p.grad for p in model.layers.parameters() if p.grad is not None]

    want = whole(program(net()))
    for got in on_ranks(program, net(), 2, **options):
        close(got, want)


@pytest.mark.parametrize("local", [False, True])
def test_parts_copies_checkpoints_and_other_ways_to_gradients(local, tmp_path):
    def program(model):
        x, hooked = model.table(batch(4)), []
        model.layers[0].turn.register_hook(hooked.append)
        hidden = model.layers[0](x)
        grads = torch.autograd.grad(hidden.square().mean(), list(model.layers[0].parameters()))
        assert model.layers[0].turn.grad is None
        twin = pickle.loads(pickle.dumps(copy.deepcopy(model.layers[1].up.state_dict())))
        return hidden, grads, hooked, list(twin.values()), training(copy.deepcopy(model))

    want = whole(program(net()))
    for got in on_ranks(program, net(), 2, fsdp_size=2, local_batches=local):
        close(got, want)

    def saving(model):
        ms.checkpoint.save(tmp_path, model)

    def loading():
        with torch.device("meta"):
            model = type(plain)()
        ms.parallelize(model, PLAN, fsdp_size=2, local_batches=local)
        ms.checkpoint.load(tmp_path, model)
        return whole(model(batch(4)))

    on_ranks(saving, plain := net(), 3, fsdp_size=3, local_batches=local)
    close(ms.simulate(loading, 4), [plain(batch(4))] * 4)


@pytest.mark.parametrize("local", [False, True])
def test_a_copy_of_a_layer_joins_the_model_and_copies_nothing_else(local):
    def program(model):
        copied = {}
        model.layers.append(copy.deepcopy(model.layers[0], copied))
        assert id(model.table.weight) not in copied
        return training(model)

    close(on_ranks(program, net(), 2, fsdp_size=2, local_batches=local), [program(net())] * 2)


def in_inference_mode(model):
    with torch.inference_mode():
        first = model(batch(4))
    return first, training(model)


def pickled(model):
    return training(pickle.loads(pickle.dumps(model)))


def reparametrized(model):
    for layer in (model.layers[0].up, model.layers[1].down):
        nn.utils.parametrizations.weight_norm(layer)
    return training(model)


def cast_later(model):
    training(model)
    return training(model.double())


def with_other_optimizers(model):
    matrices = [p for p in model.layers.parameters() if p.ndim == 2]
    others = [p for p in model.layers.parameters() if p.ndim < 2]
    loss_of(model, batch(4)).backward()
    torch.optim.Adafactor(matrices).step()
    torch.optim.AdamW(others, eps=1e-3, fused=True).step()
    return list(model.parameters())


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(
    "program", [in_inference_mode, pickled, reparametrized, cast_later, with_other_optimizers]
)
def test_the_rest_of_pytorch(program, local):
    options = {"fsdp_size": 2, "local_batches": local}
    if program is not cast_later:
        options["compute_dtype"] = torch.float64
    got = on_ranks(program, net(layers=2), 4, PLAN, **options)
    close(got, [program(net(layers=2))] * 4, atol=1e-4)


def test_the_users_hooks_on_saved_tensors_still_get_the_activations():
    def program(model):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: shapes.append(t.shape) or t.clone(), lambda t: t
        ):
            loss = loss_of(model, batch(4))
        loss.backward()
        assert (2, 4, 16) in shapes and not {(16, 8), (8, 16)} & set(shapes[: len(shapes) // 8])
        return model.table.weight.grad

    loss_of(plain := net(), batch(4)).backward()
    close(on_ranks(program, net(), 2, fsdp_size=2), [plain.table.weight.grad] * 2)


@pytest.mark.parametrize(
    ("plan", "options", "words"),
    [
        ({}, {"fsdp_size": 3}, "divides the 4 ranks, not 3. Try tp_size=1 with fsdp_size=4"),
        (PLAN, {"fsdp_size": 4, "tp_size": 2}, "divides the 2 replicas of 2 ranks"),
        ({}, {"fsdp_size": 0}, "not 0"),
        ({}, {"fsdp_size": True}, "not True"),
        ({}, {"compute_dtype": "bf16"}, "floating-point type"),
        ({}, {"local_batches": 1}, "True or False as local_batches"),
        ("auto", {"fsdp_size": 2}, "takes no fsdp_size"),
    ],
)
def test_sizes_that_do_not_fit(plan, options, words):
    def run():
        with pytest.raises((ms.ParallelError, TypeError), match=f"test_fully_sharded.py.*{words}"):
            ms.parallelize(net(), plan, **options)
        return get_rank()

    assert ms.simulate(run, 4) == [0, 1, 2, 3]


def test_gradients_that_land_in_buckets_stay_the_users_own():
    def program(model):
        kept = []
        for seed in range(3):
            model.zero_grad()
            model(torch.tensor(normal(4, 512, seed=seed))).square().mean().backward()
            kept += [p.grad for p in model.parameters()]
        return kept

    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    close(on_ranks(program, model, 2), [program(model)] * 2)


@pytest.mark.cuda
@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_offloaded_weights_gradients_and_state_stay_on_the_host(gpu_ranks, size, local):
    def program(model):
        seen, optimizer = [], torch.optim.AdamW(model.parameters())
        up = model.layers[0].up
        up.register_forward_hook(lambda m, *_: seen.append(m.weight.is_cuda))
        for _ in range(2):
            loss = loss_of(model, batch(4))
            loss.backward()
            optimizer.step()
        state = [t for each in optimizer.state.values() for t in each.values()]
        assert loss.is_cuda and all(seen)
        assert all(t.is_cpu for t in (*model.parameters(), *state, up.weight.grad))

    on_ranks(program, net(), 2, fsdp_size=size, cpu_offload=True, local_batches=local)
