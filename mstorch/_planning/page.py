"""A plan as one web page, with no script and nothing to fetch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from math import prod

import numpy as np

from .._sharding.layout import Layout, block_of, count_of
from .report import Collective, Op, Plan, amount

_COSTLIEST = 10
_WIDTH, _HEIGHT, _MOST_BLOCKS = 112, 48, 8  # of a picture; blocks along one side

_STYLE = """
body { font: 14px/1.4 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 20px }
h1 { font-size: 20px; margin: 0 } h2 { font-size: 16px; margin: 22px 0 6px }
p { margin: 4px 0; color: #525c6b } code { font: 12px ui-monospace, monospace }
table { border-collapse: collapse } th { text-align: left; color: #525c6b; font-weight: 500 }
td, th { padding: 4px 14px 4px 6px; border-bottom: 1px solid #e2e6ec; white-space: nowrap }
small { display: block; color: #525c6b; max-width: 24em; overflow: hidden; text-overflow: ellipsis }
figure { display: inline-block; margin: 0 10px 0 0; vertical-align: top }
figure svg { display: block }
td:last-child { white-space: normal }
figcaption { font: 11px ui-monospace, monospace }
text { font: 10px system-ui, sans-serif; text-anchor: middle; dominant-baseline: central }
.collective { background: #eef4fd } .fallback { background: #fdeceb } .fallback b { color: #b3261e }
.bar { display: inline-block; height: 10px; margin-right: 6px; background: #3b6fd4 }
"""


def _runs(ranks: Sequence[int]) -> str:
    """As in 0-3 or 0,2,4,6."""
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"{ranks[0]}-{ranks[-1]}"
    shown = ranks if len(ranks) <= 8 else [*ranks[:3], "\N{HORIZONTAL ELLIPSIS}", ranks[-1]]
    return ",".join(map(str, shown))


def _blocks(layout: Layout) -> str:
    """The last dimension runs across, and the others down. A block shows the ranks that hold it."""
    down = tuple(axis for cut in layout.cuts[:-1] for axis in cut.axes)
    across = layout.cuts[-1].axes if layout.cuts else ()
    ranks = np.arange(layout.world)
    rows, columns = block_of(down, ranks), block_of(across, ranks)
    shown = min(count_of(down), _MOST_BLOCKS), min(count_of(across), _MOST_BLOCKS)
    height, width, parts = _HEIGHT / shown[0], _WIDTH / shown[1], []
    for row, column in np.ndindex(shown):
        holders = ranks[(rows == row) & (columns == column)].tolist()
        x, y, label = column * width, row * height, _runs(holders)
        colour = f"hsl({holders[0] * 137.5 % 360:.0f} 60% 82%)" if layout.axes else "#e6e9ee"
        parts.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}" '
            f'stroke="#fff"><title>ranks {label}</title></rect>'
        )
        label = label if len(label) * 5.5 < width else f"{holders[0]}+" if holders[1:] else label
        size = min(10, height, 1.7 * width / len(label))
        parts.append(
            f'<text x="{x + width / 2:g}" y="{y + height / 2:g}" style="font-size:{size:.1f}px">'
            f"{label}</text>"
        )
    return "".join(parts)


def _table(heads: Sequence[str], rows: Iterable[str]) -> str:
    return f"<table><tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>{''.join(rows)}</table>"


def _row(*cells: object, kind: str = "") -> str:
    return f'<tr class="{kind}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>\n'


def _bar(size: int, largest: int) -> str:
    return (
        f'<span class="bar" style="width:{80 * size / max(largest, 1):.0f}px"></span>{amount(size)}'
    )


class _Page:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.pictures: dict[object, tuple[str, str]] = {}  # an id and a drawing, each made once

    def figure(self, caption: str, layout: Layout | None) -> str:
        if layout is None:
            return f"<figure><figcaption>{escape(caption)}</figcaption></figure>"
        key = tuple(cut.axes for cut in layout.cuts)
        if key not in self.pictures:
            self.pictures[key] = f"blocks{len(self.pictures)}", _blocks(layout)
        if max(layout.counts, default=1) > _MOST_BLOCKS or prod(layout.counts[:-1]) > _MOST_BLOCKS:
            caption += " (first blocks)"
        return (
            f'<figure><svg width="{_WIDTH}" height="{_HEIGHT}" role="img">'
            f'<use href="#{self.pictures[key][0]}"/></svg>'
            f"<figcaption>{escape(caption)}</figcaption></figure>"
        )

    def source(self, source: str) -> str:
        code = escape(self.plan.code.get(source, ""))
        return f'<code>{escape(source)}</code><small title="{code}"><code>{code}</code></small>'

    def costliest(self) -> str:
        alike = defaultdict(list)
        for step in self.plan.collectives:
            alike[step.source, step.kind, step.phase, step.cause].append(step.bytes)
        if not alike:
            return "<p>Nothing is sent.</p>"
        ranked = sorted(alike.items(), key=lambda item: -sum(item[1]))[:_COSTLIEST]
        rows = (
            _row(
                _bar(sum(sizes), sum(ranked[0][1])),
                f"{len(sizes)} \N{MULTIPLICATION SIGN} {escape(kind)}, {phase}",
                self.source(source),
                escape(cause),
            )
            for (source, kind, phase, cause), sizes in ranked
        )
        return _table(("Sent", "Collective", "Source", "Cause"), rows)

    def memory(self) -> str:
        sizes = np.zeros((self.plan.device_num, 2), np.int64)
        for tensor in self.plan.parameters:
            start, stop = tensor.layout.corners
            sizes[:, int(tensor.is_state)] += (stop - start).prod(axis=1) * tensor.itemsize
        alike = defaultdict(list)
        for rank, pair in enumerate(sizes.tolist()):
            alike[tuple(pair)].append(rank)
        rows = (
            _row(_runs(ranks), *(_bar(size, int(sizes.max())) for size in pair))
            for pair, ranks in alike.items()
        )
        table = _table(("Ranks", "Parameters", "Optimizer state"), rows)
        if not self.plan.memory_per_rank:
            return table
        return (
            f"{table}<p>With gradients and saved activations, the fullest rank needs about "
            f"{amount(self.plan.memory_per_rank)}.</p>"
        )

    def parameters(self) -> str:
        rows = (
            _row(f"<code>{escape(name)}</code>", self.figure(str(layout), layout))
            for name, layout, _, is_state in self.plan.parameters
            if not is_state
        )
        return _table(("Name", "Ranks that hold each block"), rows)

    def step(self, step: Op | Collective) -> str:
        if isinstance(step, Collective):
            detail = f"{amount(step.bytes)} among {step.group_size} ranks, {step.phase}"
            cells = self.source(step.source), escape(step.kind), detail, escape(step.cause)
            return _row(*cells, kind="collective")
        given, made = (step.layouts.inputs, step.layouts.outputs) if step.layouts else ((), ())
        figures = (
            "".join(map(self.figure, texts, [*layouts, *[None] * len(texts)]))
            for texts, layouts in ((step.inputs, given), (step.outputs, made))
        )
        note = "<br><b>no rule for this layout: runs replicated</b>" if step.fallback else ""
        kind = "fallback" if step.fallback else ""
        return _row(self.source(step.source), escape(step.name) + note, *figures, kind=kind)


def render(plan: Plan) -> str:
    page, title = _Page(plan), f"Plan for rank {plan.rank} of {plan.device_num}"
    sections = {
        "Costliest collectives": page.costliest(),
        "Memory per rank": page.memory(),
        "Steps": _table(
            ("Source", "Step", "Inputs", "Outputs or cause"), map(page.step, plan.steps)
        ),
        "Parameters": page.parameters(),
    }
    fallbacks = sum(op.fallback for op in plan.ops)
    alert = (
        f'<p class="fallback"><b>Operators that run replicated: {fallbacks}.</b></p>'
        if fallbacks
        else ""
    )
    drawings = "".join(f'<g id="{name}">{blocks}</g>' for name, blocks in page.pictures.values())
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLE}</style></head><body><h1>{title}</h1><p>{plan.summary}.</p>{alert}\n"
        + "".join(f"<h2>{head}</h2>\n{body}\n" for head, body in sections.items())
        + f'<svg width="0" height="0"><defs>{drawings}</defs></svg></body></html>\n'
    )
