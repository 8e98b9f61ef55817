"""The answer as text, as JSON and as a page."""

from __future__ import annotations

from html import escape
from textwrap import fill, indent

from .._planning.machines import FIGURES
from .._planning.markup import duration, row, table
from .._planning.report import amount
from .advice import Advice, Proposal

VERSION = 1  # of the JSON
_COLUMNS = "#", "dp", "fsdp", "tp", "cp", "ep", "pp", "micro", "recompute", "memory", "sent", "time"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em; overflow-wrap: anywhere } h2 { font-size: 1.1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
tr { border-bottom: 1px solid #8884 }
th, td { padding: .25em .6em; text-align: right; white-space: nowrap }
pre { background: #8882; padding: .7em; white-space: pre-wrap } .wide { overflow-x: auto }
.bar { display: flex; width: 8em; height: .5em; background: #8882 }
.key i { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 .6em }
.a { background: #3b76c4 } .b { background: #e39a2d } .c { background: #999 }
"""


def _cells(number: int, option: Proposal) -> list[str]:
    estimate = option.estimate
    (tp, cp, ep), pp, dp, fsdp, parts, recomputes = estimate.choice
    sizes = number, dp, fsdp, tp, cp, ep, pp, parts, "yes" if recomputes else "no"
    figures = amount(estimate.memory), amount(estimate.sent), duration(estimate.seconds)
    return [*map(str, sizes), *figures]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _question(advice: Advice) -> str:
    request, dtype = advice.request, str(advice.request.dtype).removeprefix("torch.")
    return (
        f"{advice.model_class} with {advice.parameters:,} parameters, on "
        f"{_count(request.devices, 'device')} of {amount(request.memory)}. A step trains on "
        f"{_count(request.batch, 'row')} of length {request.length}, in {dtype}."
    )


def _verdict(advice: Advice) -> str:
    if advice.smallest is None:
        return f"The quickest that fit, of {_count(advice.tried, 'combination')}:"
    way_out = (
        "More devices alone would not help: shorten the rows, or give each device more memory."
    )
    if advice.enough_devices:
        way_out = f"{advice.enough_devices} devices would be enough."
    return f"Nothing fits. {way_out} The combination that needs least memory:"


def _notes(advice: Advice) -> list[str]:
    machine = advice.request.machine
    nominal = ", ".join(name for name in FIGURES if name not in machine.measured)
    if not machine.measured:
        source = (
            f"Times are nominal: no such {machine.device.upper()} has been measured. For your own "
            "figures, run `mstorch run -n N -m mstorch.calibrate` and give its file as --machine."
        )
    else:
        source = f"Times are from a measured {machine.device.upper()}."
        source += f" Nominal, not measured: {nominal}." * bool(nominal)
    return [
        "Memory is the peak of the fullest rank's tensors, with float32 weights, "
        "AdamW(fused=True) and model(..., use_cache=False).loss. Bytes are a rank's in a step.",
        source,
        *advice.notes,
    ]


def _shown(advice: Advice) -> list[Proposal]:
    return advice.options or [*filter(None, [advice.smallest])]


def as_text(advice: Advice) -> str:
    rows = [list(_COLUMNS), *(_cells(*pair) for pair in enumerate(_shown(advice), 1))]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = "\n".join("  ".join(map(str.rjust, cells, widths)) for cells in rows)
    parts = [fill(_question(advice), 100), fill(_verdict(advice), 100), lines]
    if advice.options:
        parts += ["To run the first:", indent(advice.options[0].code, "    ")]
    return "\n\n".join([*parts, "\n".join(fill(note, 100) for note in _notes(advice))])


def _record(option: Proposal) -> dict[str, object]:
    estimate = option.estimate
    (tp, cp, ep), pp, dp, fsdp, parts, recomputes = estimate.choice
    sizes = {"dp": dp, "fsdp": fsdp, "tp": tp, "cp": cp, "ep": ep, "pp": pp}
    return {
        **{f"{kind}_size": size for kind, size in sizes.items()},
        "micro_batches": parts,
        "recompute": recomputes,
        "memory": estimate.memory,
        "state_memory": estimate.state,
        "bytes_sent": estimate.sent,
        "seconds": estimate.seconds,
        "communication_seconds": estimate.communication,
        "bubble_seconds": estimate.bubble,
        "code": option.code,
    }


def as_record(advice: Advice) -> dict[str, object]:
    request, machine = advice.request, advice.request.machine
    figures = {name: getattr(machine, name) for name in FIGURES}
    return {
        "version": VERSION,
        "model": advice.name,
        "class": advice.model_class,
        "parameters": advice.parameters,
        **{name: getattr(request, name) for name in ("devices", "memory", "batch", "length")},
        "dtype": str(request.dtype).removeprefix("torch."),
        "machine": {
            "device": machine.device,
            "measured": {k: v for k, v in figures.items() if k in machine.measured},
            "nominal": {k: v for k, v in figures.items() if k not in machine.measured},
        },
        "plans": [*map(_record, advice.options)],
        "smallest": advice.smallest and _record(advice.smallest),
        "enough_devices": advice.enough_devices,
        "notes": advice.notes,
    }


def _bar(whole: float, *parts: float) -> str:
    pieces = (f'<i class="{c}" style="width:{p / whole:.1%}"></i>' for c, p in zip("abc", parts))
    return f'<div class="bar">{"".join(pieces)}</div>'


def _page_table(advice: Advice) -> str:
    estimates, rows = [option.estimate for option in _shown(advice)], []
    room = max(advice.request.memory, *(e.memory for e in estimates))
    longest = max(e.seconds for e in estimates)
    for number, (option, e) in enumerate(zip(_shown(advice), estimates), 1):
        *cells, memory, sent, time = _cells(number, option)
        busy = e.seconds - e.communication - e.bubble
        cells += [memory + _bar(room, e.state, e.memory - e.state), sent]
        cells.append(time + _bar(longest, busy, e.communication, e.bubble))
        rows.append(row(*cells))
    return table(_COLUMNS, rows)


def as_page(advice: Advice) -> str:
    title = escape(f"Sizes for {advice.name}")
    calls = (
        f"<h2>To run number {number}</h2><pre>{escape(option.code)}</pre>"
        for number, option in enumerate(advice.options, 1)
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
<p>{escape(_question(advice))}</p>
<p>{escape(_verdict(advice))}</p>
<div class="wide">{_page_table(advice)}</div>
<p class="key">Memory:<i class="a"></i>weights and optimizer state<i class="b"></i>activations,
gradients and temporaries<br>Time:<i class="a"></i>computing<i class="b"></i>communication that is
not hidden<i class="c"></i>pipeline bubble</p>
<ul>{"".join(f"<li>{escape(note)}</li>" for note in _notes(advice))}</ul>
{"".join(calls)}
</html>
"""
