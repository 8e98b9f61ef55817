"""Loading, `Trainer`, resuming and saving on GPUs. tests/hf/test_training.py starts this."""

import sys
from pathlib import Path

import transformers as T

from hf.scenarios import Setup, training
from mstorch.communication import get_group_size, get_rank

root, sharded = Path(sys.argv[1]), {"fsdp_size": 2, "local_batches": True, "cpu_offload": True}
assert Setup(root, "full", {}).model(T.AutoModel).device.type == "cuda"
if get_group_size() == 1:
    results = training(Setup(root, "alone", {}))
else:
    results = training(Setup(root, "full", sharded, 2), then=Setup(root, "full", {}))
if get_rank() == 0:
    print(f"results: {results}")
