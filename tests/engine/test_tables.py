"""Embedding tables: every way to shard them, their sparse gradients, and optimizers on those."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.communication import get_group_size, get_rank
from mstorch.ops import operations as P
from support import Fn, close, cut, leaf, matches, normal, on_ranks

TABLE = normal(24, 5)
# Column c keeps to rows 2c and 2c + 1, so the ids fit field blocks on 2, 3 and 4 ranks.
_rng = np.random.default_rng(0)
BATCHES = [
    _rng.integers(0, high, (n, 12)) + 2 * np.arange(12)
    for n, high in ((12, 2), (5, 1), (0, 2), (1, 2))
]
MODES = ["batch_slice", "table_row_slice", "table_column_slice", "field_slice"]


def adam(w, g, s, t):
    s[0], s[1] = 0.9 * s[0] + 0.1 * g, 0.999 * s[1] + 0.001 * g * g
    return w - 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * s[0] / (np.sqrt(s[1]) + 1e-8)


def momentum(w, g, s, t):
    s[0] = 0.9 * s[0] + g
    return w - 0.1 * s[0]


def adagrad(w, g, s, t, l1=0.0, l2=0.0):
    s[0] += g * g
    rate = 0.1 / np.sqrt(0.1 + s[0])
    return np.sign(w - rate * g) * np.maximum(abs(w - rate * g) - rate * l1, 0) / (1 + rate * l2)


def ftrl(w, g, s, t):
    before, after = np.sqrt(0.1 + s[0]), np.sqrt(0.1 + s[0] + g * g)
    s[0], s[1] = s[0] + g * g, s[1] + g - (after - before) / 0.1 * w
    return np.where(abs(s[1]) > 0.5, (np.sign(s[1]) * 0.5 - s[1]) / (after / 0.1 + 0.4), 0)


OPTIMIZERS = {  # how to make it, its formula, and whether it updates only the listed rows
    "SGD": (lambda p, **k: nn.SGD(p, 0.1, **k), lambda w, g, s, t: w - 0.1 * g, True),
    "Momentum": (lambda p, **k: nn.Momentum(p, 0.1, 0.9, **k), momentum, False),
    "Adam": (lambda p, **k: nn.Adam(p, 0.1, **k), adam, False),
    "LazyAdam": (lambda p, **k: nn.LazyAdam(p, 0.1, **k), adam, True),
    "Adagrad": (lambda p, **k: nn.Adagrad(p, learning_rate=0.1, **k), adagrad, True),
    "ProximalAdagrad": (
        lambda p, **k: nn.ProximalAdagrad(p, 0.1, 0.1, 0.3, 0.2, **k),
        lambda *a: adagrad(*a, 0.3, 0.2),
        True,
    ),
    "FTRL": (lambda p, **k: nn.FTRL(p, 0.1, 0.1, l1=0.5, l2=0.2, **k), ftrl, True),
}


def scale_for(ids):
    return normal(*ids.shape, 5, seed=1)


def numpy_training(name):
    _, formula, lazy = OPTIMIZERS[name]
    table, state = TABLE.astype(np.float64), np.zeros((2, *TABLE.shape))
    for t, ids in enumerate(BATCHES, 1):
        grad = np.zeros_like(table)
        np.add.at(grad, ids, scale_for(ids) / 2 + 0.05 * table[ids])
        rows = np.unique(ids) if lazy else np.arange(len(table))
        part = state[:, rows]
        table[rows] = formula(table[rows], grad[rows], part, t)
        state[:, rows] = part
    return table


def lookup_in(mode, **options):
    blocks = (24 // get_group_size(),) * get_group_size()
    return nn.EmbeddingLookup(
        24, 5, Tensor(TABLE), slice_mode=mode, manual_shapes=blocks, **options
    )


def train(lookup, name, sliced, how="step"):
    net = Fn(lambda self, ids, scale: (self.lookup(ids) * scale).sum(), lookup=lookup)
    optimizer = OPTIMIZERS[name][0](net.trainable_params(), weight_decay=0.05, loss_scale=2.0)
    step = nn.TrainOneStepCell(net, optimizer)
    for ids in BATCHES:
        inputs = ids, scale_for(ids)
        inputs = [
            Tensor(np.array_split(a, get_group_size())[get_rank()] if sliced else a) for a in inputs
        ]
        if how == "step":
            step(*inputs)
        elif how == "backward":  # in two halves, which accumulate
            net.zero_grad()
            for half in (slice(0, 6), slice(6, 12)):
                net(*(x[:, half] for x in inputs)).backward()
            optimizer([lookup.embedding_table.grad])
        else:
            grad = ms.grad(net, None, lookup.embedding_table)
            first, second = (
                grad(*(x[:, half] for x in inputs)) for half in (slice(0, 6), slice(6, 12))
            )
            total = ops.addn([first * 4, second * Tensor(4.0)]) / 4
            optimizer(nn.DistributedGradReducer(net.trainable_params())([total]))
    assert all(slot[0].sharding is lookup.embedding_table.sharding for slot in optimizer._slots)
    return lookup.embedding_table


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("mode", MODES)
def test_slice_modes_and_optimizers(mode, name):
    for world, sliced, target in (
        (2, False, "CPU"),
        (3, True, "DEVICE"),
        (4, True, "CPU"),
        (4, False, "DEVICE"),
    ):
        matches(
            lambda s=sliced, t=target: train(lookup_in(mode, target=t), name, s),
            numpy_training(name),
            world,
            full_batch=not sliced,
        )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_device_and_data_parallel(name):
    close(train(lookup_in("batch_slice"), name, False), numpy_training(name))
    matches(
        lambda: train(lookup_in("batch_slice"), name, True),
        numpy_training(name),
        3,
        mode="data_parallel",
    )


@pytest.mark.parametrize(
    "strategy", [((2, 2), (1, 1)), ((2, 1), (2, 1)), ((1, 2), (1, 2)), ((2, 1), (1, 1))]
)
@pytest.mark.parametrize("how", ["step", "backward", "sum"])
def test_two_way_sharding_and_accumulation(strategy, how):
    def run():
        lookup = lookup_in("batch_slice")
        lookup.embeddinglookup.shard(strategy)
        return train(lookup, "LazyAdam", True, how)

    matches(run, numpy_training("LazyAdam"), 4, full_batch=False)


def test_reducer_after_accumulation_in_data_parallel():
    matches(
        lambda: train(lookup_in("batch_slice"), "FTRL", True, "sum"),
        numpy_training("FTRL"),
        2,
        mode="data_parallel",
    )


def test_a_table_that_only_one_rank_looks_up():
    def run():
        def construct(self, x):
            rows = P.SparseGatherV2()(self.table, Tensor([3, 3]), 0).sum() if get_rank() else 0
            return (self.w * x).sum() + rows

        net = Fn(construct, table=TABLE, w=normal(2))
        step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params()), return_grad=True)
        grad = step(Tensor(normal(2, seed=get_rank())))[1]["table"]
        return grad.indices, grad.values

    matches(run, [np.array([3, 3]), np.array([[2] * 5, [0] * 5])], 2, mode="data_parallel")


@pytest.mark.parametrize("dense_use", [False, True])
@pytest.mark.parametrize("second", [((1, 4), (1,)), ((1, 1), (4,)), ((4, 1), (1,))])
def test_a_table_with_several_uses_and_clipping(second, dense_use):
    ids, w = np.array([3, 20, 3, 7, 3, 11, 0, 20]), normal(5, 2)

    def loss(table, w, first, second):
        total = (first(table, ids) @ w).square().sum() + second(table, ids[::-1] // 2).exp().sum()
        return total + (table @ w).sum() if dense_use else total

    leaves = leaf(TABLE), leaf(w)
    loss(*leaves, lambda t, i: t[i], lambda t, i: t[i]).backward()
    torch.nn.utils.clip_grad_norm_(leaves, 0.5)

    def run():
        gathers = [P.SparseGatherV2().shard(s) for s in (((2, 2), (1,)), second)]
        uses = [lambda t, i, g=g: g(t, Tensor(i), 0) for g in gathers]
        net = Fn(lambda self: loss(self.table, self.w, *uses), table=TABLE, w=w)
        grads = ops.clip_by_global_norm(ms.grad(net, None, net.trainable_params())(), 0.5)
        assert isinstance(grads[0], ms.RowTensor) != dense_use
        if not dense_use:
            close(np.sort(grads[0].indices.asnumpy()), np.sort([*ids, *ids // 2]))
        return grads

    matches(run, [t.grad for t in leaves], 4)


@pytest.mark.parametrize(
    ("attribute", "value", "ids", "rows"),
    [
        ("manual_split", (4, 20), [[3, 0, 4, 23]], [[3, 0, 4, 23]]),
        ("manual_split", ((4, 0), (30, 4)), [[3, 0, 4, 23]], [[3, 0, 4, 23]]),
        ("manual_split_with_offset", ((4, 100), (20, 0)), [[103, 100, 0, 19]], [[3, 0, 4, 23]]),
        ("manual_split", (4, 20), [3, 1, 23, 5], [3, 1, 23, 5]),
    ],
)
@pytest.mark.parametrize("primitive", [P.Gather, P.SparseGatherV2, P.EmbeddingLookup])
def test_manual_split_forms(primitive, attribute, value, ids, rows):
    table = leaf(TABLE)
    want = [
        table[np.array(rows)] ** 2,
        *torch.autograd.grad((table[np.array(rows)] ** 2).sum(), table),
    ]

    def run():
        gather = (
            primitive().add_prim_attr(attribute, value).shard(((2, 2), (1, 2)[-np.ndim(ids) :]))
        )
        with ms.record() as plan:
            result = ms.value_and_grad(
                lambda t: gather(t, Tensor(ids), 0) ** 2, None, (t := ms.Parameter(TABLE))
            )(t)
        assert not [c for c in plan.collectives if c.phase == "forward"]
        return result

    close(run(), want)
    matches(run, want, 4)


def test_a_table_as_an_input_gets_rows_that_refuse_a_wrong_second_order():
    def run():
        gather = P.SparseGatherV2().shard(((1, 1), (2,)))
        inner = ms.grad(lambda table: gather(table, Tensor([4, 4, 1]), 0).square())
        table = ms.Parameter(TABLE)
        of_weight = ms.grad(lambda: gather(table, Tensor([4, 4, 1]), 0).square(), None, table)
        with pytest.raises(ms.ParallelError, match="differentiated again"):
            ms.grad(lambda: of_weight().to_dense(), None, table)()
        return Fn(lambda _, table: inner(table), gather=gather)(Tensor(TABLE))

    matches(run, 2 * TABLE * np.bincount([4, 4, 1], minlength=24)[:, None], 2)


def test_the_one_input_spelling_and_offsets():
    ids = np.array([-1, 3, 26, 27, 9, 2, 4, 4])
    inside = ((ids >= 3) & (ids < 27))[:, None]

    def run():
        gather = P.GatherV2().shard(((2, 2),)).add_prim_attr("data_parallel", True)
        lookup = P.EmbeddingLookup().shard(((4, 1), (1,)))
        return gather(Tensor(TABLE), Tensor(ids % 24 - 24), 0), lookup(
            Tensor(TABLE), cut(ids, 4), 3
        )

    matches(run, [TABLE[ids % 24], TABLE[(ids - 3) % 24] * inside], 4)


@pytest.mark.parametrize("sliced", [False, True])
def test_each_needed_row_crosses_once_whatever_the_height(sliced):
    def sent(height):
        ids = np.array([[1, 1, height - 1, height - 1, height - 2], [2, 2, 2, height - 1, 1]])
        lookup = nn.EmbeddingLookup(height, 8, slice_mode="table_row_slice")
        step = nn.TrainOneStepCell(lookup, nn.LazyAdam(lookup.trainable_params())).set_train()
        inputs = Tensor(ids[get_rank()][None] if sliced else ids)
        with ms.record() as plan:
            step(inputs)
        ms.set_auto_parallel_context(dataset_strategy="data_parallel" if sliced else "full_batch")
        assert plan.bytes_per_rank <= ms.explain(step, inputs).bytes_per_rank < 1000
        return [(c.kind, c.bytes) for c in plan.collectives]

    # Two distinct rows go each way, with an id and a count each if the other rank lacks the ids.
    want = [["all_to_all", 2 * 16]] * sliced + [["all_to_all", 2 * 8 * 4]] * 2
    for height in (10, 200_000):
        assert on_ranks(lambda h=height: sent(h), 2, full_batch=not sliced) == [want, want]


@pytest.mark.parametrize("mode", MODES)
def test_max_norm(mode):
    table, ids = leaf(TABLE), BATCHES[0]
    out = table[ids] * (1.5 / table[ids].norm(dim=-1, keepdim=True).clamp(min=1.5))

    def run():
        lookup = lookup_in(mode, max_norm=1.5)
        return ms.value_and_grad(lookup, None, lookup.embedding_table)(Tensor(ids))

    matches(run, [out, *torch.autograd.grad(out.sum(), table)], 4)


def test_embedding_with_a_padding_row():
    def run():
        ms.set_seed(0)
        embedding = nn.Embedding(9, 4, padding_idx=7)
        embedding.gather.shard(((2, 2), (1,)))
        out, grad = ms.value_and_grad(embedding, None, embedding.embedding_table)(
            Tensor([[7, 1], [8, 7]])
        )
        assert not out.asnumpy()[0, 0].any() and out.asnumpy()[1, 0].all()
        return out, grad[:, 0]

    matches(run, [run()[0], np.bincount([7, 1, 8, 7])], 4)


@pytest.mark.parametrize("operator", ["SUM", "MEAN", "MAX"])
@pytest.mark.parametrize("mode, world", [*((mode, 3) for mode in MODES), ("table_row_slice", 4)])
def test_multi_field_lookup(mode, world, operator):
    ids, fields = BATCHES[0], BATCHES[0] % 3 * (np.arange(12) > 0)[:, None]
    weights = normal(12, 12) * (normal(12, 12, seed=1) > -0.5)
    table, pooled = leaf(TABLE), []
    for row, w, field in zip(ids, torch.tensor(weights), fields):
        for f in range(3):
            chosen = torch.tensor(field == f) & (w != 0)
            rows = table[row][chosen] * w[chosen, None]
            total = rows.sum(0) / (w[chosen].abs().sum() if operator == "MEAN" and len(rows) else 1)
            pooled.append(rows.amax(0) if operator == "MAX" and len(rows) else total)
    out = torch.stack(pooled).view(12, 3, 5)

    def run():
        lookup = nn.MultiFieldEmbeddingLookup(
            24, 5, 3, Tensor(TABLE), slice_mode=mode, operator=operator
        )
        both = ms.value_and_grad(lambda *a: lookup(*a).square(), None, lookup.embedding_table)
        with ms.record() as plan:
            value, grad = both(Tensor(ids), Tensor(weights), Tensor(fields))
        if (mode, world, operator) == ("table_row_slice", 3, "SUM"):  # Only pooled rows cross.
            assert [(c.kind, c.bytes) for c in plan.collectives][:1] == [
                ("reduce_scatter", 8 * 3 * 5 * 4)
            ]
        assert isinstance(grad, ms.RowTensor)
        return value, grad

    matches(run, [out.square(), *torch.autograd.grad(out.square().sum(), table)], world)


@pytest.mark.parametrize(
    "mode, sliced, want",
    [
        ("table_row_slice", False, [2 * 32, 2 * 32]),  # two rows each way
        ("table_row_slice", True, [2 * 16, 2 * 32, 2 * 32]),  # first their ids and counts
        ("table_column_slice", False, [4 * 4, 4 * 4]),  # four rows' norms
        ("batch_slice", False, [4 * 16, 4 * 32]),  # four gradient rows, with ids and counts
    ],
)
def test_a_pooled_lookup_sends_and_updates_each_distinct_row_once(mode, sliced, want):
    table, rng = normal(10, 8), np.random.default_rng(0)
    inputs = rng.choice([1, 3, 6, 8], (40, 6)), normal(40, 6), rng.integers(0, 3, (40, 6))

    def run():
        lookup = nn.MultiFieldEmbeddingLookup(
            10, 8, 3, Tensor(table), slice_mode=mode, max_norm=2.0
        )
        optimizer = nn.Adagrad(lookup.trainable_params(), learning_rate=0.1, weight_decay=0.01)
        own = [np.split(a, get_group_size())[get_rank()] if sliced else a for a in inputs]
        with ms.record() as plan:
            nn.TrainOneStepCell(lookup, optimizer).set_train()(*map(Tensor, own))
        return lookup.embedding_table, [c.bytes for c in plan.collectives]

    ((alone, _),) = on_ranks(run, 1, "stand_alone")
    for trained, sent in on_ranks(run, 2, full_batch=not sliced):
        close(trained, alone)
        assert sent == want


def test_embedding_bag_sends_each_distinct_row_once():
    table, ids = leaf(normal(10, 8)), np.random.default_rng(0).choice([1, 3, 6, 8], (40, 6))
    out = torch.nn.functional.embedding_bag(torch.tensor(ids), table)

    def run():
        rows = cut(table.detach(), 2, 1).requires_grad_()
        with ms.record() as plan:
            bags = torch.nn.functional.embedding_bag(Tensor(ids), rows)
        assert [c.bytes for c in plan.collectives] == [2 * 32]
        return bags, *torch.autograd.grad(bags.square().sum(), rows)

    matches(run, [out, *torch.autograd.grad(out.square().sum(), table)], 2)


def test_unique_and_segments_against_numpy():
    ids, data = np.array([5, 1, 5, -1, 1, 0, 3], np.int32), normal(7, 3)
    groups = [data[ids == s] for s in range(6)]
    lowest = np.finfo(np.float32).min

    def run():
        primitives = (
            P.UnsortedSegmentSum,
            P.UnsortedSegmentProd,
            P.UnsortedSegmentMax,
            P.UnsortedSegmentMin,
        )
        reduced = [p().shard(((2, 2), (2,)))(Tensor(data), Tensor(ids), 6) for p in primitives]
        return P.Unique().shard(((4,),))(Tensor(ids)), reduced

    formulas = (
        lambda g: g.sum(0),
        lambda g: g.prod(0),
        lambda g: g.max(0, initial=lowest),
        lambda g: g.min(0, initial=-lowest),
    )
    want = [np.array([5, 1, -1, 0, 3]), np.array([0, 1, 0, 2, 1, 3, 4])]
    matches(run, [want, [np.stack([f(g) for g in groups]) for f in formulas]], 4)


def test_torchs_own_embedding_and_hooks_on_a_table():
    ids, table = torch.tensor(BATCHES[1]), leaf(TABLE)
    torch.nn.functional.embedding(ids, table, padding_idx=2).square().sum().backward()

    def run():
        weight, seen = ms.Parameter(TABLE), []
        P.Neg().shard(((2, 2),))(weight)
        weight.register_hook(lambda grad: seen.append(grad.asnumpy()))
        torch.nn.functional.embedding(
            ids, weight, padding_idx=2, sparse=True
        ).square().sum().backward()
        assert weight.grad.is_sparse
        torch.optim.SGD([weight], 1.0).step()
        return seen[0], weight

    matches(run, [table.grad, table - table.grad], 4)
