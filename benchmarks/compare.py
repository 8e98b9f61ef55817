"""Time full training steps of several ways to parallelise the same models, and draw the ratios.

    mstorch run -n 2 benchmarks/compare.py [--only W1,W4] [--device cuda] [--chart FILE.svg]

A *workload* holds the global initial weights and the global batch as NumPy arrays. A
*contender* is a function ``(workload) -> step``; ``step()`` runs forward, backward and
the optimizer and returns the loss. It returns ``None`` instead of a step for a workload
it does not cover. The mean over the ranks of the returned losses must be the global mean
loss, so a rank may return either that or the mean over its own equal share of the batch.
``--extra`` names a file whose ``CONTENDERS`` dict adds more contenders.

``mstorch_sharded`` is mstorch with a sharded optimizer, ``_captured`` is under `mstorch.capture`,
and ``_shm`` is on the shared-memory transport. All others use gloo (NCCL with ``--device cuda``),
whatever ``MSTORCH_SHARED_MEMORY`` says. The workload ``D`` is decoding: see `decoding.py`.

Every contender must reproduce the losses of an unsharded model before it is timed.
Timing is interleaved round by round; a round counts as long as its slowest rank, and the
ratio shown is the median of the per-round ratios to ``floor``. On 2 CPU ranks, the last lines
say which of the targets in `targets.py` the run has met.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import runpy
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import by_hand
import front_ends
import with_mstorch
from chart import draw, label
from mstorch._runtime.comm import SharedMemoryTransport
from mstorch._runtime.state import Rank, acting_as, new_rank
from mstorch.communication import init
from peaks import peak_bytes
from targets import verdicts
from workloads import (
    WORKLOADS,
    Contender,
    Step,
    Workload,
    device,
    unsharded,
)

CHECK_STEPS = 5
CHECK_RTOL = 1e-4
DECODING = "D"
KEYS = [*WORKLOADS, DECODING]


@cache
def _rank(name: str, shared_memory: bool) -> Rank:
    """Each contender has a connected rank of its own, and so its own transport and context."""
    with (
        patch.dict(os.environ, MSTORCH_SHARED_MEMORY=str(int(shared_memory))),
        acting_as(new_rank(None, {}, {})) as rank,
    ):
        init()
    return rank


def _on_own_rank(
    build: Callable[..., Step],
    name: str,
    subject: object,
    shared_memory: bool = False,
    **options: Any,
) -> Step | None:
    rank = _rank(name, shared_memory)
    if shared_memory and not isinstance(rank.transport, SharedMemoryTransport):
        return None
    with acting_as(rank):
        step = build(subject, **options)
    return acting_as(rank)(step)


def _variants(build: Callable[..., Step], prefix: str = "") -> dict[str, Contender]:
    options = {
        "mstorch": {},
        "mstorch_shm": {"shared_memory": True},
        "mstorch_captured": {"captured": True},
        "mstorch_captured_shm": {"captured": True, "shared_memory": True},
    }
    return {name: partial(_on_own_rank, build, prefix + name, **o) for name, o in options.items()}


def _mstorch_sharded(w: Workload) -> Step | None:
    if w.kind != "data_parallel":
        return None
    return _on_own_rank(with_mstorch.mstorch, "sharded", w, enable_parallel_optimizer=True)


CONTENDERS: dict[str, Contender] = {
    "floor": by_hand.floor,
    "megatron": by_hand.megatron,
    "dtensor": front_ends.dtensor,
    "dtensor_compile": partial(front_ends.dtensor, compiled=True),
    "ddp": front_ends.ddp,
    "fsdp2": front_ends.fsdp2,
    "tensor_parallel": front_ends.tensor_parallel,
    "mstorch_sharded": _mstorch_sharded,
    **_variants(with_mstorch.mstorch),
}
MAY_FAIL = {"dtensor_compile"}  # needs a compiler; an exception is reported, not fatal


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def _across_ranks(value: float, op: Any) -> float:
    t = torch.tensor(value, dtype=torch.float64, device=device())
    dist.all_reduce(t, op)
    return t.item()


def _losses(step: Step) -> list[float]:
    result = []
    for _ in range(CHECK_STEPS):
        loss = step()
        value = float(loss.full_tensor() if isinstance(loss, DTensor) else loss)
        result.append(_across_ranks(value, dist.ReduceOp.SUM) / dist.get_world_size())
    return result


def _seconds_per_step(step: Step, count: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    if device().type == "cuda":
        torch.cuda.synchronize()
    return _across_ranks((time.perf_counter() - start) / count, dist.ReduceOp.MAX)


def _tokens(step: Step) -> list[float]:
    return [step().flatten().tolist() for _ in range(2)][-1]


def compare(
    subject: object,
    contenders: Mapping[str, Contender],
    rounds: int,
    outcome: Callable[[Step], list[float]],
    expected: list[float],
) -> dict[str, Any]:
    """Check every contender's outcome, then time them in interleaved rounds."""
    steps: dict[str, Step] = {}
    report: dict[str, Any] = {}
    for name, build in contenders.items():
        try:
            step = build(subject)
            if step is None:
                continue
            dist.barrier()
            start, found = time.perf_counter(), outcome(step)
        except Exception as error:
            if name not in MAY_FAIL:
                raise
            report[name] = {"error": repr(error)[:300]}
            _say(f"  {name:<22} failed: {report[name]['error']}")
            continue
        steps[name], report[name] = step, {"first_calls_s": time.perf_counter() - start}
        np.testing.assert_allclose(found, expected, rtol=CHECK_RTOL, err_msg=name)

    names = list(steps)
    counts = {n: max(1, round(0.15 / _seconds_per_step(steps[n], 2))) for n in names}
    times: dict[str, list[float]] = {n: [] for n in names}
    gc.collect()
    for r in range(rounds):
        for name in names[r % len(names) :] + names[: r % len(names)]:
            times[name].append(1e3 * _seconds_per_step(steps[name], counts[name]))
    for name, ms in times.items():
        median = statistics.median(ms)
        ratio = statistics.median(a / b for a, b in zip(ms, times["floor"], strict=True))
        report[name] |= {"median_ms": median, "ratio": ratio, "rounds_ms": ms}
        _say(
            f"  {name:<22}{median:9.1f} ms {ratio:6.2f}x floor  "
            f"(range {min(ms):.1f}-{max(ms):.1f}, first {report[name]['first_calls_s']:.1f} s)"
        )
    steps.clear()
    for name in (name for name in ("mstorch", "mstorch_captured") if name in report):
        work = partial(lambda build: outcome(build(subject)), contenders[name])
        report[name]["peak_bytes"] = peak_bytes(work, device().type)
    return report


def training(key: str, contenders: Mapping[str, Contender], rounds: int) -> dict[str, Any]:
    w = WORKLOADS[key]()
    expected = _losses(unsharded(w))
    _say(f"{key} {w.name}: loss {expected[0]:.5f} -> {expected[-1]:.5f}")
    return {f"{key} {w.name}": compare(w, contenders, rounds, _losses, expected)}


def _decoding(skipped: set[str], rounds: int) -> dict[str, Any]:
    import decoding  # It needs transformers.

    every = {"floor": decoding.with_transformers, **_variants(decoding.with_mstorch, "decoding ")}
    contenders = {name: build for name, build in every.items() if name not in skipped}
    _say(f"{DECODING} decoding: {decoding.NEW_TOKENS} tokens")
    with decoding.saved_model() as folder:
        expected = _tokens(decoding.one_device(folder))
        return {f"{DECODING} decoding": compare(folder, contenders, rounds, _tokens, expected)}


def table(results: Mapping[str, Mapping[str, Any]], backend: str) -> str:
    """Each contender's step time over the floor's, in Markdown."""
    names = list(dict.fromkeys(n for report in results.values() for n in report if n != "floor"))
    names.sort(key=lambda name: name.startswith("mstorch"))
    labels = [label(name, backend) for name in names]
    rows = [["Workload", "floor, ms", *labels], ["---"] * (len(names) + 2)]
    for title, report in results.items():
        ratios = [report.get(name, {}).get("ratio") for name in names]
        cells = ["" if ratio is None else f"{ratio:.2f}" for ratio in ratios]
        rows.append([title, f"{report['floor']['median_ms']:.0f}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    """Command-line entry point; run it under torchrun."""
    parser = argparse.ArgumentParser(description="Compare parallel training steps.")
    parser.add_argument("--only", default=",".join(KEYS), help="workloads, e.g. W1,W4")
    parser.add_argument("--skip", default="", help="contenders to leave out, comma-separated")
    parser.add_argument("--extra", action="append", default=[], help="file with CONTENDERS")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--chart", type=Path, help="draw the ratios here (needs matplotlib)")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()

    keys, skipped = args.only.split(","), set(args.skip.split(",")) - {""}
    contenders = dict(CONTENDERS)
    for path in args.extra:
        contenders |= runpy.run_path(path)["CONTENDERS"]
    if not set(keys) <= set(KEYS):
        parser.error(f"--only takes {', '.join(KEYS)}")
    if not skipped <= set(contenders) - {"floor"}:
        parser.error(f"--skip takes {', '.join(n for n in contenders if n != 'floor')}")
    contenders = {name: c for name, c in contenders.items() if name not in skipped}

    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    results = {}
    for key in keys:
        if key == DECODING:
            results |= _decoding(skipped, args.rounds)
        else:
            results |= training(key, contenders, args.rounds)
    _say(f"\n{table(results, dist.get_backend())}")
    if dist.get_world_size() == 2 and args.device == "cpu":
        _say("\n".join(["", *verdicts(results)]))
    if dist.get_rank() == 0:
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")
        if args.chart:
            draw(results, args.chart, dist.get_world_size(), dist.get_backend())
    # Exiting straight after a collective can abort while gloo is still releasing its tensors.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
