"""A Mixtral training step under `ep_size`, against transformers' own expert parallelism.

    OMP_NUM_THREADS=1 mstorch run -n 2 benchmarks/expert_step.py [--width 512] [--layers 2]

Both load the same folder with the same sizes, take the same batch and optimizer, and must first
agree on the losses of some steps. Times are medians of the ratios in interleaved rounds.
"""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.distributed import DistributedConfig

import mstorch as ms
from llama_step import parse, seconds
from mstorch import hf
from mstorch.communication import get_group_size, get_rank, init

VOCABULARY = 512  # small, so that most of the time is the experts'
Step = Callable[[], float]


def mixtral(width: int, layers: int) -> MixtralForCausalLM:
    torch.manual_seed(0)
    config = MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    return MixtralForCausalLM(config)


def trainer(model: nn.Module, ids: Tensor) -> Step:
    optimizer = torch.optim.SGD(model.train().parameters(), 0.01, foreach=False)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def contests(folder: str, ids: Tensor) -> dict[str, tuple[Step, Step]]:
    """Ours and theirs. transformers spreads experts only over tensor-parallel or FSDP ranks."""
    world = get_group_size()
    own = ids.chunk(world)[get_rank()]

    def ours(batch: Tensor, **sizes: int) -> Step:
        model = hf.from_pretrained(MixtralForCausalLM, folder, ep_size=world, **sizes)
        return trainer(model, batch)

    def theirs(batch: Tensor, **sizes: int) -> Step:
        config = DistributedConfig(ep_size=world, **sizes)
        return trainer(MixtralForCausalLM.from_pretrained(folder, distributed_config=config), batch)

    return {
        "tp_size": (ours(ids, tp_size=world), theirs(ids, tp_size=world)),
        "fsdp_size": (ours(ids, fsdp_size=world), theirs(own, fsdp_size=world)),
        "fsdp_size, local_batches": (
            ours(own, fsdp_size=world, local_batches=True),
            theirs(own, fsdp_size=world),
        ),
    }


def main() -> None:
    options = parse(__doc__, layers=2, rounds=9)
    init()
    transformers.logging.disable_progress_bar()
    device = ms.Tensor(0).device
    with tempfile.TemporaryDirectory() as own_folder:
        if get_rank() == 0:
            mixtral(options.width, options.layers).save_pretrained(own_folder)
        dist.broadcast_object_list(folders := [own_folder])
        torch.manual_seed(1)
        pairs = contests(folders[0], torch.randint(VOCABULARY, options.tokens).to(device))
        dist.barrier()
    for name, steps in pairs.items():
        for _ in range(2):
            losses = torch.tensor([step() for step in steps], device=device)
            dist.all_reduce(losses)  # A replica's own loss is not the batch's.
            torch.testing.assert_close(losses[0], losses[1], rtol=1e-4, atol=0)
        rounds = [[seconds(step) for step in steps] for _ in range(options.rounds)]
        ratio = statistics.median(ours / theirs for ours, theirs in rounds)
        base = statistics.median(theirs for _, theirs in rounds)
        if get_rank() == 0:
            print(f"ep_size, {name:25} {ratio:.2f} times transformers' {base * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
