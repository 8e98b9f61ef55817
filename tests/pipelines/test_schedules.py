"""The schedules' order, and what they hold and send."""

import copy
import itertools
import weakref

import pytest
import torch

import mstorch as ms
from mstorch._runtime.pipeline.schedules import schedule_for
from pipelines.nets import PLAN, SCHEDULES, Block, Net, batch, check
from support import close, whole


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_action_comes_once_and_the_schedule_ends(name):
    for stages, rounds, parts in itertools.product((1, 2, 3, 4), (1, 2, 3), (1, 2, 5, 8)):
        for chunks in {stages * rounds, max(stages, stages * rounds - 1)}:
            schedule = schedule_for(name, stages, chunks, parts)
            actions = [action for row in schedule.table for action in row]
            kinds = "FBW" if name == "zero_bubble" else "FB"
            assert sorted(actions) == sorted(itertools.product(kinds, range(chunks), range(parts)))
            assert set(schedule.times) == set(actions)


def test_the_bubbles_are_the_known_ones():
    bubbles = [
        schedule_for(name, 4, 4 * (1 + (name == "interleaved")), 8).bubble for name in SCHEDULES
    ]
    assert bubbles[:3] == pytest.approx([3 / 11, 3 / 11, 3 / 19])
    assert bubbles[3] < bubbles[2]


class Wide(Block):
    """Its products are large enough for their weights' halves to be put off."""

    def __init__(self, width):
        super().__init__(width)
        self.up, self.down = torch.nn.Linear(width, 2**15), torch.nn.Linear(2**15, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x))) / 100


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("sizes", [{"tp_size": 2, "fsdp_size": 2}, {"tp_size": 1}])
def test_every_schedule_with_other_sizes(schedule, sizes):
    batches = [batch(rows, rows) for rows in (8, 8, 11, 8)]
    world = 8 if "fsdp_size" in sizes else 4
    check(
        Net(),
        world,
        PLAN if "fsdp_size" in sizes else {},
        batches,
        schedule=schedule,
        **sizes,
    )


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("world, sizes", [(2, {}), (4, {}), (4, {"fsdp_size": 2})])
def test_large_products(schedule, world, sizes):
    batches = [batch(seed=seed) for seed in range(2)]
    check(Net(depth=2, width=8, block=Wide), world, {}, batches, schedule=schedule, **sizes)


@pytest.mark.parametrize("autocast", [False, True])
def test_zero_bubble_sends_a_gradient_before_it_computes_the_weights(autocast):
    model, (x, y) = Net(depth=2, width=8, block=Wide), batch()

    def run(schedule):
        net, order = copy.deepcopy(model), []
        ms.parallelize(net, {}, pp_size=2, micro_batches=4, schedule=schedule)
        weight = net.blocks[1].up.weight
        net.blocks[1].register_forward_hook(lambda *_: order.append(weight.grad is not None))
        with torch.autocast(weight.device.type, torch.bfloat16, autocast):
            loss = net(x, y)
        loss.backward()
        return order, whole(weight.grad)

    (_, (early, want)), (_, (late, got)) = (
        ms.simulate(lambda s=s: run(s), 2) for s in ("1f1b", "zero_bubble")
    )
    assert (early, late) == ([False, True, True, True], [False, False, True, True])
    close(got, want, 1e-2, 1e-3)


def most_saved(schedule, parts, stages=4):
    """For each stage, the most bytes of activations that autograd holds at a time."""
    model = Net(depth=8)

    def run():
        net = ms.parallelize(
            copy.deepcopy(model), {}, pp_size=stages, micro_batches=parts, schedule=schedule
        )
        sizes = [0]

        class Saved:
            def __init__(self, tensor):
                self.tensor, size = tensor.detach(), tensor.shape[-1] * (tensor.shape[0] == 7)
                sizes.append(sizes[-1] + size)
                weakref.finalize(self, lambda: sizes.append(sizes[-1] - size))

        for _ in range(2):
            sizes[:] = [0]
            with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
                net(*batch(7 * parts)).backward()
        assert sizes[-1] == 0
        return max(sizes)

    return ms.simulate(run, stages)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero_bubble"])
def test_activations_do_not_grow_with_the_number_of_parts(schedule):
    assert most_saved(schedule, 8) == most_saved(schedule, 16)


def test_a_stage_holds_as_many_parts_as_stages_follow():
    one = most_saved("1f1b", 1)
    assert most_saved("1f1b", 6) == [size * held for size, held in zip(one, (4, 3, 2, 1))]
    assert most_saved("gpipe", 6) == [size * 6 for size in one]


@pytest.mark.parametrize("schedule, crossings", [("1f1b", 1), ("interleaved", 3)])
def test_a_later_step_asks_nothing_and_sums_gradients_once(schedule, crossings, monkeypatch):
    model, asked = Net(), []
    tell = ms._runtime.pipeline.stages.Stages.tell
    monkeypatch.setattr(
        "mstorch._runtime.pipeline.stages.Stages.tell",
        lambda *args: asked.append(args[2]) or tell(*args),
    )

    def run():
        net = ms.parallelize(
            copy.deepcopy(model), {}, pp_size=2, micro_batches=4, schedule=schedule
        )
        net(*batch()).backward()
        ms.communication.comm_func.barrier()
        asked.clear()
        ms.communication.comm_func.barrier()
        with ms.record() as plan:
            net(*batch(seed=1)).backward()
        sums = [c for c in plan.collectives if "gradients of parameters" in c.cause]
        own = sum(p.to_local().nbytes for p in net.parameters())
        assert sum(c.bytes for c in sums) == own
        return sum(c.bytes for c in plan.collectives if c.kind == "send")

    assert sum(ms.simulate(run, 4)) == crossings * 2 * 8 * 6 * 4
    assert asked == ["ends a pipeline's backward"] * 4


@pytest.mark.parametrize("transport", ["gloo", "shared_memory"])
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_messages_of_one_size_do_not_mix(transport, schedule):
    def fn(net, x, y):
        a = b = net.first(x)
        for block in net.blocks:
            a, b = block(b) / 2, block(a + b) / 2
        return (net.last(a - 2 * b) - y).square().mean()

    check(Net(fn), 2, schedule=schedule, transport=transport)


def test_explain_plays_every_stage():
    ms.set_auto_parallel_context(device_num=8)

    def explained(**options):
        net = ms.parallelize(Net(depth=8, width=64), {}, pp_size=4, **options)
        return ms.explain(net, *batch(64 * options["micro_batches"]))

    plan, longer = explained(micro_batches=8), explained(micro_batches=16)
    held = explained(micro_batches=8, schedule="gpipe")
    assert (plan.schedule, plan.bubble, longer.bubble) == (
        "1f1b",
        pytest.approx(3 / 11),
        pytest.approx(3 / 19),
    )
    memory = [stage.memory_per_rank for stage in plan.stages]
    assert memory == sorted(memory, reverse=True) == [s.memory_per_rank for s in longer.stages]
    assert all(a.memory_per_rank > b for a, b in zip(held.stages, memory))
    block = sum(p.nbytes for p in Block(64).parameters())
    sizes = [stage.parameter_bytes_per_rank - 2 * block for stage in plan.stages]
    assert sizes == [6 * 64 * 4, 0, 0, 65 * 3 * 4]
    assert (
        plan.memory_per_rank == memory[0] and plan.flops_per_rank == plan.stages[0].flops_per_rank
    )
    assert "Stage 3: " in str(plan) and "bubble 27%" in str(plan)


def test_explain_counts_what_a_real_step_sends():
    model = Net()

    def step(net):
        return lambda x, y: net(x, y).backward()

    def run():
        net = ms.parallelize(copy.deepcopy(model), PLAN, 2, pp_size=2, micro_batches=2)
        step(net)(*batch())
        with ms.record() as real:
            step(net)(*batch())
        planned = ms.explain(step(net), *batch())
        return [
            sum(c.bytes for c in p.collectives if c.kind != "broadcast") for p in (real, planned)
        ]

    for real, planned in ms.simulate(run, 8):
        assert real == planned > 0


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_verify_covers_stages(schedule):
    ms.set_auto_parallel_context(device_num=4)
    net = Net(dropout=0.2, norm=True)
    assert ms.verify(
        ms.parallelize(net, PLAN, pp_size=2, micro_batches=3, schedule=schedule), *batch(13)
    )
