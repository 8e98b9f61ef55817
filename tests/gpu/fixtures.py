import pytest
import torch

from mstorch._runtime.state import acting_as, new_rank
from mstorch._runtime.step import simulation
from mstorch.communication import init, release

from .ranks import NcclOnThreads


@pytest.fixture
def gpu(monkeypatch):
    """One rank that has joined no others."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with acting_as(new_rank(None, {}, {})) as rank:
        init()
        assert rank.device.type == "cuda"
        yield rank
        release()


@pytest.fixture
def gpu_ranks(gpu, monkeypatch):
    """`simulate` puts its ranks on the GPU, and has them use the transport for NCCL."""
    links, ranks = simulation.simulated_transports, simulation._ranks

    def on_gpu(*args):
        made = ranks(*args)
        for rank in made:
            rank.mesh.device = gpu.device
        return made

    monkeypatch.setattr(
        simulation, "simulated_transports", lambda *a: [*map(NcclOnThreads, links(*a))]
    )
    monkeypatch.setattr(simulation, "_ranks", on_gpu)
