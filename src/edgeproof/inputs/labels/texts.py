"""Labels that are free text: what a recognizer should read, a list of a sample's labels, or a tag for each word."""

import csv
import re
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
from rapidfuzz.distance import Prefix

from edgeproof.errors import Refusal
from edgeproof.inputs.labels.given import Labels, TaggedWord
from edgeproof.inputs.labels.grids import column_classes
from edgeproof.inputs.labels.names import name_index, plain
from edgeproof.inputs.slots import Array
from edgeproof.inputs.tables import DELIMITERS, MOST_MIB, Line, whole_number
from edgeproof.inputs.text_files import TAG
from edgeproof.textfile import read_text

HEADING = re.compile(
    r"(\w+[ _])?(text|transcript(ion)?|sentence|words?|label|tag|class|classe|finding|target|truth|gt)s?", re.I
)
QUOTED = re.compile(r'"((?:[^"]|"")*)"')
HOW = "Write a file's name, a tab and its label on each line, or one label a line in the order of the samples."
MOST_LINES_ABOVE = 3


def read_texts(labels: Labels) -> list[str | None]:
    """Return each sample's text."""
    if labels.form == "an array" or labels.beside_texts:
        return labels.written
    texts: list[str | None] = []
    for name, found in zip(labels.samples, values_by_sample(labels, one_column=True), strict=True):
        if len({line.cells[0] for line in found}) > 1:
            raise Refusal(f"{labels.source}, line {found[-1].number}: {name} has a second text.", "Keep one.")
        texts.append(found[0].cells[0] if found else None)
    return texts


def read_label_sets(labels: Labels, classes: int) -> tuple[list[Array | None], list[str]]:
    """Return whether each sample has each label, and the labels' names."""
    names, grid = labels.names_for(classes), labels.grid
    if grid and (grid.given[0].size > 1 or classes == 1) and all(np.isin(row, (0, 1)).all() for row in grid.given):
        places, names = column_classes(labels.source, grid, names, classes)
        if len(places) != classes:
            raise Refusal(f"{labels.source} has {len(places)} of the model's {classes} labels.", "Give them all.")
        return [None if row is None else row.ravel()[np.argsort(places)] == 1 for row in grid.rows], names
    if grid and grid.given[0].size == classes > 1:
        odd = next(value for row in grid.given for value in row.ravel() if value not in (0, 1))
        raise Refusal(f"{labels.source} has the value {odd:g} in a column for one label.", "Write only 0 and 1.")
    if labels.form in ("an array", "class folders") or labels.beside_texts:
        if not labels.written:
            raise Refusal(f"{labels.source} does not hold {classes} values of 0 or 1 for each sample.", "Save it so.")
        values = [[] if label is None else [label] for label in labels.written]
    else:
        values = [[line.cells[0] for line in found] for found in values_by_sample(labels, one_column=False)]
    index = name_index(names)
    for value in (value for found in values for value in found):
        if len(set(parts := split_list(value, index))) < len(parts):  # As a damaged multi-hot row would.
            raise Refusal(
                f"{labels.source} has {value[:60]!r}, which is no list of different labels.",
                "Name each of a sample's labels once, or fill every cell of a multi-hot table with 0 or 1.",
            )
    lists = [[part for value in found for part in split_list(value, index)] if found else None for found in values]
    numbers = labels.class_numbers(sorted({part for parts in lists for part in parts or ()}), names)
    labels.require_class(max(numbers.values(), default=0), classes)
    every = np.arange(classes)
    return [None if parts is None else np.isin(every, [numbers[part] for part in parts]) for parts in lists], names


def split_list(value: str, index: dict[str, int]) -> list[str]:
    """Return the labels in a list. `index` has the classes' names, which may hold spaces and commas themselves."""
    parts = [value]
    for separator in (f"[{DELIMITERS}]", r"\s+"):
        pieces = (each for part in parts for each in ([part] if plain(part) in index else re.split(separator, part)))
        parts = [each if plain(each) in index else each.strip(" []()'\"") for each in pieces]
    return list(filter(None, parts))


def has_lists(labels: Labels) -> bool:
    """Return whether samples have several known labels each, and some more than others."""
    index = name_index(labels.names)
    values = {line.cells[0] for found in values_by_sample(labels, one_column=False) for line in found}
    lists = [split_list(value, index) for value in values if whole_number(value) is None]
    known = all(plain(part) in index or part.isdecimal() for parts in lists for part in parts)
    counts = {len(parts) for parts in lists} | {1 for value in values if whole_number(value) is not None}
    return known and len(counts) > 1 and max(counts) > 1


def values_by_sample(labels: Labels, one_column: bool) -> list[list[Line]]:
    """Return each sample's lines, each with one cell: all that follows the file's name, or the headed column."""
    path, count = labels.source, len(labels.samples)
    lines = [(k, line) for k, line in enumerate(read_text(path, MOST_MIB).split("\n"), 1) if line.strip()]
    named = _by_heading(lines, labels) or _after_names(lines, labels, one_column)
    found: list[list[Line]] = [[] for _ in range(count)]
    for number, name, value in named:
        for sample in labels.index.only(name, f"{path}, line {number}"):
            found[sample].append(Line(number, [value.strip()]))
    if named:
        return found
    above = len(lines) - count
    if above and not (0 < above <= MOST_LINES_ABOVE and HEADING.fullmatch(lines[above - 1][1].strip(' "'))):
        raise Refusal(f"{path} has {len(lines)} lines, which are no labels for the {count} samples.", HOW)
    is_csv = path.lower().endswith(".csv")
    return [[Line(number, [_unquoted(line.strip()) if is_csv else line.strip()])] for number, line in lines[above:]]


def _most(found: Sequence[object], lines: Sequence[object], labels: Labels) -> bool:
    return len(found) >= min(len(lines) - 1, len(labels.samples)) / 2 and bool(found)


def _unquoted(text: str) -> str:
    return match[1].replace('""', '"') if (match := QUOTED.fullmatch(text)) else text


def _by_heading(lines: list[tuple[int, str]], labels: Labels) -> list[tuple[int, str, str]]:
    """Read a table that has more columns than a name and then a label, or has them the other way round."""
    for start, (_, header) in enumerate(lines[: MOST_LINES_ABOVE + 2]):
        delimiter = max(DELIMITERS, key=header.count)
        headings = _cells(header, delimiter)
        headed = [k for k, heading in enumerate(headings) if HEADING.fullmatch(heading)]
        if len(headed) != 1 or len(headings) < 2 or any(map(labels.index.named, headings)):
            continue
        if headed == [1] and headings[0] and not any(headings[2:]):
            return []
        rows = [(number, _cells(line, delimiter)) for number, line in lines[start + 1 :]]
        named = {
            k: [(number, cells) for number, cells in rows if k < len(cells) and labels.index.named(cells[k])]
            for k in range(len(headings))
            if k not in headed
        }
        # A number can be a file's stem by chance, so a column of full names wins.
        column = max(named, key=lambda k: sum(1 + ("." in cells[k]) for _, cells in named[k]), default=None)
        if column is None or not _most(named[column], rows, labels):
            continue
        for number, cells in named[column]:
            if len(cells) <= headed[0] or any(cells[len(headings) :]):
                problem = f"{labels.source}, line {number} has {len(cells)} cells, and its header {len(headings)}."
                raise Refusal(problem, f"Put quotes around a label that holds {delimiter!r}.")
        return [(number, cells[column], cells[headed[0]]) for number, cells in named[column]]
    return []


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter in "\t|":  # Quotes are seldom escaped in these.
        return [_unquoted(cell.strip()) for cell in line.split(delimiter)]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return [line]


def _after_names(lines: list[tuple[int, str]], labels: Labels, one_column: bool) -> list[tuple[int, str, str]]:
    """Read lines that start with a file's name."""
    cuts = {}
    for delimiter in (*DELIMITERS, " "):
        parts = [(number, *line.strip(" ").partition(delimiter)) for number, line in lines]
        # A lone name has an empty label, unless it is a number, which is more likely a label itself.
        cuts[delimiter] = [
            (number, name, rest.strip(" "))
            for number, name, cut, rest in parts
            if (cut or not name.isdecimal()) and labels.index.named(_unquoted(name.strip()))
        ]
    delimiter = max(cuts, key=lambda each: sum(1 + bool(rest) for _, _, rest in cuts[each]))
    found = cuts[delimiter]
    if not _most(found, lines, labels) or not any(rest for _, _, rest in found):
        return []
    while all(rest.endswith(delimiter) for _, _, rest in found):  # Empty columns.
        found = [(number, name, rest[:-1]) for number, name, rest in found]
    if one_column and delimiter != " " and all(len(_cells(rest, delimiter)) > 1 for _, _, rest in found):
        raise Refusal(f"Cannot tell which column of {labels.source} has the texts.", "Give it the heading `text`.")
    for number, _, rest in found if delimiter in ",;" else ():
        if rest.startswith('"') and rest.count('"') % 2:
            raise Refusal(
                f"{labels.source}, line {number} opens a quote that does not end.", "Keep a label on one line."
            )

    def value(name: str, rest: str) -> str:
        escaped = delimiter in ",;" or name.startswith('"') or '""' in rest[1:-1]
        return _unquoted(rest) if escaped else rest

    return [(number, _unquoted(name.strip()), value(name, rest)) for number, name, rest in found]


# Labels with a tag for each word of a sentence, and the tokens that those words start at.

HOW_TO_TAG = (
    "Write a line of tags for each sentence, or CoNLL: a word and its tag on each line, and an empty line after it."
)


def _lines(path: str) -> list[tuple[int, list[str]]]:
    lines = enumerate(read_text(path, MOST_MIB).split("\n"), 1)
    return [(k, line.split()) for k, line in lines if not re.match(r"-DOCSTART-|# *\w+ *=", line)]


def has_tags(path: str) -> bool:
    last = [_tags(fields)[-1] for _, fields in _lines(path) if _tags(fields)]
    return sum(bool(TAG.fullmatch(tag)) for tag in last) > 0.9 * len(last)


def _tags(fields: list[str]) -> list[str]:
    return re.findall(r"""[^\s,;'"\[\]]+""", " ".join(fields))


def read_word_tags(path: str, sentences: Sequence[str]) -> list[list[TaggedWord]]:
    lines = _lines(path)
    filled = [(number, fields) for number, fields in lines if fields]
    blocks = [list(block) for has_text, block in groupby(lines, lambda line: bool(line[1])) if has_text]
    if len(blocks) == len(sentences) and sentences[0].startswith(blocks[0][0][1][0]) and len(blocks[0][0][1]) > 1:
        return [_from_conll(path, block, sentence) for block, sentence in zip(blocks, sentences, strict=True)]
    if len(filled) != len(sentences):
        problem = f"{path} has {len(filled)} lines in {len(blocks)} blocks: no tags for the {len(sentences)} sentences."
        raise Refusal(problem, HOW_TO_TAG)
    return [_from_line(path, *line, sentence) for line, sentence in zip(filled, sentences, strict=True)]


def _from_line(path: str, number: int, fields: list[str], sentence: str) -> list[TaggedWord]:
    tags, starts = _tags(fields), [word.start() for word in re.finditer(r"\S+", sentence)]
    if len(tags) != len(starts):
        raise Refusal(
            f"{path}, line {number} has {len(tags)} tags, and its sentence has {len(starts)} words.",
            "Write one tag for each word between spaces, or use CoNLL, which has the words too.",
        )
    return list(map(TaggedWord, starts, tags))


def _from_conll(path: str, block: list[tuple[int, list[str]]], sentence: str) -> list[TaggedWord]:
    words, start, fix = [], 0, "Give the same sentences in the same order as in --inputs, with a tag for each word."
    for number, fields in block:
        start = len(sentence) - len(sentence[start:].lstrip())
        if len(fields) < 2 or not sentence.startswith(fields[0], start):
            raise Refusal(f"{path}, line {number} is not the next word of {sentence[:60]!r} with its tag.", fix)
        words.append(TaggedWord(start, fields[-1]))
        start += len(fields[0])
    if sentence[start:].strip():
        raise Refusal(f"{path}, line {block[-1][0]}: {sentence[start:].strip()[:60]!r} has no tags.", fix)
    return words


def first_tokens(sentence: str, words: Sequence[TaggedWord], encode: Callable[[str], list[int]]) -> list[int]:
    """Return where each word starts among the sentence's tokens: after those of the text before it."""
    whole, indent = encode(sentence), len(sentence) - len(sentence.lstrip())
    return [Prefix.similarity(whole, encode(sentence[: indent + word.start].rstrip())) for word in words]
