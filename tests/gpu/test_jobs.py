"""Real processes on GPUs."""

import pytest
import torch

from support import PROGRAMS, launch

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("ranks", "variant"), [(1, "nccl"), (2, "adopted"), (4, "nccl"), (2, "gloo")]
)
def test_features(ranks, variant):
    if variant != "gloo" and ranks > torch.cuda.device_count():
        pytest.skip(f"NCCL needs {ranks} GPUs")
    env = {"EMULATED_GPUS": "1"} if variant == "gloo" else {}
    assert launch(ranks, PROGRAMS / "on_gpus.py", variant, env=env).stdout.count("passed") == ranks


@pytest.mark.emulated
def test_a_rank_that_sees_only_its_own_gpu(tmp_path):
    (tmp_path / "job.py").write_text(
        "import mstorch as ms\n"
        "ms.communication.init()\n"
        "total = ms.ops.AllReduce()(ms.Tensor(1.5))\n"
        "assert total.is_cuda and total == 3\n"
    )
    launch(2, tmp_path / "job.py", options=["--virtual-local-rank"], env={"EMULATED_GPUS": "1"})


@pytest.mark.emulated
def test_a_llama_step_s_kernels_syncs_and_bytes():
    assert launch(3, PROGRAMS / "counted_llama.py").stdout.count("passed") == 3


def test_kinds_of_parallelism():
    if torch.cuda.device_count() < 4:
        pytest.skip("NCCL needs 4 GPUs")
    env = {"MSTORCH_SHARED_MEMORY": "0"}
    assert launch(4, PROGRAMS / "kinds_of_parallelism.py", env=env).stdout.count("passed") == 12
