"""`mstorch.hf` on four ranks. tests/hf/test_training.py starts this, and compares the results."""

import json
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers as T
from torch.utils.data import DataLoader

import mstorch as ms
from hf.scenarios import CASES, GLOBAL, LOCAL, Setup, padded, rows
from mstorch import hf
from mstorch.communication import get_rank
from support import ROOT

sys.path.insert(0, str(ROOT / "examples"))
import fine_tune


def refusals(setup):
    model, args = setup.model(lora=True), setup.arguments(use_cpu=True)
    before = [p.detach().clone() for p in model.parameters()]
    for part in (model, model.get_base_model()):
        with pytest.raises(ms.ParallelError, match=r"Use mstorch\.hf\.Trainer"):
            T.Trainer(part, args)
        with pytest.raises(ms.ParallelError, match=r"Use mstorch\.hf\.Accelerator"):
            accelerate.Accelerator(cpu=True).prepare(part)
    assert all(map(torch.equal, before, model.parameters()))
    with pytest.raises(ms.ParallelError, match="has not been parallelized"):
        hf.Trainer(torch.nn.Linear(2, 2), args)
    with pytest.raises(ms.ParallelError, match="Give the parallelized model to `prepare` first"):
        hf.Accelerator().prepare(DataLoader([1]))


def in_bfloat16(setup):
    args = setup.arguments(max_steps=1, bf16=True, use_cpu=True)
    with pytest.warns(UserWarning, match="compute_dtype"):
        return hf.Trainer(setup.model(), args, padded, rows(4)).train().training_loss


root, results = Path(sys.argv[1]), {}
for name, program, options, sizes, later in CASES:
    more = {"then": Setup(root, name, *later)} if later else {}
    results[name] = program(Setup(root, name, *sizes), **options, **more)
refusals(Setup(root, "refused", *GLOBAL))
results["bfloat16"] = in_bfloat16(Setup(root, "bfloat16", *LOCAL))
(root / f"rank{get_rank()}.json").write_text(json.dumps(results))
sizes = ["--tp-size", "2", "--fsdp-size", "2", "--steps", "3", "--lora"]
fine_tune.main(["--model", f"{root}/base", "--save", f"{root}/example_many", *sizes])
