"""Every rule's examples on a GPU's tensors, against one device."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

from mstorch._runtime.base import map_tensors, tensors_in
from mstorch._runtime.dispatch import dispatch
from rules import test_rules as rules
from support import is_emulated, on_ranks, random_layout

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu_ranks"), rules.pytestmark]

WORLD = 3
# These count rows on the host.
WAITING = "lookup", "pooled_lookup", "unique", "put", "put_rows", "routed", "grouped_product"


def to_gpu(tensor):
    return tensor.detach().cuda().requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("example", rules.EXAMPLES, ids=rules.label)
def test_rule_matches_one_gpu(example):
    rng, func = rules.generator(example), example.func
    call = map_tensors(to_gpu, rules.instantiate(example, WORLD, rng.choice([*rules.SAMPLED]), rng))
    try:
        with syncs_of_kernels() as plain_waits:
            want = rules.outcome(lambda args, kwargs: func(*args, **kwargs), call)
    except (RuntimeError, TypeError) as error:
        lacks_kernel = is_emulated() and "cudnn" in str(error)
        if func.__module__ and func.__module__.startswith("mstorch") and not lacks_kernel:
            raise
        pytest.skip(f"torch itself refuses this call here: {error!s:.70}")
    (counts,) = rules.sample_of(rules.all_strategies(func, call, WORLD), 1, rng)
    layouts = [random_layout(rng, t.shape, WORLD) for t in tensors_in(call)]
    variants = [(rules.with_strategy(func, counts), ()), (partial(dispatch, func), layouts)]

    results = []

    def run():
        for variant, held in variants:
            results.append(rules.outcome(variant, call, held))

    with syncs_of_kernels() as waits:
        on_ranks(run, WORLD)
    torch.testing.assert_close(results, [want] * 2 * WORLD, rtol=1e-6, atol=1e-9, equal_nan=True)
    torch_waits = any(not line.startswith("mstorch._rules") for line, _ in plain_waits)
    assert not waits or torch_waits or rules.label(example) in WAITING, waits


@contextmanager
def syncs_of_kernels():
    """On the emulator: where the host waits for the GPU, but for the test's own reading."""
    found = []
    if not is_emulated():
        yield found
        return
    from emulator.counting import counting

    with counting() as counts:
        yield found
    found += [key for key in counts.syncs if not key[0].startswith("rules.test_rules")]
