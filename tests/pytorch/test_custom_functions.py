"""The user's own kernels: `autograd.Function`s on gathered inputs, and `local_map` on shards."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mstorch as ms
from mstorch import ops
from mstorch.parallel import local_map
from support import close, cut, leaf, normal, on_ranks, whole

from .test_parallelize import PLAN, X, blocks, compare, gradients


class Centred(torch.autograd.Function):
    """Both directions mix all the elements, and forward leaves torch."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight - float(np.mean(x.detach().cpu().numpy()))

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight - grad.mean(), (grad * x).sum_to_size(weight.shape)


class Cube(torch.autograd.Function):
    forward = staticmethod(lambda x: x**3)
    setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2)


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, grad: 2 * grad)


def in_place(layer, x):
    DoubledInPlace.apply(x)
    return x


@pytest.mark.parametrize("plan", [PLAN, {}])
@pytest.mark.parametrize(
    "use", [lambda m, x: Centred.apply(x, m.bias), lambda m, x: Cube.apply(x), in_place]
)
def test_a_function_gives_one_devices_gradients_of_both_orders(use, plan):
    def program(net):
        for block in net:
            block.up.register_forward_hook(lambda m, _, out: use(m, out))
            block.down.register_forward_hook(lambda m, _, out: use(m, out))
        x = (X / 4).requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return [slope, *(p.grad for p in net.parameters())]

    compare(program, blocks()[:1], plan, 2, atol=1e-4)


def test_inference_mode_hides_no_write():
    @torch.inference_mode()
    def run():
        x = cut(ms.Tensor(A), 2, 1)
        with pytest.raises(ms.ParallelError, match="writes to an input"):
            local_map(torch.Tensor.zero_, ((2, 1),), ((2, 1),))(x + 1)
        return whole(in_place(None, x * 3))

    close(on_ranks(run, 2), [6 * A] * 2)


def test_plans_show_the_gather_and_strict_refuses_it():
    def run(strict):
        net = blocks()
        net[0].up.register_forward_hook(lambda m, _, out: Cube.apply(out))
        ms.set_auto_parallel_context(device_num=2)
        return ms.explain(ms.parallelize(net, PLAN), X, strict=strict)

    assert [op.name for op in run(False).ops if op.fallback] == ["Cube"]
    with pytest.raises(ms.StrategyError, match=r"Cube at test_custom_functions.py.*no rule"):
        run(True)


def test_a_function_that_reaches_a_shard_in_another_way_is_refused():
    class Hidden(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, layer: layer(x))

    def run():
        layer = ms.parallelize(nn.Linear(6, 4), {"": "colwise"})
        Hidden.apply(X.clone().requires_grad_(), layer)

    with pytest.raises(ms.ParallelError, match=r"Hidden at test_custom_functions.*local_map"):
        ms.simulate(run, 2)


@pytest.mark.parametrize("plan", [PLAN, {}])
def test_a_modules_backward_hooks_see_global_gradients(plan):
    def program(net):
        seen = []
        net[1].up.register_full_backward_pre_hook(lambda m, out: (out[0] / out[0].norm(),))
        net[1].up.register_full_backward_hook(lambda m, into, out: seen.extend([*into, *out]))
        return gradients(net) + seen

    compare(program, blocks(), plan, 2)


@pytest.mark.parametrize("plan", [PLAN, {}])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_under_hooks_on_saved_tensors(plan, reentrant):
    def program(net):
        with torch.autograd.graph.save_on_cpu():
            out = checkpoint(lambda x: net[1](x - x.mean()), net(X), use_reentrant=reentrant)
        out.square().sum().backward()
        return [p.grad for p in net.parameters()]

    compare(program, blocks(), plan, 2, atol=1e-4)


GRID = ms.Layout((2, 2), ("dp", "tp"))
A, B, C = normal(5, 6), normal(6, 7), normal(7)


def summed(a, b, c):
    return ops.AllReduce()(a @ b) + c if ms.communication.get_group_size() > 1 else a @ b + c


def affine(a, b, c):
    assert type(a) is type(b) is torch.Tensor
    return a @ b + c


@pytest.mark.parametrize(
    ("fn", "inputs", "output"),
    [
        (affine, ((4, 1), None, (1,)), (4, 1)),
        (affine, ((1, 1), (1, 2), (2,)), (1, 2)),
        (affine, ((2, 1), (1, 2), (2,)), (2, 2)),
        (affine, (GRID("tp", "None"), GRID("None", "dp"), GRID("dp")), GRID("tp", "dp")),
        (summed, ((1, 4), (4, 1), None), (1, 1)),
    ],
)
def test_local_map_equals_one_device(fn, inputs, output):
    def run():
        leaves = [cut(leaf(x), *[1] * x.ndim) for x in (A, B, C)]
        outs = [local_map(fn, inputs, (output,))(*leaves) for _ in range(2)]
        return outs[1], torch.autograd.grad(outs[1].sin().sum(), leaves)

    leaves = [leaf(x) for x in (A, B, C)]
    want = affine(*leaves)
    close(on_ranks(run, 4), [[want, torch.autograd.grad(want.sin().sum(), leaves)]] * 4)


def test_local_map_in_a_model_moves_nothing_and_is_explained():
    kernel = local_map(lambda x, scale: Cube.apply(x) * scale, ((2, 1, 2),), ((2, 1, 2),))
    net = blocks()
    net[0].up.register_forward_hook(lambda m, _, out: kernel(out, scale=0.1))
    compare(gradients, net, PLAN, 4, 2)
    ms.set_auto_parallel_context(device_num=4)
    plans = [ms.explain(ms.parallelize(m, PLAN, 2), X[:3], strict=True) for m in (net, blocks())]
    assert plans[0].bytes_per_rank == plans[1].bytes_per_rank > 0


def test_local_map_runs_a_compiled_kernel_from_the_first_call_on():
    def run():
        net = blocks()
        kernel = torch.compile(lambda x: x.sin() * 2, backend="eager", fullgraph=True)
        mapped = local_map(kernel, ((1, 1, 2),), ((1, 1, 2),))
        net[0].up.register_forward_hook(lambda m, _, out: mapped(out))
        return whole(ms.parallelize(net, PLAN)(X))

    got, (want,) = ms.simulate(run, 2), ms.simulate(run, 1)
    close(got, [want] * 2)


def test_local_map_takes_results_whose_lengths_depend_on_the_values():
    def run():
        positive = local_map(lambda x: x[x > 0], ((3,),), ((3,),))
        return [positive(cut(normal(20, seed=seed), 1)) for seed in range(3)]

    want = [x[x > 0] for x in (normal(20, seed=seed) for seed in range(3))]
    close(on_ranks(run, 3), [want] * 3)


def hidden_sum(x):
    total = ops.AllReduce()(x.detach().sum(0))
    return x.sum(0) - x.sum(0).detach() + total


@pytest.mark.parametrize(
    ("fn", "inputs", "outputs", "words"),
    [
        (torch.sin, ((3, 1),), ((3, 1),), "3 devices, which does not divide"),
        (torch.sin, ((2,),), ((2, 1),), "2 dimensions but 1 counts"),
        (torch.sin, ((2, 1),), ((2, 1), None), "needs 1 tuples, one for each output"),
        (lambda x: x.sum(0), ((2, 1),), ((1,),), "differs between ranks"),
        (lambda x: x.sum(0)[:1], ((2, 2),), ((2,),), "several of the inputs' dimensions"),
        (lambda x: x.detach().zero_(), ((2, 1),), ((2, 1),), "writes to an input"),
        (lambda x: x * leaf(A[0]), ((2, 1),), ((2, 1),), "not among its arguments"),
        (hidden_sum, ((4, 1),), (None,), "gradient is unknown"),
    ],
)
def test_local_map_refuses(fn, inputs, outputs, words):
    def run():
        with pytest.raises((ms.ParallelError, ms.StrategyError), match=f"test_custom_f.*{words}"):
            local_map(fn, inputs, outputs)(cut(leaf(A), 1, 1)).sum().backward()

    on_ranks(run, 4)


def test_local_map_on_one_device_only_calls():
    close(
        whole(local_map(affine, ((4, 1), None, None), ((4, 1),))(*map(leaf, (A, B, C)))), A @ B + C
    )
