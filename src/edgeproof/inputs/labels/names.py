"""Class names and vocabularies: from a list, from JSON, YAML or Python text, or from the model's own file."""

import ast
import json
import re
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from edgeproof.errors import Refusal
from edgeproof.inputs.tables import DELIMITERS, MOST_MIB, read_table, text_lines, whole_number
from edgeproof.textfile import read_text

MOST_NAMES = 2_000_000
# If fewer than this share of the names differ, the numbers before them belong to them, as in "20 km/h" and "30 km/h".
DISTINCT = 0.75
MOST_LINES_ABOVE = 4
NAMES_KEYS = ("id2label", "names", "label2id", "class_names", "classes", "labels")
# The headings of a column of names, the surest first.
NAME_HEADINGS = tuple(
    map(re.compile, (r"display ?name", r"(class|label|category|sign)? ?names?", r"class|label|category|description"))
)
ID_HEADING = re.compile(r"(class|label|category)? ?(id|index|idx|number|no\.?|nr\.?|#)?")
HEADER = re.compile(r"(?<![a-z])(id|index|class(es)?|labels?|names?|category)(?![a-z])", re.I)
HOW = "Write one class a line, in the model's order."


def plain(name: str) -> str:
    """Normalize a name for matching: in lower case, with single spaces for underscores and white space."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def name_index(names: Sequence[str]) -> dict[str, int]:
    """Map names to class indices: each whole name, and each synonym or leading WordNet id that only one class has."""
    parts = defaultdict(set)
    for number, name in enumerate(names):
        for part in re.split(r",|(?<=^n\d{8}) ", name):
            parts[plain(part)].add(number)
    unique = {part: min(numbers) for part, numbers in parts.items() if len(numbers) == 1}
    return unique | {plain(name): number for number, name in reversed(list(enumerate(names)))}


def read_class_names(path: str) -> list[str]:
    text = read_text(path, MOST_MIB)
    if names := structured_names(text) or _from_source(text) or _from_yaml(path, text) or _from_label_map(text):
        return names
    lines = [line for _, line in text_lines(path)]
    if len(lines) == 1:
        return [name for line in read_table(path) for name in map(_unquoted, line.cells) if name]
    return _from_table(path, lines) or _from_lines(lines)


def _from_source(text: str) -> list[str]:
    """Return the names in a list, a tuple or a dict that was copied from a program."""
    code = re.sub(r"(?m)^\s*#.*", "", text).strip()
    match = re.fullmatch(r"(?:[\w .]+=\s*)?([\[({].*[\])}]);?", code, re.S)
    return structured_names(re.sub(r"(?s)^\((.*)\)$", r"[\1]", match[1])) if match else []


def _from_yaml(path: str, text: str) -> list[str]:
    """Return the names in Ultralytics' data.yaml, or in any list or dict in a YAML file."""
    if not (re.search(r"^names: *($|[\[{#])", text, re.M) or path.lower().endswith((".yaml", ".yml"))):
        return []
    import yaml

    # Only what follows the key is parsed, as the paths above it are often no valid YAML.
    listed = re.search(r"^names:.*(\n([\s#\]}'\"-].*|$))*", text, re.M)
    try:
        # This loader makes nothing but strings, so that a class may be called "no" or "007".
        names = _from_value(yaml.load((listed[0] if listed else text).replace("\t", " "), yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError, ValueError, TypeError) as error:
        raise Refusal(f"{path} is not valid YAML: {' '.join(str(error).split())}.", HOW) from None
    if not names:
        raise Refusal(f"{path} has no list of `names`.", HOW)
    return names


def _from_label_map(text: str) -> list[str]:
    """Return the names in a TensorFlow label_map.pbtxt."""
    names = {}
    for item in re.split(r"\bitem\s*:?\s*\{", text)[1:]:
        number = re.search(r"\bid\s*:\s*(\d{1,9})", item)
        spelled = (re.search(rf"\b{key}\s*:\s*([\"'])(.*?)\1", item) for key in ("display_name", "name"))
        if number and (name := next(filter(None, spelled), None)):
            names[int(number[1])] = name[2]
    return _by_number(names)


def _from_table(path: str, lines: list[str]) -> list[str]:
    """Return the names in a table whose header says which column has them, or whose numbers come last."""
    if not any(delimiter in line for line in lines[:5] for delimiter in DELIMITERS):
        return []
    rows = [line.cells for line in read_table(path)]
    while rows and all(len(row) > 1 and not row[-1] for row in rows):
        rows = [row[:-1] for row in rows]
    for start, header in enumerate(rows[:MOST_LINES_ABOVE]):
        body = [row + [""] * (len(header) - len(row)) for row in rows[start + 1 :]]
        numbers = [[whole_number(row[k]) for row in body] for k in range(len(header))]
        headed = [k for pattern in NAME_HEADINGS for k, cell in enumerate(header) if pattern.fullmatch(plain(cell))]
        worded = [k for k in headed if None in numbers[k]]
        counters = [k for k in range(len(header)) if None not in numbers[k] and ID_HEADING.fullmatch(plain(header[k]))]
        if len(header) > 1 and worded and all(len(row) == len(header) for row in body):
            # pandas' own index has no heading, and yields to a column that has one.
            ids = numbers[max(counters, key=lambda k: bool(header[k]))] if counters else range(len(body))
            if len(set(ids)) == len(body):
                return _by_number({number or 0: row[worded[0]] for number, row in zip(ids, body, strict=True)})
    last = {whole_number(row[1]): row[0] for row in rows if len(row) == 2 and whole_number(row[0]) is None}
    if len(last) == len(rows) and set(last) in (set(range(len(rows))), set(range(1, len(rows) + 1))):
        return _by_number({number or 0: name for number, name in last.items()})
    return []


def structured_names(text: str) -> list[str]:
    """Return the names in a list or a dict, in JSON or as Python prints it. Other text has none."""
    if not text.lstrip().startswith(("[", "{")):
        return []
    for parse in (json.loads, ast.literal_eval):
        try:
            return _from_value(parse(text.strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return []


def _from_value(value: object) -> list[str]:
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):  # COCO's categories.
        numbered = {int(each.get("id", k)): each.get("name") or each.get("label") for k, each in enumerate(value)}
        return _by_number({k: _spelled(name) for k, name in numbered.items()}) if all(numbered.values()) else []
    if isinstance(value, list):
        return [_spelled(each) for each in value]
    if not isinstance(value, dict) or not value:
        return []
    if all(type(each) is int for each in value.values()):  # A vocab.json.
        return _by_number({number: str(name) for name, number in value.items()})
    if all(str(key).isdecimal() for key in value):
        return _by_number({int(key): _spelled(name) for key, name in value.items()})
    model = value.get("model")
    if isinstance(model, dict):  # A tokenizer.json. Unigram models list each piece with its score.
        numbered = dict(enumerate(_from_value(model.get("vocab"))))
        added = (each for each in value.get("added_tokens") or () if isinstance(each, dict))
        return _by_number(numbered | {int(each.get("id", 0)): str(each.get("content")) for each in added})
    return _from_value(next((value[key] for key in NAMES_KEYS if value.get(key)), None))


def _spelled(name: object) -> str:
    if isinstance(name, dict):
        return _spelled(next((name[key] for key in ("name", "label") if isinstance(name.get(key), str)), "?"))
    return ", ".join(each for each in name if isinstance(each, str)) if isinstance(name, list) else str(name)


def _by_number(names: dict[int, str]) -> list[str]:
    count = max(names, default=-1) + 1
    return [names.get(number, f"class {number}") for number in range(count)] if count <= MOST_NAMES else []


def _from_lines(lines: list[str]) -> list[str]:
    """Return the names from lines that each have one, perhaps after its number."""
    matches = [re.match(r'\s*"?([0-9]{1,6})"?([.)]\s+|\s+-\s+|\s*[\s:;,=|]\s*)(.*)', line) for line in lines]
    names = {int(match[1]): _unquoted(match[3]) for match in matches if match}
    if len(lines) > 1 and all(matches[1:]) and len(names) >= len(lines) - 1 and any(names.values()):
        spaced = all(match[2] == " " for match in matches if match)
        headed = not matches[0]
        if not spaced or not (_numbers_are_names(names) or (headed and not HEADER.search(lines[0]))):
            return _by_number(names)
    return list(map(_unquoted, lines))


def _numbers_are_names(names: dict[int, str]) -> bool:
    """Return whether the numbers are part of the names, as in "20 km/h", "2 fingers" or "50 cents"."""
    repeated = len({name.rstrip("s") for name in names.values()}) <= DISTINCT * len(names)
    return repeated or min(names) > 1 or max(names) >= 2 * len(names)


def _unquoted(name: str) -> str:
    name = name.strip(" \t\xa0;,")
    quoted = re.fullmatch(r"""(["'])(.*)\1""", name)
    return quoted[2].replace('""', '"').strip() if quoted else name


def embedded_class_names(model: str) -> list[str]:
    """Return the class names in a TFLite model's metadata, which keeps them in a zip archive at the file's end."""
    try:
        with zipfile.ZipFile(model) as archive:
            files = [each for each in archive.infolist() if "label" in each.filename.lower() and each.file_size < 2**22]
            text = archive.read(files[0]).decode("utf-8-sig", "replace") if files else ""
    except (zipfile.BadZipFile, OSError, NotImplementedError, RuntimeError, ValueError):
        return []
    return _from_lines([line for line in text.splitlines() if line.strip()])


# Vocabularies, whose entries are kept as they are: a space, a comma and a quote are symbols too.

SILENT = re.compile(r"</?s>|<pad>|\[pad\]|<bl(an)?k>|<sos/eos>", re.I)
# Byte-level tokenizers write the bytes that do not print as the characters from U+0100 on.
PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in PRINTED} | {
    chr(256 + k): byte for k, byte in enumerate(byte for byte in range(256) if byte not in PRINTED)
}


def read_vocabulary(path: str) -> list[str]:
    if path.lower().endswith((".yml", ".yaml")) and (characters := paddle_characters(Path(path))):
        return characters
    return parse_vocabulary(read_text(path, MOST_MIB))


def paddle_characters(file: Path) -> list[str]:
    """Return the characters in PaddleOCR's inference.yml, or none if it lists none or is damaged."""
    import yaml

    try:
        # This loader makes nothing but strings, so that 0, ~ and = stay the characters that they are.
        settings = yaml.load(read_text(file, MOST_MIB), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        characters = settings["PostProcess"]["character_dict"]
    except (yaml.YAMLError, RecursionError, Refusal, KeyError, TypeError):
        return []
    return characters if isinstance(characters, list) and all(isinstance(each, str) for each in characters) else []


def parse_vocabulary(text: str) -> list[str]:
    """Return the entries of JSON, of one line of characters, or of one symbol a line, perhaps with its number."""
    if entries := structured_names(text):
        return entries
    lines = text.rstrip("\n").split("\n")
    if len(lines) == 1:
        return list(lines[0])
    for pattern in (r"(?P<symbol>.*)[ \t](?P<number>\d{1,7})", r"(?P<number>\d{1,7})[ \t](?P<symbol>.+)"):
        matches = (re.fullmatch(pattern, line) for line in lines)
        numbered = {int(match["number"]): match["symbol"] or " " for match in matches if match}
        if sorted(numbered) == list(range(len(lines))):
            return [numbered[number] for number in range(len(lines))]
    return [line.strip(" \t") or " " for line in lines]


def ctc_symbols(entries: Sequence[str], classes: int, blank: int) -> list[str] | None:
    """Return the text of each class, or None if the entries are too many or too few.

    A dictionary may leave out the blank. PaddleOCR's also leave out the space, which is the last class.
    """
    symbols = list(entries)
    if len(symbols) == classes - 2 and blank == 0:
        symbols.append(" ")
    if len(symbols) == classes - 1:
        symbols.insert(blank, "")
    if len(symbols) != classes:
        return None
    # In wav2vec 2.0's vocabularies, a bar stands between words.
    bar = " " if " " not in symbols and any(map(SILENT.fullmatch, symbols)) else "|"
    spelled = {"|": bar, "<space>": " "}
    return ["" if SILENT.fullmatch(each) else spelled.get(each, each).replace("\u2581", " ") for each in symbols]


class Spelling:
    """Turns token ids into text, or into numbers where the vocabulary lacks them."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._entries = entries

    @cached_property
    def _mark(self) -> str:
        """Return what the vocabulary marks the start of a word with, or its continuation."""
        counts = {mark: sum(each.startswith(mark) for each in self._entries) for mark in ("", "##", "\u0120", "\u2581")}
        return max(counts, key=lambda mark: counts[mark] if mark else 0)

    def _piece(self, token: int) -> bytes:
        if not 0 <= token < len(self._entries):
            return f" {token}".encode()
        entry = self._entries[token]
        if self._mark == "\u0120" and all(char in BYTE_OF for char in entry):
            return bytes(BYTE_OF[char] for char in entry)
        if re.fullmatch("<0x[0-9A-F]{2}>", entry):
            return bytes.fromhex(entry[3:5])
        if self._mark == "\u2581":
            text = entry.replace("\u2581", " ")
        elif entry.startswith("##"):
            text = entry[2:]
        else:
            text = f" {entry}"
        return text.encode(errors="replace")

    def text(self, tokens: Iterable[int]) -> str:
        """Return the text, which starts with a space where the first token starts a word."""
        return b"".join(map(self._piece, tokens)).decode(errors="replace")

    def word_at(self, tokens: Sequence[int], position: int) -> str:
        """Return the whole word that a token is part of."""

        def joined(k: int) -> bool:
            return self._piece(tokens[k])[:1].isalnum() and self._piece(tokens[k - 1])[-1:].isalnum()

        start, end = position, position + 1
        while start > 0 and joined(start):
            start -= 1
        while end < len(tokens) and joined(end):
            end += 1
        return self.text(tokens[start:end]).strip()
