"""Ranks that go apart raise, and never mix their tensors. Ranks that only seem to, go on."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import Tensor, ops
from mstorch._runtime.comm.gloo import _Rings
from mstorch._runtime.comm.ledger import GLOO, NCCL, Ledger
from mstorch._runtime.comm.probes import Prober
from mstorch._runtime.state import current
from mstorch._runtime.tensor import samples
from mstorch.communication import get_rank, init
from programs import drifts
from support import Fn, close, cut, normal, on_ranks

APART = "out of step|ranks disagree"


def refusals(program, world=2, **options):
    """Each rank must raise by itself, whatever the others do afterwards."""

    def run():
        with pytest.raises(ms.ParallelError, match=APART) as caught:
            program()
        return str(caught.value)

    return on_ranks(run, world, **options)


@pytest.mark.parametrize("name", drifts.DRIFTS)
def test_ranks_that_go_apart_all_raise(name):
    program = drifts.DRIFTS[name]
    first, second = on_ranks(lambda: program(lambda: False), 2)
    close(first, second)
    for transport, world in (("threads", 3), ("shared_memory", 2)):
        texts = refusals(lambda: program(lambda: get_rank() == 1), world, transport=transport)
        assert all("drifts.py:" in text for text in texts)


def test_the_switch_sees_a_branch_after_the_last_message():
    def construct(self, x, first):
        return self.down(self.up(x, self.a), self.b) @ (self.c if first else self.d)

    def run():
        init(check_collectives=True)
        net = drifts.blocks(construct)
        net(drifts.batch(0), True), net(drifts.batch(0), False)
        net(drifts.batch(0), get_rank() == 0)

    assert all("returns the results" in text for text in refusals(run))


def test_the_switch_compares_every_element_of_a_batch():
    def run():
        init(check_collectives=True)
        net, x = Fn(lambda self, x: x.sum()), normal(300, 100)
        net(Tensor(x))
        x[7, 7] += get_rank()
        net(Tensor(x))

    assert all("different inputs" in text for text in refusals(run))


@pytest.mark.parametrize("check", [False, True])
def test_what_one_rank_does_on_the_side_is_no_drift(check):
    def run():
        init(check_collectives=check)
        return drifts.legal()

    def plain():
        net, step = drifts.trainer()
        return [*(step(drifts.batch(i)) for i in range(5)), net.a, net.c]

    close(on_ranks(run, 3), on_ranks(plain, 3), 0, 0)


def test_ids_that_one_rank_has_computed_equal_a_plain_copy():
    """As when rank 0 samples a token and broadcasts it."""

    def run():
        net = Fn(lambda self, ids: cut(self.table, 1, 2)[ids].sum(), table=normal(5, 4))
        ids = cut(normal(3, 5), 1, 1).argmax(1)
        net(ids)
        return net(Tensor(ids.asnumpy()) if get_rank() else ids)

    close(on_ranks(run, 2), [normal(5, 4)[normal(3, 5).argmax(1)].sum()] * 2)


@dataclass
class Wrapped:
    x: torch.Tensor


@pytest.mark.parametrize("shape", [(), (4, 3), (64, 1024)])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}, Wrapped])
def test_later_inputs_are_compared(shape, wrap):
    def construct(self, given):
        x = given["x"] if isinstance(given, dict) else getattr(given, "x", given)
        return (cut(self.w, 2) * x.sum()).sum()

    def run():
        net, x = Fn(construct, w=normal(4)), normal(*shape)
        net(wrap(Tensor(x))), net(wrap(Tensor(x)))
        x[(-1,) * bool(shape)] += get_rank()  # one row
        net(wrap(Tensor(x)))

    refusals(run)


def test_later_blocks_that_some_ranks_share_are_compared():
    def run():
        net, block = Fn(lambda self, x: x.sum()), normal(2, 3, seed=get_rank() % 2)
        net(Tensor(block)), net(Tensor(block))
        with pytest.raises(ms.ParallelError, match="must be the same on ranks 1 and 3"):
            net(Tensor(block + (get_rank() == 3)))

    on_ranks(run, 4, dataset_strategy=((2, 1),))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex128])
@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (128, 64)])
def test_a_digest_depends_on_values_and_not_on_strides(dtype, shape):
    x = torch.tensor(normal(*shape) * 9).clamp(min=0).to(dtype)
    assert samples.digest(x, False) == samples.digest(x.T.contiguous().T, False)
    assert not x.numel() or samples.digest(x, False) != samples.digest(x.flip(0), False)


def test_a_gpu_s_inputs_are_compared_later():
    def calls(*seeds):
        rank = current()
        for seed in seeds:
            samples.note_call(rank, [torch.tensor(normal(100, 50, seed=seed))])
        samples.compare_calls(rank)

    def run():
        calls(0, 1)
        calls(*[0] * get_rank())  # One rank may make calls that need no other.
        with pytest.raises(ms.ParallelError, match="different full batches"):
            calls(get_rank(), 1 - get_rank())

    on_ranks(run, 2)


def test_comparing_inputs_takes_no_round_of_messages(monkeypatch):
    def run():
        _, step = drifts.trainer()
        step(drifts.batch(0))
        monkeypatch.setattr(current().transport, "all_gather_object", None)
        return step(drifts.batch(1))

    close(*on_ranks(run, 2))


def test_a_save_does_not_mix_with_the_start_of_a_call(tmp_path):
    def run():
        net, step = drifts.trainer()
        step(drifts.batch(get_rank()))
        step(drifts.batch(2)) if get_rank() else ms.checkpoint.save(tmp_path, net)

    assert all("starts a call" in text for text in refusals(run, full_batch=False))
    assert not ms.checkpoint.exists(tmp_path)


def test_hand_written_collectives_need_no_common_place():
    def run():
        add, x = ops.AllReduce(), Tensor([1.0, 2.0])
        cell = Fn(lambda self, x: add(x * self.w), w=normal(2))
        for _ in range(get_rank()):
            Fn(lambda self, x: x + 1)(x)
        return cell(x) if get_rank() else add(Tensor(normal(2)) * x)

    close(on_ranks(run, 2, "data_parallel"), [normal(2) * np.float32([2, 4])] * 2)


@pytest.mark.parametrize("steps", [["aaab"], ["aab", "cc"]])
def test_the_buckets_of_a_steady_loop_start_at_once_and_others_wait(steps):
    def run(buckets):
        early = [rings.expects(bucket) for bucket in buckets]
        rings.end_round()
        return early

    rings = _Rings()
    for buckets in steps * 2:
        run(buckets)
    assert all(all(run(buckets)) for buckets in steps * 2)
    assert run("axa") == [True, False, False]


def found_drift(posted, awaited):
    """Whether any rank's probes prove a drift. Each has posted stamps, and waits on some routes."""
    probers = [Prober(rank, Ledger()) for rank in range(len(posted))]
    letters = []
    for prober, messages, routes in zip(probers, posted, awaited):
        numbers = {route: prober.ledger.post(route, stamp) for route, stamp in messages}
        waits = [(route, numbers[route]) for route in routes]
        letters += [*prober.start(waits, 1.0), *prober.start(waits, 2.0)]
    for peer, probe in letters:
        if probers[peer].proves_drift(probe, 2.0):
            return True
        letters += probers[peer].pass_on(probe, 2.0)
    return False


def test_probes_tell_a_deadlock_from_a_slow_rank():
    ring = [(GLOO, 0, (rank + 1) % 4, rank) for rank in range(4)]
    posted, waits = [[(route, 7)] for route in ring], [[route] for route in ring]
    assert found_drift(posted, waits)
    assert not found_drift(posted, [*waits[:3], []])
    # Rank 3 has sent what rank 2 waits for, and it is still on its way.
    assert not found_drift([*posted[:3], [(ring[2], 7), (ring[3], 7)]], waits)
    assert found_drift([*posted[:3], [(ring[2], 8)]], [*waits[:3], []])


def test_probes_compare_a_gpu_s_collectives_although_no_rank_waits():
    route = NCCL, 0, 0, 1, 2
    ahead = [(route, stamp) for stamp in range(9)]
    assert not found_drift([ahead, ahead[:4], ahead[:6]], [[]] * 3)
    assert found_drift([ahead, [ahead[1], ahead[0], *ahead[2:4]], ahead[:6]], [[]] * 3)
