"""First calls, cached calls, observed calls and dry runs are one planned call."""

import threading

import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch._runtime.dispatch import RULES, Rule, dispatch, entry
from mstorch._runtime.state import current
from support import Fn, close, cut, kinds, leaf, matches, normal, on_ranks, same_as_one_device


def pair():
    ms.set_seed(0)
    net = nn.SequentialCell(nn.Dense(4, 6, activation="relu"), nn.Dense(6, 4))
    net[0].matmul.shard(((1, 1), (current().world, 1)))
    net[1].matmul.shard(((1, current().world), (1, current().world)))
    optimizer = nn.SGD(net.trainable_params(), 0.1)
    return nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)


def batch():
    return Tensor(normal(8, 4)), Tensor(normal(8, 4, seed=1))


def test_recording_does_not_change_the_path(monkeypatch):
    slow, original = [], entry._slow_path
    monkeypatch.setattr(entry, "_slow_path", lambda *a: slow.append(a[0].index) or original(*a))

    def run():
        step, counts = pair(), []
        for recorded in (False, False, False, False, True):
            before = slow.count(current().index)
            with ms.record() if recorded else torch.enable_grad():
                step(*batch())
            counts.append(slow.count(current().index) - before)
        assert counts[0] > counts[3] == counts[4]

    on_ranks(run, 2)


def test_a_record_has_the_steps_of_explain_with_times():
    def run():
        step = pair()
        step(*batch())
        planned = ms.explain(step, *batch())
        with ms.record() as plan:
            step(*batch())
        step(*batch())
        assert kinds(plan) == kinds(planned) and plan.bytes_per_rank == planned.bytes_per_rank > 0
        assert [op.inputs for op in plan.ops if op.strategy] == [
            op.inputs for op in planned.ops if op.strategy
        ]
        assert all(part.seconds > 0 for part in plan.steps)
        assert sum(part.seconds for part in plan.steps) <= plan.seconds
        assert plan.parameter_bytes_per_rank == planned.parameter_bytes_per_rank
        assert " ms\n" in str(plan) and " ms\n" not in str(planned)

    on_ranks(run, 2)


def test_one_rank_may_record_alone():
    def run():
        step = pair()
        with ms.record() if current().index == 0 else torch.enable_grad():
            return [step(*batch()) for _ in range(2)]

    same_as_one_device(run, 2)


def test_a_strategy_that_verify_passes_also_runs_twice():
    x = normal(12, 8)

    def net():
        return Fn(lambda self, x: self.op(x, (16, 6)), op=ops.Reshape().shard(((1, 4),)))

    matches(lambda: [n(Tensor(x)) for n in [net()] * 2], [x.reshape(16, 6)] * 2, 4)
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    assert ms.verify(net(), Tensor(x)).ok


@pytest.mark.parametrize(
    "calls",
    [
        lambda x: [torch.std(x, 0), torch.std(x, False), torch.var(x, True), torch.var(x, 1)],
        lambda x: [torch.std(x, False), torch.std(x, 0)],
        lambda x: [torch.norm(x, p, 0) for p in (2.0, 1.0, float("inf"), 0.0, 2)],
        lambda x: [torch.nn.functional.interpolate(x[None], None, s) for s in (2.0, 0.5)],
    ],
)
def test_arguments_that_compare_equal_or_share_a_type_do_not_share_a_plan(calls):
    x = normal(6, 4)
    for counts in ((2, 1), (1, 2)):
        matches(lambda c=counts: calls(cut(x, *c)), calls(torch.tensor(x)), 2)


def test_a_fault_in_a_rule_is_an_error(monkeypatch):
    def double(x):
        return x * 2

    monkeypatch.setitem(RULES, double, Rule(lambda x: len(x.ndim), []))
    with pytest.raises(TypeError, match="has no len"):
        on_ranks(lambda: dispatch(double, (cut(normal(4, 4), 2, 1),)), 2)


def test_verify_takes_keyword_inputs():
    class Scaled(nn.Cell):
        def __init__(self):
            super().__init__()
            self.mul = ops.Mul().shard(((2, 1), (2, 1)))

        def construct(self, x, *, by, power=1):
            return self.mul(x, by) ** power

    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    assert ms.verify(Scaled(), Tensor(normal(4, 3)), by=Tensor(normal(4, 3, seed=1)), power=2).ok


def test_a_relu_input_within_rounding_of_zero_is_no_difference():
    x, w = torch.tensor(normal(16, 64)), torch.tensor(normal(64, 8))
    net = Fn(
        lambda self, x: torch.relu(self.matmul(x, self.w) - self.b),
        matmul=ops.MatMul().shard(((1, 2), (2, 1))),
        w=w.numpy(),
        b=(x @ w).numpy(),
    )
    assert ((x[:, :32] @ w[:32] + x[:, 32:] @ w[32:]) > x @ w).any()  # Some gates do open.
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    assert ms.verify(net, Tensor(x)).ok


def in_thread(fn):
    results = []
    (thread := threading.Thread(target=lambda: results.append(fn()))).start()
    thread.join()
    return results[0]


def test_another_thread_neither_sees_nor_disturbs_a_call():
    def beside():
        inner = Fn(lambda self, x: x * 2)(Tensor(normal(3)))
        return current().step, type(torch.ones(2) + 1), inner

    def construct(self, x):
        step = current().step
        seen, kind, inner = in_thread(beside)
        assert seen is None and kind is torch.Tensor and current().step is step
        close(inner, 2 * normal(3))
        return x + 1

    with ms.record() as plan:
        close(Fn(construct)(Tensor(normal(4))), normal(4) + 1)
    assert [op.name for op in plan.ops] == ["add"]


def test_backward_may_run_on_another_thread():
    x, w = normal(4, 3), normal(3, 2)

    def run():
        net = Fn(lambda self, x: (x @ self.w).tanh().sum(), w=w)
        loss = net(Tensor(x))
        in_thread(loss.backward)
        return net.w.grad

    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
    want = leaf(w)
    (torch.tensor(x) @ want).tanh().sum().backward()
    close(run(), want.grad)
