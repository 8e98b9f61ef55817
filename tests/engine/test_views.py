"""Views, writes, strides and `out=` are those of one device, wherever the shards are."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mstorch as ms
from engine import random_programs
from support import close, cut, normal, on_ranks, whole

WORLD = 3


@torch.library.custom_op("tests::add_into", mutates_args=("total",))
def add_into(term: torch.Tensor, total: torch.Tensor) -> None:
    total.add_(term)


def doubles_its_second(a, b):
    """A library's function that has neither a schema nor a telling name."""
    if torch.overrides.has_torch_function((a, b)):
        return torch.overrides.handle_torch_function(doubles_its_second, (a, b), a, b)
    return a.sum() + b.mul_(2)


NAMES = {"copy": copy, "torch": torch, "F": F, "add_into": add_into, "doubles": doubles_its_second}


class Snippet(nn.Module):
    """`rows` and `columns` are sharded so, `total` is a partial sum, and `batch` is the input."""

    def __init__(self, text, sharded):
        super().__init__()
        self.text, self.shard = text, cut if sharded else lambda t, *_: t.clone()

    def forward(self, batch):
        rows, columns, terms = (torch.tensor(normal(*s)) for s in ((5, 4), (4, 6), (3, 5, 4)))
        values = {"rows": self.shard(rows, WORLD, 1), "columns": self.shard(columns, 1, WORLD)}
        values |= {"total": self.shard(terms, WORLD, 1, 1).sum(0), "batch": batch}
        values |= {"plain": torch.tensor(normal(5, 4, seed=1)), "r": None}
        values["three"] = self.shard(torch.tensor([1, 0, 2]), WORLD).sum()
        return run(self.text, values)


def run(text, values):
    names = NAMES | values
    exec(text, names)
    return {name: names[name] for name in values}


def outcome(text, inside, sharded):
    net, batch = Snippet(text if inside else "", sharded), torch.tensor(normal(6, 4))
    if sharded:
        ms.parallelize(net, {}, 1)
    values = net(batch) if inside else run(text, net(batch))
    return whole([batch, *(value for value in values.values() if value is not None)])


SNIPPETS = """
rows[0].zero_(); columns[:, 4].add_(1); columns.view(-1)[3:9].mul_(2)
rows.data[4].fill_(2); total[1].neg_(); rows.diagonal().add_(1)
for row in rows: row.add_(row.sum())
q, k = columns.chunk(2, -1); k.add_(q); columns.mul_(2)
a, b = rows[:3], rows[1:4]; a.add_(1); b.mul_(2); rows.sub_(1)
r = rows[0][1:].detach(); rows.add_(1); r.mul_(3)
r = rows[3]; rows.data = rows + 1; r = r * 1
rows.view(torch.int32).bitwise_and_(-256); rows.unfold(0, 2, 3).neg_()
z = torch.complex(rows, total); z.real = plain; z.imag[0] = 1; r = torch.view_as_real(z.conj() * 1)
batch.relu_(); batch[:, 0] = 1
r = [rows[:, :2].contiguous(), rows[:, 1:].flatten(), rows[::2].reshape(-1)]; rows.zero_()
r = [rows.contiguous(), rows.flatten(), columns.reshape(3, 8), rows.float()]; rows.neg_(); columns.neg_()
r = [t.stride() for t in (columns, columns.T, columns.T + 1, columns[:, ::2], columns.T.clone())]
r = [columns[1:, 2:].storage_offset(), rows[3:][1].storage_offset(), rows[:, :2].is_contiguous()]
t = columns.view(1, 4, 3, 2).to(memory_format=torch.channels_last); r = F.relu(t).stride(); t.zero_()
t = columns.view(2, 2, 3, 2).contiguous(memory_format=torch.channels_last); r = F.max_pool2d(t, (2, 1)).stride(1)
r = columns.T.as_strided((3, 2), (7, 1), 2); r.add_(1)
r = torch.as_strided_scatter(columns.T, plain[0], (4,), (7,)), rows[2:].as_strided((2,), (5,), 9)
rows.data = plain; plain.add_(1); rows.mul_(2)
torch.ops.aten.mul_.Tensor(rows, plain); torch.ops.aten.neg_(columns[1])
add_into(plain, rows); add_into(rows[0], total[4])
r = rows[1]; doubles(columns, rows)
m = columns[0] * 1; v = m.abs(); r = torch.native_batch_norm(columns, None, None, m, v, True, .1, .1)[0]
torch._foreach_add_([rows[0], rows[4]], 1)
torch.mul(rows[:2], 2, out=rows[3:]); torch.arange(24., out=columns.view(-1))
r = torch.empty(0); torch.cat([rows, total], out=r); torch.sum(rows, 0, out=plain[0])
r = torch.sum(rows.half().abs() * 1e4 + 2e4, 0, out=torch.empty(0))
r = torch.max(columns, 1, out=(torch.empty(0), torch.empty(0, dtype=torch.int64)))[1]
r = torch.full((2,), three), torch.arange(three), plain.roll(three, 0), plain.clamp(0, three / 4)
r = torch.add(plain, plain, alpha=three), plain.topk(three, 0)[0], torch.eye(three)
r = rows.std(0), rows.std(False)
r = columns[:, 1:]; r.t_(); r[0].zero_(); total.unsqueeze_(0); rows.transpose_(0, 1).add_(total[0].T)
torch.ops.aten.add.out(rows, plain, out=total); torch.einsum("ii->i", rows[:4]).add_(1)
r = copy.copy(rows[0]); rows.add_(1); rows.detach_()
r = torch.add(columns.T, 1, out=torch.empty(0)).stride()
"""  # noqa: E501


@pytest.mark.parametrize("text", SNIPPETS.strip().splitlines())
@pytest.mark.parametrize("inside", [True, False])
def test_snippets_leave_what_they_leave_on_one_device(text, inside):
    want = outcome(text, inside, False)
    for got in ms.simulate(lambda: outcome(text, inside, True), WORLD):
        close(got, want)


@pytest.mark.parametrize("target", ["rows", "rows[1]", "columns[:, 1:5]", "total"])
@torch.inference_mode()
def test_writes_are_seen_without_version_counters(target):
    text = f"r = doubles(plain, {target})"
    for got in ms.simulate(lambda: outcome(text, True, True), WORLD):
        close(got, outcome(text, True, False))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("rows[0].expand(2, 4)[0].add_(1)", "elements overlap"),
        ("r = rows[0]; rows.data = rows + 1; r.zero_()", "given other data"),
        ("rows[2:].as_strided((2,), (1,), 0)", "outside the elements"),
        ("rows[:, :2].as_strided((4,), (1,))", "outside the elements"),
        ("rows.requires_grad_(); torch.no_grad()(torch.Tensor.t_)(rows)", "change the shape"),
        ("rows.resize_(2, 3)", "change the shape"),
        ("r = rows[0]; rows.t_(); r.zero_()", "another shape"),
        ("torch.sum(plain, 0, out=rows)", "would resize"),
        ("rows.data_ptr()", "hand out this rank's shard"),
        ("rows.untyped_storage().data_ptr()", "hand out this rank's shard"),
        ("torch.from_dlpack(rows[0])", "cannot reach its base"),
        ("rows.as_subclass(torch.Tensor)", "hand out this rank's shard"),
        ("torch.vmap(lambda row: row + rows)(plain)", "would take this rank's part"),
        ("plain.data = rows", "hand out this rank's shard"),
    ],
)
def test_what_cannot_be_right_is_refused_on_every_rank(text, reason):
    def as_rank():
        with pytest.raises(ms.ParallelError, match=f"at <string>:1 .*{reason}"):
            outcome(text, True, True)

    ms.simulate(as_rank, WORLD)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_plain_tensor_takes_no_shard_for_its_data_between_steps(mode):
    @mode()
    def as_rank():
        average, weight = torch.tensor(normal(4, 4, seed=1)), cut(normal(4, 4), 2, 1)
        with pytest.raises(ms.ParallelError, match=r"data at test_views\.py:\d+ would hand out"):
            average.data = 0.9 * average.data + 0.1 * weight
        close(average, normal(4, 4, seed=1))
        average.data = weight.full_tensor()
        close(average, normal(4, 4))
        average.data = undrawn = ms.common.initializer.initializer("normal", (2, 3))
        assert average.std() > 0
        close(average, undrawn)

    on_ranks(as_rank, 2)


def test_an_array_that_cannot_share_memory_is_read_only():
    def as_rank():
        x = cut(normal(4, 4), 2, 1)
        assert not x.numpy().flags.writeable and not x[0].numpy().flags.writeable
        assert x.asnumpy().flags.writeable and (x + 0).sum(0).numpy().flags.writeable
        return x.numpy()

    close(on_ranks(as_rank, 2)[0], normal(4, 4))


@pytest.mark.parametrize("seeds", range(0, 120, 20))
def test_random_programs(seeds):
    for seed in range(seeds, seeds + 20):
        random_programs.check_simulated(seed)


def trains_from_an_in_place_layer(plan):
    torch.manual_seed(0)
    net = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 6), nn.Linear(6, 2))
    net = net if plan is None else ms.parallelize(net, plan)
    nn.init.constant_(net[1].weight[1:5], 0.5)
    leaf = torch.tensor(normal(6, 4), requires_grad=True)
    batch = leaf * 2
    (net(batch).square().sum() + batch.sum()).backward()
    for p in net.parameters():
        p.data.view(-1).sub_(p.grad.view(-1), alpha=0.1)
    return whole([batch, leaf.grad, *net.parameters()])


@pytest.mark.parametrize("plan", [{}, {"1": "colwise", "2": "rowwise"}])
def test_writes_to_inputs_and_to_parts_of_weights(plan):
    for got in ms.simulate(lambda: trains_from_an_in_place_layer(plan), WORLD):
        close(got, trains_from_an_in_place_layer(None))


def test_a_weights_storage_tells_only_its_size():
    def as_rank():
        net = ms.parallelize(nn.Sequential(nn.Linear(4, 6)), {"0": "colwise"})
        storage = net[0].weight.untyped_storage()
        with pytest.raises(ms.ParallelError, match=r"data_ptr at .* would hand out"):
            storage.data_ptr()
        return storage.nbytes()

    assert ms.simulate(as_rank, 3) == [2 * 4 * 4] * 3


def test_a_leaf_that_is_a_view_stays_the_optimizers():
    def train(x):
        leaf = x[1].detach().requires_grad_()
        optimizer = torch.optim.Adam([leaf], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            leaf.square().sum().backward()
            optimizer.step()
        return x, leaf

    for got in on_ranks(lambda: train(cut(normal(4, 3), 2, 1)), 2):
        close(got, train(torch.tensor(normal(4, 3))))


def test_zeroing_a_row_gathers_no_table():
    def as_rank():
        table = cut(normal(1000, 8), 2, 1)
        with ms.record() as plan:
            table[700].zero_()
        assert plan.bytes_per_rank <= 8 * 4
        return table[699:702].sum(1)

    close(on_ranks(as_rank, 2)[0], normal(1000, 8)[699:702].sum(1) * [1, 0, 1])


def test_a_view_and_its_base_need_no_collector():
    def as_rank():
        base = cut(normal(4, 4), 2, 1)
        view = base[0]
        view.add_(1)
        known = weakref.ref(base), weakref.ref(view)
        del base, view
        assert [entry() for entry in known] == [None, None]

    gc.disable()
    try:
        on_ranks(as_rank, 2)
    finally:
        gc.enable()
