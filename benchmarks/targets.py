"""The ratios that mstorch aims for on 2 CPU ranks, and how a run of `compare.py` stands to them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from chart import label

Results = Mapping[str, Mapping[str, Mapping[str, float]]]

_KEYS = "W1", "W2", "W3", "W4", "W5", "W6", "W7", "D"
TARGETS = {
    "mstorch": (0.80, 1.06, 1.09, 1.15, 1.05, 0.90, 1.60, 0.90),
    "mstorch_captured": (0.70, 1.02, 1.00, 1.15, 1.02, 0.85, 0.90, 0.55),
    "mstorch_captured_shm": (0.35, 1.00, 0.88, 0.95, 0.97, 0.62, 0.50, 0.55),
}
FRONT_ENDS = "dtensor", "dtensor_compile", "ddp", "fsdp2", "tensor_parallel"
MOST_LEAD = 0.03  # of a front end over eager mstorch
MOST_SECONDS = 1.0  # that capturing adds to the first calls
MOST_MEMORY = 1.1  # of the eager step's peak


def _verdict(what: str, found: float, most: float) -> str:
    return (
        f"{'met ' if round(found, 2) <= most else 'MISS'}  {what}: {found:.2f}, at most {most:.2f}"
    )


def verdicts(results: Results) -> Iterator[str]:
    for title, report in results.items():
        key = title.split()[0]
        for name, targets in TARGETS.items():
            if name in report:
                what = f"{key} {label(name, 'gloo')}"
                yield _verdict(what, report[name]["ratio"], targets[_KEYS.index(key)])
        rivals = {n: report[n]["ratio"] for n in FRONT_ENDS if "ratio" in report.get(n, ())}
        if rivals and "mstorch" in report:
            best = min(rivals, key=rivals.__getitem__)
            lead = report["mstorch"]["ratio"] / rivals[best]
            yield _verdict(f"{key} eager mstorch over {best}", lead, 1 + MOST_LEAD)
        if {"mstorch", "mstorch_captured"} <= {*report}:
            eager, captured = report["mstorch"], report["mstorch_captured"]
            added = captured["first_calls_s"] - eager["first_calls_s"]
            yield _verdict(f"{key} seconds that capturing adds", added, MOST_SECONDS)
            peaks = captured["peak_bytes"] / eager["peak_bytes"]
            yield _verdict(f"{key} captured peak over eager", peaks, MOST_MEMORY)
