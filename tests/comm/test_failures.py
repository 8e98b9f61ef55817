"""Ranks that fail, leave or go their own way: the job must end, and say why."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mstorch._runtime.comm import Status
from mstorch._runtime.comm.hang_report import LOST, report
from support import PROGRAMS, launch, program_environment

SOURCE = PROGRAMS / "failing_jobs.py"
ON_BOTH = "reads_alone finishes branches raises is_killed stops is_interrupted recovers"
OTHERS = "is_checked-gloo is_missing_on_gpus-nccl spans_hosts-shm has_no_memory-shm"
DRIFTS = """skips_a_batch-gloo swaps_reads-shm sums_other_buckets-gloo
    saves_alone-gloo saves_alone-shm only_seems_to_drift-gloo only_seems_to_drift-nccl
    sums_other_sizes-gloo has_workers-gloo has_workers-shm"""
OTHERS += " a_stage_raises-gloo a_stage_raises-shm a_stage_hangs-gloo a_stage_hangs-shm"
OTHERS += f" leaves_a_ring-gloo skips_a_batch-nccl saves_alone-nccl {DRIFTS}"
ENVIRONMENT = {**program_environment(), "GLOO_SOCKET_IFNAME": "lo"}

pytestmark = pytest.mark.xdist_group("failures")  # One worker runs the jobs that they share.
both = pytest.mark.parametrize("transport", ["gloo", "shm"])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A function from a job's name to its ranks' exit statuses and outputs."""
    folder = tmp_path_factory.mktemp("jobs")
    names = [f"{name}-{t}" for name in ON_BOTH.split() for t in ("gloo", "shm")] + OTHERS.split()
    command = [sys.executable, SOURCE, folder, *names]
    statuses = json.loads(subprocess.check_output(command, env=ENVIRONMENT, timeout=280))
    return lambda name: (statuses[name], [p.read_text() for p in sorted(folder.glob(f"{name}.*"))])


def line(comment):
    lines = SOURCE.read_text().splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"# {comment}"))
    return f"failing_jobs.py:{number}"


@both
def test_a_rank_that_reads_a_sharded_tensor_alone(job, transport):
    statuses, (text, *_) = job(f"reads_alone-{transport}")
    assert statuses == [1, 0, 0]
    assert f"at {line('reads alone')} on rank 0 timed out after 2 s. Ranks 1 and 2 are miss" in text
    assert re.search(rf"ranks 1 and 2: busy at \S+ from {line('lingers')}", text)


@both
def test_a_rank_that_has_finished(job, transport):
    statuses, (text, _) = job(f"finishes-{transport}")
    assert statuses == [1, 0] and "Rank 1 is missing" in text
    assert f"rank 0: waiting at {line('reads last')}" in text and "1: ended its program" in text


@both
def test_branches_that_differ(job, transport):
    statuses, texts = job(f"branches-{transport}")
    assert statuses == [1, 1]
    for text in texts:
        assert f"rank 0: waiting at {line('one branch')}" in text
        assert f"rank 1: waiting at {line('other branch')}" in text


@both
def test_a_stage_that_raises_or_hangs_is_named(job, transport):
    statuses, (text, _) = job(f"a_stage_raises-{transport}")
    assert statuses == [1, 1] and f"rank 1: raised KeyError at {line('a stage gives up')}" in text
    statuses, (text, _) = job(f"a_stage_hangs-{transport}")
    assert statuses[0] == 1 and f"at {line('runs the stages')} on rank 0 timed out" in text
    assert "Rank 1 is missing" in text and "rank 1: busy at" in text


@both
def test_a_rank_that_raises(job, transport):
    statuses, (text, _) = job(f"raises-{transport}")
    assert statuses == [1, 1] and f"rank 1: raised KeyError at {line('gives up')}" in text


@both
@pytest.mark.parametrize(("name", "trouble"), [("is_killed", LOST), ("stops", "timed out after")])
def test_a_rank_that_falls_silent(job, transport, name, trouble):
    statuses, (text, _) = job(f"{name}-{transport}")
    assert statuses == [1, -signal.SIGKILL] and trouble in text
    assert "Rank 1 is missing" in text and "rank 1: no answer" in text


@both
def test_ctrl_c_ends_a_wait_and_shows_its_line(job, transport):
    (status, _), (text, _) = job(f"is_interrupted-{transport}")
    number = line("is interrupted").split(":")[1]
    assert status in (128 + signal.SIGINT, -signal.SIGINT)
    assert re.search(rf'failing_jobs\.py(:|", line ){number}\b', text)


def test_a_rank_that_raises_does_not_wait_for_its_ring(job):
    statuses, (text, _) = job("leaves_a_ring-gloo")
    assert statuses == [1, 0] and "no such batch" in text


def test_a_queued_collective_of_the_gpu_transport_times_out(job):
    statuses, (text, _) = job("is_missing_on_gpus-nccl")
    assert statuses == [1, 0] and "timed out after 2 s. Rank 1 is missing" in text
    assert f"rank 0: waiting at {line('reads the loss')}" in text and "rank 1: busy at" in text


@pytest.mark.parametrize(
    "name", ["recovers-gloo", "recovers-shm", "is_checked-gloo", "spans_hosts-shm"]
)
def test_jobs_that_check_themselves(job, name):
    statuses, texts = job(name)
    assert not any(statuses), texts


@pytest.mark.parametrize("name", DRIFTS.split())
def test_jobs_that_drift_or_fork(job, name):
    statuses, texts = job(name)
    assert not any(statuses), texts


@pytest.mark.parametrize("name", ["skips_a_batch-nccl", "saves_alone-nccl"])
def test_ranks_that_drift_on_gpus_raise_or_end_with_a_report(job, name):
    for status, text in zip(*job(name), strict=True):
        assert status == 0 or (status == 1 and "found the ranks out of step" in text), text


def test_without_shared_memory_on_one_rank_all_use_gloo(job):
    statuses, texts = job("has_no_memory-shm")
    assert statuses == [0, 0]
    assert all("uses gloo, and no shared memory: on rank 1, no memory is" in t for t in texts)


def test_the_report_of_a_large_job_is_short_and_names_the_first_trouble():
    states = dict.fromkeys(range(1024), Status("waiting", "net.py:3", LOST))
    states[9] = Status("waiting", "net.py:3", "timed out after 5 s")
    states[700] = Status("busy", "data.py:8")
    assert report(0, range(1024), states, 1024).splitlines()[:-1] == [
        "The collective at net.py:3 on rank 0 timed out after 5 s. Rank 700 is missing.",
        "  ranks 0 to 699 and 701 to 1023: waiting at net.py:3",
        "  rank 700: busy at data.py:8",
    ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    ("victim", "number", "options", "status"),
    [
        ("rank", signal.SIGKILL, ["--shared-memory"], 1),
        ("launcher", signal.SIGINT, [], 130),
        ("launcher", signal.SIGKILL, ["--shared-memory"], -signal.SIGKILL),
    ],
)
def test_a_launched_job_leaves_nothing_behind(tmp_path, victim, number, options, status):
    (tmp_path / "job.py").write_text(
        "import os, signal, mstorch as ms\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "ms.communication.init()\n"
        "mapped = 'memfd:mstorch' in open('/proc/self/maps').read()\n"
        "os.write(1, f'{os.getpid()} {mapped}\\n'.encode())\n"
        "while True:\n"
        "    ms.ops.AllReduce()(ms.ops.ones(3))\n"
    )
    command = [sys.executable, "-m", "mstorch", "run", "-n", "2", *options, tmp_path / "job.py"]
    with (tmp_path / "errors").open("w") as errors:
        launcher = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=errors)
    try:
        pids, mapped = zip(*(launcher.stdout.readline().decode().split() for _ in range(2)))
        assert mapped == (str(bool(options)),) * 2
        os.kill(int(pids[0]) if victim == "rank" else launcher.pid, number)
        launcher.communicate(timeout=120)  # Its output ends when the last rank does.
    finally:
        launcher.terminate()
    assert launcher.returncode == status
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert "torch/distributed/run.py" not in (tmp_path / "errors").read_text()
    assert not list(Path("/dev/shm").glob("*mstorch*"))


def test_a_default_job_keeps_to_loopback_and_its_workers_stay_out():
    launch(2, PROGRAMS / "on_loopback.py")


@pytest.mark.parametrize(
    ("how", "left"),
    [
        ("opened", 0),
        pytest.param("adopted", 1, marks=pytest.mark.slow),
        pytest.param("adopted_and_destroyed", 0, marks=pytest.mark.slow),
    ],
)
def test_only_the_program_s_own_group_outlives_it(tmp_path, how, left):
    """The four groups are the world, and those of messages, rings and background saves."""
    done = launch(2, PROGRAMS / "ends.py", tmp_path, how)
    assert sorted(done.stdout.splitlines()) == [f"left {left}"] * 2 + ["running 4"] * 2
    assert "Traceback" not in done.stderr  # An exit handler's error leaves the status at 0.
