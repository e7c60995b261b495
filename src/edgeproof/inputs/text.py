"""Text inputs: as they are for a string input, or else through the model's tokenizer."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal, listing, plural
from edgeproof.inputs.slots import Array, Slot
from edgeproof.inputs.text_files import CONLL, RECORDS, TABLES, TextFile, name_of, read_text_file
from edgeproof.inputs.tokenizing import Tokenizer
from edgeproof.inputs.tokenizing import find_tokenizer as find_tokenizer
from edgeproof.notes import Note
from edgeproof.schema.plan import Inputs

# In the order in which they count as the texts of a folder.
KINDS = ({".txt"}, CONLL, TABLES, RECORDS - {".json"}, {".json"})
SUFFIXES = {".txt", *CONLL, *TABLES, *RECORDS}
# One text, or the two of a pair.
Texts = tuple[str, ...]
# An input's name says which part of an encoding it takes. The first pattern that fits decides.
PARTS = (("attention_mask", "mask"), ("type_ids", "type|segment"), ("positions", "position"), ("ids", "ids|token|word"))


def part_of(slot: Slot, alone: bool) -> str | None:
    """Return what a slot takes: "text", a part of an encoding, or None. `alone` is whether it is the only input."""
    tensor = slot.baseline.tensor
    if tensor.dtype == "string":
        return "text"
    named = next((part for part, pattern in PARTS if re.search(pattern, tensor.name, re.I)), None)
    if len(slot.baseline.shape or (1,)) > 2 or not (tensor.dtype in ("int32", "int64") or named == "attention_mask"):
        return None
    return named or ("ids" if alone else None)


def takes_text(slots: Sequence[Slot]) -> bool:
    return any(part_of(slot, len(slots) == 1) in ("text", "ids") for slot in slots)


@dataclass(frozen=True)
class Sentences:
    texts: list[Texts]
    read: Callable[[int], Array]
    tokenizer: Tokenizer | None = None
    # The most tokens that a sample keeps.
    limit: int = 0
    kind = "sentence"

    @property
    def count(self) -> int:
        return len(self.texts)

    def name(self, index: int) -> str:
        return name_of(self.texts[index])


def read_samples(files: Sequence[str], named: Sequence[str]) -> tuple[list[Texts], list[Note]]:
    """Return the texts in these files, and a note on how they were read. `named` has the paths that were given."""
    chosen = _without_strays(files, named)
    read = [read_text_file(file) for file in chosen]
    texts = [file.texts(row) for file in read for row in file.rows]
    if not texts:
        raise Refusal(f"{chosen[0]} holds no text.", "Write one sentence a line, or a table with a column `text`.")
    said = list(dict.fromkeys(_reading(file) for file in read if file.rows and (file.width > 1 or file.headings)))[:3]
    if empty := sum(file.without_text for file in read):
        said.append(f"{empty:,} {plural('row', empty)} without text {'was' if empty == 1 else 'were'} left out.")
    if strays := [os.path.basename(file) for file in files if file not in chosen]:
        said.append(f"Left out, as the folder's texts are in other files: {listing(strays)}.")
    return texts, [Note("text", " ".join(said))] if said else []


def _without_strays(files: Sequence[str], named: Sequence[str]) -> list[str]:
    """Return the files that were named, and of a folder those of one kind: a table beside .txt files has labels."""
    paths = {str(Path(each).expanduser()) for path in named for each in (path, path.partition("=")[2])}
    suffixes = {file: Path(file).suffix.lower() for file in files if file not in paths}
    kind = next((kind for kind in KINDS if kind & set(suffixes.values())), set())
    return [file for file in files if file in paths or suffixes[file] in kind or not kind]


def _reading(file: TextFile) -> str:
    titles, name = list(map(file.title, file.columns)), os.path.basename(file.path)
    if len(titles) == 1:
        return f"The text is {titles[0]} of {name}."
    return f"Each sample is a pair of {titles[0]} and {titles[1]} of {name}."


def add_sentences(files: Sequence[str], slots: Sequence[Slot], inputs: Inputs) -> list[Note]:
    texts, notes = read_samples(files, inputs.paths)
    parts = [(slot, part) for slot in slots if (part := part_of(slot, len(slots) == 1))]
    strings = [slot for slot, part in parts if part == "text"]
    if not strings:
        return notes + _add_tokens(texts, parts, Tokenizer(inputs.tokenizer, slots[0].baseline.shipped))
    width = max(map(len, texts))
    if width > len(strings) or width != min(map(len, texts)):
        raise Refusal(
            f"{files[0]} holds pairs of texts, and not every sample has a text for each of the model's strings.",
            "Give the one text the heading `text`, and the other any other heading.",
        )
    for place, slot in enumerate(strings[:width]):
        slot.settle(1)
        slot.column.add(Sentences(texts, partial(_string, texts, place, slot.baseline.sizes)))
    return notes


def _string(texts: list[Texts], place: int, shape: tuple[int, ...], index: int) -> Array:
    return np.full(shape, texts[index][place])


def is_lone_sequence(slot: Slot) -> bool:
    """Return whether an input's only axis is dynamic. It then takes a sequence, not a batch of scalars."""
    is_lone = slot.wanted == (1,) and all(port.tensor.shape == (None,) for port in slot.ports)
    return is_lone and "batch" not in str(slot.baseline.tensor.axis_names)


def _add_tokens(texts: list[Texts], parts: list[tuple[Slot, str]], tokenizer: Tokenizer) -> list[Note]:
    sizes = [len(tokenizer.ids(*each)) for each in texts]
    wanted = {slot.name: (None,) if is_lone_sequence(slot) else slot.wanted or (1, None) for slot, _ in parts}
    fixed = next(filter(None, (shape[-1] for shape in wanted.values())), None)
    lengths = [fixed or min(size, tokenizer.limit) for size in sizes]
    longest = max(lengths)
    encode = lru_cache(maxsize=1)(lambda index: tokenizer.fitted(texts[index], lengths[index]))

    def shape_of(slot: Slot, length: int) -> tuple[int, ...]:
        return (*(size or 1 for size in wanted[slot.name][:-1]), length)

    def read(slot: Slot, part: str, index: int) -> Array:
        return np.array(np.broadcast_to(encode(index)[part], shape_of(slot, lengths[index])))

    for slot, part in parts:
        if wanted[slot.name][-1] not in (None, longest):
            raise Refusal(f"The input {slot.name} does not take {longest} tokens, as the others do.", "Check --shape.")
        slot.take_shape(shape_of(slot, longest), "The longest sentence")
        for length, each in dict(zip(lengths, texts, strict=True)).items():
            slot.vary(shape_of(slot, length), repr(name_of(each)[:60]))
        slot.column.add(Sentences(texts, partial(read, slot, part), tokenizer, fixed or tokenizer.limit))
    return _length_notes(sizes, fixed, tokenizer)


def _length_notes(sizes: list[int], fixed: int | None, tokenizer: Tokenizer) -> list[Note]:
    limit, notes = fixed or tokenizer.limit, []
    if fixed:
        notes.append(Note("size-from-data", f"Each sentence is {fixed} tokens, with its padding."))
    if cut := sum(size > limit for size in sizes):
        reason = "the length of the input" if fixed else tokenizer.limit_reason
        message = (
            f"{cut:,} of {len(sizes):,} texts {'was' if cut == 1 else 'were'} cut to {limit} tokens, {reason}. "
            f"The longest has {max(sizes):,}."
        )
        notes.append(Note("inputs-cut", message))
    return notes
