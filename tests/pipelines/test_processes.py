"""Stages under torchrun."""

import pytest

from support import PROGRAMS, launch

OTHERS = (
    pytest.param(name, marks=pytest.mark.slow) for name in ("shared_memory", "nccl", "checked")
)


@pytest.mark.parametrize("transport", ["gloo", *OTHERS])
def test_stages_in_real_processes(transport):
    done = launch(4, PROGRAMS / "pipelines_in_processes.py", transport)
    assert done.stdout.count("passed") == 4
