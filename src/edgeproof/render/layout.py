"""Plain columns and wrapped paragraphs within a fixed width, as styled lines."""

import re
from collections.abc import Collection, Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.text import Text

from edgeproof.render.cells import printable

WIDTH = 100
STYLES = {"pass": "green", "ok": "green", "FAIL": "bold red", "fail": "bold red"}
STYLES |= dict.fromkeys(["unchecked", "unavailable", "unsupported", "interrupted", "skipped"], "yellow")
STYLES |= dict.fromkeys(["failed", "crashed", "timeout"], "red")


def wrap(text: str, width: int, breaks: str = " ") -> list[str]:
    """Lines break after one of `breaks`, and inside a word only where it is longer than a line."""
    lines = [""]
    for word in re.split(f"(?<=[{breaks}])", printable(text)):
        for piece in chop_cells(word, width) if cell_len(word.rstrip()) > width else [word]:
            if lines[-1] and cell_len(lines[-1] + piece.rstrip()) > width:
                lines.append("")
            lines[-1] += piece if lines[-1] else piece.lstrip()
    return [line.rstrip() for line in lines]


def paragraph(text: str, style: str = "") -> Iterator[Text]:
    yield from (Text(line, style) for line in wrap(text, WIDTH))


def columns(
    rows: Sequence[Sequence[str]],
    *,
    right: Collection[int] = (),
    shrink: Sequence[tuple[int, int]] = (),
    breaks: str = " ",
    indent: int = 0,
    headings: int = 0,
    bold: Collection[int] = (),
) -> Iterator[Text]:
    """`shrink` lists columns that may wrap, in turn, each with the least width to go down to."""
    if not rows:
        return
    widths = [max(cell_len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    gap = 2 if indent + sum(widths) + 2 * (len(widths) - 1) <= WIDTH or not shrink else 1
    gap = 2 if len(widths) < 6 else gap
    for column, least in shrink or [(k, 24) for k in range(len(widths) - 1)] + [(len(widths) - 1, 10)]:
        excess = indent + sum(widths) + gap * (len(widths) - 1) - WIDTH
        if excess > 0:
            narrowed = max(min(least, widths[column]), widths[column] - excess)
            widths[column] = max(cell_len(line) for row in rows for line in wrap(row[column], narrowed, breaks))
    for number, row in enumerate(rows):
        wrapped = [wrap(cell, max(width, 1), breaks) for cell, width in zip(row, widths, strict=True)]
        for depth in range(max(map(len, wrapped))):
            line = Text(" " * indent, "dim" if number < headings else "bold" if number in bold else "")
            for column, lines in enumerate(wrapped):
                cell = lines[depth] if depth < len(lines) else ""
                padding = " " * (widths[column] - cell_len(cell))
                line.append(padding * (column in right)).append(cell, STYLES.get(cell, ""))
                line.append(padding * (column not in right) + " " * gap)
            line.rstrip()
            yield line
