"""Starting ranks as MindSpore's users do: with msrun's flags, mpirun, Slurm, or by hand."""

import os
import socket
import subprocess
import sys
import uuid

import pytest

import mstorch as ms
from mstorch import _launchers, _run
from mstorch._runtime.state import acting_as, new_rank
from mstorch.communication import get_group_size, get_local_rank, get_rank, init
from support import program_environment

JOB = """import os, sys
import mindspore as ms
from mindspore.communication import get_rank, init
rows = list(range(4))[int(os.getenv("RANK_ID", 0)) :: int(os.getenv("RANK_SIZE", 1))]
init("gloo")
total = ms.ops.AllReduce()(ms.Tensor(sum(rows)))
print(get_rank(), os.environ["DEVICE_ID"], rows, total, ms.__version__, sys.argv[1:], flush=True)
"""
WANT = ["0 0 [0, 2] 6 2.10.0 ['--x', '1']\n", "1 1 [1, 3] 6 2.10.0 ['--x', '1']\n"]
RUN = [sys.executable, "-m", "mstorch", "run"]


@pytest.fixture
def variables(monkeypatch):
    """The environment, which the test may fill, for a rank that has joined nothing."""
    monkeypatch.setattr(os, "environ", {})
    with acting_as(new_rank(None, {}, {})):
        yield os.environ


def test_msrun_s_flags_variables_and_logs(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--worker_num=2 --local_worker_num=2 --master_port={port} --log_dir=logs --join=True"
    command = [*RUN, *flags.split(), "--bind_core=True", "--cluster_time_out=60"]
    stale = program_environment() | {"RANK_ID": "5", "RANK_SIZE": "8"}
    command += ["python", "job.py", "--x", "1"]
    subprocess.run(command, cwd=tmp_path, env=stale, check=True, timeout=100, capture_output=True)
    for rank, line in enumerate(WANT):
        assert line in (tmp_path / "logs" / f"worker_{rank}.log").read_text()


def test_ranks_that_mpirun_has_started_on_one_host_find_each_other(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    shared = program_environment() | {"PMIX_NAMESPACE": uuid.uuid4().hex, "TMPDIR": str(tmp_path)}

    def start(rank):
        own = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": 2, "LOCAL_SIZE": 2}
        env = shared | {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in own.items()}
        env["GLOO_SOCKET_IFNAME"], command = "lo", [*RUN, "job.py", "--x", "1"]
        return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)

    ranks = [start(0), start(1)]
    try:
        assert [rank.communicate(timeout=100)[0] for rank in ranks] == WANT
    finally:
        for rank in ranks:
            rank.terminate()


SLURM = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77"}


@pytest.mark.parametrize(
    "given",
    [
        {"RANK_ID": "5", "RANK_SIZE": "8", "DEVICE_ID": "1"},
        {"MS_NODE_ID": "5", "MS_WORKER_NUM": "8", "DEVICE_ID": "1"},
        {
            "PMI_RANK": "5",
            "PMI_SIZE": "8",
            "MPI_LOCALRANKID": "1",
            "RANK_ID": "0",
            "RANK_SIZE": "2",
        },
        {**SLURM, "SLURM_STEP_ID": "0"},
    ],
)
def test_a_job_without_a_meeting_place_is_refused_and_never_rank_0_of_1(variables, given):
    variables |= given
    assert (get_rank(), get_group_size(), get_local_rank()) == (5, 8, 1)
    with pytest.raises(ms.ParallelError, match=r"launchers\.py.* rank 5 of 8 .*Set MASTER_ADDR"):
        init()
    variables |= {"MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": "8118"}
    assert _launchers.meeting_place() == ("127.0.0.1", "8118")


@pytest.mark.parametrize("given", [SLURM, {"RANK_ID": "0", "RANK_SIZE": "1", "DEVICE_ID": "3"}])
def test_a_batch_script_and_a_single_card_are_alone(variables, given):
    variables |= given
    init("gloo")
    assert get_group_size() == 1


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"RANK_SIZE": "8"}, "RANK_SIZE is 8, but no variable says which rank"),
        ({"RANK_SIZE": "2", "RANK_ID": "2"}, "RANK_ID is 2, but must be below RANK_SIZE"),
        ({"RANK_SIZE": "2", "RANK_ID": "$i"}, "RANK_ID must be a whole number"),
    ],
)
def test_variables_that_describe_no_rank(variables, given, cause):
    variables |= given
    with pytest.raises((ms.ParallelError, ValueError), match=cause):
        init()


@pytest.mark.parametrize(
    ("words", "program"),
    [
        (["python3", "-u", __file__, "-m"], ["script", __file__, "-m"]),
        ([sys.executable, "-m", "job", "1"], ["module", "job", "1"]),
        (["pytest", "-s", "a.py::b"], ["module", "pytest", "-s", "a.py::b"]),
        ([f"python '{__file__}' --x 'a b'"], ["script", __file__, "--x", "a b"]),
    ],
)
def test_a_command_stands_for_its_script(words, program):
    options = _run._options(["--worker_num", "8", "--local_worker_num", "4", *words])
    assert options.training_script_args == ["_rank", *program]
    assert (options.nnodes, options.nproc_per_node) == ("2", "4")


def test_mstorch_s_own_importers_get_its_own_version():
    assert ms.__version__ == "0.2.0"


@pytest.mark.parametrize(
    ("words", "variables", "is_named"),
    [
        ([], {}, False),
        (["--nnodes", "1", "--node-rank", "0"], {}, False),
        ([], {"PET_NNODES": "1", "PET_STANDALONE": "1"}, False),
        ([], {"PET_NNODES": "2"}, True),
        ([], {"PET_MASTER_PORT": "23456"}, False),
        ([], {"PET_RDZV_ENDPOINT": "localhost:23456"}, True),
        (["--nnod=1:4"], {}, True),
    ],
)
def test_the_parsed_options_say_where_ranks_meet(monkeypatch, words, variables, is_named):
    for name, value in {"PET_NPROC_PER_NODE": "3", **variables}.items():
        monkeypatch.setenv(name, value)
    options = _run._options([*words, "-m", "job"])
    assert (_run._names_a_meeting(options), options.nproc_per_node) == (is_named, "3")
