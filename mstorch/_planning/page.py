"""A plan as one web page, with no script and nothing to fetch."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from html import escape
from itertools import chain, repeat
from math import prod

import numpy as np
from numpy.typing import NDArray

from .._sharding.layout import Layout, block_of, count_of
from .._sharding.stages import within_stage
from . import timeline_page
from .folding import Fold, folded
from .markup import bar, duration, row, runs, table
from .report import Collective, Op, Plan, amount

_COSTLIEST, _MOST_ROWS, _MOST_TENSORS = 10, 1000, 4
_TIMES = "\N{MULTIPLICATION SIGN}"
_WIDTH, _HEIGHT, _MOST_BLOCKS = 112, 48, 8  # of a picture; blocks along one side

_STYLE = """
body { font: 14px/1.4 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 20px }
h1 { font-size: 20px; margin: 0 } h2 { font-size: 16px; margin: 22px 0 6px }
p { margin: 4px 0; color: #525c6b } code { font: 12px ui-monospace, monospace }
table { border-collapse: collapse } th { text-align: left; color: #525c6b; font-weight: 500 }
td, th { padding: 4px 14px 4px 6px; border-bottom: 1px solid #e2e6ec; white-space: nowrap }
small { display: block; color: #525c6b; max-width: 24em; overflow: hidden; text-overflow: ellipsis }
figure { display: inline-block; margin: 0 10px 0 0; vertical-align: bottom }
figure svg { display: block }
td:last-child { white-space: normal }
figcaption { font: 11px ui-monospace, monospace }
text { font: 10px system-ui, sans-serif; text-anchor: middle; dominant-baseline: central }
.collective { background: #eef4fd } .fallback { background: #fdeceb } .fallback b { color: #b3261e }
.bar { display: inline-block; height: 10px; margin-right: 6px; background: #3b6fd4 }
.steps { table-layout: fixed; width: 100%; min-width: 760px; max-width: 1400px }
.steps .steps { min-width: 0 } .steps td { white-space: normal; overflow-wrap: anywhere }
.steps small { white-space: nowrap } td.fold { padding: 0 0 0 4px; border-left: 3px solid #8a63d2 }
summary { padding: 4px 6px; background: #f3effb; font-weight: 600; cursor: pointer }
"""


def _blocks(layout: Layout) -> str:
    """The last dimension runs across, and the others down. A block shows the ranks that hold it."""
    down = tuple(axis for cut in layout.cuts[:-1] for axis in cut.axes)
    across = layout.cuts[-1].axes if layout.cuts else ()
    ranks = np.arange(layout.world)
    rows, columns = block_of(down, ranks), block_of(across, ranks)
    shown = min(count_of(down), _MOST_BLOCKS), min(count_of(across), _MOST_BLOCKS)
    height, width, parts = _HEIGHT / shown[0], _WIDTH / shown[1], []
    for line, column in np.ndindex(shown):
        holders = ranks[(rows == line) & (columns == column)].tolist()
        x, y, label = column * width, line * height, runs(holders)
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


class _Page:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.is_timed = plan, any(step.seconds for step in plan.steps)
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
            alike[step.source, step.kind, step.phase, step.cause].append(step)
        if not alike:
            return "<p>Nothing is sent.</p>"
        sums = {
            key: (sum(s.seconds for s in steps), sum(s.bytes for s in steps))
            for key, steps in alike.items()
        }
        longest, largest = map(max, zip(*sums.values()))
        rows = []
        for key in sorted(sums, key=sums.__getitem__, reverse=True)[:_COSTLIEST]:
            (source, kind, phase, cause), (seconds, size) = key, sums[key]
            cells = [bar(seconds, longest, duration(seconds))] * self.is_timed
            cells += [bar(size, largest, amount(size))]
            cells += [f"{len(alike[key])} {_TIMES} {escape(kind)}, {phase}"]
            rows.append(row(*cells, self.source(source), escape(cause)))
        return table(["Time"] * self.is_timed + ["Sent", "Collective", "Source", "Cause"], rows)

    def slowest(self) -> str:
        alike = defaultdict(list)
        for op in self.plan.ops:
            alike[op.source, op.name, op.inputs].append(op.seconds)
        ranked = sorted(alike.items(), key=lambda item: -sum(item[1]))[:_COSTLIEST]
        rows = (
            row(
                bar(sum(times), sum(ranked[0][1]), duration(sum(times))),
                f"{len(times)} {_TIMES} {escape(name)}",
                self.source(source),
                f"<code>{escape(_few(inputs))}</code>",
            )
            for (source, name, inputs), times in ranked
        )
        return table(("Forward and backward", "Operator", "Source", "Inputs"), rows)

    def stages(self) -> str:
        plan, stages = self.plan, self.plan.stages
        most = max((stage.memory_per_rank for stage in stages), default=0)
        rows = (
            row(
                number,
                bar(stage.memory_per_rank, most, amount(stage.memory_per_rank)),
                amount(stage.parameter_bytes_per_rank),
                amount(stage.flops_per_rank, "FLOP", 1000),
                amount(stage.bytes_per_rank),
            )
            for number, stage in enumerate(stages)
        )
        return (
            f"<p>Under the schedule {escape(plan.schedule)}, equal stages wait for "
            f"{plan.bubble:.0%} of their time. Pictures below number a stage's ranks from 0.</p>"
        ) + table(("Stage", "Memory", "Parameters", "Work", "Sent"), rows) * bool(stages)

    def memory(self) -> str:
        sizes = np.zeros((self.plan.device_num, 2), np.int64)
        for tensor in self.plan.parameters:
            start, stop = tensor.layout.corners
            sizes[:, int(tensor.is_state)] += (stop - start).prod(axis=1) * tensor.itemsize
        alike = defaultdict(list)
        columns = 1 + bool(sizes[:, 1].any())
        for rank, pair in enumerate(sizes[:, :columns].tolist()):
            if rank == self.plan.rank or not (self.plan._recording and self.plan.schedule):
                alike[tuple(pair)].append(rank)  # A stage meets no other stage's parameters.
        rows = (
            row(runs(ranks), *(bar(size, int(sizes.max()), amount(size)) for size in pair))
            for pair, ranks in alike.items()
        )
        shown = table(("Ranks", "Parameters", "Optimizer state")[: 1 + columns], rows)
        if not self.plan.memory_per_rank:
            return shown
        return (
            f"{shown}<p>With gradients and saved activations, the fullest rank needs about "
            f"{amount(self.plan.memory_per_rank)}.</p>"
        )

    def parameter(self, layout: Layout) -> str:
        count = self.plan._stage_count
        stage, inner = (count > 1 and within_stage(layout, count)) or (None, layout)
        caption = f"{inner}" if stage is None else f"{inner} on stage {stage}"
        return self.figure(caption, inner if inner.world > 1 else None)

    def parameters(self) -> str:
        alike = defaultdict(list)
        for name, layout, _, is_state in self.plan.parameters:
            if not is_state:
                alike[re.sub(r"\b\d+\b", "*", name), layout].append(name)
        rows = (
            row(
                f"<code>{escape(names[0])}</code>"
                + f"<small>and {len(names) - 1} more like it</small>" * bool(names[1:]),
                self.parameter(layout),
            )
            for (_, layout), names in alike.items()
        )
        return table(("Name", "Ranks that hold each block"), rows)


class _Steps:
    """Operators fold. Collectives go with the one before them, since buckets keep no rhythm."""

    def __init__(self, page: _Page) -> None:
        self.page, self.is_timed, self.ops = page, page.is_timed, page.plan.ops
        self.behind: list[list[Collective]] = [[]]  # before the first operator, and behind each
        for step in page.plan.steps:
            if isinstance(step, Op):
                self.behind.append([])
            else:
                self.behind[-1].append(step)
        self.seconds = np.array([op.seconds for op in self.ops])
        self.with_collectives = self.seconds + [sum(c.seconds for c in b) for b in self.behind[1:]]
        self.rows_left, self.left_out = _MOST_ROWS, 0

    def figures(self, texts: Sequence[str], layouts: Sequence[Layout]) -> str:
        sharded = (layout if layout.axes else None for layout in layouts)
        shown = map(self.page.figure, texts[:_MOST_TENSORS], chain(sharded, repeat(None)))
        more = len(texts) - _MOST_TENSORS
        return "".join(shown) + f"<small>and {more} more</small>" * (more > 0)

    def row(self, source: str, seconds: float, *cells: str, kind: str) -> str:
        self.rows_left -= 1
        return row(
            self.page.source(source), *[duration(seconds)] * self.is_timed, *cells, kind=kind
        )

    def operator(self, op: Op, seconds: float) -> str:
        given, made = (op.layouts.inputs, op.layouts.outputs) if op.layouts else ((), ())
        note = "<br><b>no rule for this layout: runs replicated</b>" * op.fallback
        cells = (
            escape(op.name) + note,
            self.figures(op.inputs, given),
            self.figures(op.outputs, made),
        )
        return self.row(op.source, seconds, *cells, kind="fallback" * op.fallback)

    def collectives(self, places: Sequence[int]) -> Iterator[str]:
        alike = defaultdict(list)
        for place in places:
            for step in self.behind[place]:
                alike[step].append(step.seconds)
        for step, times in alike.items():
            if self.rows_left <= 0:
                self.left_out += len(times)
                continue
            is_regular = len(times) == len(places)
            name = escape(step.kind) + ("" if is_regular else f"<small>{len(times)} in all</small>")
            detail = f"{amount(step.bytes)} among {step.group_size} ranks, {step.phase}"
            cells = name, detail, escape(step.cause)
            yield self.row(step.source, sum(times), *cells, kind="collective")

    def fold(self, fold: Fold, offsets: NDArray[np.int64]) -> str:
        within = np.add.outer(offsets, fold.period * np.arange(fold.times)).ravel()
        places = np.add.outer(within, fold.start + np.arange(fold.period))
        title = f"{fold.times} {_TIMES} {fold.period} operator{'s' * (fold.period > 1)}"
        title += f", {duration(self.with_collectives[places].sum())} in all" * self.is_timed
        return (
            f'<tr><td class="fold" colspan="{4 + self.is_timed}"><details open><summary>{title}'
            f"</summary>{self.table(self.stretch(fold.body, within))}</details></td></tr>\n"
        )

    def stretch(self, parts: Sequence[int | Fold], offsets: NDArray[np.int64]) -> Iterator[str]:
        """The rows of operators that occur at each of `offsets` from their first place."""
        for part in parts:
            if isinstance(part, Fold) and self.rows_left > 0:
                yield self.fold(part, offsets)
            elif isinstance(part, Fold):
                for again in range(part.times):
                    yield from self.stretch(part.body, offsets + again * part.period)
            else:
                if self.rows_left > 0:
                    yield self.operator(self.ops[part], self.seconds[part + offsets].sum())
                else:
                    self.left_out += len(offsets)
                yield from self.collectives((part + offsets + 1).tolist())

    def table(self, rows: Iterable[str]) -> str:
        widths = [25, *[7] * self.is_timed, 15, 31]
        columns = "".join(f'<col style="width:{width}%">' for width in widths)
        return f'<table class="steps">{columns}<col>{"".join(rows)}</table>'

    def section(self) -> str:
        parts = folded(map(_likeness, self.ops))
        heads = ["Source", *["Time"] * self.is_timed, "Step", "Inputs", "Outputs or cause"]
        head = f"<tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>"
        rows = chain([head], self.collectives([0]), self.stretch(parts, np.zeros(1, np.int64)))
        shown = self.table(rows)
        if self.is_timed and any(isinstance(part, Fold) for part in parts):
            shown = f"<p>The time of a repeated step is that of all its runs.</p>{shown}"
        more = f"<p>{self.left_out} more steps follow. Print the plan to see them all.</p>"
        return shown + more * bool(self.left_out)


def _few(texts: Sequence[str]) -> str:
    return ", ".join(texts[:_MOST_TENSORS]) + ", \N{HORIZONTAL ELLIPSIS}" * (
        len(texts) > _MOST_TENSORS
    )


def _likeness(op: Op) -> Hashable:
    """Operators fold only if their rows would differ in nothing but their times."""
    layouts = op.layouts and (op.layouts.inputs, op.layouts.outputs)
    return op.name, op.source, op.inputs, op.outputs, op.fallback, layouts


def _sections(page: _Page) -> Iterator[tuple[str, str]]:
    plan = page.plan
    if plan._recording:
        yield from timeline_page.sections(plan._recording, page.source).items()
    if plan.schedule:
        yield "Pipeline", page.stages()
    if page.is_timed and plan.ops:
        yield "Slowest operators", page.slowest()
    yield "Costliest collectives", page.costliest()
    yield "Memory per rank", page.memory()
    yield "Steps", _Steps(page).section()
    yield "Parameters", page.parameters()


def render(plan: Plan) -> str:
    page, title = _Page(plan), f"Plan for rank {plan.rank} of {plan.device_num}"
    sections = "".join(f"<h2>{head}</h2>\n{body}\n" for head, body in _sections(page))
    fallbacks = sum(op.fallback for op in plan.ops)
    alert = (
        f'<p class="fallback"><b>Operators that run replicated: {fallbacks}.</b></p>'
        if fallbacks
        else ""
    )
    measured = f" The recorded steps took {duration(plan.seconds)}." * bool(plan._recording)
    drawings = "".join(f'<g id="{name}">{blocks}</g>' for name, blocks in page.pictures.values())
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLE}{timeline_page.STYLE}</style></head><body><h1>{title}</h1>"
        f"<p>{plan.summary}.{measured}</p>{alert}\n{sections}"
        f'<svg width="0" height="0"><defs>{drawings}</defs></svg></body></html>\n'
    )
