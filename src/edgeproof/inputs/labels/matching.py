"""Finds each sample's label in a table or in JSON: by the name of its file, or else by its position."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

from edgeproof.errors import Refusal, listing
from edgeproof.inputs.files import file_of
from edgeproof.inputs.tables import Line, text_lines, whole_number

LABEL_HEADING = re.compile(r"label|class|categor|target|truth|^y$|^gt$|species|digit", re.I)
NAME_HEADING = re.compile(r"file|name|image|path|id$", re.I)
PANDAS_INDEX = re.compile(r"|Unnamed: 0(\.\d)?")


def _keys(name: str) -> list[str]:
    """Return the ways to name a file, longest first: each ending of its path, with and without the extension."""
    parts = unicodedata.normalize("NFKC", name).casefold().replace("\\", "/").split("/")
    endings = ["/".join(parts[start:]) for start in range(max(0, len(parts) - 4), len(parts))]
    return endings + [re.sub(r"(?<=[^/])\.\w+(\[\d+\]|@[\d.]+s)?$", "", ending) for ending in endings]


class SampleIndex:
    """Looks samples up by the names of their files."""

    def __init__(self, samples: Sequence[str]) -> None:
        self.samples = samples
        self._owners: dict[str, set[int]] = defaultdict(set)
        for sample, name in enumerate(samples):
            for key in _keys(name):
                self._owners[key].add(sample)

    def named(self, cell: str) -> set[int]:
        """Return the samples that a cell could name."""
        return next((self._owners[key] for key in _keys(cell.strip()) if cell and key in self._owners), set())

    def only(self, cell: str, place: str) -> set[int]:
        """Return the samples of the one file that a cell names. `place` says where the cell is, for a refusal."""
        found = self.named(cell)
        names = {self.samples[sample] for sample in found}
        if len(names) > 1 and len(set(map(file_of, names))) == 1 and all(name.endswith("s") for name in names):
            raise Refusal(
                f"{place} labels all of {cell}, which is cut into {len(names):,} samples, such as {min(names)}.",
                "Label each sample by such a name, or cut the file into clips. Audio stays whole with a --window as "
                "long as the recording, if the model's length is dynamic.",
            )
        if len(names) > 1:
            problem = f"{place}: {cell} could be {listing(self.samples[sample] for sample in sorted(found))}."
            raise Refusal(problem, "Write its folder and extension too.")
        return found


def by_name(path: str, table: list[Line], index: SampleIndex) -> list[str | None] | None:
    """Return each sample's label from a table whose rows name their files, or None for another kind of table."""
    samples, named = index.samples, index.named
    if table and max(len(line.cells) for line in table) == 1:
        table = [
            Line(number, _split_at_space(line, lambda cell: bool(named(cell)))) for number, line in text_lines(path)
        ]
    width = max((len(line.cells) for line in table), default=0)
    rows = [Line(line.number, line.cells + [""] * (width - len(line.cells))) for line in table]
    # A number can be a file's stem by chance, so a column of full names wins.
    hits = [sum((1 + ("." in row.cells[k])) * bool(named(row.cells[k])) for row in rows) for k in range(width)]
    if width < 2 or max(hits) < min(len(rows), len(samples)) / 2:
        return None
    names = name_column(path, rows, [k for k in range(width) if hits[k] >= 0.9 * max(hits)])
    column = _label_column(path, rows, names, next(k for k, row in enumerate(rows) if named(row.cells[names])))
    written: dict[int, str] = {}
    for row in rows:
        found, label = index.only(row.cells[names], f"{path}, line {row.number}"), row.cells[column]
        for sample in found if label else ():
            if written.setdefault(sample, label) != label:
                raise Refusal(f"{path}, line {row.number}: {row.cells[names]} has a second label.", "Keep one.")
    return [written.get(sample) for sample in range(len(samples))] if written else None


def name_column(path: str, rows: list[Line], fitting: list[int]) -> int:
    """Choose the column that names the files.

    Where files are named by numbers, a row counter and the labels look like file names too.
    """
    headed = [
        k for k in fitting if NAME_HEADING.search(rows[0].cells[k]) and not LABEL_HEADING.search(rows[0].cells[k])
    ]
    distinct = [k for k in fitting if len({row.cells[k] for row in rows}) == len(rows)]
    for left in (fitting, headed, distinct, [0] if len(rows[0].cells) == 2 else []):
        if len(left) == 1:
            return left[0]
    raise Refusal(f"Cannot tell which column of {path} names the files.", "Give it the heading `file`.")


def _split_at_space(line: str, is_name: Callable[[str], bool]) -> list[str]:
    """Split a line into a file name and a label, both of which may hold spaces.

    The name is the first prefix that has a dot and names a sample, or else all before the last space.
    """
    cuts = [match.start() for match in re.finditer(r"\s+", line.strip())]
    cut = next(
        (cut for cut in cuts if "." in line.strip()[:cut] and is_name(line.strip()[:cut])), cuts[-1] if cuts else None
    )
    return [line.strip()] if cut is None else [line.strip()[:cut], line.strip()[cut:].strip()]


def _label_column(path: str, rows: list[Line], names: int, first: int) -> int:
    """Return the column of labels: by the heading above the first sample's row, or the only column that is left."""
    body = rows[first:]
    others = [k for k in range(len(rows[0].cells)) if k != names and any(row.cells[k] for row in body)]
    headed = [k for k in others if any(LABEL_HEADING.search(row.cells[k]) for row in rows[max(0, first - 3) : first])]
    # A title has nothing above the names.
    header = rows[first - 1].cells if first and rows[first - 1].cells[names] else []
    if not others or (not headed and any(LABEL_HEADING.search(cell) for k, cell in enumerate(header) if k != names)):
        fix = "Fill it in, or give the right column the heading `label`."
        raise Refusal(f"The column of labels in {path} is empty.", fix)
    # A column that only counts the rows, as pandas writes one.
    counters = [
        k
        for k in others
        if any(all(whole_number(r.cells[k]) == n for n, r in enumerate(body, start)) for start in (0, 1))
    ]
    left = headed or [k for k in others if k not in counters] or others[-1:]
    numeric = [k for k in left if all(whole_number(row.cells[k]) is not None for row in body if row.cells[k])]
    if len(left) != 1 and not (headed and len(numeric) == 1):
        raise Refusal(f"Cannot tell which column of {path} has the labels.", "Give it the heading `label`.")
    return left[0] if len(left) == 1 else numeric[0]


def in_order(path: str, table: list[Line], samples: Sequence[str]) -> list[str | None] | None:
    """Return each sample's label from a table that lists them in order, or None for another kind of table."""
    cells = [[cell for cell in line.cells if cell] for line in table]
    if len(cells) == 1 and len(cells[0]) == len(samples):
        return [cell.strip("[]'") for cell in cells[0]]  # As Python prints a list.
    above = len(cells) - len(samples)
    if above and not (0 < above <= 3 and _is_header(path, table[above - 1], cells[above:])):
        return None
    body = cells[above:]
    if above:
        body = _without_index(path, table[above - 1], table[above:]) or body
    counted = all(len(row) == 2 and whole_number(row[0]) in (k, k + 1) for k, row in enumerate(body))
    return [row[-1] for row in body] if body and (counted or all(len(row) == 1 for row in body)) else None


def _is_header(path: str, line: Line, body: list[list[str]]) -> bool:
    if LABEL_HEADING.search(" ".join(line.cells)) or (len(line.cells) > 1 and not line.cells[0] and line.cells[1]):
        return True
    if len(line.cells) != 1 or any(len(row) != 1 for row in body):
        return False
    if line.cells != ["0"]:  # Any word above numbers.
        return line.cells[0][:1].isalpha() and all(whole_number(row[0]) is not None for row in body)
    if any(row[0].isdecimal() for row in body):
        raise Refusal(
            f"{path} has one line more than there are samples. Its first, 0, may be a label or pandas' heading.",
            "If it is the heading, change it to `label`.",
        )
    return True


def _without_index(path: str, header: Line, body: list[Line]) -> list[list[str]] | None:
    """Return the rows without pandas' index, which has no heading and, after a split, no order."""
    count = len(list(takewhile(PANDAS_INDEX.fullmatch, header.cells)))
    index = [whole_number(line.cells[0]) for line in body]
    if not count or None in index:
        return None
    if set(index) == set(range(len(body))) and index != list(range(len(body))):
        raise Refusal(
            f"The rows of {path} are numbered out of order, and either order could be that of the samples.",
            "Put the rows in the order of the samples, and save them with index=False.",
        )
    return [[cell for cell in line.cells[count:] if cell] for line in body]


# Labels in JSON, as pandas and json.dump write them.


def json_table(text: str, index: SampleIndex) -> list[Line]:
    """Return a row for each sample, or no rows for other JSON, such as class names or COCO's."""
    rows = _rows(_parsed(text))
    if not rows or not all(isinstance(cell, str | int | float | None) for row in rows for cell in row):
        return []
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    by_file = any("." in cell and index.named(cell) for row in cells if len(row) > 1 for cell in row)
    # A vocabulary has numbers too, but each only once, and after words.
    numbers = all(type(row[-1]) in (int, float) and (len(row) == 1 or str(row[0]).isdecimal()) for row in rows)
    in_order = numbers and len(rows) == len(index.samples)
    return [Line(number, row) for number, row in enumerate(cells, 1)] if by_file or in_order else []


def _parsed(text: str) -> object:
    for documents in ([text], text.strip().split("\n")):
        try:
            values = [json.loads(each) for each in documents]
        except (ValueError, RecursionError):
            continue
        return values[0] if len(values) == 1 else values
    return None


def _rows(value: object) -> list[list[object]]:
    if isinstance(value, dict) and value and all(isinstance(column, dict) for column in value.values()):
        keys = next(iter(value.values()))
        return [["", *value], *([key, *(column.get(key) for column in value.values())] for key in keys)]
    if isinstance(value, dict):
        return [[key, label] for key, label in value.items()]
    if not isinstance(value, list):
        return []
    if value and all(isinstance(record, dict) for record in value):
        return [list(value[0]), *([record.get(key) for key in value[0]] for record in value)]
    return [
        each if isinstance(each, list) and len(each) == 2 and isinstance(each[0], str) else [each] for each in value
    ]
