"""The tables and bars that the pages share. Cells are HTML already."""

from collections.abc import Iterable, Sequence


def table(heads: Sequence[str], rows: Iterable[str]) -> str:
    return f"<table><tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>{''.join(rows)}</table>"


def row(*cells: object, kind: str = "") -> str:
    start = f'<tr class="{kind}">' if kind else "<tr>"
    return f"{start}{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>\n"


def bar(value: float, largest: float, label: str) -> str:
    return f'<span class="bar" style="width:{60 * value / (largest or 1):.0f}px"></span>{label}'


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} \N{MICRO SIGN}s"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def runs(ranks: Sequence[int]) -> str:
    """As in 0-3 or 0,2,4,6."""
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"{ranks[0]}-{ranks[-1]}"
    shown = ranks if len(ranks) <= 8 else [*ranks[:3], "\N{HORIZONTAL ELLIPSIS}", ranks[-1]]
    return ",".join(map(str, shown))
