"""What MindSpore's programs do around a pipeline: their own steps, sums, feeding and output."""

import importlib

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.communication import create_group, get_rank
from mstorch.nn.wrap.cell_wrapper import _MicroBatch
from mstorch.ops.operations.debug_ops import noted_values
from support import Fn, close, leaf, matches, normal, on_ranks

X, Y = normal(3, 8, 4), normal(3, 8, 4, seed=1)  # three batches
WEIGHTS = normal(4, 4, seed=2), normal(4, 4, seed=3)
RATE, PARTS = 0.1, 2


class Layer(nn.Cell):
    def __init__(self, stage, size, watch):
        super().__init__()
        self.weight, self.pipeline_stage = ms.Parameter(WEIGHTS[stage], "weight"), stage
        self.matmul, self.watch = ops.MatMul().shard(((1, 1), (1, size))), watch

    def construct(self, x):
        self.watch("inside", x := ops.tanh(self.matmul(x, self.weight)))
        return x


class Net(nn.Cell):
    def __init__(self, size=1, watch=lambda *_: None):
        super().__init__()
        self.first, self.last = Layer(0, size, lambda *_: None), Layer(1, size, watch)
        self.watch = watch

    def construct(self, x, y):
        self.watch("between", x := self.first(x))
        return ops.square(self.last(x) - y).mean()


def plain_steps(steps):
    """The last loss, which is a sum over the parts, and the weights."""
    weights = [*map(leaf, WEIGHTS)]
    optimizer = torch.optim.SGD(weights, RATE)
    for step in range(steps):
        x, y = torch.tensor(X[step % len(X)]), torch.tensor(Y[step % len(X)])
        optimizer.zero_grad()
        loss = PARTS * ((x @ weights[0]).tanh().matmul(weights[1]).tanh() - y).square().mean()
        loss.backward()
        optimizer.step()
    return loss, weights


def step_from_accumulators(net, wrapper):
    optimizer, parts = nn.SGD(net.trainable_params(), RATE), wrapper(net, PARTS)
    sums = optimizer.parameters.clone("accu_grads", "zeros")
    gradients = ms.value_and_grad(lambda x, y: parts(x, y), None, optimizer.parameters)

    def step(x, y):
        loss, _ = gradients(x, y)
        optimizer(ops.functional.identity(sums))
        for total in sums:
            ops.assign(total, total * 0)
        return loss

    return step


def batches():
    return ms.dataset.NumpySlicesDataset({"x": X, "y": Y}, shuffle=False)


@pytest.mark.parametrize("wrapper, stages", [(nn.PipelineCell, 2), (nn.GradAccumulationCell, 1)])
def test_data_sink_feeds_a_function_that_reads_accu_grads(wrapper, stages):
    def train():
        step = step_from_accumulators(net := Net(2), wrapper)
        run = ms.data_sink(step, batches(), 2, ms.JitConfig())
        return [run(), run()][-1], net.trainable_params()

    matches(train, plain_steps(4), 2 * stages, pipeline_stages=stages)


def test_accu_grads_are_the_programs_own_without_micro_batches():
    def train():
        net = Net()
        sums = ms.ParameterTuple(net.trainable_params()).clone("accu_grads", "zeros")
        parts, gradients = nn.GradAccumulationCell(net, PARTS), ms.grad(net, None, net.last.weight)
        ms.jit(lambda x, y: (parts(x, y), gradients(x, y), len(sums)))(Tensor(X[0]), Tensor(Y[0]))
        return sums[1]

    matches(train, np.zeros((4, 4), np.float32), 2)


def test_verify_fills_accu_grads_on_its_one_device_too():
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    ms.set_auto_parallel_context(pipeline_stages=2)
    assert ms.verify(step_from_accumulators(Net(), nn.PipelineCell), Tensor(X[0]), Tensor(Y[0])).ok


def test_data_sink_only_plans_in_a_single_process():
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4, full_batch=True)
    ms.set_auto_parallel_context(pipeline_stages=2)
    step = step_from_accumulators(Net(2), nn.PipelineCell)
    with pytest.warns(UserWarning, match="data_sink .* only plans"):
        assert ms.data_sink(step, batches())() is None
    unfit = step_from_accumulators(Net(3), nn.PipelineCell)
    with pytest.warns(UserWarning, match="only plans"), pytest.raises(ms.StrategyError):
        ms.data_sink(unfit, batches())()


class OwnPipeline(nn.Cell):
    def __init__(self, network):
        super().__init__(auto_prefix=False)
        self.network, self.part = network, _MicroBatch(PARTS)

    def construct(self, *inputs):
        return sum(self.network(*self.part(i, *inputs)) for i in range(PARTS))


def test_a_program_loops_over_micro_batches_and_sums_between_stages():
    def train():
        create_group("stages", [get_rank() % 2, get_rank() % 2 + 2])
        step = step_from_accumulators(net := Net(2), lambda net, _: OwnPipeline(net))
        summed = ms.jit(lambda x, y: ops.AllReduce(group="stages")(step(x, y)))
        return [summed(Tensor(x), Tensor(y)) for x, y in zip(X, Y)][-1], net.trainable_params()

    matches(train, plain_steps(3), 4, pipeline_stages=2)


@pytest.mark.parametrize("stages", [1, 2])
def test_the_slicers_of_micro_batches_take_strategies(stages):
    def run():
        net, shapes = Net(2), set()
        net.first.register_forward_pre_hook(lambda _, args: shapes.add(args[0].to_local().shape))
        parts = nn.PipelineCell(net, PARTS)
        for slicer in parts.micro_inputs:
            slicer.strided_slice.shard(((2, 1),))
        loss = parts(Tensor(X[0]), Tensor(Y[0]))
        assert shapes == {(2, 4)}
        return loss

    matches(run, plain_steps(1)[0], 2 * stages, pipeline_stages=stages)


@pytest.mark.parametrize("what", ["input", "constant", "own number"])
def test_a_sum_between_stages_of_what_no_pipeline_has_computed_is_refused(what):
    def run():
        create_group("stages", [0, 1])
        total, own = ops.AllReduce(group="stages"), get_rank() + 1.0
        assert float(total(Tensor(own))) == 3  # outside a net

        def construct(self, x, y):
            if what == "input":
                return total(x.sum())
            return self.net(x, y), total(Tensor(1.0) if what == "constant" else Tensor(own) * 2)

        Fn(construct, net=Net())(Tensor(X[0]), Tensor(Y[0]))

    with pytest.raises(ms.ParallelError, match=r"test_programs\.py:\d+ joins pipeline stages"):
        on_ranks(run, 2, pipeline_stages=2)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_stages_that_no_cell_has_are_warned_of_once(is_wrapped):
    def run():
        net = nn.Dense(4, 2).set_train()
        if is_wrapped:
            net = ms.AutoParallel(net)
            net.pipeline(2)
        else:
            ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", pipeline_stages=2)
        for x in X[:2]:
            net(Tensor(x))

    with pytest.warns(UserWarning, match=r"test_programs\.py:\d+ has pipeline_stages=2") as seen:
        ms.simulate(run, 2)
    assert len(seen) == 2  # one for each rank


@pytest.mark.filterwarnings("error")
def test_calls_beside_a_pipeline_are_not_warned_of():
    def run():
        loss = (net := Net())(Tensor(X[0]), Tensor(Y[0]))
        return nn.ReLU()(loss), ms.jit(lambda: net.first.weight.sum())()

    matches(run, [plain_steps(1)[0] / PARTS, WEIGHTS[0].sum()], 2, pipeline_stages=2)


def test_a_sum_within_a_stage_is_still_refused():
    def run():
        create_group("stage", [get_rank() // 2 * 2, get_rank() // 2 * 2 + 1])
        Fn(lambda _, x: ops.AllReduce(group="stage")(x))(Tensor(X))

    with pytest.raises(ms.ParallelError, match="one global value"):
        on_ranks(run, 4, pipeline_stages=2)


class RegisterStep(nn.Cell):
    def __init__(self, network):
        super().__init__(auto_prefix=False)
        self.network, self.weights = network, ms.ParameterTuple(network.trainable_params())
        self.gradients = ops.GradOperation(get_by_list=True, sens_param=True)

    def construct(self, x, y, scale):
        ops.NPUClearFloatStatus()(status := ops.NPUAllocFloatStatus()())
        self.gradients(self.network, self.weights)(x, y, scale)
        ops.NPUGetFloatStatus()(status)
        return 1.0 if ops.AllReduce()(ops.ReduceSum()(status, (0,))) >= 1 else 0.0


@pytest.mark.parametrize(
    "mode, stages", [("semi_auto_parallel", 2), ("semi_auto_parallel", 1), ("data_parallel", 1)]
)
def test_ascends_register_tells_every_rank_of_an_overflow(mode, stages):
    def run():
        step = RegisterStep(nn.PipelineCell(Net(2 // stages), PARTS))
        is_spared = mode == "data_parallel" and get_rank() == 0
        scales = 1.0, 1.0 if is_spared else np.inf, 1.0
        return [step(Tensor(X[0]), Tensor(Y[0]), scale) for scale in scales]

    assert on_ranks(run, 2, mode, pipeline_stages=stages) == [[0, 1, 0]] * 2


def test_a_dry_run_finds_the_register_clear():
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    ms.set_auto_parallel_context(pipeline_stages=2)
    plan = ms.explain(RegisterStep(nn.PipelineCell(Net(2), PARTS)), Tensor(X[0]), Tensor(Y[0]), 1.0)
    assert len(plan.stages) == 2


def test_the_register_refuses_to_answer_for_other_operators():
    def run():
        ops.NPUClearFloatStatus()(status := ops.NPUAllocFloatStatus()())
        ops.NPUGetFloatStatus()(status)

    with pytest.raises(NotImplementedError, match="only the overflows of gradient functions"):
        ms.simulate(run, 1)


def watched(watch, then=lambda: None):
    """Two training steps on two stages of two ranks."""

    def train():
        net = nn.PipelineCell(Net(2, watch), PARTS)
        step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.0))
        for x, y in zip(X[:2], Y):
            step(Tensor(x), Tensor(y))
        return then()

    return on_ranks(train, 4, pipeline_stages=2)


BETWEEN = np.tanh(X[:2].reshape(-1, 4, 4) @ WEIGHTS[0])  # by micro-batch
INSIDE = np.tanh(BETWEEN @ WEIGHTS[1])


def test_print_runs_once_for_each_micro_batch_on_the_stage_of_its_tensor(capsys):
    watched(ops.Print())
    lines = capsys.readouterr().out.splitlines()
    assert lines.count("between") == lines.count("inside") == 2 * len(BETWEEN)


def test_a_summary_is_noted_on_the_stage_of_its_tensor():
    noted = watched(ops.TensorSummary(), lambda: [value for *_, value in noted_values()])
    close(noted, [[BETWEEN[-1]]] * 2 + [[INSIDE[-1]]] * 2)


@pytest.mark.parametrize("mode, infix", [("out", ""), ("in", "_in")])
def test_tensor_dump_writes_global_values(mode, infix, tmp_path):
    watched(lambda name, x: ops.TensorDump(mode)(str(tmp_path / "new" / f"{name}.npy"), x))
    assert len([*(tmp_path / "new").iterdir()]) == len(BETWEEN) + len(INSIDE)
    for name, want in {"between": BETWEEN, "inside": INSIDE}.items():
        paths = (tmp_path / "new" / f"{name}{infix}_float32_{i}.npy" for i in range(len(want)))
        close(np.stack([*map(np.load, paths)]), want)


@pytest.mark.parametrize(
    "member, strategy, shard",
    [
        ("expand", ((2, 1),), (2, 3, 4)),
        ("reshape_flat", ((2, 1),), (2, 3, 4)),
        ("reshape", ((1, 2),), (4, 3, 2)),
    ],
)
def test_the_members_of_an_embedding_take_strategies(member, strategy, shard):
    table, ids = normal(7, 4), np.random.RandomState(0).randint(0, 7, (4, 3))

    def looked_up():
        embedding = nn.Embedding(7, 4, embedding_table=Tensor(table))
        with pytest.raises(ms.StrategyError):
            getattr(embedding, member).shard(((3, 1),))
            embedding(Tensor(ids))
        getattr(embedding, member).shard(strategy)
        rows = embedding(Tensor(ids))
        assert rows.to_local().shape == shard
        return rows

    matches(looked_up, table[ids], 2)


def test_lazy_inline_is_a_module_and_its_function():
    module = importlib.import_module("mstorch.common.lazy_inline")
    assert module.lazy_inline is ms.common.lazy_inline is ms.lazy_inline


def test_stages_are_not_chosen_automatically():
    ms.set_auto_parallel_context(auto_pipeline=False)
    with pytest.raises(NotImplementedError, match="Set pipeline_stages"):
        ms.set_auto_parallel_context(auto_pipeline=True)
