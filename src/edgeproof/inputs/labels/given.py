"""What --labels and --label-names gave, as far as it can be read before the task is known."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.inputs.labels.grids import Grid, column_classes
from edgeproof.inputs.labels.matching import SampleIndex
from edgeproof.inputs.labels.names import name_index, plain
from edgeproof.inputs.tables import whole_number
from edgeproof.notes import Note

T = TypeVar("T")
Form = Literal["", "class folders", "a list of names", "a table", "an array", "masks", "boxes"]
# A first line that a model may lack: a background class, or a heading.
NO_CLASS = re.compile(r"background|dummy|\?\?\?|class 0|(class|label|category)? ?(names?)?|classes|labels")
OTHER_TASK = "If the model is no classifier, name its task with --task."


def _number_of(label: str) -> int | None:
    """Return the number that a label stands for: also False and True, and LABEL_3 as transformers writes it."""
    return {"false": 0, "true": 1}.get(label.lower(), whole_number(re.sub(r"(?i)^label_", "", label)))


@dataclass(frozen=True)
class TaggedWord:
    # Where it starts in its sentence, in characters.
    start: int
    tag: str


@dataclass
class Labels:
    source: str = ""
    samples: Sequence[str] = ()
    form: Form = ""
    # The tasks that labels like these can be for, the likeliest first.
    tasks: tuple[str, ...] = ()
    # Each sample's single label as it was written, or the problem if the file cannot be read that way.
    written: list[str | None] = field(default_factory=list)
    problem: Refusal | None = None
    grid: Grid | None = None
    # Whether the file holds the samples' texts too, and the tags of each one's words if it has those.
    beside_texts: bool = False
    tags: list[list[TaggedWord]] | None = None
    # In a folder of masks or boxes, each sample's file.
    files: list[str | None] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    # The samples in use, if not all. The others still tell which classes there are.
    kept: Sequence[int] | None = None

    @cached_property
    def index(self) -> SampleIndex:
        return SampleIndex(self.samples)

    def in_use(self, values: Sequence[T]) -> list[T]:
        """Return the entries of the samples in use, from one for each sample that was given."""
        return list(values) if self.kept is None or not values else [values[k] for k in self.kept]

    def numbered(self, classes: int) -> tuple[list[int | None], list[str]]:
        """Return each sample's class, and the classes' names."""
        if self.problem:
            raise Refusal(self.problem.problem, f"{self.problem.fix} {OTHER_TASK}")
        names, written = self.names_for(classes), self.written
        if self.grid and self.grid.headings and not written:
            places, names = column_classes(self.source, self.grid, names, classes)
            if names and not self.names:
                message = f"The classes are taken to be the table's columns in their order: {listing(names)}."
                self.notes.append(Note("labels", message))
            return self.in_use([None if row is None else places[row.argmax()] for row in self.grid.rows]), names
        if self.grid and not written:
            return self._checked([None if row is None else int(row.argmax()) for row in self.grid.rows], classes), names
        used = sorted({label for label in written if label is not None})
        if not names and self.form == "class folders" and len(used) == classes and None in map(whole_number, used):
            names = used
            message = f"The classes are taken to be the folders in alphabetical order: {listing(names)}."
            self.notes.append(Note("labels", message))
        numbers = self.class_numbers(used, names)
        return self._checked([None if label is None else numbers[label] for label in written], classes), names

    def class_numbers(self, used: Sequence[str], names: Sequence[str]) -> dict[str, int]:
        """Return the class of each label, which is a class's number or its name."""
        numbers = {label: whole_number(label) for label in used}
        # A class's name can be a number that is not its index.
        if None in numbers.values() or {plain(name) for name in names} >= set(used):
            index = name_index(names)
            numbers = {label: index.get(plain(label), _number_of(label)) for label in used}
        for label in (label for label, number in numbers.items() if number is None):
            if not names and any(each is not None for each in numbers.values()):
                problem = f"{self.source} has the label {label!r} among its numbers."
                fix = "Write the class's number, or leave the cell empty for a sample without one."
                raise Refusal(problem, f"{fix} {OTHER_TASK}")
            fix = f"Give the classes in the model's order with --label-names. {OTHER_TASK}"
            problem = f"{self.source} has the label {label!r}, which names no class."
            raise Refusal(problem, suggest(label, names, 8) if names else fix)
        return {label: number for label, number in numbers.items() if number is not None}

    def require_class(self, number: int, classes: int) -> None:
        if not 0 <= number < classes:
            problem = f"{self.source} has the label {number}, but the model has {classes} classes."
            raise Refusal(problem, f"Number them from 0 to {classes - 1}, or name the model's task with --task.")

    def _checked(self, truth: list[int | None], classes: int) -> list[int | None]:
        self.require_class(max(filter(None, truth), default=0), classes)
        return self.in_use(truth)

    def names_for(self, classes: int) -> list[str]:
        """Return a name for each class, with or without a background class as the model has it, or no names."""
        names = self.names
        from_pandas = names[:1] == ["0"] and "1" not in names
        if len(names) == classes + 1 and (from_pandas or NO_CLASS.fullmatch(plain(names[0]))):
            return names[1:]
        if len(names) == 1000 and classes == 1001:
            return ["background", *names]
        if names and len(names) != classes:
            raise Refusal(
                f"There are {len(names)} class names, but the model has {classes} classes.", "List one per line."
            )
        return names
