"""Ways in which a sharding engine gives a wrong number or hangs, with no error."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch.communication import get_rank
from mstorch.ops import operations as P
from support import (
    Fn,
    close,
    cut,
    kinds,
    leaf,
    matches,
    normal,
    on_ranks,
    same_as_one_device,
)

X, UP, DOWN = normal(6, 8), normal(8, 12) / 3, normal(12, 8) / 3


def mlp(construct, up=((2, 1), (1, 2)), down=((2, 2), (2, 1))):
    return Fn(
        construct, up=UP, down=DOWN, first=P.MatMul().shard(up), second=P.MatMul().shard(down)
    )


def block(self, x):
    return self.second(ops.tanh(self.first(x, self.up)), self.down)


def torch_block(x, up, down):
    return torch.tanh(x @ up) @ down


def torch_grads(loss_fn):
    weights = leaf(UP), leaf(DOWN)
    return torch.autograd.grad(loss_fn(torch.tensor(X), *weights), weights)


def after_backward(net):
    net(Tensor(X)).backward()
    return net.up.grad, net.down.grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes_on_global_values(reentrant):
    def construct(self, x):
        x = block(self, x)
        for _ in range(2):
            x = checkpoint(lambda h: block(self, h - h.mean()), x, use_reentrant=reentrant)
        return x.square().sum()

    def reference(x, up, down):
        x = torch_block(x, up, down)
        for _ in range(2):
            x = torch_block(x - x.mean(), up, down)
        return x.square().sum()

    matches(lambda: after_backward(mlp(construct)), torch_grads(reference), 4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_of_a_partial_sum_and_a_weight_that_is_not_sharded_yet(reentrant):
    def construct(self, x):
        term = P.MatMul().shard(((1, 4), (4, 1)))(x, self.up)
        return checkpoint(self.second, term, self.down, use_reentrant=reentrant).square().sum()

    want = torch_grads(lambda x, up, down: (x @ up @ down).square().sum())
    for got in on_ranks(lambda: after_backward(mlp(construct)), 4):
        close(got, want, atol=1e-4)


def test_checkpoint_around_the_outermost_cell_with_slices():
    def run():
        net = mlp(lambda self, x: block(self, x).square().mean())
        rows = Tensor(np.array_split(X, 4)[get_rank()])
        checkpoint(net, rows, use_reentrant=False).backward()
        return net.up.grad, net.down.grad

    matches(run, torch_grads(lambda *a: torch_block(*a).square().mean()), 4, full_batch=False)


def test_mirror_of_a_weight_with_a_partial_and_a_replicated_use():
    def construct(self, x):
        return block(self, x).square().sum() + (self.up * self.up).sum()

    want = torch_grads(
        lambda x, up, down: torch_block(x, up, down).square().sum() + up.square().sum()
    )

    def run():
        net = mlp(construct)
        once = [g.clone() for g in after_backward(net)]
        twice = [g.clone() for g in after_backward(net)]
        asked = torch.autograd.grad(net(Tensor(X)), [net.up, net.down])
        close([net.up.grad, net.down.grad], twice, 0, 0)
        return once, twice, asked

    matches(run, [want, [2 * g for g in want], want], 4)


def test_second_order_through_redistributions_and_mirrors():
    def penalty(loss, weights):
        return sum(g.square().sum() for g in torch.autograd.grad(loss, weights, create_graph=True))

    def run():
        net = mlp(lambda self, x: block(self, x).square().mean())
        penalty(net(Tensor(X)), [net.up, net.down]).backward()
        return net.up.grad, net.down.grad

    matches(run, torch_grads(lambda x, *w: penalty(torch_block(x, *w).square().mean(), w)), 4)


def test_gradients_own_their_memory():
    def run():
        net = mlp(lambda self, x: block(self, x).sum())
        grad = ms.grad(net, None, net.trainable_params())
        first = grad(Tensor(X))
        grad(Tensor(X) * 3)
        sens = Tensor(X)
        a, b = ops.GradOperation(get_all=True, sens_param=True)(lambda a, b: a + b)(
            Tensor(X), Tensor(X), sens
        )
        a.mul_(2)
        return first, b, sens

    matches(run, [torch_grads(lambda *a: torch_block(*a).sum()), X, X], 4)


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("order", [2.0, float("inf")])
def test_clip_grad_norm_sees_the_global_gradient(foreach, order):
    weights = leaf(UP), leaf(DOWN)
    torch_block(torch.tensor(X), *weights).sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(weights, 0.5, order)

    def run():
        net = mlp(lambda self, x: block(self, x).sum())
        after_backward(net)
        found = torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5, order, foreach=foreach)
        return found, net.up.grad, net.down.grad

    matches(run, [norm, *(w.grad for w in weights)], 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, 0.9),
        lambda p: torch.optim.Adam(p, 0.1, foreach=True),
        lambda p: torch.optim.AdamW(p, 0.1, fused=True),
        lambda p: torch.optim.Adagrad(p, 0.1, initial_accumulator_value=0.1),
    ],
)
def test_torch_optimizers_built_before_the_first_call(make):
    def train(weights, loss):
        optimizer = make(weights)
        for _ in range(3):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return optimizer

    weights = [leaf(UP), leaf(DOWN)]
    train(weights, lambda: torch_block(torch.tensor(X), *weights).square().sum())

    def run():
        net = mlp(lambda self, x: block(self, x).square().sum())
        state = train(list(net.parameters()), lambda: net(Tensor(X))).state[net.up]
        assert all(t.sharding is net.up.sharding for t in state.values() if t.ndim)
        return net.up, net.down

    matches(run, weights, 4)


def test_grad_scaler_sees_an_overflow_on_another_rank():
    def run():
        net = mlp(lambda self, x: block(self, x).sum())
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(net.parameters(), 0.1)
        scaler.scale(net(Tensor(X))).backward()
        if get_rank() % 2:
            net.up.grad.to_local()[0, 0] = float("inf")
        scaler.step(optimizer)
        scaler.update()
        return net.up, scaler.get_scale()

    matches(run, [UP, 2.0**15], 4)


def test_constructors_and_factories_inside_a_call_give_global_values():
    def construct(self, x):
        h = self.first(x, self.up).detach()
        copies = torch.tensor(h), torch.as_tensor(h), x.new_tensor(h), torch.zeros(1).new_tensor(h)
        return (
            *copies,
            h + torch.randn(6, 12),
            torch.rand_like(h),
            h.new_ones(3),
            h.new_zeros(h.shape),
        )

    def run():
        torch.manual_seed(get_rank())
        before = torch.get_rng_state()
        result = mlp(construct)(Tensor(X))
        assert get_rank() == 0 or torch.equal(before, torch.get_rng_state())
        return result

    with pytest.warns(UserWarning, match="copy construct"):
        same_as_one_device(run, 4)


def test_plain_parameters_and_buffers_are_compared():
    def run(spoil):
        net = Fn(
            lambda self, x: self.norm(self.fc(x)),
            fc=torch.nn.Linear(8, 4),
            norm=torch.nn.BatchNorm1d(4),
        )
        if spoil and get_rank() == 2:
            net.norm.running_mean += 1
        net(Tensor(X)).exp().sum().backward()
        return net.fc.weight.grad, net.norm.running_var

    same_as_one_device(lambda: run(False), 3)
    with pytest.raises(ms.ParallelError, match=r"different values of norm\.running_mean"):
        on_ranks(lambda: run(True), 3)


def test_an_operator_that_returns_its_input_leaves_it_alone():
    def run():
        plain, ours = torch.tensor(X[0]), Tensor(X)

        def construct(self, x):
            h = self.first(x, self.up)
            assert (
                h.contiguous() is h and h.to(torch.float32) is h and F.dropout(h, 0.5, False) is h
            )
            return plain.contiguous().flatten(), P.Cast().shard(((2, 2),))(ours, ms.float32)

        result = mlp(construct)(ours)
        assert type(plain) is torch.Tensor and ours.sharding.counts == (1, 1)
        return result, ours

    matches(run, [[X[0], X], X], 4)


def test_partial_sum_through_views_casts_and_writes():
    def body(partial):
        a, b, c = partial(), partial(), partial()
        b.add_(1)
        with torch.no_grad():
            bound = c.abs().max()
        return a.T.reshape(-1).double().sum() + (b * b).sum() + (c / bound).exp().sum() + a.sum()

    def run():
        return after_backward(mlp(lambda self, x: body(lambda: block(self, x))))

    matches(run, torch_grads(lambda *a: body(lambda: torch_block(*a))), 4)


def test_partial_sum_is_resolved_once_and_as_its_consumer_wants():
    relu = P.ReLU().shard(((4, 1),))

    def run():
        net = mlp(
            lambda self, x: (lambda y: relu(y) + relu(y))(block(self, x)),
            ((1, 1), (1, 4)),
            ((1, 4), (4, 1)),
        )
        with ms.record() as plan:
            out = net(Tensor(X))
        assert kinds(plan) == [("forward", "reduce_scatter")]
        return out

    matches(run, 2 * np.maximum(np.tanh(X @ UP) @ DOWN, 0), 4)


def test_one_rank_can_print_a_loss(capsys):
    def run():
        def construct(self, x):
            self.kept = block(self, x).sum()
            if get_rank() == 0:
                assert "sum of" in repr(self.kept)
            return block(self, x).sum()

        net = mlp(construct)
        loss, bare = net(Tensor(X)), P.ReduceSum().shard(((4,),))(Tensor(np.arange(4.0)))
        if get_rank() == 0:
            print(f"{loss:.3f} {net.kept.item():.3f} {float(bare)} {bare > 5} {cut_text}")
        return loss

    cut_text = on_ranks(lambda: repr(cut(X, 2, 2)), 4)[0]
    total = on_ranks(run, 4)[0]
    assert capsys.readouterr().out.startswith(
        f"{total:.3f} {total:.3f} 6.0 True Tensor(shape=[6, 8]"
    )
    assert "[6/2, 8/2]" in cut_text


def test_one_redistribution_serves_several_consumers():
    def run():
        whole = P.Mul().shard(((1, 1), (1, 1)))
        net = Fn(lambda _, x: (lambda h: whole(h, h) + whole(h, x))(cut(x, 2, 1)))
        with ms.record() as plan:
            out = net(Tensor(X))
        assert kinds(plan) == [("forward", "all_gather")]
        return out

    matches(run, 2 * X * X, 2)


@pytest.mark.parametrize("how", ["in place", "data", "view", "fused", "optimizer", "local"])
def test_a_remembered_redistribution_does_not_go_stale(how):
    def write(self):
        with torch.no_grad():
            if how == "fused":
                self.up.grad = self.up.detach().clone()
                torch.optim.SGD([self.up], 1.5, fused=True).step()
            elif how == "optimizer":
                nn.SGD([self.up], 1.5)([self.up.detach().clone()])
            else:
                views = {"in place": self.up, "data": self.up.detach().data, "view": self.up.T}
                (self.up.to_local() if how == "local" else views[how]).mul_(-0.5)

    def construct(self, x):
        gathered = P.MatMul().shard(((1, 1), (1, 1)))
        self.first(x, self.up)
        before = gathered(x, self.up)
        write(self)
        return before, gathered(x, self.up)

    matches(lambda: mlp(construct)(Tensor(X)), [X @ UP, X @ UP / -2], 4)


def test_a_redistribution_made_without_gradients_is_not_reused_with_them():
    def construct(self, x):
        h, whole = self.first(x, self.up), P.Tanh().shard(((1, 1),))
        with torch.no_grad():
            whole(h)
        return self.second(whole(h), self.down).sum()

    matches(
        lambda: after_backward(mlp(construct)), torch_grads(lambda *a: torch_block(*a).sum()), 4
    )


def test_sharding_a_parameter_keeps_its_identity_hooks_and_gradient():
    def run():
        net, seen = mlp(lambda self, x: block(self, x).sum()), []
        before = net.up
        net.up.register_hook(lambda g: seen.append(g.shape) or 2 * g)
        early = net.down.norm()  # holds the full parameter in a graph
        (net(Tensor(X)) + early).backward()
        assert net.up is before and seen == [UP.shape]
        assert net.up.to_local().shape == (8, 6) and net.down.to_local().shape == (6, 8)
        return net.up.grad, net.down.grad

    up, down = torch_grads(lambda x, up, down: torch_block(x, up, down).sum() + down.norm())
    matches(run, [2 * up, down], 4)


def test_casts_transposes_and_norms_are_not_a_first_use():
    def construct(self, x):
        penalty = self.up.norm()
        hidden = ops.tanh(self.first(x, self.up)).double()
        out = P.MatMul(transpose_b=True).shard(((1, 4), (1, 4)))(
            hidden, self.down.astype(ms.float64).T
        )
        return out.sum() + penalty

    def run():
        net = mlp(construct)
        grads = ms.grad(net, None, net.trainable_params())(Tensor(X))
        assert (net.up.sharding.counts, net.down.sharding.counts) == ((1, 2), (4, 1))
        return grads

    matches(run, torch_grads(lambda x, up, down: torch_block(x, up, down).sum() + up.norm()), 4)


def test_copies_of_a_sharded_net_keep_their_layout():
    def run():
        net = nn.Dense(8, 12)
        net.matmul.shard(((1, 2), (2, 2)))
        lazy = copy.deepcopy(net)
        out = net(Tensor(X))
        copies = copy.deepcopy(net), pickle.loads(pickle.dumps(net)), lazy
        for other in copies:
            close(other(Tensor(X)), out, 0, 0)
            assert other.weight.sharding is net.weight.sharding and other.weight.name == "weight"
        copies[0].weight.set_data(0.0)
        close(net(Tensor(X)), out, 0, 0)
        return pickle.dumps(net.weight)

    shards = on_ranks(run, 4)
    with pytest.raises(ms.ParallelError, match="shard of rank 3"):
        pickle.loads(shards[3])


def test_state_dict_of_a_replicated_net_loads_in_plain_torch():
    file, net = io.BytesIO(), nn.Dense(3, 2)
    torch.save(net.state_dict(), file)
    file.seek(0)
    plain = torch.nn.Linear(3, 2)
    plain.load_state_dict(torch.load(file))
    close(plain.weight, net.weight, 0, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_masks(reentrant):
    def run(wrap):
        torch.manual_seed(get_rank())

        def region(self, h):
            return F.dropout(block(self, ops.dropout(h, 0.3)), 0.4) * torch.rand(8)

        def construct(self, x):
            x = block(self, x)
            return wrap(region, self, wrap(region, self, x)).square().sum()

        return after_backward(mlp(construct))

    (want,) = on_ranks(lambda: run(lambda fn, *args: fn(*args)), 1, "stand_alone")
    matches(lambda: run(lambda *args: checkpoint(*args, use_reentrant=reentrant)), want, 4)


def test_simulated_ranks_inherit_modes_and_share_no_state():
    def run():
        assert ms.get_auto_parallel_context("gradients_mean")
        ms.set_auto_parallel_context(parallel_mode="hybrid_parallel")
        first = torch.rand(2) + np.random.rand()
        P.AllReduce()(Tensor([1.0]))
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        return (
            torch.cat([first, torch.rand(2) + np.random.rand()]),
            modes,
            threading.current_thread(),
        )

    ms.set_auto_parallel_context(gradients_mean=True)
    with torch.no_grad(), torch.autocast("cpu"):
        results = ms.simulate(run, 3)
    want = torch.cat([torch.rand(2) + np.random.rand() for _ in range(2)])
    assert all(torch.equal(draws, want) and modes == (False, True) for draws, modes, _ in results)
    assert ms.get_auto_parallel_context("parallel_mode") == "stand_alone"


def test_empty_shards_take_part_in_everything():
    x, ids = normal(1, 8), np.array([3], np.int64)

    def loss(x, up, down, rows):
        return torch_block(x + rows(down), up, down).amax(0).sum()

    def run():
        gather, top = P.Gather().shard(((1, 1), (4,))), P.ReduceMax().shard(((4, 1),))
        net = mlp(
            lambda self, x: top(block(self, x + gather(self.down, Tensor(ids), 0)), 0).sum(),
            ((4, 1), (1, 1)),
            ((4, 1), (1, 1)),
        )
        net(Tensor(x)).backward()
        return net.up.grad, net.down.grad

    matches(run, torch_grads(lambda _, *w: loss(torch.tensor(x), *w, lambda t: t[ids])), 4)


def test_equal_buckets_do_not_mix_with_other_collectives():
    weights = [normal(8, 8, seed=i) / 3 for i in range(6)]
    leaves = [leaf(w) for w in weights]
    h = torch.tensor(normal(16, 8))
    for w in leaves:
        h = torch.tanh(h @ w)

    def run():
        params = [ms.Parameter(w) for w in weights]
        matmul = P.MatMul().shard(((2, 1), (1, 2)))

        def forward(h):
            for w in params:
                h = ops.tanh(matmul(h, w))
            return h.sum()

        return ms.grad(forward, None, params)(Tensor(normal(16, 8)))

    fusion = {"allreduce": {"mode": "size", "config": 0}}
    matches(run, torch.autograd.grad(h.sum(), leaves), 4, transport="gloo", comm_fusion=fusion)


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean()


@pytest.mark.parametrize("as_cell", [True, False])
def test_bprop_functions_and_tensor_hooks_get_global_gradients(as_cell):
    class CentreCell(nn.Cell):
        def construct(self, x):
            return x

        def bprop(self, x, out, dout):
            return (dout - dout.mean(),)

    def scaled(h):
        h.register_hook(lambda g: g / g.norm())
        return h

    def construct(self, x):
        centre = CentreCell() if as_cell else Centre.apply
        hidden = scaled(ops.tanh(centre(self.first(x, self.up))))
        return self.second(hidden, self.down).square().sum()

    want = torch_grads(
        lambda x, up, down: (scaled(torch.tanh(Centre.apply(x @ up))) @ down).square().sum()
    )
    matches(lambda: after_backward(mlp(construct)), want, 4)


def test_a_dry_run_changes_nothing_and_reads_no_values():
    def construct(self, ids):
        self.last = self.norm(F.embedding(ids, self.plain))
        self.seen.append(1)
        self.steps += 1
        return self.fc(self.last) * (2 if self.limit.sum() > 1 else 3) + torch.randn(1)

    net = Fn(
        construct, norm=torch.nn.BatchNorm1d(8), fc=nn.Dense(8, 4), limit=Tensor([1, 2]), seen=[]
    )
    net.plain, net.steps, net.last = torch.tensor(X), torch.zeros(()), None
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
        with pytest.raises(ms.ParallelError, match=r"test_traps\.py:\d+ needs a tensor's values"):
            ms.explain(read, Tensor(X))


def test_one_class_carries_both_meanings():
    x, plain = Tensor(X), torch.tensor(X)
    assert ms.float32 is torch.float32
    assert (x.size, x.size(), x.size(1)) == (48, (6, 8), 8)
    close(x.max(axis=1), X.max(1))
    close(x.max(dim=1).indices, X.argmax(1))
    close([x.var(axis=0), x.var(dim=0)], [X.var(0), plain.var(0)])
    close([x.gather(Tensor([1]), 0), x.gather(1, Tensor([[2]]))], [X[[1]], X[:1, 2:3]])

    class Module(torch.nn.Module):
        def forward(self, x):
            return x.std(), Fn(lambda _, x: x.std())(x)

    close(
        [x.std(), Fn(lambda self, x: self.inner(x), inner=Module())(x)],
        [X.std(), [plain.std(), X.std()]],
    )
