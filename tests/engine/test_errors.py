"""Bad input gets an error that names the cause and the user's line, on every rank."""

import re
import sys
from collections import UserDict
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import Fn, close, cut, matches, normal, on_ranks

X, W = normal(64, 32), normal(32, 64)


def errors(fn, world, kind=Exception, **options):
    """The message that each rank gets. Every rank must get one."""

    def run():
        with pytest.raises(kind) as caught:
            fn()
        return str(caught.value)

    messages = on_ranks(run, world, **options)
    assert all("test_errors.py:" in message for message in messages)
    return messages


def test_the_form_of_a_strategy_error():
    class Block(nn.Cell):
        def __init__(self):
            super().__init__()
            self.fc, self.lines = P.MatMul().shard(((4, 2), (1, 2))), [sys._getframe().f_lineno]

        def construct(self, x, w):
            self.lines.append(sys._getframe().f_lineno + 1)
            return self.fc(x, w)

    net = Fn(lambda self, x, w: self.block(x, w), block=Block())
    (message,) = set(errors(lambda: net(Tensor(X), Tensor(W)), 8, ms.StrategyError))
    assert issubclass(ms.StrategyError, RuntimeError) and issubclass(ms.StrategyError, ValueError)
    assert message.splitlines() == [
        f"MatMul at test_errors.py:{net.block.lines[1]} cannot use ((4, 2), (1, 2)) "
        "for shapes (64, 32) and (32, 64).",
        "The shared dimension is split in 2 in input 0 and in 1 in input 1. "
        "Try ((4, 1), (1, 2)) or ((2, 2), (2, 2)).",
        f"The strategy of Fn.block.fc was set at test_errors.py:{net.block.lines[0]}.",
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, w: P.MatMul().shard(((2, 1),))(x, w), "needs 2 tuples"),
        (lambda x, w: P.MatMul().shard(((2, 1, 1), (1, 1)))(x, w), "2 dimensions but 3 counts"),
        (lambda x, w: P.MatMul().shard(((0, 1), (1, 1)))(x, w), "at least 1"),
        (lambda x, w: P.MatMul().shard(((3, 1), (1, 1)))(x, w), "3 devices, which does not divide"),
        (lambda x, w: P.MatMul().shard(((4, 2), (2, 1)))(x, w), "8 devices, which does not divide"),
        (lambda x, w: P.MatMul().shard(((2, 1), (1, 1)), ((3, 1),))(x, w), "out_strategy"),
        (lambda x, w: P.Mul().shard(((2, 2), (2, 2)))(x, x[:1]), "broadcast and cannot be sharded"),
        (lambda x, w: P.PReLU().shard(((1, 2), (1,)))(x, x[0]), "split in 2 in input 0 and in 1"),
        (lambda x, w: P.Reshape().shard(((8, 1),))(x, (-1,)), "does not divide"),
        (lambda x, w: P.Concat().shard(((2, 1), (1, 2)))((x, x)), "shared dimension"),
        (lambda x, w: P.Gather().shard(((2, 1),))(x, Tensor([1]), 0), "needs 2 tuples"),
    ],
)
def test_malformed_strategies(call, cause):
    for message in errors(lambda: call(Tensor(X), Tensor(W)), 4, ms.StrategyError):
        assert cause in message
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    with pytest.raises(ms.StrategyError, match=cause):
        ms.explain(call, Tensor(X), Tensor(W))


@pytest.mark.parametrize("strategy", [(2, 1), [(2, 1)], ((2.0, 1),), ((True, 1),), "rows"])
def test_a_strategy_of_the_wrong_type(strategy):
    with pytest.raises(TypeError, match=r"ReLU\.shard at test_errors\.py"):
        P.ReLU().shard(strategy)


def test_shapes_that_do_not_fit():
    for world, mode in ((1, "stand_alone"), (4, "semi_auto_parallel")):
        for message in errors(
            lambda: P.MatMul().shard(((4, 1), (1, 1)))(Tensor(X), Tensor(X)),
            world,
            ValueError,
            mode=mode,
        ):
            assert "(64, 32) and (64, 32)" in message


@pytest.mark.parametrize("primitive", [P.Gather, P.SparseGatherV2])
@pytest.mark.parametrize(
    "strategy", [((4, 1), (1,)), ((1, 4), (1,)), ((1, 1), (4,)), ((2, 1), (2,))]
)
@pytest.mark.parametrize("sliced", [False, True])
def test_an_index_outside_the_table(primitive, strategy, sliced):
    def run():
        ids = np.array([0, 1, 2, 3, 4, 64, 6, 7])
        net = Fn(
            lambda self, ids: self.gather(self.w, ids, 0), gather=primitive().shard(strategy), w=X
        )
        share = np.split(ids, 4)[get_rank()] if sliced else ids
        close(net(Tensor(share % 64)), X[ids % 64])
        net(Tensor(share))

    for message in errors(run, 4, IndexError, full_batch=not sliced):
        assert "the index 64 lies outside the table, which has 64 rows" in message


def test_an_index_outside_its_block_or_the_classes():
    def look_up():
        gather = P.Gather().shard(((2, 1), (1, 2))).add_prim_attr("manual_split", (1, 63))
        gather(Tensor(X), cut(np.ones((2, 4), np.int32), 1, 2), 0)

    assert all("manual_split block" in message for message in errors(look_up, 2, IndexError))
    labels = np.arange(64) % 33
    for message in errors(lambda: ops.cross_entropy(cut(X, 2, 2), cut(labels, 4)), 4, IndexError):
        assert "32 is not one of the 32 classes" in message


@pytest.mark.parametrize("value", [(), (0, 8), ((4, -1), (4, 4)), (4, (4, 4)), 8])
def test_malformed_manual_split(value):
    with pytest.raises(ms.StrategyError, match="as manual_split"):
        P.Gather().add_prim_attr("manual_split", value)


def test_manual_split_that_does_not_fit():
    def look_up(strategy, rows):
        gather = P.Gather().shard(strategy).add_prim_attr("manual_split", rows)
        gather(Tensor(X), Tensor(np.zeros((2, 4), np.int32)), 0)

    assert "has 2 blocks" in errors(lambda: look_up(((4, 1), (1, 4)), (4, 60)), 4)[0]
    assert "do not cover 64 rows" in errors(lambda: look_up(((2, 1), (1, 2)), (4, 6)), 4)[0]


def test_the_context_refuses_what_it_does_not_know():
    with pytest.raises(
        ValueError, match=r"test_errors\.py:\d+ has no option 'ful_batch'.*'full_batch'"
    ):
        ms.set_auto_parallel_context(device_num=4, ful_batch=True)
    assert ms.get_auto_parallel_context("device_num") == 1
    for options in (
        {"device_num": 0},
        {"parallel_mode": "fast"},
        {"pipeline_config": {"pipeline_scheduler": "seqpipe"}},
        {"dataset_strategy": (2, 1)},
    ):
        with pytest.raises(ValueError, match="must be"):
            ms.set_auto_parallel_context(**options)
    with pytest.raises(TypeError, match="device_num must be int"):
        ms.set_auto_parallel_context(device_num="8")
    with pytest.raises(ValueError, match="no option"):
        ms.set_context(colour="red")


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "data_parallel"])
def test_device_num_must_be_the_world_size(mode):
    for message in errors(
        lambda: nn.Dense(32, 2)(Tensor(X)), 2, ms.ParallelError, mode=mode, device_num=8
    ):
        assert "device_num=8, but the world size is 2" in message


@pytest.mark.parametrize("other", [((1, 4), (4, 1)), None, ((3, 1), (1, 1))])
@pytest.mark.parametrize("transport", ["threads", "gloo"])
def test_ranks_that_disagree_on_a_strategy(other, transport):
    def run():
        matmul = P.MatMul().shard(other if get_rank() == 3 else ((4, 1), (1, 1)))
        Fn(lambda self, x: self.matmul(x, self.w).sum(), matmul=matmul, w=W)(Tensor(X))

    for message in errors(run, 4, ms.StrategyError, transport=transport):
        assert "runs MatMul with ((4, 1), (1, 1))" in message and "rank 3" in message
        assert other is None or str(other) in message


def test_ranks_that_disagree_later_or_outside_a_cell():
    def later():
        net = Fn(lambda self, x: self.relu(x), relu=P.ReLU().shard(((2, 1),)))
        net(Tensor(X))
        net.relu.shard(((1, 2),) if get_rank() else ((2, 1),))
        net(Tensor(X))

    errors(later, 2, ms.StrategyError)
    errors(lambda: P.Neg().shard(((2 - get_rank(), 1),))(Tensor(X)), 2, ms.StrategyError)


def test_inputs_that_do_not_fit_together():
    def call(x):
        return lambda: Fn(lambda _, x: x.sum())(Tensor(x()))

    assert "must be the same on ranks 0 and 1" in errors(call(lambda: X + get_rank()), 2)[0]
    assert "Full batches must be equal" in errors(call(lambda: X[get_rank() :]), 2)[0]
    assert "only in length" in errors(call(lambda: X[:, get_rank() :]), 2, full_batch=False)[0]
    with pytest.warns(UserWarning, match="full_batch"):
        on_ranks(call(lambda: X), 2, full_batch=False)


def test_weights_that_differ_are_refused_or_broadcast():
    def run():
        return Fn(lambda self, x: x @ self.w, w=W + get_rank())(Tensor(X))

    assert "different values of w" in errors(run, 2, ms.ParallelError)[0]
    for got in on_ranks(run, 2, parameter_broadcast=True):
        close(got, X @ W)


@pytest.mark.parametrize("transport", ["threads", "gloo"])
def test_simulate_never_hangs(transport):
    def fails():
        x = cut(X, 4, 1)
        if get_rank() == 2:
            raise KeyError("rank 2 gave up")
        return x.sum()

    def waits():
        x = cut(X, 4, 1)
        return x.asnumpy() if get_rank() == 1 else None

    with pytest.raises(KeyError, match="rank 2 gave up"):
        on_ranks(fails, 4, transport=transport)
    with pytest.raises(ms.ParallelError) as caught:
        on_ranks(waits, 4, transport=transport)
    assert re.search(r"never come: rank 1 at test_errors\.py:\d+", str(caught.value))


def test_a_failed_step_leaves_the_next_one_right():
    def run():
        fail = [True]

        def hook(grad):
            if fail:
                raise ArithmeticError(fail.pop())

        def construct(self, x):
            h = self.matmul(x, self.w)
            h.register_hook(hook)
            return self.matmul(h, self.v).sum()

        net = Fn(construct, matmul=P.MatMul().shard(((2, 1), (1, 1))), w=W, v=X)
        grad = ms.grad(net, None, net.trainable_params())
        with pytest.raises(ArithmeticError):
            grad(Tensor(X))
        return grad(Tensor(X))

    w, v = torch.tensor(W, requires_grad=True), torch.tensor(X, requires_grad=True)
    for got in on_ranks(run, 2):
        close(got, torch.autograd.grad((torch.tensor(X) @ w @ v).sum(), [w, v]), atol=1e-3)


def test_simulated_ranks_cannot_share_a_net_or_leak_a_sharded_tensor():
    net = nn.Dense(32, 2)
    assert "share the parameter weight" in errors(lambda: net(Tensor(X)), 2)[0]
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
    leaked = ms.simulate(lambda: cut(X, 2, 1), 2)[1]
    close(leaked.to_local(), X[32:])
    with pytest.raises(ms.ParallelError, match="sharded over 2 ranks"):
        leaked.asnumpy()


@pytest.mark.parametrize("wrap", [make_dataclass("Batch", ["x"]), UserDict], ids=["fields", "keys"])
def test_rows_inside_an_object_are_refused(wrap):
    def run(same):
        x = Tensor(normal(2, 3, seed=0 if same else ms.communication.get_rank()))
        return Fn(lambda _, b: (b["x"] if wrap is UserDict else b.x).sum())(wrap(x=x))

    matches(lambda: run(True), normal(2, 3).sum(), 2, dataset_strategy="data_parallel")
    with pytest.raises(ms.ParallelError, match="'x' inside an object"):
        on_ranks(lambda: run(False), 2, dataset_strategy="data_parallel")
