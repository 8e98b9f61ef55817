"""Running one program with and without capture."""

import warnings

import numpy as np
import torch

import mstorch as ms
from support import close, whole


class Capturing:
    """Stands for `ms.capture`, and counts how often a step's Python runs."""

    def __init__(self, is_on):
        self.is_on, self.runs = is_on, []

    def __call__(self, step):
        runs = self.runs
        if isinstance(step, torch.nn.Module):
            name = "construct" if isinstance(step, ms.nn.Cell) else "forward"
            inner = getattr(step, name)
            vars(step)[name] = lambda *a, **k: runs.append(1) or inner(*a, **k)
            vars(step)[name].__wrapped__ = inner
            return ms.capture(step) if self.is_on else step

        def counted(*args, **kwargs):
            runs.append(1)
            return step(*args, **kwargs)

        return ms.capture(counted) if self.is_on else counted


def results_of(program, is_on, world, transport, options):
    def run():
        if options:
            ms.set_auto_parallel_context(**options)
        ms.set_seed(0)
        torch.manual_seed(0)
        capture = Capturing(is_on)
        return whole(program(capture)), len(capture.runs)

    np.random.seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = ms.simulate(run, world, transport)
    return found, [str(w.message) for w in caught if "is not captured" in str(w.message)]


def twice(program, world=2, runs=3, warns=None, transport="threads", tolerance=1e-6, **options):
    """`program(capture)` gives the eager numbers, and its Python runs so often on every rank."""
    want, _ = results_of(program, False, world, transport, options)
    got, said = results_of(program, True, world, transport, options)
    for (ours, _), (theirs, _) in zip(got, want):
        close(ours, theirs, tolerance, tolerance)
    if warns:
        assert len(said) == world and all(warns in text for text in said), said
    else:
        assert not said, said[0]
    if runs is not None:
        counts = [count for _, count in got]
        assert counts == (runs if isinstance(runs, list) else [runs] * world), counts
    return said


def semi(**options):
    return {"parallel_mode": "semi_auto_parallel", "full_batch": True, **options}


def rows(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
