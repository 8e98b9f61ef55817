"""What `record` shows of all ranks, and what torch's profiler shows of collectives."""

import copy
import json
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch._planning.tracks import Call, Track, covered
from mstorch._planning.waiting import timeline_of
from mstorch._runtime.state import current
from mstorch.communication import get_rank
from pipelines.nets import PLAN, Net, batch

from .test_plan_page import EVIL, Parsed

MODEL = Net(depth=2)


def stepper(**sizes):
    net = ms.parallelize(copy.deepcopy(MODEL), PLAN, **sizes)
    return lambda: net(*batch()).backward()


def ranks_in(page):
    return [int(row.partition("|")[0]) for row in Parsed(page).sections["Timeline"][2:]]


@pytest.mark.parametrize(
    ("schedule", "order"), [("1f1b", "F0 B0 F1 B1 F2 B2"), ("gpipe", "F0 F1 F2 B0 B1 B2")]
)
def test_one_rank_draws_the_passes_of_all_stages(schedule, order):
    def run():
        step = stepper(pp_size=2, micro_batches=3, schedule=schedule)
        step()
        with ms.record() as plan:
            step()
        page = plan.to_html() if get_rank() == 0 else None
        step()
        return plan, page

    (plan, page), *_ = ms.simulate(run, 4)
    assert ranks_in(page) == [0, 1, 2, 3] and "Bubble" in page
    tracks, waits = timeline_of(plan._recording.tracks(), 0)
    assert [(p.stage, p.label) for p in tracks[3].passes] == [(1, p) for p in order.split()]
    pairs = {(wait.rank, wait.late) for wait in waits if wait.call.kind == "send"}
    assert (0, 2) in pairs and pairs <= {(0, 2), (2, 0), (1, 3), (3, 1)}
    assert pickle.loads(pickle.dumps(plan)).to_html() == page


def test_the_page_has_times_and_the_names_of_parameters():
    def run():
        step = stepper()
        with ms.record() as plan:
            step()
        return plan

    page = Parsed(ms.simulate(run, 2)[1].to_html()).sections
    assert page["Steps"][1].startswith("Source|Time|") and "matmul" in str(
        page["Slowest operators"]
    )
    assert any("rank 0 waits for rank 1" in row for row in page["Who waits for whom"])
    assert any(row.startswith("blocks.0.up.weight|") for row in page["Parameters"])


def test_ranks_that_do_not_record_those_steps_are_left_out():
    def run():
        step, pages = stepper(), []
        for recorders in ([0], [0, 1], [0, 1]):  # Rank 1's first recording is of the second step.
            with ms.record() if get_rank() in recorders else nullcontext() as plan:
                step()
            pages.append(plan)
            current().transport.all_gather_object(None)
        return pages

    for plan in ms.simulate(run, 2)[0]:
        assert ranks_in(page := plan.to_html()) == [0] and "was found for rank 1" in page


def test_a_rank_that_is_still_recording_does_not_hold_the_page_up():
    def run():
        step, page = stepper(), None
        with ms.record() as plan:
            for _ in range(1 + get_rank()):
                step()
        if get_rank() == 0:
            page = plan.to_html()
            step()
        return page

    assert ranks_in(ms.simulate(run, 2)[0]) == [0]


def track(rank, host, began, *collectives):
    call = Call("all_reduce", EVIL, EVIL, 0, (0, 1, 2), [r for r in range(3) if r != rank])
    times = [[0, start, start, end] for start, end in collectives]
    return Track(host, began, 100, [0, 0], [0, 0], [call], times, [])


@pytest.mark.parametrize(("host", "skew"), [("a", 0), ("b", 10**6), ("b", -(10**6))])
def test_a_wait_is_for_the_last_rank_to_come_whatever_the_clocks_say(host, skew):
    tracks = {
        0: track(0, "a", 0, (10, 40), (90, 90)),
        1: track(1, "a", 0, (20, 40), (60, 90)),
        2: track(2, host, skew, (40, 40), (70, 90)),
    }
    found = {(w.rank, w.late, w.start, w.end) for w in timeline_of(tracks, 0).waits}
    assert found == {(0, 2, 10, 40), (1, 2, 20, 40), (1, 0, 60, 90), (2, 0, 70, 90)}


def test_what_other_ranks_say_stays_text():
    with ms.record() as plan:
        pass
    plan._recording.found = {0: track(0, "a", 0, (0, 90)), 1: track(1, "a", 0, (80, 90))}
    page = Parsed(plan.to_html())
    assert "script" not in dict(page.tags) and EVIL in page.sections["Who waits for whom"][2]


def test_overlapping_spans_count_once():
    starts = np.random.default_rng(0).integers(0, 200, 30)
    spans, grid = [(a, a + a % 17) for a in starts.tolist()], np.zeros(220)
    for start, end in spans:
        grid[start:end] = 1
    assert covered(spans, np.arange(1.0, 221)).tolist() == grid.cumsum().tolist()


def test_the_profiler_names_the_lines_of_collectives(tmp_path):
    def run():
        step = stepper(pp_size=2, micro_batches=2)
        step()
        cpu = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=cpu) if get_rank() == 0 else nullcontext() as trace:
            step()
        assert current().cause("") is None
        if trace:
            trace.export_chrome_trace(str(tmp_path / "trace.json"))

    ms.simulate(run, 4)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    sums = [name for name in names if name.startswith("mstorch: wait for all_reduce at nets.py:")]
    assert len(sums) == 4 and sum("a gradient" in name for name in sums) == 2
    assert "mstorch: pass B1 of stage 0" in names
