"""Labels that stand beside their texts, in a table, in JSON records or in CoNLL."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from edgeproof.errors import Refusal, listing
from edgeproof.inputs.files import file_of
from edgeproof.inputs.labels.given import TaggedWord
from edgeproof.inputs.labels.grids import Grid, grid_of_columns
from edgeproof.inputs.tables import Line
from edgeproof.inputs.text_files import LABELS, NUMBER, Row, TextFile, joined, name_of, read_text_file

# SNLI writes a dash where its annotators did not agree.
NO_LABEL = ("", "-", "nan", "NaN", "n/a", "N/A", "#N/A")
FILE_HEADING = re.compile(r"(file|image|audio)([ _]?(name|path))?", re.I)


@dataclass(frozen=True)
class Beside:
    """Each sample's row in a file of texts, or None for a sample that it lacks, and the columns of the labels."""

    file: TextFile
    rows: list[Row | None]
    columns: list[int]

    def describe(self) -> str:
        return f"The labels are {listing(map(self.file.title, self.columns))} of {os.path.basename(self.file.path)}."

    def written(self) -> list[str | None]:
        """Return each sample's label, with commas between several."""
        cells = (None if row is None else row.cells[self.columns[0]] for row in self.rows)
        return [
            ",".join(cell) if isinstance(cell, list) else None if cell is None or cell in NO_LABEL else cell.strip()
            for cell in cells
        ]

    def grid(self) -> Grid | None:
        """Return the labels as numbers, or None if they are not as many numbers for each sample."""
        lines = [row and Line(row.line, self._values(row)) for row in self.rows]
        given = [line.cells for line in lines if line and any(line.cells)]
        is_numeric = len(self.columns) > 1 or all(NUMBER.fullmatch(cell) for cells in given for cell in cells)
        if not is_numeric or len(set(map(len, given))) != 1:
            return None
        headings = [self.file.headings[k] for k in self.columns] if self.file.headings and self.columns[1:] else []
        return grid_of_columns(self.file.path, [line if line and any(line.cells) else None for line in lines], headings)

    def _values(self, row: Row) -> list[str]:
        cells = [row.cells[k] for k in self.columns]
        if isinstance(cells[0], list) and len(cells) == 1:
            return cells[0]
        return ["" if cell in NO_LABEL else cell for cell in map(joined, cells)]

    def tags(self) -> list[list[TaggedWord]] | None:
        """Return the tag of each word, if the file lists words, or has as many tags as words in every row."""
        if len(self.file.columns) > 1 or len(self.columns) > 1:
            return None
        cells = [
            (row.cells[self.file.columns[0]], row.cells[self.columns[0]]) if row else ([], []) for row in self.rows
        ]
        split = [[each.split() if isinstance(each, str) else each for each in pair] for pair in cells]
        has_lists = all(isinstance(each, list) for pair in cells for each in pair)
        wrong = [k for k, (words, tags) in enumerate(split) if len(words) != len(tags) or "" in tags]
        if not has_lists and (wrong or all(len(tags) < 2 for _, tags in split)):
            return None
        if wrong and (row := self.rows[wrong[0]]):
            words, tags = split[wrong[0]]
            raise Refusal(
                f"{self.file.path}, line {row.line}: {len(words)} words have {sum(map(bool, tags))} tags.",
                "Give each word one tag.",
            )
        return [_placed(joined(text).strip(), *pair) for (text, _), pair in zip(cells, split, strict=True)]


def _placed(sentence: str, words: list[str], tags: list[str]) -> list[TaggedWord]:
    placed, end = [], 0
    for word, tag in zip(map(str.strip, words), tags, strict=True):
        if word:
            start = sentence.index(word, end)
            placed.append(TaggedWord(start, tag))
            end = start + len(word)
    return placed


def labels_beside(path: str, samples: Sequence[str]) -> Beside | None:
    """Find each sample's row by its text. Return None if the samples are files, or are not the file's texts."""
    if all(os.path.isfile(file_of(sample)) for sample in samples):
        return None
    try:
        file = read_text_file(path)
    except Refusal:
        return None
    if file.headings and FILE_HEADING.fullmatch(file.headings[file.columns[0]]):
        return None
    by_text = defaultdict(list)
    for row in file.rows:
        by_text[name_of(file.texts(row))].append(row)
    # A text that occurs again takes the next of its rows, since their labels may differ.
    seen: Counter[str] = Counter()
    rows: list[Row | None] = []
    for sample in samples:
        own = by_text.get(sample)
        rows.append(own[min(seen[sample], len(own) - 1)] if own else None)
        seen[sample] += 1
    found = sum(row is not None for row in rows)
    # Words may be spaced otherwise in the sentences. The file is then matched to them by its order.
    is_split = bool(file.rows) and isinstance(file.rows[0].cells[file.columns[0]], list)
    if file.width == 1 and found < len(samples):  # A list of labels, of which some are sentences too.
        return None
    if not found or found < min(len(samples), len(file.rows)) / (1 if is_split else 2):
        return None
    return Beside(file, rows, _label_columns(file))


def _label_columns(file: TextFile) -> list[int]:
    if (headed := next((k for name in LABELS if (k := file.headed(name)) is not None), None)) is not None:
        return [headed]
    others = [k for k in range(file.width) if k not in file.columns and any(file.column(k)) and not file.counts_rows(k)]
    if not others:
        raise Refusal(f"{file.path} has the texts, but no labels beside them.", "Add a column `label`.")
    is_flags = all(re.fullmatch(r"|[01]([.,]0+)?|true|false", cell, re.I) for k in others for cell in file.column(k))
    if len(others) > 1 and not is_flags:
        raise Refusal(
            f"The labels of {file.path} could be {listing(map(file.title, others))}.", "Give them the heading `label`."
        )
    return others
