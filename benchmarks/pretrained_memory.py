"""A rank's peak resident memory as a Hugging Face model is loaded, trained for a step and saved.

    mstorch run -n 4 benchmarks/pretrained_memory.py {mstorch,fsdp2} [--model NAME]

Each way needs a job of its own. Figures are the largest over the ranks, above what a rank had
before it loaded anything. It needs Linux.
"""

from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

from mstorch import hf
from mstorch.communication import get_group_size, get_rank, init


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def on_meta(folder: str) -> Any:
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def load_with_fsdp2(folder: str) -> Any:
    """As torchtitan does: shard on the meta device, and read the shards with DCP."""
    model = on_meta(folder)
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model).to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    state = {name: weight.detach() for name, weight in model.named_parameters()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(folder))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("way", choices=["mstorch", "fsdp2"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    init()
    folder, is_ours = options.model, options.way == "mstorch"
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors"])
    on_meta(folder)  # It imports the model's code.
    start = mebibytes("VmRSS")

    def report(stage: str) -> None:
        peak = torch.tensor(mebibytes("VmHWM") - start)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
        if get_rank() == 0:
            print(f"{options.way}, {stage}: {peak:.0f} MiB", flush=True)

    sizes = {"fsdp_size": get_group_size(), "local_batches": True, "dtype": torch.float32}
    if is_ours:
        model = hf.from_pretrained(AutoModelForCausalLM, folder, **sizes)
    else:
        model = load_with_fsdp2(folder)
    report("loading")
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(100, (1, 32))
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    report("a step")
    with tempfile.TemporaryDirectory() as out:
        if is_ours:
            model.save_pretrained(out)
        else:
            gathering = StateDictOptions(full_state_dict=True, cpu_offload=True)
            if state := get_model_state_dict(model, options=gathering):
                model.save_pretrained(out, state_dict=state)
        report("saving")


if __name__ == "__main__":
    main()
