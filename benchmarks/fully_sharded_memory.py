"""A rank's peak memory from loading a Hugging Face Llama, through training, to saving it.

    python benchmarks/fully_sharded_memory.py [--ranks 4] [--width 768] [--layers 8] [--frozen]

Each contender is a job of its own. FSDP2 is built on the meta device, and loads and saves only its
shards, with torch.distributed.checkpoint. The figure is the largest growth of any rank's resident
memory after its imports.
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from mstorch import hf
from mstorch.communication import get_group_size, get_rank, init

CONTENDERS = "FSDP2", "fsdp_size", "local_batches"
VOCABULARY = 8192


def with_fsdp2(folder: Path) -> LlamaForCausalLM:
    config = LlamaConfig.from_pretrained(folder / "model")
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    for part in (*model.model.layers, model):
        fully_shard(part)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    dcp.load(model.state_dict(), checkpoint_id=folder / "shards")
    return model


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def one_rank(name: str, folder: Path, options: argparse.Namespace) -> None:
    init()
    torch.manual_seed(0)
    before, batch = peak(), torch.randint(VOCABULARY, (get_group_size(), options.length))
    if name == "FSDP2":
        model = with_fsdp2(folder)
    else:
        sizes = {"fsdp_size": get_group_size(), "local_batches": name == "local_batches"}
        model = hf.from_pretrained(LlamaForCausalLM, folder / "model", **sizes)
    for path, weight in model.named_parameters() if options.frozen else ():
        weight.requires_grad_("norm" in path)
    ids = batch if name == "fsdp_size" else batch[get_rank(), None]
    loaded, optimizer = peak(), torch.optim.AdamW(model.train().parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
    trained = peak()
    if name == "FSDP2":
        dcp.save(model.state_dict(), checkpoint_id=folder / "saved_shards")
    else:
        model.save_pretrained(folder / name)
    state = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
    own = sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in state)
    figures = torch.tensor([loaded - before, trained - before, peak() - before, own])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    dist.all_reduce(mean := torch.tensor(loss.item() / get_group_size()))
    if get_rank() == 0:
        share = figures[3] / sum(t.numel() * t.itemsize for t in state)
        peaks = "{:.0f} MiB loaded, {:.0f} trained, {:.0f} saved".format(*figures)
        print(f"{name:14} {peaks}; holds {share:.3f} of weights and state; loss {mean:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--length", type=int, default=32, help="of each rank's one row")
    parser.add_argument("--frozen", action="store_true", help="train only the norms")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if options.job:
        return one_rank(options.job[0], Path(options.job[1]), options)
    torch.manual_seed(0)
    width, heads = options.width, options.width // 64
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": heads}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=options.layers, **sizes)
    model = LlamaForCausalLM(config)
    print(f"The weights take {sum(p.nbytes for p in model.parameters()) / 2**20:.0f} MiB.")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(Path(folder, "model"))
        dcp.save(model.state_dict(), checkpoint_id=Path(folder, "shards"), no_dist=True)
        run = [sys.executable, "-m", "mstorch", "run", "-n", str(options.ranks), *sys.argv]
        for name in CONTENDERS:
            # Otherwise glibc keeps freed tensors, and the peak measures its fragmentation.
            environment = {**os.environ, "OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
            subprocess.run([*run, "--job", name, folder], check=True, env=environment)


if __name__ == "__main__":
    main()
