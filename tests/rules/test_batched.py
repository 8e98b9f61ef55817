"""What the property test does not see of the rule for batch dimensions: errors, layers, draws."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mstorch as ms
from support import Fn, close, cut, launch, matches, normal, on_ranks


def rand(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed)).double()


def test_every_rank_raises_for_a_value_that_one_holds():
    matrices, labels = torch.eye(2).repeat(4, 1, 1), torch.tensor([0, 1, 2, 7])
    matrices[3] = 0

    def run():
        where = r"At test_batched.py:\d+, in rank 1's shard, which starts at \(2, 0"
        with pytest.raises(torch.linalg.LinAlgError, match=f"{where}.*singular"):
            torch.linalg.inv(cut(matrices, 3, 1, 1))
        with pytest.raises(RuntimeError, match=f"{where}.*out of range"):
            F.multi_margin_loss(cut(rand(4, 3), 3, 1), labels)
        with pytest.raises(RuntimeError, match="square"):
            torch.linalg.det(cut(rand(4, 3, 2), 3, 1, 1))
        return torch.linalg.inv_ex(cut(matrices, 3, 1, 1)).info

    matches(run, torch.linalg.inv_ex(matrices).info, 3)


def test_solve_does_not_take_a_shard_of_matrices_for_vectors():
    """The shard of `a` has shape (3, 3, 3), in which the matrix `b` looks like three vectors."""
    a, b, vectors = rand(6, 3, 3), rand(3, 3), rand(6, 3)
    want = [torch.linalg.solve(a, b), torch.linalg.solve(a, vectors)]
    matches(lambda: [torch.linalg.solve(cut(a, 2, 1, 1), t) for t in (b, vectors)], want, 2)


def test_tensors_may_be_given_by_keyword_in_any_order():
    edges, x = rand(4, 5).sort().values, rand(4, 3)

    def run():
        return torch.searchsorted(input=cut(x, 2, 1), sorted_sequence=edges, right=True)

    matches(run, torch.searchsorted(edges, x, right=True), 2, strict=True)


def test_an_unbatched_call_is_reported_as_a_gather():
    def run():
        with pytest.raises(ms.StrategyError, match="strict=True"):
            torch.linalg.inv(cut(rand(4, 4), 2, 1))
        with ms.record() as plan:
            torch.linalg.inv(x := cut(rand(4, 2, 2), 2, 1, 1))
            assert torch.randn_like(x).sharding is x.sharding
        assert not plan.collectives

    on_ranks(run, 2, strict=True)


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
    "lstm with dropout": lambda: nn.LSTM(3, 4, 3, batch_first=True, dropout=0.4),
    "gru with dropout": lambda: nn.GRU(3, 4, 2, bias=False, bidirectional=True, dropout=0.4),
}


def step(net, x):
    torch.manual_seed(1)
    out, state = net(x)
    (out.sin().sum() + state[0].square().sum()).backward()
    return [out, state, [p.grad for p in net.parameters()]]


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers_train_with_a_sharded_batch(name):
    torch.manual_seed(0)
    net, x = LAYERS[name]().double(), rand(4, 4, 3)
    want = step(copy.deepcopy(net), x)

    def run():
        close(step(ms.parallelize(copy.deepcopy(net), {}, strict=True), x), want)

    ms.simulate(run, 3)


def test_rare_forms_of_attention_do_not_gather():
    torch.manual_seed(0)
    net = nn.MultiheadAttention(4, 2, add_bias_kv=True, kdim=3, vdim=3, batch_first=True).double()
    inputs = rand(4, 2, 4), rand(4, 5, 3), rand(4, 5, 3, seed=1)
    want = net(*inputs)
    ms.simulate(
        lambda: close(ms.parallelize(copy.deepcopy(net), {}, strict=True)(*inputs), want), 2
    )


def test_a_packed_sequence_runs_replicated():
    net, x = nn.GRU(3, 4, 2).double(), rand(4, 3, 3)

    def last(x):
        return net(nn.utils.rnn.pack_padded_sequence(x, [4, 2, 1]))[1]

    matches(lambda: last(cut(x, 1, 2, 1)), last(x), 2)


def test_draws_are_rank_zeros_in_the_order_of_memory():
    x = rand(6, 5)

    def draws(x):
        return [torch.randn_like(x), torch.rand_like(x.t()), x.clone().t().uniform_()]

    def run():
        torch.manual_seed(ms.communication.get_rank())
        return draws(cut(x, 3, 1))[0]

    torch.manual_seed(0)
    want = draws(x)
    matches(run, want[0], 3, strict=True)
    matches(lambda: torch.manual_seed(0) and draws(cut(x, 1, 3)), want, 3, strict=True)


def test_a_dry_run_plans_draws_and_recurrent_layers():
    def construct(self, x):
        x = cut(x, 2, 1, 1)
        return self.lstm(torch.normal(x, x.abs()) + torch.randn_like(x))[0]

    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    net = Fn(construct, lstm=LAYERS["lstm with dropout"]())
    plan = ms.explain(net, torch.empty(4, 5, 3), strict=True)
    assert [op.name for op in plan.ops].count("lstm") == 3 and not plan.collectives


SCRIPT = """
import copy
import pytest
import torch
import mstorch as ms
from rules.test_batched import LAYERS, rand, step
from support import close, cut

torch.manual_seed(0)
net, x = LAYERS["lstm with dropout"]().double(), rand(5, 4, 3)
want = step(copy.deepcopy(net), x)
close(step(ms.parallelize(net, {}, strict=True), x), want)
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
with pytest.raises(torch.linalg.LinAlgError, match="rank 1's shard"):
    torch.linalg.cholesky(cut(torch.tensor([1.0, -1.0]).view(2, 1, 1), 2, 1, 1))
assert torch.amax(cut(torch.tensor([1.0, torch.nan]), 2)).isnan()
assert torch.amin(cut(torch.tensor([torch.nan, 1.0]), 2)).isnan()
print("same")
"""


@pytest.mark.slow
def test_in_processes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert launch(2, tmp_path / "script.py").stdout.count("same") == 2
