"""What every transport must do, and the checks of ranks that disagree."""

import re
import threading
from datetime import timedelta

import numpy as np
import pytest
import torch

import mstorch as ms
from engine import test_planner, test_training
from mstorch import Tensor, nn
from mstorch._runtime.comm import MIRROR, Cores, DebugTransport, Request, are_crowded, links
from mstorch._runtime.state import acting_as, current, new_rank
from mstorch.communication import get_rank, init
from mstorch.ops import operations as P
from programs import random_collectives
from support import Fn, close, matches, normal, on_ranks

TRANSPORTS = ["threads", "gloo", "shared_memory"]


@pytest.mark.parametrize("world", [2, 5])
@pytest.mark.parametrize("transport", TRANSPORTS[1:])
def test_random_collectives_have_no_wrong_byte(transport, world):
    assert all(ms.simulate(lambda: random_collectives.check(150, world), world, transport))


@pytest.mark.parametrize("world", [2, 3])
def test_messages_that_go_round_small_slots_many_times(world, monkeypatch):
    monkeypatch.setattr(links, "_LARGEST_SLOT", 4096)
    monkeypatch.setattr(random_collectives, "LARGEST", 2**16)
    assert all(ms.simulate(lambda: random_collectives.check(400), world, "shared_memory"))


@pytest.mark.parametrize("ranks", [2, 3, 5, 8, 16])
def test_the_busy_channels_of_a_host_fit_in_64_mb(ranks):
    assert ranks * (ranks - 1) * 2 * links.SLOTS * links.slot_bytes(ranks) <= 48 * 2**20


def test_redistributions_between_random_layouts_in_shared_memory():
    test_planner.check_redistributions(6, 40, "shared_memory")


@pytest.mark.parametrize("check", ["0", "1"])
def test_training_in_shared_memory_with_and_without_checks(check, monkeypatch):
    monkeypatch.setenv("MSTORCH_CHECK_COLLECTIVES", check)

    def run():
        assert isinstance(current().transport, DebugTransport) == (check == "1")
        return test_training.with_momentum()

    matches(run, test_training.WANT, 4, transport="shared_memory")


def ones(*shape, dtype=torch.float32):
    return Tensor(torch.ones(shape, dtype=dtype))


def on_two_lines():
    if get_rank():
        return P.AllReduce()(ones(2))
    return P.AllReduce()(ones(2))


def link():
    return current().transport


# What rank 0 and rank 1 do differently, and what the debugging switch says of it.
DIFFERENCES = {
    "size": (lambda r: link().all_reduce(torch.ones(2 + r), (0, 1), None)(), r"\(2,\).*\(3,\)"),
    "type": (
        lambda r: link().all_reduce(
            torch.ones(2).to([torch.float32, torch.int32][r]), (0, 1), None
        )(),
        "torch.float32.*torch.int32",
    ),
    "operation": (
        lambda r: link().all_reduce(torch.ones(2), (0, 1), None, ["sum", "max"][r])(),
        r"\(sum\).*\(max\)",
    ),
    "kind": (
        lambda r: (P.AllGather() if r else P.AllReduce())(ones(2)),
        "all_reduce.*all_gather|AllReduce.*AllGather",
    ),
    "piece": (
        lambda r: link().start(
            Request("reduce_scatter", (0, 1), [torch.ones(2), torch.ones(2 + r)])
        )(),
        r"rank 0 sends shape \(2,\) to rank 1, which expects shape \(3,\)",
    ),
}
UNSEEN_WITHOUT_THE_SWITCH = {
    "shape": (
        lambda r: link().all_reduce(torch.ones(2 + r, 3 - r), (0, 1), None)(),
        r"\(2, 3\).*\(3, 2\)",
    ),
    "line": (lambda r: on_two_lines(), r"Rank 0 at test_transports.py:\d+ .* rank 1 at test_t"),
    "comparison": (
        lambda r: (
            link().all_gather_object(1) if r else link().all_reduce(torch.ones(2), (0, 1), None)
        ),
        "all_reduce.*a comparison",
    ),
}


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("name", DIFFERENCES)
def test_messages_that_do_not_match_are_never_mixed(name, transport):
    with pytest.raises(ms.ParallelError, match=r"test_transports\.py:\d+"):
        on_ranks(lambda: DIFFERENCES[name][0](get_rank()), 2, "hybrid_parallel", transport)


@pytest.mark.parametrize("name", DIFFERENCES | UNSEEN_WITHOUT_THE_SWITCH)
def test_the_switch_names_a_difference_on_every_rank(name):
    differ, words = (DIFFERENCES | UNSEEN_WITHOUT_THE_SWITCH)[name]

    def run():
        init(check_collectives=True)
        with pytest.raises(ms.ParallelError, match="ranks disagree") as caught:
            differ(get_rank())
        assert re.search(words, str(caught.value))
        return P.AllReduce()(Tensor([get_rank() + 1.0]))

    close(on_ranks(run, 2, "hybrid_parallel"), [np.array([3])] * 2)


def test_the_switch_names_groups_that_differ():
    def run():
        init(check_collectives=True)
        if get_rank() < 2:
            link().all_reduce(torch.ones(2), (1, 0) if get_rank() else (0, 1), None)

    with pytest.raises(ms.ParallelError, match=r"among ranks \[., .\].*among ranks \[., .\]"):
        on_ranks(run, 3, "hybrid_parallel")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"timeout": 0}, ValueError),
        ({"timeout": float("nan")}, ValueError),
        ({"timeout": timedelta(seconds=-1)}, ValueError),
        ({"timeout": "5"}, TypeError),
        ({"timeout": True}, TypeError),
        ({"check_collectives": "yes"}, TypeError),
    ],
)
def test_bad_options_of_init(options, error):
    with (
        acting_as(new_rank(None, {}, {})),
        pytest.raises(error, match=r"init at test_transports\.py:\d+"),
    ):
        init(**options)


@pytest.mark.parametrize("name", ["MSTORCH_TIMEOUT", "MSTORCH_CHECK_COLLECTIVES"])
def test_bad_values_in_the_environment(name, monkeypatch):
    monkeypatch.setenv(name, "soon")
    with pytest.raises(ValueError, match=f"{name} .* not 'soon'"):
        ms.simulate(init, 1)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("way", ["reducer", "step"])
def test_a_parameter_that_only_one_rank_uses(way, transport):
    """Rank 0's branch alone uses `w`, and no rank uses `v`. Each has a bucket of its own."""
    start = {name: normal(2, seed=i) for i, name in enumerate("uwv")}

    def construct(self, x):
        loss = (self.u * x).sum()
        return loss + 3 * self.w.sum() if get_rank() == 0 else loss

    def run():
        net, x = Fn(construct, **start), Tensor([1.0, 2.0]) * (get_rank() + 1)
        weights = net.trainable_params()
        if way == "reducer":
            return nn.DistributedGradReducer(weights)(ms.grad(net, None, weights)(x))
        step = nn.TrainOneStepCell(net, nn.SGD(weights, 0.5))
        step(x), step(x)
        return [before - after.asnumpy() for before, after in zip(start.values(), weights)]

    want = [np.array([3, 6]), np.array([3, 3]), np.zeros(2)]
    options = {"transport": transport, "all_reduce_fusion_config": [1, 2]}
    matches(run, want, 2, mode="data_parallel", **options)


def test_ranks_are_crowded_if_they_fill_one_host():
    both, first, second = (Cores("a", frozenset(cores), 1) for cores in ({0, 1}, {0}, {1}))
    assert are_crowded([both, both]) and are_crowded([first, second])
    assert not are_crowded([both]) and not are_crowded([first, second._replace(host="b")])
    assert are_crowded([both._replace(threads=2)])


@pytest.mark.parametrize("world", [2, 3])
def test_crowded_ranks_hold_no_buffers_for_buckets_in_flight(world):
    terms = torch.randn(world, 2, 2**20 + 1, generator=torch.Generator().manual_seed(0))

    def run():
        transport = current().transport
        transport.is_crowded = True
        waits = [
            transport.start(
                Request("all_reduce", transport.everyone, [x], channel=MIRROR, scratch=True)
            )
            for x in terms[get_rank()].clone()
        ]
        return len(transport.flying), torch.stack([wait() for wait in waits])

    for flying, sums in ms.simulate(run, world, "gloo"):
        assert flying == 0
        close(sums, terms.sum(0))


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
