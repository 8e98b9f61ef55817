"""What a replay runs, sends and keeps."""

import gc
import re
import weakref
from collections import Counter

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import mstorch as ms
from capture.twice import rows, semi
from mstorch import nn
from mstorch._runtime.capture import history, kernels
from mstorch._runtime.state import current
from pipelines import nets
from support import PROGRAMS, close, launch


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.overloadpacket.__name__] += 1
        with torch._C.DisableTorchFunction():
            return func(*args, **kwargs or {})


def test_a_replay_sends_the_eager_messages_and_computes_gradients_in_their_bucket():
    def run():
        ms.set_auto_parallel_context(**semi())
        net = nn.SequentialCell([nn.Dense(16, 16, activation="tanh") for _ in range(5)])
        step = nn.TrainOneStepCell(
            nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params())
        )
        link, x, sent = current().transport, rows(8, 16), []
        start = link.start
        link.start = lambda r: sent.append((r.kind, r.sends[0].nbytes)) or start(r)
        step(x, x)
        sent.clear()
        step(x, x)
        eager, step = list(sent), ms.capture(step)
        for _ in range(4):
            step(x, x)
        sent.clear()
        with Counting() as counted:
            step(x, x)
        assert sent == eager == [("all_reduce", 4), ("all_reduce", 5 * 17 * 16 * 4)]
        return counted.names

    for names in ms.simulate(run, 2):
        assert names["mm"] == 14 and names["tanh"] == 5
        assert names["t"] == names["transpose"] == 0 and names["copy_"] <= 2


def test_a_profile_names_the_line_of_a_replayed_collective():
    def run():
        model = ms.capture(ms.parallelize(nets.Net(depth=1), nets.PLAN))
        with torch.no_grad():
            for _ in range(3):
                model(*nets.batch())
            if ms.communication.get_rank():
                return model(*nets.batch())
            with profile(activities=[ProfilerActivity.CPU]) as profiled:
                model(*nets.batch())
        return [event.name for event in profiled.events() if "mstorch" in event.name]

    names = ms.simulate(run, 2)[0]
    assert [re.sub(r"\d+", "N", name) for name in names] == [
        f"mstorch: {verb} all_reduce at nets.py:N (replayed)" for verb in ("start", "wait for")
    ]


def peak_of(calls):
    """The most bytes that torch's allocator has held."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        calls()
    events = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


@pytest.mark.parametrize(("width", "count"), [(16, 2048), (128, 128), (192, 8)])
def test_the_peak_of_memory_stays(width, count):
    def train(wrap):
        model = nets.Net(width=width, depth=3)
        optimizer = torch.optim.Adam(model.parameters())

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            model(x, y).backward()
            optimizer.step()

        for i in range(6):
            step(*nets.batch(count, i))

    eager = peak_of(lambda: train(lambda step: step))
    assert peak_of(lambda: train(ms.capture)) <= 1.1 * eager


def test_the_tapes_stay_within_their_bytes(monkeypatch):
    monkeypatch.setattr(history, "CACHE_BYTES", 2**18)
    step = ms.capture(lambda x: x * torch.arange(len(x)).sqrt())
    for length in range(4000, 4030):
        for i in range(4):
            close(step(x := rows(length, seed=i)), x * torch.arange(length).sqrt())
    shelf = current().caches[history.Shelf]
    assert 2**17 < shelf.size <= 2**18
    (known,) = step._captured.histories.values()
    assert 3 < sum(len(case.replays) for case in known.cases.values()) < 2**18 / 16000


def test_nothing_outlives_its_model_or_its_call():
    model = ms.capture(nets.Net(depth=1))
    with torch.no_grad():
        for i in range(5):
            x, y = nets.batch(seed=i)
            model(x, y)
    batch, weight = (
        weakref.ref(x.untyped_storage()),
        weakref.ref(model.last.weight.untyped_storage()),
    )
    del x
    assert batch() is None
    del model
    gc.collect()
    assert weight() is None and not current().caches[history.Shelf].size


def test_the_launcher_captures_jit_functions_steps_and_parallelized_modules():
    assert launch(2, PROGRAMS / "captured.py", options=["--capture"]).stdout.count("passed") == 2


def test_a_form_with_out_that_is_wrong_is_not_used(monkeypatch):
    def wrong(x, *, out):
        return out.copy_(torch.erfc(x))

    monkeypatch.setattr(kernels, "_into", type(kernels._into)())
    monkeypatch.setattr(kernels, "bindings_of", lambda op: [])
    monkeypatch.setattr(
        kernels, "direct_call", lambda op: wrong if op.__name__ == "erf.out" else op
    )

    def loss(x):
        return torch.nn.functional.mse_loss(torch.erf(x) * 2, x) + 1

    step = ms.capture(loss)
    for i in range(5):
        close(step(rows(7, 3, seed=i)), loss(rows(7, 3, seed=i)), 0, 0)
    assert None in kernels._into.values()
