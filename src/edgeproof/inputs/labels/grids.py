"""Labels that are numbers for each sample: one-hot and multi-hot rows, targets, tags and masks."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.inputs.arrays import list_arrays
from edgeproof.inputs.labels.matching import SampleIndex, name_column
from edgeproof.inputs.labels.names import name_index, plain
from edgeproof.inputs.slots import Array
from edgeproof.inputs.tables import Line, whole_number

WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0} | dict.fromkeys(("", "na", "n/a", "nan", "null"), math.nan)
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?")
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
COUNTER_HEADING = re.compile(r"|#|id|index|no\.?|nr\.?|row|sample|unnamed: 0", re.I)
MOST_LINES_ABOVE = 3


@dataclass(frozen=True)
class Grid:
    """Numeric labels. `rows` has an array for each sample, or None for one without labels."""

    rows: Sequence[Array | None]
    headings: list[str] = field(default_factory=list)

    @property
    def given(self) -> list[Array]:
        return [row for row in self.rows if row is not None]


def load_array(path: str) -> Array:
    arrays = list_arrays(path)
    named = [array for array in arrays if re.match(r"label|target|class|mask|tag|y$|y_", array.key or "", re.I)]
    if len(named) > 1:  # Beside labels, a mask is the model's input.
        named = [array for array in named if "mask" not in (array.key or "").lower()]
    if len(named or arrays) != 1:
        raise Refusal(f"{path} has several arrays.", "Name the one with the labels `labels`.")
    return np.atleast_1d(np.asarray((named or arrays)[0].load()))


def array_grid(values: Array) -> Grid:
    rows = (np.atleast_1d(np.squeeze(row)) for row in values)
    return Grid([row if row.dtype.kind != "f" or np.isfinite(row).all() else None for row in rows])


def table_grid(path: str, table: list[Line], index: SampleIndex) -> Grid:
    """Read a table of numbers, whose rows name their files or are in the order of the samples."""
    if all(len(line.cells) == 1 for line in table):  # As numpy.savetxt writes it.
        table = [Line(line.number, line.cells[0].split()) for line in table]
    width = max((len(line.cells) for line in table), default=0)
    lines = [Line(line.number, line.cells + [""] * (width - len(line.cells))) for line in table]
    names = _file_column(path, lines, index)
    first, owners = _by_place(path, lines, len(index.samples)) if names is None else _by_file(path, lines, names, index)
    body, headings = lines[first:], lines[first - 1].cells if first else [""] * width
    columns = [
        k for k in range(width) if k != names and any(line.cells[k] and _is_number(line.cells[k]) for line in body)
    ]
    if len(columns) > 1 and _counts_rows([line.cells[columns[0]] for line in body], headings[columns[0]]):
        columns = columns[1:]
    values = _numbers(path, body, columns)
    if not np.isfinite(values).any():
        raise Refusal(f"{path} has no column of numbers.", "Write a number for each of the model's outputs.")
    if (
        len(columns) > 1 and (values[np.isfinite(values)] == 1).all()
    ):  # Only positives were marked, so empty cells are 0.
        values = np.nan_to_num(values)
    rows = [None if k is None or np.isnan(values[k]).any() else values[k] for k in owners]
    if all(row is None for row in rows):
        raise Refusal(f"Every row of {path} has an empty cell.", "Fill them in, or remove their column.")
    return Grid(rows, [headings[k] for k in columns] if all(headings[k] for k in columns) else [])


def grid_of_columns(path: str, lines: Sequence[Line | None], headings: list[str]) -> Grid:
    """Read the numbers of samples whose cells are known. None stands for a sample without labels."""
    given = [line for line in lines if line]
    values = _numbers(path, given, list(range(len(given[0].cells))))
    if values.shape[1] > 1 and (values[np.isfinite(values)] == 1).all():
        values = np.nan_to_num(values)
    rows = (None if np.isnan(row).any() else row for row in values)
    return Grid([next(rows) if line else None for line in lines], headings)


def _file_column(path: str, lines: list[Line], index: SampleIndex) -> int | None:
    """Return the column that names the samples. Where files are named by numbers, labels may do so by chance."""
    columns = [[line.cells[k] for line in lines] for k in range(len(lines[0].cells))] if lines else []
    fitting = {}
    for k, cells in enumerate(columns):
        named = {cell for cell in set(cells) if not re.fullmatch(r"\d*[.,]\d+", cell) and index.named(cell)}
        by_words = any(not cell.isdecimal() for cell in named)
        repeated = sum(cell in named for cell in cells) > len(named)
        if len(named) >= min(len(cells), len(index.samples)) / 2 and (by_words or not repeated):
            fitting[k] = by_words
    if len(columns) < 2 or not fitting:
        return None
    return name_column(path, lines, [k for k in fitting if fitting[k]] or list(fitting))


def _by_file(path: str, lines: list[Line], names: int, index: SampleIndex) -> tuple[int, list[int | None]]:
    """Return the index of the first line of numbers and, for each sample, its line's offset from that."""
    first = next(k for k, line in enumerate(lines) if index.named(line.cells[names]))
    # Lines for files that are not among the samples may come before it.
    while (
        first
        and _has_number_elsewhere(lines[first - 1], but=names)
        and not _is_pandas_header(lines[first - 1], but=names)
    ):
        first -= 1
    owners: dict[int, int] = {}
    for k, line in enumerate(lines[first:]):
        for sample in index.only(line.cells[names], f"{path}, line {line.number}"):
            if lines[first + owners.setdefault(sample, k)].cells != line.cells:
                raise Refusal(f"{path}, line {line.number}: {line.cells[names]} has a second row.", "Keep one.")
    return first, [owners.get(sample) for sample in range(len(index.samples))]


def _by_place(path: str, lines: list[Line], samples: int) -> tuple[int, list[int | None]]:
    first = next((k for k, line in enumerate(lines) if _has_number(line)), len(lines))
    if len(lines) - first == samples + 1 and _is_pandas_header(lines[first]):
        first += 1
    if len(lines) - first != samples or first > MOST_LINES_ABOVE:
        raise Refusal(
            f"{path} has {len(lines) - first} rows of numbers, which are no labels for the {samples} samples.",
            "Start each row with a file's name, or write one row for each sample, in their order.",
        )
    return first, list(range(samples))


def _bare(cell: str) -> str:
    return cell.strip().lower().lstrip("'").replace("\u2212", "-")


def _is_number(cell: str) -> bool:
    return _bare(cell) in WORDS or bool(NUMBER.fullmatch(_bare(cell)))


def _has_number(line: Line) -> bool:
    return any(cell and _is_number(cell) for cell in line.cells)


def _has_number_elsewhere(line: Line, but: int) -> bool:
    return _has_number(Line(line.number, line.cells[:but] + line.cells[but + 1 :]))


def _is_pandas_header(line: Line, but: int | None = None) -> bool:
    """Return whether this is the header that pandas writes for columns without names."""
    cells = [cell for k, cell in enumerate(line.cells) if cell and k != but]
    return sorted(cells) == sorted(map(str, range(len(cells)))) and (len(cells) > 2 or not line.cells[0])


def _counts_rows(cells: list[str], heading: str) -> bool:
    counted = any(cells == [str(start + k) for k in range(len(cells))] for start in (0, 1)) and len(cells) > 2
    return bool(COUNTER_HEADING.fullmatch(heading)) and (counted or bool(heading))


def _numbers(path: str, body: list[Line], columns: list[int]) -> Array:
    cells = {_bare(line.cells[k]): line.number for line in reversed(body) for k in columns}
    # 1,234 is a decimal only beside numbers that can be nothing else, such as 0,5.
    commas = any("," in cell and not GROUPED.fullmatch(cell) for cell in cells)
    for cell, number in cells.items():
        if not _is_number(cell):
            raise Refusal(f"{path}, line {number}: {cell!r} is not a number.", "Write it plainly, such as 1234.5.")
        if GROUPED.fullmatch(cell) and ("," in cell) != commas:
            raise Refusal(
                f"{path}, line {number}: {cell} may be a decimal, or have a thousands separator.",
                "Write numbers with a decimal point and without separators.",
            )
    values = {cell: WORDS[cell] if cell in WORDS else float(cell.replace(",", ".")) for cell in cells}
    return np.array([[values[_bare(line.cells[k])] for k in columns] for line in body], float)


def _without_prefix(headings: list[str]) -> list[str]:
    """Strip the headings' common prefix.

    pandas' get_dummies names its columns label_cat and label_dog, in alphabetical order.
    """
    first = headings[0] if headings else ""
    starts = (first[: match.end()] for match in re.finditer("[_ =:]", first))
    shared = max((start for start in starts if all(each.startswith(start) for each in headings)), key=len, default="")
    return [heading.removeprefix(shared) for heading in headings]


def column_classes(path: str, grid: Grid, names: list[str], classes: int) -> tuple[list[int], list[str]]:
    """Return each column's class, by its heading or else by its position, and the classes' names."""
    index, width = name_index(names), grid.given[0].size
    named = [index.get(plain(heading)) for heading in grid.headings]
    bare = _without_prefix(grid.headings)
    numbers = [whole_number(heading) for heading in bare]
    # Numbers that start at 1, or leave some out, may be names.
    if sorted(filter(None, numbers)) != list(range(1, classes)):
        numbers = []
    for places in (named, [index.get(plain(heading)) for heading in bare], numbers):
        if places and None not in places and len(set(places)) == width:
            return [number for number in places if number is not None], names
    if not any(number is not None for number in named):
        named = [index.get(plain(heading)) for heading in bare]
    if width != classes:
        raise Refusal(
            f"{path} has {width} columns of labels, but the model has {classes} classes.",
            "Give one column for each, or head each column with its class's name and give --label-names.",
        )
    if any(number not in (None, place) for place, number in enumerate(named)):
        unknown = grid.headings[named.index(None)] if None in named else grid.headings[0]
        raise Refusal(f"The heading {unknown!r} in {path} names no class of its own.", "Use the classes' names.")
    return list(range(width)), names or [heading for heading in grid.headings if not grid.headings[0].isdecimal()]
