"""explain, compile, verify and save_graphs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.common.api import _cell_graph_executor
from mstorch.common.initializer import initializer
from mstorch.ops import operations as P
from support import Fn, close, kinds, normal, on_ranks


class Mlp(nn.Cell):
    def __init__(self, ranks, width=8, blocks=2):
        super().__init__()
        self.layers = nn.CellList(nn.Dense(width, width, has_bias=False) for _ in range(2 * blocks))
        for i, layer in enumerate(self.layers):
            layer.matmul.shard(((1, ranks), (1, ranks)) if i % 2 else ((1, 1), (ranks, 1)))

    def construct(self, x):
        for layer in self.layers:
            x = ops.tanh(layer(x))
        return x.square().mean()


def trainer(net):
    return nn.TrainOneStepCell(net, nn.Adam(net.trainable_params(), 0.01))


def plan_for(devices, **options):
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=devices, **options)


def test_a_column_and_row_pair_costs_one_all_reduce_each_way():
    plan_for(4)
    plan = ms.explain(trainer(Mlp(4)), Tensor(normal(6, 8)))
    assert kinds(plan) == [("forward", "all_reduce")] * 2 + [("backward", "all_reduce")]
    assert plan.bytes_per_rank == 3 * 2 * 6 * 8 * 4 * 3 // 4
    assert {c.source for c in plan.collectives} == {
        f"test_plans.py:{Mlp.construct.__code__.co_firstlineno + 2}"
    }
    assert plan.parameter_bytes_per_rank == 4 * 8 * 8 * 4 // 4
    products = [op for op in plan.ops if op.name == "MatMul"]
    assert [op.flops for op in products] == [n * 2 * 6 * 8 * 2 for n in (2, 3, 3, 3)]
    assert products[0].strategy == ((1, 1), (4, 1))
    assert "f32[6, 8/4], f32[8, 8/4] -> f32[6, 8] sum of 4" in str(plan)


def test_explain_equals_a_real_run_on_every_rank():
    def run():
        net, x = Mlp(2), Tensor(normal(3, 8, seed=ms.communication.get_rank()))
        net.layers[1].matmul.shard(((3, 2), (1, 2)))
        step = trainer(net).set_train()
        planned = ms.explain(step, x)
        with ms.record() as real:
            step(x)
        assert [(c.kind, c.phase, c.bytes) for c in planned.collectives] == [
            (c.kind, c.phase, c.bytes) for c in real.collectives
        ]
        assert ms.explain(step, x).bytes_per_rank == real.bytes_per_rank > 0

    on_ranks(run, 6, dataset_strategy="data_parallel")


def test_a_thousand_devices_and_huge_weights_need_no_memory():
    plan_for(1024, global_rank=1023)
    net = Mlp(1024, width=2**20)
    plan = ms.explain(trainer(net), initializer(0, (4, 2**20)))
    assert plan.parameter_bytes_per_rank == 4 * 2**40 * 4 // 1024
    assert all(p.has_init for p in net.get_parameters())


def test_compile_fills_the_layouts_and_saves_the_plan(tmp_path):
    plan_for(8)
    ms.set_context(save_graphs=True, save_graphs_path=str(tmp_path / "plans"))
    matmul = P.MatMul(transpose_b=True).shard(((2, 1), (4, 1)))
    net = Fn(lambda self, x: self.matmul(x, self.w), matmul=matmul, w=normal(64, 32))
    assert _cell_graph_executor.compile(net, Tensor(normal(16, 32)), phase="train") == (
        "train",
        True,
    )
    assert net.parameter_layout_dict["w"] == ([2, 4], [0, -1], [16, 32], 0, True, "")
    assert net.w.to_local().shape == (64, 32)
    assert "MatMul" in (tmp_path / "plans" / "plan_Fn_rank0.txt").read_text()


def test_a_real_first_call_saves_its_plan(tmp_path):
    ms.set_context(save_graphs=True, save_graphs_path=str(tmp_path))
    on_ranks(lambda: trainer(Mlp(2))(Tensor(normal(6, 8))), 2)
    assert "3 collectives" in (tmp_path / "plan_TrainOneStepCell_rank1.txt").read_text()


def test_per_rank_programs_are_planned_but_not_verified():
    ms.set_auto_parallel_context(parallel_mode="data_parallel", device_num=8)
    step = trainer(Fn(lambda self, x: P.AllGather()(x @ self.w), w=normal(8, 4)))
    plan = ms.explain(step, Tensor(normal(2, 8)))
    assert kinds(plan) == [
        ("forward", "all_gather"),
        ("backward", "reduce_scatter"),
        ("backward", "all_reduce"),
    ]
    for mode in ("data_parallel", "semi_auto_parallel", "stand_alone"):
        ms.set_auto_parallel_context(parallel_mode=mode)
        with pytest.raises(NotImplementedError, match="no meaning on one device"):
            ms.verify(step, Tensor(normal(2, 8)))


@pytest.mark.parametrize("options", [{}, {"dataset_strategy": "data_parallel"}])
def test_verify_leaves_the_net_alone(options):
    plan_for(4, **options)
    net = Fn(
        lambda self, ids: self.mlp(self.drop(self.table(ids)).sum(1)),
        mlp=Mlp(4),
        drop=nn.Dropout(0.8),
        table=nn.EmbeddingLookup(9, 8, slice_mode="table_row_slice"),
    )
    ids, before = Tensor(np.array([[0, 8], [3, 3], [1, 5]])), net.mlp.layers[0].weight.asnumpy()
    for candidate in (
        net,
        trainer(net),
        Fn(lambda self, x: ms.grad(self.net, None, self.net.trainable_params())(x), net=net),
    ):
        report = ms.verify(candidate, ids)
        assert report.ok and report.op is None, report
    close(net.mlp.layers[0].weight, before, 0, 0)
    assert net.table.embedding_table.has_init


def test_verify_finds_code_that_depends_on_the_sharding():
    plan_for(2)

    def construct(self, x):
        h = self.relu(x)
        return h * h.to_local().shape[0]

    report = ms.verify(Fn(construct, relu=P.ReLU().shard(((2, 1),))), Tensor(normal(4, 3)))
    assert (report.ok, report.op) == (False, "mul")
    assert report.source == f"test_plans.py:{construct.__code__.co_firstlineno + 2}"


def test_verify_takes_equal_nans_as_equal():
    plan_for(2)
    assert ms.verify(Fn(lambda _, x: P.Log().shard(((2, 1),))(x)), Tensor(normal(4, 3))).ok


def test_verify_allows_for_a_net_that_magnifies_rounding():
    plan_for(4)
    net = Fn(
        lambda self, x: 1 / self.matmul(x, self.w),
        matmul=P.MatMul().shard(((1, 4), (4, 1))),
        w=normal(64, 96),
    )
    assert ms.verify(net, Tensor(normal(96, 64))).ok


scale = ms.Parameter(normal(3))


def test_verify_copies_closures_but_not_globals():
    plan_for(2)
    net = Mlp(2)
    optimizer, before = nn.SGD(net.trainable_params()), net.layers[0].weight.asnumpy()
    grad = ms.grad(net, None, optimizer.parameters)
    assert ms.verify(lambda x: optimizer(grad(x)), Tensor(normal(4, 8))).ok
    close(net.layers[0].weight, before, 0, 0)
    assert ms.verify(Fn(lambda self, x: x * self.scale, scale=normal(3)), Tensor(normal(4, 3))).ok
    with pytest.raises(ms.ParallelError, match="cannot copy scale"):
        ms.verify(lambda x: x * scale, Tensor(normal(4, 3)))


def test_verify_does_not_blame_a_strategy_for_an_index_that_one_device_refuses():
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    with pytest.raises(NotImplementedError, match=r"(?s)index 9 .*nothing to verify"):
        ms.verify(nn.Embedding(4, 2), Tensor(np.array([1, 9])))


def test_a_dry_run_changes_nothing_and_reads_no_values():
    def construct(self, ids):
        self.last = self.norm(F.embedding(ids, self.plain))
        self.seen.append(1)
        self.steps += 1
        return self.fc(self.last) * (2 if self.limit.sum() > 1 else 3) + torch.randn(1)

    net = Fn(
        construct, norm=torch.nn.BatchNorm1d(8), fc=nn.Dense(8, 4), limit=Tensor([1, 2]), seen=[]
    )
    net.plain, net.steps, net.last = torch.tensor(normal(6, 8)), torch.zeros(()), None
    step = nn.TrainOneStepCell(net, nn.Adam(net.fc.trainable_params()))
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    generator = torch.get_rng_state()
    plan = ms.explain(step, Tensor([0, 5, 2, 2]))
    assert not any(op.fallback for op in plan.ops)
    assert net.norm.num_batches_tracked == net.steps == step.optimizer.global_step == 0
    assert net.last is None and not net.seen and not net.norm.running_mean.any()
    assert net.fc.weight.has_init and torch.equal(generator, torch.get_rng_state())
    for read in (
        lambda x: x.sum().item(),
        lambda x: x.asnumpy(),
        lambda x: x.nonzero(),
        lambda x: 1 if x[0, 0] > 0 else 0,
    ):
        with pytest.raises(ms.ParallelError, match=r"test_plans\.py:\d+ needs a tensor's values"):
            ms.explain(read, Tensor(normal(6, 8)))
