"""The chart of `compare.py`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

LIMIT = 2.0  # longer bars are cut off here; their labels keep the true ratio
COLOURS = {"mstorch": "#d9531e", "mstorch_sharded": "#d9531e", "mstorch_shm": "#f2a03d"}
COLOURS |= {"mstorch_captured": "#7a2e9e", "mstorch_captured_shm": "#b784d1"}


def label(name: str, backend: str) -> str:
    if name not in COLOURS:
        return name
    transport = "shared memory" if name.endswith("_shm") else backend
    return f"{name.removesuffix('_shm').replace('_', ' ')}, {transport}"


def draw(results: Mapping[str, Mapping[str, Any]], path: Path, ranks: int, backend: str) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 2.6 * -(-len(results) // 3) + 0.5), layout="constrained")
    panels = figure.subplots(-(-len(results) // 3), min(3, len(results)), squeeze=False).flatten()
    for panel in panels[len(results) :]:
        panel.remove()
    for panel, (title, report) in zip(panels, results.items()):
        ratios = {
            name: r["ratio"] for name, r in report.items() if "ratio" in r and name != "floor"
        }
        names = sorted(ratios, key=ratios.__getitem__, reverse=True)
        colours = [COLOURS.get(name, "#9aa5b1") for name in names]
        labels = [label(name, backend) for name in names]
        bars = panel.barh(labels, [min(ratios[name], LIMIT) for name in names], color=colours)
        panel.bar_label(bars, [f"{ratios[name]:.2f}" for name in names], padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(
            title=title,
            xlim=(0, LIMIT * 1.25),
            xticks=[0, 1, 2],
            ylim=(len(names) - 9.5, len(names) - 0.5),
        )
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(
        f"Step time over hand-written torch.distributed on {backend} ({ranks} ranks); "
        "decoding over transformers' own; shorter is faster"
    )
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mstorch"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
