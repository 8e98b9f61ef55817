"""A step that cannot be captured runs eagerly, warns once and names its line."""

import inspect
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from capture.twice import rows, semi, twice
from mstorch._runtime.capture import captured
from mstorch.communication import get_rank
from pipelines import nets
from support import Fn, cut


def set_rate(state, x):
    state.optimizer.param_groups[0]["lr"] = 0.1
    return x


def keep_state(state, x):
    state.h = state.h + x
    return state.h


# Each is one line, with a word of its warning.
FAULTS = {
    "item": (lambda _, x: x * x.sum().item(), "reads a tensor's value"),
    "branch": (lambda _, x: x if x.sum() > -99 else -x, "reads a tensor's value"),
    "tolist": (lambda _, x: x * x.tolist()[0][0], "reads a tensor's value"),
    "numpy": (lambda _, x: x * float(x.asnumpy()[0, 0] > -99), "reads a tensor's value"),
    "list": (lambda _, x: torch.tensor([x.sum(), x.mean()]), "reads a tensor's value"),
    "nonzero": (lambda _, x: x[x > -99].sum(), "size depends on values"),
    "counter": (lambda state, x: x * next(state.counter), "changes with each call"),
    "print": (lambda _, x: ms.ops.Print()("step") or x, "ops.Print"),
    "late": (lambda state, x: x * int(state.count.add_(1) > 0), "too late"),
}


def in_a_step(fault, **members):
    def program(capture):
        h, count = torch.zeros(4, 2), torch.zeros((), dtype=torch.int64)
        net = Fn(lambda cell, x: fault(cell, cut(x, 2, 1) * cell.w), w=rows(2).numpy(), **members)
        net.h, net.count, net.counter = h, count, itertools.count()
        net.optimizer, step = torch.optim.SGD([net.w], 0.1), capture(net)
        with torch.no_grad():
            return [step(rows(4, 2, seed=i)) for i in range(6)]

    return program


@pytest.mark.parametrize("name", FAULTS)
def test_the_warning_names_the_line(name):
    fault, reason = FAULTS[name]
    said = twice(in_a_step(fault), runs=6, warns=reason, **semi())
    assert f"test_refusals.py:{fault.__code__.co_firstlineno}," in said[0]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (set_rate, "optimizer's options"),
        (keep_state, "Python replaces"),
        (lambda _, x: x * (random.random() < 2), "Python's or NumPy's generator"),
        (lambda _, x: x * (np.random.rand() < 2), "Python's or NumPy's generator"),
        (lambda state, x: setattr(state.w, "data", state.w * 1) or x, "new memory"),
    ],
)
def test_state_that_python_keeps(fault, reason):
    twice(in_a_step(fault), 2, runs=6, warns=reason, **semi())


def test_plain_tensors_on_one_device():
    def program(capture):
        step = capture(lambda x: torch.tensor([x[0], x[1]]))
        return [step(rows(2, seed=i // 4)) for i in range(6)]

    twice(program, 1, runs=6, warns="reads a tensor's value")


@pytest.mark.parametrize("kind", ["module", "weight"])
def test_a_hook_that_comes_later_is_called(kind):
    def program(capture):
        model, seen = ms.parallelize(nets.Net(depth=1), nets.PLAN), []
        step = capture(lambda x, y: model.zero_grad() or model(x, y).backward())
        for i in range(10):
            if i == 4 and kind == "module":
                handle = model.first.register_forward_hook(lambda *call: seen.append(call[2]))
            elif i == 4:
                handle = model.first.weight.register_hook(seen.append)
            elif i == 7:
                handle.remove()
            step(*nets.batch(seed=i))
        assert len(seen) == 3
        return seen

    twice(program, runs=None, warns="has a hook")


def test_an_activation_that_a_module_keeps_has_its_gradient():
    def with_penalty(net, x, y):
        net.penalty = net.first(x).square().mean()
        return net.through(x).sum() * net.penalty

    def program(capture):
        model = capture(ms.parallelize(nets.Net(with_penalty, depth=1), nets.PLAN))
        for i in range(5):
            (model(*nets.batch(seed=i)) + model.penalty).backward()
        return [p.grad for p in model.parameters()]

    twice(program, runs=5, warns="stores a tensor", tolerance=1e-5)


def test_a_tensor_that_the_step_leaves_for_its_optimizer():
    class Scaled(ms.nn.Optimizer):
        def construct(self, grads):
            ms.ops.assign_sub(self.parameters[0], grads[0] / self.size)

    def program(capture):
        weight = ms.Parameter(rows(3), "w")
        optimizer = Scaled(0.1, [weight])

        @capture
        def step(x):
            optimizer.size = x.norm()
            optimizer([x])

        return [step(rows(3, seed=i)) or weight.asnumpy() for i in range(6)]

    twice(program, 1, runs=6, warns="hands size to its optimizer")


def test_sparse_rows_stay_eager():
    def program(capture):
        table = ms.nn.EmbeddingLookup(12, 3, slice_mode="table_row_slice")
        net = Fn(lambda cell, ids: cell.table(ids).square().sum(), table=table)
        step = capture(ms.nn.TrainOneStepCell(net, ms.nn.Adagrad(net.trainable_params())))
        return [step((rows(4, 2, seed=i // 4).abs() * 3).long()) for i in range(6)]

    twice(program, runs=6, warns="sizes depend on the ids", **semi())


def test_a_number_that_is_new_in_each_call():
    def program(capture):
        step = capture(lambda x, number: x * number)
        return [step(rows(2), i) for i in range(9)]

    twice(program, 1, runs=9, warns="argument 1")


def test_a_refused_step_stops_recording_new_shapes(monkeypatch):
    made, recording = [], captured.Recording
    monkeypatch.setattr(captured, "Recording", lambda *args: made.append(1) or recording(*args))
    step = ms.capture(lambda x: x * x.sum().item())
    with pytest.warns(UserWarning, match="not captured"):
        for length in sorted([*range(1, 10)] * 4):
            step(rows(length))
    assert len(made) == 2 * 4


def test_a_part_of_another_step():
    def program(capture):
        inner = capture(ms.nn.Dense(2, 2))
        return [ms.grad(inner)(rows(4, 2, seed=i)) for i in range(5)]

    twice(program, runs=5, warns="a part of another step", **semi())


def test_explain_repeats_the_warning():
    net = ms.capture(Fn(lambda cell, x: x * cell.w * (random.random() < 2), w=rows(2).numpy()))
    with pytest.warns(UserWarning, match="not captured"), torch.no_grad():
        for _ in range(3):
            net(rows(4, 2))
    assert "Fn is not captured" in str(ms.explain(net, rows(4, 2)))


def test_what_capture_does_not_take():
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(TypeError, match=f"test_refusals.py:{line} takes a function"):
        ms.capture(ms.nn.Dense)
    with pytest.raises(TypeError, match="Adam, which is no step"):
        ms.capture(ms.nn.Adam(ms.nn.Dense(2, 2).trainable_params()))


def test_a_replay_checks_indices_and_goes_on_afterwards():
    def program(capture):
        net = Fn(lambda cell, ids: F.embedding(ids, cut(cell.w, 2, 1)).sum(), w=rows(6, 2).numpy())
        step = capture(ms.nn.TrainOneStepCell(net, ms.nn.SGD([net.w])))
        losses = [step(torch.tensor([i, 5])) for i in range(4)]
        with pytest.raises(IndexError, match="index 6"):
            step(torch.tensor([0, 6]))
        return [losses, step(torch.tensor([1, 2])), net.w]

    twice(program, runs=None, **semi())


def test_a_replay_notices_full_batches_that_differ():
    def run():
        model = ms.capture(ms.parallelize(nets.Net(depth=1), nets.PLAN))
        with torch.no_grad():
            for i in range(6):
                model(*nets.batch(seed=i + get_rank() * (i == 5)))

    with pytest.raises(ms.ParallelError, match="out of step"):
        ms.simulate(run, 2)


def test_a_backward_pass_that_the_tape_lacks():
    model = ms.capture(nets.Net(depth=1, dropout=0.5))
    for i in range(4):
        model(*nets.batch(seed=i)).backward()
    with pytest.raises(ms.ParallelError, match="differs from the one that was captured"):
        model(*nets.batch()).backward(retain_graph=True)
    loss = model(*nets.batch())
    with torch.no_grad():
        model.last.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
