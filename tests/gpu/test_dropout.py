"""Dropout by position on a GPU: the CPU's mask, from Triton's kernel or from torch's."""

import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch._runtime.tensor import rng
from support import PROGRAMS, close, cut, normal, on_ranks, program_environment

pytestmark = pytest.mark.cuda


@pytest.fixture(params=["triton", "torch"])
def kernels(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        assert rng._has_kernel(torch.device("cuda", 0))
    else:
        monkeypatch.setattr(rng, "_has_kernel", lambda device: False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_shard_of_any_tensor_gets_the_cpu_s_bits(kernels, dtype):
    draw = random.Random(str(dtype))
    shapes = [(), (1,), (3000,), (7, 1, 300), (3, 4, 5, 6, 7), (2**20, 2**10, 9), (5, 2**33)]
    for shape in shapes * 2:
        starts = [draw.choice([0, draw.randrange(n)]) for n in shape]
        most = 3000 if len(shape) == 1 else 12
        box = tuple(slice(start, min(n, start + most)) for start, n in zip(starts, shape))
        host = torch.empty([span.stop - span.start for span in box], dtype=dtype)
        keep = draw.choice([0.0, 1.0, draw.random(), draw.random()])
        how = box, shape, draw.getrandbits(62), keep, 1 / (keep or 1)
        assert torch.equal(rng.fill_mask(host.cuda(), *how).cpu(), rng.fill_mask(host, *how))


def test_draws_and_dropout_equal_those_of_one_cpu(kernels, request):
    def draw():
        ms.set_seed(2)
        weights = ms.common.initializer.initializer("uniform", (70, 90))
        x = cut(weights, 2, 2) if ms.communication.get_group_size() > 1 else weights
        heads = x.reshape(2, 5, 35, 18)
        return ms.ops.dropout(x, 0.3), F.scaled_dot_product_attention(*[heads] * 3, dropout_p=0.4)

    (want,) = on_ranks(draw, 1)
    request.getfixturevalue("gpu_ranks")
    close(on_ranks(draw, 4), [want] * 4, 1e-5, 1e-7)


def test_a_triton_that_fails_is_named_once(gpu, monkeypatch):
    pytest.importorskip("triton")

    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(rng, "_mask_at_once", fail)
    rng._has_kernel.cache_clear()
    with pytest.warns(UserWarning, match="same masks more slowly.*C compiler") as caught:
        kept = [(F.dropout(ms.Tensor(normal(1000)), 0.3) != 0).float().mean() for _ in range(2)]
    rng._has_kernel.cache_clear()
    assert len(caught) == 1 and all(0.6 < share < 0.8 for share in kept)


@pytest.mark.emulated
def test_dropout_takes_three_kernels_with_its_backward(gpu):
    from emulator.counting import counting

    pytest.importorskip("triton")
    x = ms.Tensor(normal(8, 3, 50)).requires_grad_()
    seed = F.dropout(x).detach()
    with counting() as counts:
        F.dropout(x, 0.1).backward(seed)
    assert counts.kernels.total() == 3 and not counts.syncs, counts


@pytest.mark.emulated
def test_the_kernel_compiles_for_a_real_gpu(tmp_path):
    pytest.importorskip("triton")
    env = program_environment() | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, PROGRAMS / "compile_mask_kernel.py"], env=env, check=True)
