"""Gives each sample its true class."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.inputs.label_files import Line, read_class_names, read_table, text_lines, whole_number
from edgeproof.plan import Checking
from edgeproof.result.run import Note

LABEL_HEADING = re.compile(r"label|class|categor|target|truth|^y$|^gt$|species|digit", re.I)
NAME_HEADING = re.compile(r"file|name|image|path|id$", re.I)
HOW = "Write a file's name and its label on each line, or one label a line in the order of the samples."


@dataclass
class Labels:
    """Labels as they were written. They become numbers once the model has shown how many classes it has."""

    source: str = ""
    written: list[str | None] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    from_folders: bool = False
    # The samples in use, if not all. The others still tell which classes there are.
    kept: Sequence[int] | None = None

    def numbered(self, classes: int) -> tuple[list[int | None], list[str]]:
        """Each sample's class, and the classes' names."""
        names, used = self._names_for(classes), sorted({label for label in self.written if label is not None})
        numbers = {label: whole_number(label) for label in used}
        # Classes can be named by numbers that are not their places.
        if None in numbers.values() or {_plain(name) for name in names} >= set(used):
            if not names and self.from_folders and len(used) == classes:
                names = used
                message = f"The classes are taken to be the folders in alphabetical order: {listing(names)}."
                self.notes.append(Note("labels", message))
            index = _name_index(names)
            numbers = {label: index.get(_plain(label), numbers[label]) for label in used}
        for label, number in numbers.items():
            if number is None and not names and any(each is not None for each in numbers.values()):
                problem = f"{self.source} has the label {label!r} among its numbers."
                raise Refusal(problem, "Write the class's number, or leave the cell empty for a sample without one.")
            if number is None:
                fix = suggest(label, names, 8) if names else "Give the classes in the model's order with --label-names."
                raise Refusal(f"{self.source} has the label {label!r}, which names no class.", fix)
            if number >= classes:
                problem = f"{self.source} has the label {label}, but the model has {classes} classes."
                raise Refusal(problem, f"Number them from 0 to {classes - 1}.")
        truth = [None if label is None else numbers[label] for label in self.written]
        return truth if self.kept is None or not truth else [truth[k] for k in self.kept], names

    def _names_for(self, classes: int) -> list[str]:
        names = self.names
        if len(names) == classes + 1 and _plain(names[0]) in ("background", "dummy", "???", "class 0"):
            return names[1:]
        if len(names) == 1000 and classes == 1001:
            return ["background", *names]
        if names and len(names) != classes:
            raise Refusal(
                f"There are {len(names)} class names, but the model has {classes} classes.", "List one a line."
            )
        return names


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _name_index(names: Sequence[str]) -> dict[str, int]:
    """A class answers to its whole name, and else to a synonym or a leading WordNet id that only it has."""
    parts = defaultdict(set)
    for number, name in enumerate(names):
        for part in re.split(r",|(?<=^n\d{8}) ", name):
            parts[_plain(part)].add(number)
    unique = {part: min(numbers) for part, numbers in parts.items() if len(numbers) == 1}
    return unique | {_plain(name): number for number, name in reversed(list(enumerate(names)))}


def read_labels(checking: Checking, samples: Sequence[str], embedded: list[str]) -> Labels:
    """`embedded` has the classes' names that the model itself carries."""
    labels = Labels(checking.labels or "")
    if checking.labels == "folders" or os.path.isdir(labels.source):
        labels.written, labels.from_folders = _from_folders(labels.source, samples), True
    elif checking.labels:
        table = read_table(checking.labels)
        written = _by_name(checking.labels, table, samples) or _in_order(table, samples)
        named = bool(checking.label_names or embedded)
        if written is None or _is_list_of_classes(written, named, table):
            files = any(Path(sample).name in line.cells for line in table[:3] for sample in samples)
            if files or checking.label_names or all(whole_number(line.cells[-1]) is not None for line in table[1:]):
                raise Refusal(
                    f"{checking.labels} has {len(table)} lines, which are no labels for the {len(samples)} samples.",
                    HOW,
                )
            labels.names = read_class_names(checking.labels)
            message = f"{Path(checking.labels).name} was read as the classes' names, so there is no accuracy. {HOW}"
            labels.notes.append(Note("labels", message))
        else:
            labels.written = written
    if checking.label_names:
        labels.names = read_class_names(checking.label_names)
    labels.names = labels.names or embedded
    if missing := [Path(name).name for name, label in zip(samples, labels.written, strict=False) if label is None]:
        labels.notes.append(Note("labels-missing", f"{len(missing)} samples have no label: {listing(missing)}."))
    return labels


def _from_folders(source: str, samples: Sequence[str]) -> list[str | None]:
    folders = [Path(re.sub(r"(@[\d.]+s|\[\d+\])$", "", name)).absolute().parent for name in samples]
    root = Path(source).absolute() if os.path.isdir(source) else Path(os.path.commonpath(folders))
    written = [f.relative_to(root).parts[0] if f.is_relative_to(root) and f != root else None for f in folders]
    if not any(written):
        raise Refusal(f"No sample lies in a class's folder inside {root}.", "Put each class in a folder of its own.")
    return written


def _keys(name: str) -> list[str]:
    """The ways to name a file, longest first: each ending of its path, with and without the extension."""
    parts = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")
    endings = ["/".join(parts[start:]) for start in range(max(0, len(parts) - 4), len(parts))]
    return endings + [os.path.splitext(ending)[0] for ending in endings]


def _by_name(path: str, table: list[Line], samples: Sequence[str]) -> list[str | None] | None:
    owners = defaultdict(set)
    for sample, name in enumerate(samples):
        for key in _keys(name):
            owners[key].add(sample)

    def named(cell: str) -> set[int]:
        return next((owners[key] for key in _keys(cell.strip()) if cell and key in owners), set())

    if table and max(len(line.cells) for line in table) == 1 and Path(path).suffix.lower() not in (".npy", ".npz"):
        table = [
            Line(number, _split_at_space(line, lambda cell: bool(named(cell)))) for number, line in text_lines(path)
        ]
    width = max((len(line.cells) for line in table), default=0)
    rows = [Line(line.number, line.cells + [""] * (width - len(line.cells))) for line in table]
    # A number can be a file's stem by chance, so a column of full names wins.
    hits = [sum((1 + ("." in row.cells[k])) * bool(named(row.cells[k])) for row in rows) for k in range(width)]
    if width < 2 or max(hits) < min(len(rows), len(samples)) / 2:
        return None
    names = _name_column(path, rows, [k for k in range(width) if hits[k] >= 0.9 * max(hits)])
    column = _label_column(path, rows, names, next(k for k, row in enumerate(rows) if named(row.cells[names])))
    written: dict[int, str] = {}
    for row in rows:
        found, label = named(row.cells[names]), row.cells[column]
        if len({samples[sample] for sample in found}) > 1:
            problem = (
                f"{path}, line {row.number}: {row.cells[names]} could be {listing(samples[s] for s in sorted(found))}."
            )
            raise Refusal(problem, "Write its folder and extension too.")
        for sample in found if label else ():
            if written.setdefault(sample, label) != label:
                raise Refusal(f"{path}, line {row.number}: {row.cells[names]} has a second label.", "Keep one.")
    return [written.get(sample) for sample in range(len(samples))] if written else None


def _name_column(path: str, rows: list[Line], fitting: list[int]) -> int:
    """Where files are named by numbers, a row counter and the labels look like their names too."""
    headed = [
        k for k in fitting if NAME_HEADING.search(rows[0].cells[k]) and not LABEL_HEADING.search(rows[0].cells[k])
    ]
    distinct = [k for k in fitting if len({row.cells[k] for row in rows}) == len(rows)]
    for left in (fitting, headed, distinct, [0] * (len(rows[0].cells) == 2)):
        if len(left) == 1:
            return left[0]
    raise Refusal(f"Cannot tell which column of {path} names the files.", "Give it the heading `file`.")


def _split_at_space(line: str, is_name: Callable[[str], bool]) -> list[str]:
    """Names and labels may both hold spaces, so the name is the longest start that names a sample."""
    cuts = [match.start() for match in re.finditer(r"\s+", line.strip())]
    cut = next(
        (cut for cut in cuts if "." in line.strip()[:cut] and is_name(line.strip()[:cut])), cuts[-1] if cuts else None
    )
    return [line.strip()] if cut is None else [line.strip()[:cut], line.strip()[cut:].strip()]


def _label_column(path: str, rows: list[Line], names: int | None, first: int) -> int:
    """By the heading above the first sample's row, or the only column that is left."""
    body = rows[first:]
    others = [k for k in range(len(rows[0].cells)) if k != names and any(row.cells[k] for row in body)]
    headed = [k for k in others if any(LABEL_HEADING.search(row.cells[k]) for row in rows[max(0, first - 3) : first])]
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


def _in_order(table: list[Line], samples: Sequence[str]) -> list[str | None] | None:
    cells = [[cell for cell in line.cells if cell] for line in table]
    if len(cells) == 1 and len(cells[0]) == len(samples):
        return list(cells[0])
    above = len(cells) - len(samples)
    headed = 0 < above <= 3 and LABEL_HEADING.search(" ".join(cells[above - 1]))
    body = cells[above:] if above == 0 or headed else []
    counted = all(len(row) == 2 and whole_number(row[0]) in (k, k + 1) for k, row in enumerate(body))
    return [row[-1] for row in body] if body and (counted or all(len(row) == 1 for row in body)) else None


def _is_list_of_classes(written: list[str | None], has_names: bool, table: list[Line]) -> bool:
    """As many class names as samples look like labels, but each comes once, and nothing says what they mean."""
    words = all(label and whole_number(label) is None for label in written)
    return (
        words
        and not has_names
        and len(set(written)) == len(written) > 1
        and all(len(line.cells) == 1 for line in table)
    )
