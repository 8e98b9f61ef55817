import numpy as np
import pytest
import torch

import mstorch as ms


def pytest_addoption(parser):
    parser.addoption(
        "--all-strategies",
        action="store_true",
        help="check every rule under every strategy, not a seeded sample",
    )


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def fresh_context():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    yield
    ms.reset_auto_parallel_context()
    ms.set_context(save_graphs=False)
