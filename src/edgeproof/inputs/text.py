"""Text inputs, one sentence per line: as they are for a string input, or through a tokenizer.json."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.formats.downloads.cache import Absent, Unreachable, beside
from edgeproof.formats.downloads.download import fetch
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.slots import Array, Slot
from edgeproof.notes import Note
from edgeproof.plugins import require_extra
from edgeproof.schema.plan import Inputs
from edgeproof.textfile import read_text
from edgeproof.worker import missing

SUFFIXES = {".txt"}
MOST_MIB = 256
LONGEST = 512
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
    lines: list[str]
    values: Callable[[int], Array]
    shape: tuple[int, ...]
    kind = "sentence"

    @property
    def count(self) -> int:
        return len(self.lines)

    def name(self, index: int) -> str:
        return self.lines[index]

    def read(self, index: int) -> Array:
        return np.array(np.broadcast_to(self.values(index), self.shape))


def add_sentences(files: Sequence[str], slots: Sequence[Slot], inputs: Inputs) -> list[Note]:
    lines = [line.strip() for file in files for line in read_text(file, MOST_MIB).split("\n") if line.strip()]
    if not lines:
        raise Refusal(f"{files[0]} holds no text.", "Write one sentence a line.")
    parts = [(slot, part) for slot in slots if (part := part_of(slot, len(slots) == 1))]
    for slot, part in parts:
        if part == "text":
            slot.settle(1)
            slot.column.add(Sentences(lines, lambda index: np.array(lines[index]), slot.baseline.sizes))
            return []
    return _add_tokens(lines, parts, find_tokenizer(inputs.tokenizer, slots[0].baseline.shipped))


def find_tokenizer(named: str | None, shipped: Shipped) -> Path:
    """Return the tokenizer that was named, or the one that exporters leave beside the model or a folder above it."""
    if named:
        return fetch(os.path.join(named, "tokenizer.json") if os.path.isdir(named) else named, shipped.progress).path
    for place in ("tokenizer.json", "../tokenizer.json"):
        try:
            if (file := fetch(beside(shipped.source, place), shipped.progress).path).is_file():
                return file
        except (Absent, Unreachable):
            continue
    raise Refusal(f"Text needs a tokenizer, and none lies beside {shipped.source}.", "Give --tokenizer tokenizer.json.")


def _add_tokens(lines: list[str], parts: list[tuple[Slot, str]], file: Path) -> list[Note]:
    tokenizers = require_extra("tokenizers", "text", "Reading text")
    if not hasattr(tokenizers, "CompiledTokenizer"):
        raise Refusal("Reading text needs tokenizers 1.0 or newer.", missing.packages("tokenizers", upgrade=True))
    text = read_text(file, MOST_MIB)
    try:
        described = tokenizers.Tokenizer.from_str(text)
        tokenizer = described.compile()
        sizes = [len(tokenizer.encode(line, padding=None, truncation=None)) for line in lines]
    except Exception as error:  # The library raises nothing narrower.
        raise Refusal(
            f"{file} is not a tokenizer for this text: {error}.", "Give the model's tokenizer.json."
        ) from None
    pad = described.padding.pad_id if described.padding else tokenizer.get_vocab().get("<pad>", 0)
    fixed = [shape[-1] for slot, _ in parts if (shape := slot.baseline.shape) and shape[-1]]
    length = fixed[0] if fixed else min(max(sizes), LONGEST)
    fitting = {"padding": tokenizers.Padding(length=length, pad_id=pad), "truncation": tokenizers.Truncation(length)}
    encode = lru_cache(maxsize=1)(lambda index: tokenizer.encode(lines[index], **fitting))

    def values(part: str) -> Callable[[int], Array]:
        return lambda index: np.arange(length) if part == "positions" else np.array(getattr(encode(index), part))

    for slot, part in parts:
        slot.baseline.shape = slot.baseline.shape or (1, None)
        slot.settle(length)
        if slot.baseline.sizes[-1] != length or math.prod(slot.baseline.sizes) % length:
            raise Refusal(f"The input {slot.name} does not take {length} tokens, as the others do.", "Check --shape.")
        slot.column.add(Sentences(lines, values(part), slot.baseline.sizes))
    cut = sum(size > length for size in sizes)
    message = f"Each sentence is {length} tokens, with its padding" + (f"; {cut} were cut short." if cut else ".")
    return [Note("size-from-data", message + (" Choose another length with --shape." if not fixed else ""))]
