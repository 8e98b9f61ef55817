"""The sections of a recorded plan's page that show all ranks over time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from html import escape
from itertools import count, groupby

import numpy as np
from numpy.typing import NDArray

from .markup import bar, duration, row, runs, table
from .tracks import MOST_COLLECTIVES, MOST_RANKS, Recording, Track, covered
from .waiting import Timeline, Wait, timeline_of

_LEFT, _WIDTH, _COLUMNS = 110, 1040, 520
_LANE, _PASSES, _GAP = 24, 15, 8  # heights
_LONGEST, _MOST_MARKS = 10, 200  # rows of waits; waits and passes with a tooltip in one lane
_KEYS = {
    "busy": "operators",
    "talk": "communication",
    "wait": "waiting for another rank",
    "idle": "other code",
}
_PASS_KEYS = {"F": "forward", "B": "backward", "W": "weight gradients"}

STYLE = """
.timeline { width: 100%; max-width: 1160px; display: block }
.timeline text { pointer-events: none } .timeline .side { text-anchor: start; font-size: 12px }
.timeline line { stroke: #c9d0da } .mark { fill: transparent } .mark:hover { stroke: #1c2430 }
.key { display: inline-block; width: 10px; height: 10px; margin: 0 4px 0 12px }
.key:first-child { margin-left: 0 }
.busy { fill: #3b6fd4; background: #3b6fd4 } .talk { fill: #f0b429; background: #f0b429 }
.wait { fill: #f4a6a0; background: #f4a6a0 } .idle { fill: #e6e9ee; background: #e6e9ee }
.F { fill: #bfd3f7; background: #bfd3f7 } .B { fill: #b5e3c4; background: #b5e3c4 }
.W { fill: #dccdf2; background: #dccdf2 } rect.F, rect.B, rect.W { stroke: #fff; stroke-width: .5 }
"""


def _stage(track: Track) -> int | None:
    return track.passes[0].stage if track.passes else None


def _area(kind: str, shares: NDArray[np.float64]) -> str:
    """Columns that stand on the lane's floor, each as high as its share of the time."""
    path, x = [], 0
    for height, alike in groupby((shares.clip(0, 1) * _LANE).round().astype(int).tolist()):
        x += len(list(alike)) * _WIDTH // _COLUMNS
        path.append(f"V{_LANE - height}H{x}")
    return f'<path class="{kind}" d="M0 {_LANE}{"".join(path)}V{_LANE}z"/>'


class _Drawing:
    def __init__(self, timeline: Timeline) -> None:
        self.tracks = timeline.tracks
        self.length = max(track.began + track.length for track in self.tracks.values())
        self.waits: dict[int, list[Wait]] = {rank: [] for rank in self.tracks}
        for wait in timeline.waits:
            self.waits[wait.rank].append(wait)

    def box(self, kind: str, span: tuple[int, int], top: int, label: str, title: str) -> str:
        x, width = (_WIDTH * t / self.length for t in (span[0], span[1] - span[0]))
        height = _PASSES if top else _LANE
        text = f'<text x="{x + width / 2:.0f}" y="{top + height / 2:g}">{escape(label)}</text>'
        return (
            f'<rect class="{escape(kind)}" x="{x:.1f}" y="{top}" width="{width:.1f}" '
            f'height="{height}"><title>{escape(title)}: {duration((span[1] - span[0]) / 1e6)}'
            f"</title></rect>{text if width > 6.5 * len(label) else ''}"
        )

    def lane(self, rank: int) -> Iterator[str]:
        track, times = self.tracks[rank], np.linspace(0, self.length, _COLUMNS + 1)
        sampled = track.began + np.linspace(0, track.length, len(track.busy))
        sums = {
            "idle": times.clip(sampled[0], sampled[-1]),
            "busy": np.interp(times, sampled, track.busy),
            "talk": np.interp(times, sampled, track.talking),
            "wait": covered(((w.start, w.end) for w in self.waits[rank]), times),
        }
        yield from (_area(kind, np.diff(total) / times[1]) for kind, total in sums.items())
        for w in sorted(self.waits[rank], key=lambda w: w.start - w.end)[:_MOST_MARKS]:
            if w.end - w.start > 2 * times[1]:
                title = f"waits for rank {w.late} in {w.call.kind} at {w.call.source}"
                yield self.box("mark", (w.start, w.end), 0, f"for {w.late}", title)
        for _, label, start, end in sorted(track.passes, key=lambda p: p.start - p.end)[
            :_MOST_MARKS
        ]:
            span, title = (track.began + start, track.began + end), f"micro-batch {label[1:]}"
            yield self.box(label[0], span, _LANE + 1, label, f"{_PASS_KEYS[label[0]]} of {title}")

    def picture(self) -> str:
        parts, y = [], 22
        step = next(
            s for p in count() for s in (10**p, 2 * 10**p, 5 * 10**p) if s * 12 > self.length
        )
        for tick in range(0, round(self.length * 0.98), step):
            x, label = _WIDTH * tick / self.length, f"{tick / 1e3:g} ms"
            parts.append(f'<line x1="{x:g}" x2="{x:g}" y1="14" y2="20"/>')
            parts.append(f'<text x="{x:g}" y="6">{label}</text>')
        for rank, track in self.tracks.items():
            name = f"rank {rank}" + f", stage {_stage(track)}" * bool(track.passes)
            side = f'<text class="side" x="{-_LEFT}" y="{_LANE // 2}">{escape(name)}</text>'
            parts.append(f'<g transform="translate(0 {y})">{side}{"".join(self.lane(rank))}</g>\n')
            y += _LANE + _GAP + _PASSES * bool(track.passes)
        labels = {p.label[0] for track in self.tracks.values() for p in track.passes}
        keys = _KEYS | {kind: name for kind, name in _PASS_KEYS.items() if kind in labels}
        legend = "".join(f'<span class="key {kind}"></span>{name}' for kind, name in keys.items())
        return (
            f'<p>{legend}</p><svg class="timeline" role="img" aria-label="Each rank over time" '
            f'viewBox="{-_LEFT} 0 {_LEFT + _WIDTH} {y}">{"".join(parts)}</svg>'
        )

    def totals(self) -> str:
        has_stages, rows = any(track.passes for track in self.tracks.values()), []
        for rank, track in self.tracks.items():
            waits, (busy, talking) = self.waits[rank], (track.busy[-1], track.talking[-1])
            waiting = sum(w.end - w.start for w in waits)
            parts = [busy - talking, max(talking - waiting, 0), waiting, track.length - busy]
            apart = (w for w in waits if _stage(self.tracks[w.late]) != _stage(track))
            parts += [sum(w.end - w.start for w in apart)] * has_stages
            cells = (f"{duration(part / 1e6)} ({part / track.length:.0%})" for part in parts)
            rows.append(row(rank, duration(track.length / 1e6), *cells))
        heads = ["Rank", "Total", "Operators", "Communication", "Waiting", "Other code"]
        return table(heads + ["Bubble: waiting for other stages"] * has_stages, rows)


def _longest_waits(waits: list[Wait], source: Callable[[str], str]) -> str:
    alike = defaultdict(list)
    for rank, late, call, start, end in waits:
        alike[rank, late, call.kind, call.source, call.why].append((end - start) / 1e6)
    ranked = sorted(alike.items(), key=lambda item: -sum(item[1]))[:_LONGEST]
    rows = (
        row(
            bar(sum(times), sum(ranked[0][1]), duration(sum(times))),
            f"rank {rank} waits for rank {late}",
            f"{len(times)} \N{MULTIPLICATION SIGN} {escape(kind)}",
            source(line),
            escape(why),
        )
        for (rank, late, kind, line, why), times in ranked
    )
    return table(("Time", "Who", "In", "Source", "Cause"), rows)


def _notes(recording: Recording, tracks: dict[int, Track]) -> Iterator[str]:
    yield f"Recording itself took {duration(recording.overhead)} of rank {recording.rank}'s time."
    if recording.is_simulated:
        yield "Simulated ranks take turns, so each one waits while the others work."
    if recording.sharing.step > 1:
        yield f"At most {MOST_RANKS} other ranks are shown, and only waits for those are known."
    if absent := [rank for rank in recording.sharing if rank not in tracks]:
        yield (
            f"No recording of these steps was found for rank {runs(absent)}. Time spent waiting "
            "for such a rank counts as communication."
        )
    if any(len(track.collectives) == MOST_COLLECTIVES for track in tracks.values()):
        yield f"After a rank's first {MOST_COLLECTIVES} collectives, waits count as communication."


def sections(recording: Recording, source: Callable[[str], str]) -> dict[str, str]:
    """`source` gives the cell for a source line."""
    timeline = timeline_of(recording.tracks(), recording.rank)
    drawing, notes = _Drawing(timeline), " ".join(_notes(recording, timeline.tracks))
    found = {"Timeline": f"{drawing.picture()}{drawing.totals()}<p>{escape(notes)}</p>"}
    if timeline.waits:
        found["Who waits for whom"] = _longest_waits(timeline.waits, source)
    return found
