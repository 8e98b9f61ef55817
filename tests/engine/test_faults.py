"""Faults that have been reported against other sharding tools, with the right values."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Parameter, Tensor, nn, ops
from mstorch._runtime.dispatch.op_plan import OpPlans
from mstorch._runtime.redistribute.plans import Redistributions
from mstorch._runtime.state import current
from mstorch.common.initializer import initializer
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import Fn, close, cut, matches, normal, on_ranks, same_as_one_device


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_a_redistribution_between_two_device_matrices():
    x = counting(8, 8) + 1

    def run():
        matmul, relu = P.MatMul().shard(((2, 4), (4, 1))), P.ReLU().shard(((8, 1),))
        return ms.value_and_grad(lambda x, w: relu(matmul(x, w)), 1)(
            Tensor(x), Tensor(np.eye(8), ms.float32)
        )

    matches(run, [x, np.tile(232 + 8 * counting(8, 1), 8)], 8)


def test_means_over_uneven_and_empty_shards():
    matches(
        lambda: [P.ReduceMean().shard(((2, 1),))(Tensor(counting(n, 4))) for n in (3, 1)],
        [5.5, 1.5],
        2,
    )


@pytest.mark.parametrize("rows", [1, 5])
def test_norms_of_several_orders_share_a_plan(rows):
    x, orders = normal(rows, 3), (2.0, 0.0, -1.0, -np.inf)
    want = [np.linalg.norm(x.ravel(), order) for order in orders]
    matches(lambda: [torch.linalg.vector_norm(cut(x, 4, 1), order) for order in orders], want, 4)


def test_reshapes_of_sharded_dimensions_keep_the_order():
    def run():
        return cut(counting(12, 8), 1, 4).reshape(16, 6), cut(counting(6, 256), 4, 1).reshape(-1)

    matches(run, [counting(16, 6), counting(1536)], 4)


@pytest.mark.parametrize(("labels", "mean"), [([0, -100, 0, 0], 8 / 3), ([-100, -100, 0, 0], 3.5)])
def test_ignored_rows_do_not_skew_a_mean(labels, mean):
    logits = np.stack([np.zeros(4), np.log(np.expm1(counting(4) + 1))], 1).astype(np.float32)

    def run():
        loss, grad = ms.value_and_grad(
            lambda x: nn.CrossEntropyLoss()(cut(x, 2, 1), Tensor(labels))
        )(Tensor(logits))
        return loss, grad.asnumpy().any(1)

    matches(run, [mean, np.array(labels) == 0], 2)


def test_two_rows_of_a_million():
    def run():
        table = Parameter(initializer("normal", (1_000_000, 8)))
        gather = P.SparseGatherV2().shard(((4, 1), (1,)))
        with ms.record() as plan:
            grad = ms.grad(lambda: gather(table, Tensor([1, 999_999]), 0).sum(), None, table)()
        assert plan.bytes_per_rank <= 3 * 8 * 4
        return grad.indices, grad.values

    matches(run, [np.array([1, 999_999]), np.ones((2, 8))], 4)


def look_up_and_step(strategy, table, make_optimizer, batches):
    gather = P.SparseGatherV2().shard(strategy)
    net = Fn(lambda self, ids, rows: (gather(self.table, ids, 0) * rows).sum(), table=table)
    step = nn.TrainOneStepCell(net, make_optimizer(net.trainable_params()))
    for ids, rows in batches:
        step(Tensor(ids), Tensor(rows, ms.float32))
    return net.table


def test_sparse_rows_that_sum_to_zero_are_mirrored():
    table = normal(3, 2)
    batches = [([0, 2], [[1, -1], [2, 2]])]
    want = table - np.array([[1, -1], [0, 0], [2, 2]])
    matches(
        lambda: look_up_and_step(((1, 1), (2,)), table, lambda p: nn.SGD(p, 1.0), batches), want, 2
    )


def test_repeated_ids_are_one_update():
    def run():
        make, batches = lambda p: nn.Adagrad(p, 7.0, 1.0), [([3, 3, 3, 5], np.ones((4, 2)))]
        return look_up_and_step(((1, 1), (2,)), np.zeros((6, 2), np.float32), make, batches)[3]

    matches(run, np.full(2, -0.75), 2)


@pytest.mark.parametrize("world", [1, 2, 4])
def test_a_sharded_tables_gradient_is_not_divided(world):
    def run():
        batches = [([0, 1, 2, 3], np.full((4, 2), 0.5))]
        return look_up_and_step(
            ((world, 1), (1,)), np.zeros((4, 2), np.float32), lambda p: nn.SGD(p, 1.0), batches
        )

    matches(run, np.full((4, 2), -0.5), world)


def test_a_rank_without_rows_still_counts_the_step():
    table, rows = normal(8, 2), normal(1, 2)
    batches = [([0, 1], normal(2, 2)), ([7], rows)]
    change = 0.1 * np.sqrt(1 - 0.999**2) / (1 - 0.9**2) * 0.1 * np.sign(rows[0]) / np.sqrt(0.001)
    matches(
        lambda: look_up_and_step(((4, 1), (1,)), table, lambda p: nn.LazyAdam(p, 0.1), batches)[7],
        table[7] - change,
        4,
    )


@pytest.mark.parametrize(
    ("out", "kind"),
    [((1, 1, 1), "all_gather"), ((4, 1, 1), "all_to_all"), ((1, 4, 1), "all_to_all")],
)
def test_out_strategy_of_a_row_sharded_lookup(out, kind):
    table, ids = normal(9, 3), np.random.default_rng(0).integers(0, 9, (8, 5))

    def run():
        with ms.record() as plan:
            rows = P.Gather().shard(((4, 1), (1, 1)), (out,))(Tensor(table), Tensor(ids), 0)
        assert rows.sharding.counts == out and [c.kind for c in plan.collectives] == [kind]
        return rows

    matches(run, table[ids], 4)


def test_zeros_of_an_unused_weight_that_were_added_to_are_reduced():
    def run():
        weights = [Parameter(normal(3))]
        (grad,) = ms.grad(ops.exp, None, weights)(Tensor(1.0))
        grad += get_rank() + 1
        return nn.DistributedGradReducer(weights)([grad])[0]

    close(on_ranks(run, 2, "data_parallel"), [torch.full((3,), 3.0)] * 2)


def test_reading_a_partial_sum_gives_the_total(capsys):
    def run():
        total = ops.ReduceSum().shard(((4,),))(Tensor(np.arange(4.0)))
        if ms.communication.get_rank() == 0:
            print(total)
        return total.item(), float(total), total.asnumpy(), bool(total > 5)

    matches(run, [6, 6, 6, True], 4)
    assert capsys.readouterr().out == "6.0\n"


def test_an_optimizer_that_was_built_before_its_weight_was_sharded():
    def run():
        net = Fn(lambda s: s.total(s.w), w=np.ones(4), total=ops.ReduceSum().shard(((2,),)))
        weight, optimizer = net.w, nn.SGD(net.trainable_params(), 0.1)
        nn.TrainOneStepCell(net, optimizer)()
        assert net.w is weight is optimizer.parameters[0] and weight.sharding.counts == (2,)
        return weight

    matches(run, np.full(4, 0.9), 2)


def test_fifty_small_layers_plan_only_in_their_first_step():
    def run():
        ms.set_seed(0)
        net = nn.SequentialCell([nn.Dense(8, 8, activation="tanh") for _ in range(50)])
        step = nn.TrainOneStepCell(
            nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params(), 0.01)
        )
        x, losses, plans = Tensor(normal(6, 8)), [], []
        for _ in range(3):
            losses.append(step(x, x))
            plans.append(len(current().caches[OpPlans]) + len(current().caches[Redistributions]))
        assert len(set(plans)) == 1
        return losses

    same_as_one_device(run, 2)
