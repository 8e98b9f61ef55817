"""`mstorch plan` against real steps: each plan's peak memory, and whether the first is quickest.

    mstorch run -n 2 benchmarks/plan_accuracy.py [CASE ...] [--memory-only] [--machine FILE]

It calibrates the machine, asks for each case's plans, and runs the code that comes with them.
Memory is the peak of the fullest rank's allocator in a second step, from torch.profiler. Times are
medians of steps that take turns, and need a quiet machine.
"""

from __future__ import annotations

import argparse
import io
import json
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers

import mstorch
from mstorch._sizing.command import main as plan_command
from mstorch.communication import get_group_size, get_rank, init
from peaks import measure_from_here, peak_bytes

TOLERANCE = 0.1
Plan = dict[str, Any]


class Case(NamedTuple):
    config: dict[str, Any]
    batch: int  # rows for each two ranks
    length: int
    memory: str = "4GiB"


def decoder(kind: str, width: int, layers: int, vocabulary: int, **more: object) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 4}
    tokens = {"vocab_size": vocabulary, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"model_type": kind, **sizes, **heads, **tokens, **more}


CASES = {
    "qwen2": Case(decoder("qwen2", 288, 5, 5000), 4, 160),
    "granite_wide": Case(decoder("granite", 576, 4, 1500), 2, 48),
    "gemma2_tied": Case(decoder("gemma2", 224, 6, 10000, sliding_window=48), 4, 96),
    "starcoder2_long": Case(decoder("starcoder2", 160, 6, 1200), 1, 1280),
    "glm4_tight": Case(decoder("glm4", 256, 5, 2500), 8, 112, "120MiB"),
    "phi_tight": Case(decoder("phi", 320, 6, 1800), 4, 144, "100MiB"),
    "olmoe": Case(
        decoder("olmoe", 256, 4, 2200, num_experts=6, num_experts_per_tok=2, intermediate_size=320),
        4,
        128,
    ),
    "t5": Case(
        {"model_type": "t5", "d_model": 256, "d_ff": 768, "num_layers": 3, "num_heads": 4}
        | {"vocab_size": 3000, "dropout_rate": 0.0, "decoder_start_token_id": 0},
        4,
        128,
    ),
}


def on_all_ranks(value: Any) -> list[Any]:
    dist.all_gather_object(values := [None] * get_group_size(), value)
    return values


def say(text: str) -> None:
    if get_rank() == 0:
        print(text, flush=True)


def calibrated(folder: str) -> str:
    path = on_all_ranks(f"{folder}/machine.json")[0]
    sys.argv[1:] = [path]
    runpy.run_module("mstorch.calibrate", run_name="__main__")
    dist.barrier()
    return path


def advice(case: Case, folder: str, options: argparse.Namespace) -> dict[str, Any]:
    Path(folder, "config.json").write_text(json.dumps(case.config))
    rows, ranks = case.batch * max(1, get_group_size() // 2), get_group_size()
    words = f"--devices {ranks} --memory {case.memory} --batch {rows} --length {case.length} --json"
    words += f" --top {options.top} --dtype {options.dtype}"
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        plan_command([folder, *words.split(), "--machine", options.machine])
    return json.loads(printed.getvalue())


def training_step(answer: dict[str, Any], plan: Plan) -> Callable[[], None]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(answer["model"])
    model = getattr(transformers, answer["class"])(config).train()
    exec(plan["code"], {"torch": torch, "mstorch": mstorch, "model": model})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    ids = torch.randint(3, config.vocab_size, (answer["batch"], answer["length"]))

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_peak(answer: dict[str, Any], plan: Plan) -> tuple[Callable[[], None], int]:
    steps = []

    def two_steps() -> None:
        steps.append(training_step(answer, plan))
        steps[0]()
        measure_from_here()
        steps[0]()

    peak = peak_bytes(two_steps)
    return steps[0], max(on_all_ranks(peak))


def seconds_of(step: Callable[[], None]) -> float:
    dist.barrier()
    began = time.perf_counter()
    step()
    return max(on_all_ranks(time.perf_counter() - began))


def label(plan: Plan) -> str:
    sizes = [f"{k.removesuffix('_size')}={v}" for k, v in plan.items() if "_size" in k and v != 1]
    parts = [f"micro={plan['micro_batches']}"] * (plan["micro_batches"] > 1)
    return " ".join(sizes + parts + ["recompute"] * plan["recompute"])


def run_case(name: str, folder: str, options: argparse.Namespace) -> tuple[list[float], float]:
    """Predicted over measured memory for each plan, and the first one's time over the least."""
    answer = advice(CASES[name], folder, options)
    plans = answer["plans"]
    steps, peaks = zip(*(with_peak(answer, plan) for plan in plans))
    rounds = [[*map(seconds_of, steps)] for _ in range(options.rounds)]
    times = [median(column) for column in zip(*rounds)]
    ratios = [plan["memory"] / peak for plan, peak in zip(plans, peaks)]
    for i, plan in enumerate(plans):
        memory = f"{plan['memory'] / 2**20:6.1f} / {peaks[i] / 2**20:6.1f} MiB = {ratios[i]:.2f}"
        took = f"   {plan['seconds'] * 1e3:5.0f} / {times[i] * 1e3:5.0f} ms" if times else ""
        say(f"{name:15} {label(plan):34} {memory}{took}")
    return ratios, times[0] / min(times) if times else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--memory-only", dest="rounds", action="store_const", const=0, default=5)
    parser.add_argument("--machine", help="a file from mstorch.calibrate, instead of a new one")
    parser.add_argument("--top", type=int, default=6, help="how many plans of each case to run")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    for name in set(options.cases) - set(CASES):
        parser.error(f"there is no case {name!r}")
    init()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        options.machine = options.machine or (calibrated(folder) if options.rounds else "cpu")
        say("Predicted / measured, in the order of the ranking:")
        results = {name: run_case(name, folder, options) for name in options.cases or CASES}
    ratios = [ratio for own, _ in results.values() for ratio in own]
    close = sum(abs(ratio - 1) <= TOLERANCE for ratio in ratios)
    say(f"Memory: {close} of {len(ratios)} within 10%, from {min(ratios):.2f} to {max(ratios):.2f}")
    firsts = [first for _, first in results.values() if first]
    quick = sum(first <= 1 + TOLERANCE for first in firsts)
    if firsts:
        each = ", ".join(f"{first:.2f}" for first in firsts)
        say(f"First plan over the quickest: {quick} of {len(firsts)} within 10%: {each}")
    sys.exit(close < len(ratios) or quick < len(firsts))


if __name__ == "__main__":
    main()
