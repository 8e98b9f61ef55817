"""Real processes under torchrun: the features, the launchers and the examples."""

import os
import re
import socket
import subprocess
import sys

import pytest

from support import PROGRAMS, ROOT, launch


@pytest.mark.parametrize(
    ("ranks", "variant"),
    [
        (2, "adopted"),
        (4, "strict"),
        pytest.param(4, "shared_memory", marks=pytest.mark.slow),
    ],
)
def test_features(ranks, variant):
    done = launch(ranks, PROGRAMS / "in_processes.py", variant)
    assert done.stdout.count("passed") == ranks


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", "01")
def test_experts_long_sequences_and_stages(shared_memory):
    env = {"MSTORCH_SHARED_MEMORY": shared_memory}
    assert launch(4, PROGRAMS / "kinds_of_parallelism.py", env=env).stdout.count("passed") == 12


def test_reductions_keep_one_order_under_different_hash_seeds(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys\n"
        "os.environ['PYTHONHASHSEED'] = str(1 + int(os.environ['RANK']))\n"
        "code = 'from programs import in_processes; in_processes.many_parameters()'\n"
        "os.execv(sys.executable, [sys.executable, '-c', code])\n"
    )
    orders = launch(2, tmp_path / "job.py").stdout.splitlines()
    assert len(set(orders)) == 2  # A set of the parameters' names has another order on each rank.


def test_a_mindspore_script_runs_with_its_arguments(tmp_path):
    (tmp_path / "helper.py").write_text("VALUE = 7\n")
    (tmp_path / "job.py").write_text(
        "import sys, helper, mindspore as ms\n"
        "from mindspore.communication import init, get_rank\n"
        "from mindspore.ops.operations.comm_ops import AllReduce\n"
        "init('hccl')\n"
        "total = AllReduce()(ms.Tensor([get_rank() + helper.VALUE]))\n"
        "sys.stdout.write(f'{__name__} {sys.argv[1:]} {total}\\n')\n"
    )
    expected = ["__main__ ['-n', '5', '-m'] [15]"] * 2
    assert launch(2, tmp_path / "job.py", "-n", 5, "-m").stdout.splitlines() == expected
    assert launch(2, "-m", "job", "-n", 5, "-m", cwd=tmp_path).stdout.splitlines() == expected


def test_launch_script_passes_multi_node_options_on(tmp_path):
    (tmp_path / "job.py").write_text(
        "from mstorch.communication import *\ninit()\nprint(get_rank(), get_group_size())\n"
    )
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"-n 1 --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank".split()
    environment = {**os.environ, "PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen(
            [ROOT / "scripts" / "launch.sh", *options, str(node), "job.py"],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:
        assert [node.communicate(timeout=120)[0] for node in nodes] == ["0 2\n", "1 2\n"]
    finally:
        for node in nodes:
            node.terminate()


def test_a_job_with_a_bad_strategy_ends(tmp_path):
    (tmp_path / "job.py").write_text(
        "import mstorch as ms\n"
        "ms.set_auto_parallel_context(parallel_mode='semi_auto_parallel')\n"
        "ms.ops.ReLU().shard(((3,),))(ms.ops.ones(6))\n"
    )
    done = launch(2, tmp_path / "job.py", check=False, timeout=60)
    assert done.returncode and "StrategyError: ReLU at job.py:3 cannot use ((3,),)" in done.stderr


def test_importing_patches_nothing_and_stays_light():
    code = (
        "import sys, torch\n"
        "before = dict(vars(torch)), dict(vars(torch.Tensor)), list(sys.meta_path)\n"
        "import mstorch\n"
        "now = dict(vars(torch)), dict(vars(torch.Tensor)), list(sys.meta_path)\n"
        "assert all(now[i][k] is v for i in (0, 1) for k, v in before[i].items())\n"
        "assert now[2] == before[2] and 'torch.distributed.tensor' not in sys.modules\n"
        "mstorch.compat.install()\n"
        "import mindspore.common.dtype, mindspore.nn as nn\n"
        "assert nn is mstorch.nn and nn.__spec__.name == 'mstorch.nn'\n"
        "import mindspore.absent\n"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "No module named 'mindspore.absent'" in done.stderr.splitlines()[-1]


def test_language_model_beats_the_unigram_baseline():
    out = launch(2, ROOT / "examples" / "language_model.py", "--steps", 100).stdout
    model, unigram = map(
        float, re.search(r"perplexity ([\d.]+), unigram baseline ([\d.]+)", out).groups()
    )
    assert model < 0.9 * unigram
    assert "The first steps equal those of one device." in out and "Plan for rank 0 of 2" in out


@pytest.mark.slow
def test_wide_and_deep_reaches_one_auc_on_any_ranks():
    def auc(ranks, mode):
        out = launch(
            ranks, ROOT / "examples" / "wide_and_deep.py", "--rows", 20000, "--slice-mode", mode
        ).stdout
        assert "generated log" in out
        return float(re.search(r"AUC ([\d.]+)", out)[1])

    found = [auc(1, "batch_slice"), auc(2, "table_row_slice"), auc(4, "field_slice")]
    assert min(found) > 0.65 and max(found) - min(found) < 2e-4
