import shutil

import numpy as np
import pytest
import torch

import mstorch as ms
from gpu import suites
from gpu.fixtures import gpu, gpu_ranks  # noqa: F401
from mstorch._runtime.state import current
from support import is_emulated


def pytest_addoption(parser):
    parser.addoption(
        "--all-strategies",
        action="store_true",
        help="check every rule under every strategy, not a seeded sample",
    )
    parser.addoption(
        "--all-cases",
        action="store_true",
        help="on the emulator, run every case of an ordinary test, not a seeded one",
    )
    parser.addoption(
        "--emulate-cuda", action="store_true", help="put the emulator in a GPU's place"
    )
    parser.addoption(
        "--on-gpu",
        action="store_true",
        help="run the tests that need a GPU, and those of gpu/suites.py with their ranks on it",
    )


def pytest_configure(config):
    if config.getoption("--emulate-cuda") and shutil.which("g++"):
        from emulator import start  # noqa: F401


def pytest_ignore_collect(collection_path, config):
    is_module = collection_path.name.startswith("test_")
    if is_module and config.getoption("--on-gpu") and not suites.has_tests(collection_path):
        return True


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("--emulate-cuda")
    why = "the CUDA emulator needs g++" if wanted else "scripts/test_emulator.sh runs it"
    if config.getoption("--on-gpu"):
        is_sampled = wanted and not config.getoption("--all-cases")
        items[:] = filter(suites.select, suites.one_case_each(items) if is_sampled else items)
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=f"no GPU; {why}"))
        elif item.get_closest_marker("emulated") and not is_emulated():
            item.add_marker(pytest.mark.skip(reason=f"it counts on the emulator; {why}"))


@pytest.fixture(autouse=True)
def fresh_context():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    settings = dict(current().context.settings)
    yield
    current().context.settings.clear()
    current().context.settings.update(settings)
    ms.reset_auto_parallel_context()
