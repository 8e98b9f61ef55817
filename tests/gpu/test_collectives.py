"""What the transport for GPUs makes of NCCL's collectives."""

import itertools

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, ops
from mstorch._runtime.comm import Request
from mstorch._runtime.state import current
from mstorch.communication import get_rank
from support import close, cut, normal, on_ranks

from .ranks import NcclOnThreads

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu_ranks")]

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
OVER_RANKS = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["max", "min"])
def test_extremes_keep_nan(dtype, op):
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -1e-40, *normal(3)]
    terms = torch.tensor([*itertools.product(special, repeat=3)]).T.to(dtype)

    def run():
        link, own = current().transport, terms[get_rank()].cuda()
        scattered = link.run(Request("reduce_scatter", link.everyone, own.chunk(3), op=op), None)()
        return link.all_reduce(own, link.everyone, None, op)().double(), scattered.double()

    want = OVER_RANKS[op](terms, 0).double()
    for rank, got in enumerate(on_ranks(run, 3)):
        close(got, [want, want.chunk(3)[rank]], 0, 0)


def test_an_overflow_shows_in_amax_and_in_the_inf_norm():
    values = normal(6)
    values[4] = np.nan

    def run():
        x = cut(values, 3)
        return x.amax(), x.amin(), *torch._foreach_norm([x], torch.inf)

    assert np.isnan(on_ranks(run, 3)).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.uint8, torch.complex64])
@pytest.mark.parametrize("length", [6, 7, 2])
def test_types_and_lengths_that_nccl_lacks(dtype, length):
    terms = torch.tensor(normal(3, length, 2) * 2).round().abs().to(dtype)
    group = 2, 0, 1

    def run():
        link, own = current().transport, terms[get_rank()].cuda()
        total = link.run(Request("reduce_scatter", group, own.tensor_split(3)), None)()
        gathered = own.new_empty(2, length).T
        link.run(Request("all_gather", group, [total] * 3, gathered.tensor_split(3)), None)()
        return gathered, link.all_reduce(own, group, None)()

    close(on_ranks(run, 3), [[terms.sum(0).to(dtype)] * 2] * 3, 0, 0)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("out", [((1, 1),), ((3, 1),)])
def test_halves_are_summed_as_they_are_unless_the_option_says_float32(wide, out, monkeypatch):
    handed, queue = set(), NcclOnThreads._queue

    def note(self, collective, request, *args):
        if "reduce" in collective.__name__:
            handed.add(args[0].dtype)
        return queue(self, collective, request, *args)

    monkeypatch.setattr(NcclOnThreads, "_queue", note)
    a, b = normal(6, 9), normal(9, 5)

    def run():
        matmul, inputs = (
            ops.MatMul().shard(((1, 3), (3, 1)), out),
            [Tensor(x, ms.bfloat16) for x in (a, b)],
        )
        with ms.record() as real:
            result = matmul(*inputs)
        assert result.dtype == ms.bfloat16
        assert ms.explain(matmul, *inputs).bytes_per_rank == real.bytes_per_rank
        return real.bytes_per_rank, result.float()

    for sent, result in on_ranks(run, 3, force_fp32_communication=wide):
        assert sent == (40 if out == ((1, 1),) else 20) * (4 if wide else 2)
        close(result, a @ b, atol=0.1)
    assert handed == {torch.float32 if wide else torch.bfloat16}
