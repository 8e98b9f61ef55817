"""Helpers that many tests share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import mstorch as ms
from mstorch import nn
from mstorch._runtime import comm
from mstorch._runtime.comm import groups
from mstorch._runtime.state import current
from mstorch._sharding.layout import Cut, Layout, matrix_axes, merged

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS, SAMPLES = ROOT / "tests" / "programs", ROOT / "tests" / "samples"


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def leaf(array):
    return torch.tensor(array, requires_grad=True)


def whole(value):
    """NumPy copies of global values, in the same structure."""
    if isinstance(value, (tuple, list)):
        return [whole(item) for item in value]
    if hasattr(value, "asnumpy"):
        return value.asnumpy()
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().cpu().numpy().copy()
    return value


def close(got, want, rtol=1e-4, atol=1e-5):
    got, want = whole(got), whole(want)
    if isinstance(want, list):
        assert len(got) == len(want)
        for a, b in zip(got, want):
            close(a, b, rtol, atol)
    else:
        assert np.shape(got) == np.shape(want)
        np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)


def on_ranks(fn, world, mode="semi_auto_parallel", transport="threads", **options):
    """`whole(fn())` from each simulated rank. Unless told otherwise, inputs are global."""
    if mode == "semi_auto_parallel" and "dataset_strategy" not in options:
        options.setdefault("full_batch", True)

    def run():
        ms.set_auto_parallel_context(parallel_mode=mode, **options)
        return whole(fn())

    return ms.simulate(run, world, transport)


def matches(fn, want, world, **options):
    for got in on_ranks(fn, world, **options):
        close(got, want)


def same_as_one_device(fn, world, **options):
    (want,) = on_ranks(fn, 1, "stand_alone")
    matches(fn, want, world, **options)


def kinds(plan):
    return [(c.phase, c.kind) for c in plan.collectives]


class Fn(nn.Cell):
    """A training cell that calls `fn(self, *inputs)`. Arrays among `members` become Parameters."""

    def __init__(self, fn, **members):
        super().__init__()
        self.fn = fn
        for name, member in members.items():
            is_array = isinstance(member, np.ndarray)
            setattr(self, name, ms.Parameter(member, name) if is_array else member)
        self.set_train()

    def construct(self, *inputs):
        return self.fn(self, *inputs)


def cut(x, *counts):
    """`x` in the layout that these counts give."""
    x = x if isinstance(x, torch.Tensor) else ms.Tensor(x)
    return ms.ops.Identity().shard((counts,))(x)


def random_layout(rng, shape, world, partial=False):
    """Any layout: its axes in any order and nesting, its blocks even or of random sizes."""
    counts, left = [], world
    while left > 1:
        counts.append(rng.choice([n for n in range(2, left + 1) if left % n == 0]))
        left //= counts[-1]
    axes = [axis for (axis,) in matrix_axes(counts)]
    rng.shuffle(axes)
    roles = [rng.randrange(-1 - partial, len(shape)) for _ in axes]
    cuts = []
    for dim, length in enumerate(shape):
        even = Cut.even(length, merged(a for a, role in zip(axes, roles) if role == dim))
        inner = sorted(rng.randint(0, length) for _ in even.bounds[2:])
        cuts.append(even if rng.random() < 0.7 else Cut(even.axes, (0, *inner, length)))
    return Layout(world, cuts, [a for a, role in zip(axes, roles) if role == -2])


def program_environment():
    """For the programs that tests start, which import the tests' helpers."""
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}


def is_emulated():
    return "emulator.device" in sys.modules


def launch(ranks, script, *args, timeout=200, check=True, cwd=None, options=(), env=None):
    """Run a script in real processes under torchrun, on loopback."""
    program = [*["-m", "emulator"] * is_emulated(), str(script), *map(str, args)]
    done = subprocess.run(
        [sys.executable, "-m", "mstorch", "run", "-n", str(ranks), *options, *program],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env=program_environment() | (env or {}),
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def with_spare_cores():
    """Before `init`. Large buckets then go round gloo's ring, as on a larger machine."""
    comm.are_crowded = lambda cores: False


def refuse_what_nccl_refuses(patch, device="cpu"):
    """Wrap torch.distributed's collectives in NCCL's checks. Returns the set of those called."""
    called = set()

    def strict(name):
        collective = getattr(dist, name)

        def checked(*args, **kwargs):
            called.add(name)
            for tensor in (arg for arg in args if isinstance(arg, torch.Tensor)):
                assert tensor.device.type == device and not tensor.is_sparse
                assert tensor.is_contiguous() and tensor.dtype != torch.int16
            return collective(*args, **kwargs)

        return checked

    def new_group(*args, create=groups.named_group, **kwargs):
        assert not (current().step and current().step.backward), "a group was opened in backward"
        return create(*args, **kwargs)

    names = "all_reduce broadcast all_to_all_single all_gather_single reduce_scatter_single"
    for name in names.split():
        older = {
            "all_gather_single": "all_gather_into_tensor",
            "reduce_scatter_single": "reduce_scatter_tensor",
        }
        name = name if hasattr(dist, name) else older[name]
        patch(dist, name, strict(name))
    patch(groups, "named_group", new_group)
    return called
