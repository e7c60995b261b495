"""Reads texts, with what stands beside each, from lines, tables, JSON records and CoNLL files."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from edgeproof.errors import Refusal, listing
from edgeproof.inputs.tables import DELIMITERS
from edgeproof.textfile import read_text

MOST_MIB = 256
TABLES, RECORDS = {".csv", ".tsv"}, {".json", ".jsonl", ".ndjson"}
CONLL = {".conll", ".conllu", ".iob", ".iob2", ".bio"}
MOST_LINES_ABOVE = 4

# Headings, as `key` writes them. Of each list, the first that a file has decides.
PAIRS = (
    ("premise", "hypothesis"),
    *((stem + a, stem + b) for stem in ("sentence", "sent", "question", "text") for a, b in ("12", "ab")),
    ("text", "textpair"),
    ("1string", "2string"),
    *(
        (asking, answering)
        for answering in ("context", "passage", "paragraph", "document", "doc", "sentence", "text")
        for asking in ("question", "query")
    ),
)
SURE_TEXTS = ("text", "sentence", "tokens", "words")
LIKELY_TEXT = re.compile(
    r"\w*(text|sentence|review|tweet|comment|message|utterance)s?|content|body|prompt|input|question|query|phrase|"
    r"document|passage|headline|title"
)
LABELS = (
    *("goldlabel", "label", "labels", "nertags", "tags", "ner", "class", "target", "labelid", "classindex"),
    *("sentiment", "category", "intent", "polarity", "quality", "isduplicate", "labeltext", "labelname", "score", "y"),
)
COUNTER = re.compile(r"|unnamed\d+|idx|index|no|nr|row|(q|pair|sentence|tweet|text|guid|\d)?id\d?")
NUMBER = re.compile(r"'?[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
TAG = re.compile(r"O|[BIESLU]-\S+")
NAME_THE_TEXT = "Give the text the heading `text`, or a pair the headings `sentence1` and `sentence2`."

# A list stands for a sentence's words, its tags, or several labels.
Cell = str | list[str]


def key(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


def joined(cell: Cell) -> str:
    return cell if isinstance(cell, str) else " ".join(cell)


def name_of(texts: Sequence[str]) -> str:
    """Return what a sample of these texts is called."""
    return " | ".join(text.strip() for text in texts)


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[Cell]


@dataclass
class TextFile:
    path: str
    rows: list[Row]
    # Empty if the file has no header.
    headings: list[str] = field(default_factory=list)
    # The column of the text, or the two of a pair.
    columns: tuple[int, ...] = (0,)
    without_text: int = 0

    @property
    def width(self) -> int:
        return len(self.rows[0].cells) if self.rows else len(self.headings)

    def texts(self, row: Row) -> tuple[str, ...]:
        return tuple(joined(row.cells[k]) for k in self.columns)

    def column(self, k: int) -> list[str]:
        return [joined(row.cells[k]) for row in self.rows]

    def title(self, k: int) -> str:
        """Return what messages call a column."""
        return f"`{self.headings[k]}`" if self.headings and self.headings[k] else f"column {k + 1}"

    def headed(self, wanted: str) -> int | None:
        return next((k for k, heading in enumerate(self.headings) if key(heading) == wanted), None)

    def counts_rows(self, k: int) -> bool:
        """Return whether a column only numbers the rows, as pandas' index does, also after a shuffle."""
        if self.headings:
            heading = self.headings[k]
            return bool(COUNTER.fullmatch(key(heading)) or re.search(r"[_ ]id$", heading, re.I))
        cells = self.column(k)
        return k == 0 and self.width > 2 and len(set(cells)) == len(cells) and all(map(str.isdecimal, cells))


def read_text_file(path: str) -> TextFile:
    """Read a file's rows, and find the columns that hold the text. Rows without any are left out."""
    text, suffix = read_text(path, MOST_MIB), Path(path).suffix.lower()
    # A table that was copied from Markdown keeps its fences. Their lines stay, so that messages count right.
    if fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.S):
        text = fenced[1]
    if suffix in RECORDS:
        return _with_texts(_from_json(path, text))
    if found := _from_conll(path, text, suffix):
        return found
    if suffix in TABLES:
        return _with_texts(_from_table(path, text))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and all("\t" in line.strip() for _, line in lines):
        with suppress(Refusal):
            return _with_texts(_headed(path, _split(text, "\t") or []))
    return TextFile(path, [Row(number, [line.strip()]) for number, line in lines])


# Which columns hold the text.


def _with_texts(file: TextFile) -> TextFile:
    if not file.rows:
        return file
    file.columns = _by_heading(file) or _by_content(file)
    for k in (k for k, heading in enumerate(file.headings) if key(heading) in ("tokens", "words", "nertags", "tags")):
        for row in file.rows:
            row.cells[k] = _as_list(row.cells[k])
    rows = [row for row in file.rows if any(text.strip() for text in file.texts(row))]
    file.rows, file.without_text = rows, len(file.rows) - len(rows)
    return file


def _as_list(cell: Cell) -> Cell:
    """Return the entries of a list that Python or NumPy printed into a table's cell."""
    if isinstance(cell, list) or not re.fullmatch(r"\[.*\]", cell, re.S):
        return cell
    entries = re.findall(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^\s,]+)""", cell[1:-1])
    return [re.sub(r"""\\([\\'"])""", r"\1", "".join(entry)) for entry in entries]


def _is_numbers(cells: Sequence[str]) -> bool:
    return all(NUMBER.fullmatch(cell) for cell in cells if cell)


def _by_heading(file: TextFile) -> tuple[int, ...]:
    # A tagger's tags belong to the words, whatever other text there is.
    is_tagged = any(key(heading).endswith("tags") for heading in file.headings)
    choices = [*([("tokens",), ("words",)] if is_tagged else []), *PAIRS, *((each,) for each in SURE_TEXTS)]
    for wanted in choices:
        found = tuple(k for each in wanted if (k := file.headed(each)) is not None)
        if len(found) == len(wanted) and not any(_is_numbers(file.column(k)) for k in found[1:]):
            return found
    return ()


def _by_content(file: TextFile) -> tuple[int, ...]:
    """Return the one column that can be the text, after leaving out those that look like numbers, ids or labels."""
    columns = {k: file.column(k) for k in range(file.width)}
    left = [k for k, cells in columns.items() if not _is_numbers(cells)]

    def is_likely(k: int) -> bool:
        return bool(file.headings and LIKELY_TEXT.fullmatch(key(file.headings[k])))

    def words(k: int) -> int:
        return max(len(cell.split()) for cell in columns[k])

    tests = (
        lambda k: not file.headings or not (key(file.headings[k]) in LABELS or file.counts_rows(k)),
        lambda k: words(k) > 3 or len(set(columns[k])) > len(columns[k]) / 2,
        # Chinese and Japanese have no spaces.
        lambda k: words(k) > 1 or is_likely(k) or not all(map(str.isascii, columns[k])),
        lambda k: words(k) > 3 or is_likely(k),
    )
    for test in tests:
        left = list(filter(test, left)) or left
    if not left:
        raise Refusal(f"{file.path} holds only numbers, and no text.", "Save token ids in a .npy or .npz file.")
    if len(left) > 1:
        raise Refusal(f"The text of {file.path} could be {listing(map(file.title, left))}.", NAME_THE_TEXT)
    return (left[0],)


# Tables.


def _from_table(path: str, text: str) -> TextFile:
    stated = re.match(r'"?sep=(.)"?\n', text)
    text = re.sub(".*", "", text, count=1) if stated else text
    tried = {each: rows for each in (stated[1] if stated else DELIMITERS) if (rows := _split(text, each))}

    def evenness(rows: list[Row]) -> tuple[bool, float]:
        width, count = Counter(len(row.cells) for row in rows).most_common(1)[0]
        headed = any(len(row.cells) > 1 and _names_columns(row) for row in rows[:MOST_LINES_ABOVE])
        return headed, count / len(rows) if width > 1 else 0

    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    best = max(tried.values(), key=evenness, default=[])
    is_one_column = bool(lines) and _names_columns(Row(0, [lines[0][1]])) and not re.search("[\t;,|]", lines[0][1])
    if best and not is_one_column and (evenness(best)[0] or min(len(row.cells) for row in best[-20:]) > 1):
        return _headed(path, best)
    for delimiter in (each for each in DELIMITERS if each not in tried and lines and not is_one_column):
        if sum(delimiter in line for _, line in lines) > 0.9 * len(lines):
            raise Refusal(
                f"{path}, line {_parse(text, delimiter)[1]} has a quote that does not close its cell.",
                "Write each quote inside a text twice, and put quotes around that text.",
            )
    # Sentences often hold commas, but seldom tabs.
    if best and not is_one_column and evenness(best)[1] > (0.9 if best is not tried.get("\t") else 0):
        return _headed(path, best)
    # One column, whose commas belong to the text.
    rows, broken = _parse(text, "\0")
    return _headed(path, [Row(number, [line.strip()]) for number, line in lines] if broken else rows)


def _parse(text: str, delimiter: str) -> tuple[list[Row], int | None]:
    """Return the rows that are not empty, and the line of the first whose quotes are not as CSV has them."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line, usual = [], 1, csv.field_size_limit(MOST_MIB * 2**20)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error:
        return rows, line
    finally:
        csv.field_size_limit(usual)
    return rows, None


def _split(text: str, delimiter: str) -> list[Row] | None:
    rows, broken = _parse(text, delimiter)
    if delimiter == "\t":  # GLUE's files, and many others with tabs, treat a quote as any other character.
        lines = enumerate(text.split("\n"), 1)
        literal = [Row(k, [cell.strip() for cell in line.split("\t")]) for k, line in lines if line.strip()]
        is_even = len({len(row.cells) for row in literal}) == 1 and len(literal[0].cells) > 1
        if (is_even and len(literal) != len(rows)) or (broken and "\t" in text):
            return literal
    return None if broken else rows


def _is_known(heading: str) -> bool:
    if key(heading) in (*LABELS, *SURE_TEXTS, *(each for pair in PAIRS for each in pair)):
        return True
    # A sentence can end in such a word, as "good review" does.
    return bool(LIKELY_TEXT.fullmatch(key(heading))) and (" " not in heading or heading.istitle())


def _names_columns(row: Row) -> bool:
    cells = list(map(joined, row.cells))
    return all(len(cell.split()) <= 4 and not NUMBER.fullmatch(cell) for cell in cells) and any(map(_is_known, cells))


def _is_header(first: Row, body: Sequence[Row]) -> bool:
    cells = list(map(joined, first.cells))
    below = [[joined(row.cells[k]) for row in body if k < len(row.cells)] for k in range(len(cells))]
    if any(cell and cell in column for cell, column in zip(cells, below, strict=True)):
        return False
    if _names_columns(first):
        return True
    if any(len(cell.split()) > 3 or NUMBER.fullmatch(cell) for cell in cells) or not body:
        return False
    # Other headings show by standing above numbers, or above labels that all recur.
    return any(
        (any(column) and _is_numbers(column) and (cell or k == 0)) or (len(column) > 5 and _all_recur(column))
        for k, (cell, column) in enumerate(zip(cells, below, strict=True))
    )


def _all_recur(cells: list[str]) -> bool:
    return min(Counter(cells).values()) > 1 and any(cells)


def _headed(path: str, rows: list[Row]) -> TextFile:
    """Split off the header, and whatever titles stand above it."""
    if not rows:
        return TextFile(path, [])

    def filled(row: Row) -> int:
        return sum(map(bool, row.cells))

    start = next((k for k, row in enumerate(rows[: MOST_LINES_ABOVE + 1]) if filled(row) > 1), 0)
    start = start if _is_header(rows[start], rows[start + 1 :]) else 0
    first, body = rows[start], rows[start + 1 :]
    numbers = [cell for cell in first.cells if cell]
    # pandas numbers the columns that have no names.
    from_pandas = numbers == list(map(str, range(len(numbers)))) and bool(body)
    has_header = from_pandas or _is_header(first, body)
    body = body if has_header else rows
    width = len(first.cells) if has_header else Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    for row in body:
        if any(row.cells[width:]) or (not has_header and len(row.cells) < width and filled(row) > 1):
            raise Refusal(
                f"{path}, line {row.line} has {len(row.cells)} cells, and the {'header' if has_header else 'others'} "
                f"{width}.",
                "Put quotes around each text that holds the delimiter, or save one sentence a line in a .txt file.",
            )
    headings = list(map(joined, first.cells)) if has_header and not from_pandas else []
    return TextFile(path, [Row(row.line, [*row.cells, *[""] * width][:width]) for row in body], headings)


# JSON: a record on each line, a list of records, or columns as pandas and the datasets library write them.


def _from_json(path: str, text: str) -> TextFile:
    decoder, values, end = json.JSONDecoder(strict=False), [], 0
    line, counted, space = 1, 0, re.compile(r"\s*")
    while (gap := space.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{path} is not valid JSON: {error}.", "Write one record a line.") from None
        values.append((line, value))
    if len(values) == 1 and Path(path).suffix.lower() == ".json":
        values = list(enumerate(_records(values[0][1]), 1))
    elif len(values) == 1 and isinstance(values[0][1], list):
        values = list(enumerate(values[0][1], 1))
    if all(isinstance(value, str) for _, value in values):
        return TextFile(path, [Row(line, [value]) for line, value in values])
    if all(isinstance(value, list) and len(value) == len(values[0][1]) for _, value in values):
        return TextFile(path, [Row(line, list(map(_cell, value))) for line, value in values])
    if not all(isinstance(value, dict) for _, value in values):
        raise Refusal(f"{path} is no list of records.", 'Write one record a line, such as {"text": "A fine film."}.')
    headings = list(dict.fromkeys(name for _, record in values for name in record))
    rows = [Row(line, [_cell(record.get(name)) for name in headings]) for line, record in values]
    return TextFile(path, rows, headings)


def _records(value: object) -> list[object]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if isinstance(value.get("columns"), list) and isinstance(rows := value.get("data"), list):
        return [dict(zip(map(str, value["columns"]), row, strict=False)) for row in rows if isinstance(row, list)]
    wrapped = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(wrapped) == 1:
        return wrapped[0]
    columns = [dict(enumerate(each)) if isinstance(each, list) else each for each in value.values()]
    is_one_sentence = any(isinstance(value.get(name), list) for name in ("tokens", "words")) and not any(
        isinstance(each, list) for column in columns if isinstance(column, dict) for each in column.values()
    )
    if columns and not is_one_sentence and all(isinstance(column, dict) for column in columns):
        return [{name: column.get(row) for name, column in zip(value, columns, strict=True)} for row in columns[0]]
    return [value]


def _cell(value: object) -> Cell:
    if isinstance(value, list):
        return [joined(_cell(each)) if not isinstance(each, list) else "" for each in value]
    if value is None or isinstance(value, dict) or value != value:
        return ""
    # JSON can spell half of a surrogate pair, which is no text.
    return str(value).encode(errors="replace").decode()


# CoNLL: a word and its tags on each line, and an empty line after each sentence.


def _from_conll(path: str, text: str, suffix: str) -> TextFile | None:
    numbered = enumerate(text.split("\n"), 1)
    lines = [
        (number, [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split())
        for number, line in numbered
        if not re.match(r"-DOCSTART-|# *[\w. ]+=|# new(doc|par)", line)
    ]
    filled = [fields for _, fields in lines if fields]
    if not filled:
        return None
    if suffix not in CONLL:
        tagged = [fields[-1] for fields in filled if len(fields) == len(filled[0]) > 1 and " " not in fields[0]]
        if sum(bool(TAG.fullmatch(tag)) for tag in tagged) <= 0.9 * len(filled):
            return None
    # Universal Dependencies number the words, and list contractions once more, as 3-4.
    is_ud = all(len(fields) == 10 and fields[0][:1].isdecimal() for fields in filled)
    word, tag, rows = *((1, 3) if is_ud else (0, -1)), []
    for block in (list(block) for has_text, block in groupby(lines, lambda line: bool(line[1])) if has_text):
        words = [fields for _, fields in block if not is_ud or fields[0].isdecimal()]
        tags = [fields[tag] if len(fields) > 1 else "" for fields in words]
        rows.append(Row(block[0][0], [[fields[word] for fields in words], tags]))
    return TextFile(path, rows, ["words", "tags"])
