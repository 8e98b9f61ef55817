"""How often a layer of experts makes the host wait for the GPU."""

import copy

import pytest
import torch

import mstorch as ms
from pytorch.tiny_models import mixtral

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(("tp_size", "waits"), [(2, 0), (1, 1)])
def test_only_the_sizes_of_messages_reach_the_host(gpu_ranks, tp_size, waits):
    from emulator.counting import counting

    model = mixtral()
    model.set_experts_implementation("batched_mm")
    block, x = model.model.layers[0].mlp, torch.randn(4, 3, 16)

    def run(steps):
        net = ms.parallelize(copy.deepcopy(block), {}, tp_size, ep_size=2)
        for _ in range(steps):
            net(x).sum().backward()

    def syncs(steps):
        with counting() as counts:
            ms.simulate(lambda: run(steps), 2)
        return counts.syncs.total()

    assert syncs(3) - syncs(2) == 2 * waits
