"""Layouts, `shard`, `AutoParallel`, micro-batches, recomputation and compiler directives."""

import copy
import importlib
import pickle

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.communication import get_group_size, get_rank
from mstorch.nn.utils import no_init_parameters
from mstorch.parallel import Layout
from mstorch.parallel.auto_parallel import AutoParallel
from mstorch.parallel.nn import GradAccumulation, MicroBatchInterleaved
from support import Fn, close, kinds, matches, normal, on_ranks, same_as_one_device

CUBE, SQUARE = Layout((2, 2, 2), ("dp", "sp", "mp")), Layout((2, 4), ("x", "y"))
X, W = normal(6, 10), normal(10, 5)


def product(matmul):
    net = Fn(lambda s, x: s.matmul(x, s.w), w=W, matmul=matmul)
    return net, ms.value_and_grad(net, 0, net.w)(Tensor(X))


@pytest.mark.parametrize(
    "strategy",
    [
        (CUBE("mp", ("sp", "dp")), CUBE(("sp", "dp"), "None")),
        (CUBE("dp", "mp"), CUBE("mp", "sp")),
        (CUBE("dp", "mp"), CUBE("sp", "dp")),  # Equal counts on other axes still have a meaning.
        (Layout((2,), ("a",))("None", "a"), (2, 2)),
        (
            Layout((8, 2), ("a", "interleaved_parallel"))(("a", "interleaved_parallel"), "None"),
            (1, 1),
        ),
    ],
    ids=str,
)
def test_a_strategy_of_layouts_gives_the_product(strategy):
    want = [X @ W, [np.ones((6, 5)) @ W.T, X.T @ np.ones((6, 5))]]
    matches(lambda: product(ops.MatMul().shard(strategy))[1], want, 8)


def test_a_layout_says_which_rank_holds_which_block():
    def run():
        matmul = ops.MatMul().shard(
            (CUBE("None", ("mp", "dp")), CUBE(("mp", "dp"), "None")), (CUBE("None", "sp"),)
        )
        net, (out, _) = product(matmul)
        return net.w.to_local(), out.to_local()

    for rank, (w, out) in enumerate(on_ranks(run, 8)):
        dp, sp, mp = np.unravel_index(rank, (2, 2, 2))
        close(w, W[3 * (2 * mp + dp) :][:3])
        close(out, (X @ W)[:, 3 * sp :][:, :3])


def test_only_enable_nd_tp_lets_the_inputs_split_a_dimension_differently():
    strategy = SQUARE("None", ("x", "y")), SQUARE("x", "y")

    def run():
        with ms.record() as plan:
            net, values = product(ops.MatMul().add_prim_attr("enable_nd_tp", True).shard(strategy))
        assert net.w.sharding.counts == (2, 4)
        assert ("forward", "all_gather") not in kinds(plan)  # The weight stays where it is.
        return values[0]

    matches(run, X @ W, 8)
    with pytest.raises(ms.StrategyError, match="split in 8 in input 0 and in 2"):
        on_ranks(lambda: product(ops.MatMul().shard(strategy)), 8)
    with pytest.raises(ms.StrategyError, match="8 devices"):
        on_ranks(lambda: product(ops.MatMul().shard((CUBE("dp", "None"), (1, 1)))), 4)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: Layout([2, 2], ("a", "b")), TypeError),
        (lambda: Layout((2, 2), ("a", "a")), ValueError),
        (lambda: Layout((2, 2), ("a", "None")), ValueError),
        (lambda: Layout((2, 2), ("a", "b"), [3, 2, 1, 0]), ValueError),
        (lambda: CUBE("dp", "tp"), ValueError),
        (lambda: CUBE("dp", ("dp", "mp")), ValueError),
        (lambda: ops.ReLU().shard((CUBE,)), TypeError),
        (lambda: nn.ReLU().shard([(2, 1)]), TypeError),
        (lambda: AutoParallel(nn.ReLU(), "auto"), ValueError),
        (lambda: AutoParallel(nn.ReLU()).hsdp(optimizer_level="level4"), ValueError),
        (lambda: AutoParallel(nn.ReLU()).pipeline(2, scheduler="seqvpp"), ValueError),
        (lambda: ms.set_auto_parallel_context(grad_accumulation_step=2), NotImplementedError),
        (lambda: GradAccumulation(nn.ReLU(), 0), ValueError),
        (lambda: GradAccumulation(nn.ReLU(), 7)(Tensor(X)), ValueError),
    ],
)
def test_bad_arguments_are_refused(make, error):
    with pytest.raises(error):
        make()


def test_a_layout_describes_itself_and_survives_copying():
    assert CUBE("mp", ("sp", "dp"), "None").to_dict()["tensor_map"] == (0, (1, 2), -1)
    relu = ops.ReLU().shard((CUBE("mp", "dp"),))
    for twin in (copy.deepcopy(relu), pickle.loads(pickle.dumps(relu))):
        assert twin._strategy.key == relu._strategy.key
    assert relu._strategy.key != ops.ReLU().shard((CUBE("dp", "mp"),))._strategy.key


class Outer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.block = nn.SequentialCell(nn.Dense(10, 8, activation="relu"), nn.Dense(8, 4))
        plan = {"self.block.1.weight": (4, 1)}
        self.sharded = self.block.shard(((1, 2),), ((2, 2),), parameter_plan=plan)

    def construct(self, x):
        return self.sharded(x)


def test_cell_shard_fixes_the_edges_and_renames_nothing():
    def run():
        ms.set_seed(0)
        net = Outer().set_train()
        out, grads = ms.value_and_grad(net, None, net.trainable_params())(Tensor(X))
        assert list(net.state_dict()) == [p.name for p in net.trainable_params()]
        if get_group_size() > 1:
            assert (out.sharding.counts, net.block[1].weight.sharding.counts) == ((2, 2), (4, 1))
        return out, grads

    same_as_one_device(run, 4)


def test_shard_of_a_function_is_a_root_call_that_takes_rows():
    def run():
        seen = []

        def square(x, power):
            seen.append(x.sharding.counts)
            return x**power

        out = ms.shard(square, ((1, 2),))(Tensor(X[3 * get_rank() :][:3]), 2)
        assert seen == [(1, 2)]
        assert ms.reshard(out, Layout((2,), ("a",))("a", "None")).sharding.counts == (2, 1)
        return out

    matches(run, X**2, 2, dataset_strategy="data_parallel")
    with pytest.raises(ms.StrategyError, match="has 1 inputs, and a strategy for 2"):
        on_ranks(lambda: ms.shard(ops.relu, ((1, 2), (2, 1)))(Tensor(X)), 2)


def test_a_layout_as_dataset_strategy_says_which_block_a_rank_passes():
    def run():
        row, column = divmod(get_rank(), 2)
        return Fn(lambda _, x: 2 * x)(Tensor(X[3 * column :][:3, 5 * row :][:, :5]))

    matches(run, 2 * X, 4, dataset_strategy=(Layout((2, 2), ("a", "b"))("b", "a"),))


def fit(form):
    """Three steps on this rank's rows, with no context."""
    ms.set_seed(0)
    with no_init_parameters():
        net = nn.SequentialCell(nn.Dense(10, 8, activation="relu"), nn.Dense(8, 10))
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    net[0].matmul.shard(((1, 1), (get_group_size(), 1)))
    loss = nn.WithLossCell(net, nn.MSELoss())

    def by_hand(x, y, forward=loss):
        value, grads = ms.value_and_grad(forward, None, optimizer.parameters)(x, y)
        optimizer(grads)
        return value

    wrapped = AutoParallel(by_hand if form == "function" else loss)
    wrapped.hsdp(threshold=0, optimizer_level="level3")
    step = {
        "function": wrapped,
        "step": nn.TrainOneStepCell(wrapped, optimizer),
        "gradient": lambda x, y: by_hand(x, y, wrapped),
    }[form]
    x = Tensor(np.array_split(X, get_group_size())[get_rank()])
    losses = [step(x, x) for _ in range(3)]
    assert ms.get_auto_parallel_context("parallel_mode") == "stand_alone"
    assert net[0].weight.sharding.counts == (get_group_size(), 1)
    assert net[1].bias.sharding.counts[0] == (2 if get_group_size() == 2 else 1)
    return losses, net.trainable_params()


@pytest.mark.parametrize("form", ["function", "step", "gradient"])
def test_auto_parallel_needs_no_context(form):
    (want,) = on_ranks(lambda: fit(form), 1, "stand_alone")
    matches(lambda: fit(form), want, 2, mode="stand_alone")


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(("reduction", "want"), [("sum", 8.0), ("mean", 4.5)])
def test_u24_micro_batches_add_their_losses(world, reduction, want):
    logits = np.stack([np.zeros(4), np.log(np.expm1([1.0, 2, 3, 4]))], 1).astype(np.float32)
    labels = np.array([0, -100, 0, 0])

    def run():
        net = GradAccumulation(nn.CrossEntropyLoss(reduction=reduction), 2)
        return net(*(Tensor(np.split(a, world)[get_rank()]) for a in (logits, labels)))

    matches(run, want, world, dataset_strategy="data_parallel")


@pytest.mark.parametrize("wrapper", [GradAccumulation, MicroBatchInterleaved])
@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("mode", ["semi_auto_parallel", "data_parallel"])
def test_accumulation_gives_the_batch_gradient_with_one_mirror(wrapper, direct, mode):
    x, w = normal(12, 10), torch.tensor(W, requires_grad=True)
    loss = torch.tanh(torch.tensor(x) @ w).sum()
    loss.backward()

    def run():
        events = []

        def construct(self, x):
            events.append("forward")
            y = x @ self.w
            y.register_hook(lambda _: events.append("backward"))
            return ops.tanh(y).sum()

        net = wrapper(Fn(construct, w=W), 3)
        optimizer = nn.SGD(net.trainable_params(), 1.0)
        step = nn.TrainOneStepCell(net if direct else Fn(lambda s, x: s.net(x), net=net), optimizer)
        with ms.record() as plan:
            step(Tensor(np.split(x, 2)[get_rank()]))
        assert [c.bytes for c in plan.collectives if c.phase == "backward"] == [W.nbytes]
        assert events[1] == ("backward" if direct else "forward")
        return net.network.w

    matches(run, W - w.grad.numpy(), 2, mode=mode, dataset_strategy="data_parallel")


def test_accumulation_gives_inputs_transposed_weights_and_tables_their_gradients():
    def run(parts):
        ms.set_seed(0)

        def construct(self, x, ids):
            return ((x @ self.w.T).square() * self.table(ids)).sum()

        net = Fn(construct, w=W.T.copy(), table=nn.EmbeddingLookup(7, 5))
        wrapped = GradAccumulation(net, parts) if parts else net
        ids = Tensor(np.array([0, 3, 3, 6, 0, 1]))
        value, (dx, (dw, rows)) = ms.value_and_grad(wrapped, 0, net.trainable_params())(
            Tensor(X), ids
        )
        dense = np.zeros((7, 5))
        np.add.at(dense, rows.indices.asnumpy(), rows.values.asnumpy())
        return value, dx, dw, dense

    (want,) = on_ranks(lambda: run(0), 1, "stand_alone")
    matches(lambda: run(4), want, 2)


@pytest.mark.parametrize("world", [1, 2])
def test_recomputation_keeps_masks_and_updates_statistics_once(world):
    def run(recompute):
        ms.set_seed(5)
        block = nn.SequentialCell(nn.Dense(10, 8), nn.BatchNorm1d(8), nn.Dropout(p=0.5), nn.Tanh())
        block[0].matmul.shard(((1, 1), (get_group_size(), 1)))
        runs = []
        block[0].register_forward_hook(lambda *_: runs.append(1))
        block.recompute(mode=recompute)
        step = nn.TrainOneStepCell(block, nn.SGD(block.trainable_params())).set_train()
        outputs = [step(Tensor(X)) for _ in range(2)]
        assert len(runs) == 2 + 2 * recompute
        return outputs, list(block.get_parameters())

    (want,) = on_ranks(lambda: run(False), 1, "stand_alone")
    matches(lambda: run(True), want, world)


def test_jit_is_one_parallel_call():
    def run():
        @ms.jit(jit_level="O1")
        def total(x):
            return x.sum()

        return total(Tensor(X[3 * get_rank() :][:3]))

    matches(run, X.sum(), 2, dataset_strategy="data_parallel")


def test_hyper_map_chooses_a_body_by_type():
    scale = ops.MultitypeFuncGraph("scale")
    scale.register("Number", "Tensor")(lambda factor, x: x * factor)
    scale.register("Number", "Number")(lambda factor, x: -factor * x)
    got = ops.HyperMap()(ops.partial(scale, 2), (Tensor(X), (3, Tensor(W))))
    close(got, [2 * X, [-6, 2 * W]])
    assert ops.Map(len)(((1, 2), (3,))) == (2, 1)
    with pytest.raises(ValueError, match="no body for"):
        scale("a", 1)


def test_a_name_that_is_lacking_says_so():
    with pytest.raises(ImportError, match=r"nn\.GraphCell is not implemented.*docs/"):
        from mstorch.nn import GraphCell  # noqa: F401
    with pytest.raises(AttributeError, match=r"docs/mindspore\.md.* Did you mean BatchMatMul"):
        ops.BatchMatmul()
    assert not hasattr(nn, "transformer")
    ms.compat.install()
    with pytest.raises(ModuleNotFoundError, match=r"mindspore\.nn\.transformer is not implemented"):
        importlib.import_module("mindspore.nn.transformer")
