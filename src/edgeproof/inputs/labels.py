"""Gives each sample its true class."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.inputs.files import file_of
from edgeproof.inputs.label_files import Line, read_class_names, read_table, whole_number
from edgeproof.inputs.label_matching import by_name, in_order
from edgeproof.plan import Checking
from edgeproof.result.run import Note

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
        written = by_name(checking.labels, table, samples) or in_order(table, samples)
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
        if not labels.names:
            raise Refusal(f"{checking.label_names} holds no names.", "Write one class a line, in the model's order.")
    labels.names = labels.names or embedded
    if missing := [Path(name).name for name, label in zip(samples, labels.written, strict=False) if label is None]:
        labels.notes.append(Note("labels-missing", f"{len(missing)} samples have no label: {listing(missing)}."))
    return labels


def _from_folders(source: str, samples: Sequence[str]) -> list[str | None]:
    folders = [Path(file_of(name)).absolute().parent for name in samples]
    root = Path(source).absolute() if os.path.isdir(source) else Path(os.path.commonpath(folders))
    written = [f.relative_to(root).parts[0] if f.is_relative_to(root) and f != root else None for f in folders]
    if not any(written):
        raise Refusal(f"No sample lies in a class's folder inside {root}.", "Put each class in a folder of its own.")
    return written


def _is_list_of_classes(written: list[str | None], has_names: bool, table: list[Line]) -> bool:
    """As many class names as samples look like labels, but each comes once, and nothing says what they mean."""
    words = all(label and whole_number(label) is None for label in written)
    return (
        words
        and not has_names
        and len(set(written)) == len(written) > 1
        and all(len(line.cells) == 1 for line in table)
    )
