"""The collectives of per-rank programs, and the transports under them."""

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, ops
from mstorch._runtime.state import current
from mstorch.communication import create_group, get_group_size, get_rank, init
from mstorch.ops import operations as P
from support import Fn, close, cut, leaf, normal, on_ranks

WORLD = 3
INPUTS = normal(WORLD, 6, 3)


def each(value):
    return value.expand(WORLD, *value.shape)


# Each with what it does to all the ranks' inputs at once.
CASES = {
    "sum": (P.AllReduce, lambda x: each(x.sum(0))),
    "max": (lambda: P.AllReduce(ops.ReduceOp.MAX), lambda x: each(x.amax(0))),
    "min": (lambda: P.AllReduce(ops.ReduceOp.MIN), lambda x: each(x.amin(0))),
    "prod": (lambda: P.AllReduce(ops.ReduceOp.PROD), lambda x: each(x.prod(0))),
    "gather": (P.AllGather, lambda x: each(x.flatten(0, 1))),
    "scatter": (P.ReduceScatter, lambda x: x.sum(0).view(WORLD, 2, 3)),
    "scatter max": (lambda: P.ReduceScatter("max"), lambda x: x.amax(0).view(WORLD, 2, 3)),
    "broadcast": (lambda: lambda x: P.Broadcast(1)((x,))[0], lambda x: each(x[1])),
    "all to all": (
        lambda: P.AlltoAll(WORLD, 0, 1),
        lambda x: torch.stack([torch.cat(list(part), 1) for part in x.chunk(WORLD, 1)]),
    ),
}


@pytest.mark.parametrize("transport", ["threads", "gloo"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, transport):
    make, together = CASES[name]
    x = leaf(INPUTS)
    out = together(x)
    sens = normal(*out.shape)
    (grad,) = torch.autograd.grad(out, x, torch.tensor(sens))

    def run():
        init()
        both = ms.value_and_grad(make(), sens_param=True)
        return both(Tensor(INPUTS[get_rank()]), Tensor(sens[get_rank()]))

    close(on_ranks(run, WORLD, "hybrid_parallel", transport), list(zip(out, grad)))


@pytest.mark.parametrize("name", CASES)
def test_gradients_from_a_sparse_gather(name):
    make, together = CASES[name]
    ids, x = np.array([[0, 1, 0], [1, 1, 1], [1, 0, 0]]), leaf(INPUTS)
    (want,) = torch.autograd.grad(sum(out[i].square().sum() for out, i in zip(together(x), ids)), x)

    def run():
        collective, index = make(), Tensor(ids[get_rank()])
        grad = ms.grad(lambda x: P.SparseGatherV2()(collective(x), index, 0).square())(
            Tensor(INPUTS[get_rank()])
        )
        assert isinstance(grad, ms.RowTensor) == (name in ("sum", "max", "min", "broadcast"))
        return grad

    close(on_ranks(run, WORLD, "hybrid_parallel"), list(want))


def test_second_order():
    def penalty(first):
        return first.square().sum()

    x = leaf(INPUTS)
    (first,) = torch.autograd.grad(each(x.sum(0)).sin().mul(x).sum(), x, create_graph=True)

    def run():
        inner = ms.grad(lambda x: P.AllReduce()(x).sin() * x)
        return ms.grad(lambda x: penalty(inner(x)))(Tensor(INPUTS[get_rank()]))

    close(
        on_ranks(run, WORLD, "hybrid_parallel"),
        list(*torch.autograd.grad(penalty(first), x)),
        atol=1e-4,
    )


def test_groups():
    def run():
        rank = get_rank()
        create_group("pair", [rank % 2 + 2, rank % 2])
        assert (get_rank("pair"), get_group_size("pair"), get_group_size()) == (rank // 2, 2, 4)
        x = Tensor([float(rank)])
        rows = P.AllReduce(group="pair")(ms.RowTensor([rank, 0], [[1.0], [2.0]], (4, 1)))
        return P.AllGather("pair")(x), P.Broadcast(1, "pair")((x,))[0], rows

    odd = [np.array([1, 3]), np.array([3]), np.array([[4], [1], [0], [1]])]
    close(on_ranks(run, 4, "data_parallel")[1::2], [odd, odd])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: P.AllReduce(group="nowhere")(Tensor(1.0)), "no group 'nowhere'"),
        (lambda: P.ReduceScatter()(Tensor(normal(3))), "into 2 equal parts"),
        (lambda: P.AlltoAll(4, 0, 0)(Tensor(normal(4))), "split_count 4 in a group of 2"),
        (lambda: P.Broadcast(2)((Tensor(1.0),)), "root 2"),
        (lambda: P.AllGather()(Tensor(normal(get_rank() + 1))), "ranks disagree"),
        (lambda: create_group("far", [0, 2]), "distinct ranks below 2"),
    ],
)
def test_bad_calls(call, cause):
    def run():
        with pytest.raises(ValueError, match=cause):
            call()

    on_ranks(run, 2, "hybrid_parallel")


def test_collectives_are_refused_on_global_values():
    def run():
        for call in (
            lambda: P.AllReduce()(cut(normal(4), 2)),
            lambda: Fn(lambda _: P.AllReduce()(Tensor(1.0)))(),
        ):
            with pytest.raises(ms.ParallelError, match="one global value"):
                call()
        return P.AllReduce()(Tensor(float(get_rank())))

    close(on_ranks(run, 2), [1, 1])


def test_alone_everything_is_the_identity():
    init()
    x = Tensor(INPUTS[0])
    assert (get_rank(), get_group_size()) == (0, 1)
    close(
        [P.AllReduce()(x), P.AllGather()(x), P.ReduceScatter()(x), P.AlltoAll(1, 0, 1)(x)],
        [x] * 4,
        0,
        0,
    )


@pytest.mark.parametrize("world", [2, 3, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int16])
def test_sums_are_rounded_once_and_equal_on_all_ranks(world, dtype):
    terms = (torch.randn(world, 5, 201) * 100).to(dtype)

    def run():
        rank = current()
        return rank.transport.all_reduce(terms[rank.index].T, rank.transport.everyone, None)().T

    want = sum(terms[1:].float(), terms[0].float()).to(dtype)
    assert all(torch.equal(got, want) for got in ms.simulate(run, world, "gloo"))
