"""Stages under torchrun."""

import pytest

from support import PROGRAMS, launch


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", "01")
def test_stages_in_real_processes(shared_memory):
    env = {"MSTORCH_SHARED_MEMORY": shared_memory}
    assert launch(4, PROGRAMS / "pipelines_in_processes.py", env=env).stdout.count("passed") == 4
