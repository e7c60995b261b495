"""Text inputs: as they are for a string input, or else through the model's tokenizer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.inputs.slots import Array, Slot
from edgeproof.inputs.tokenizing import MOST_MIB, Tokenizer, find_tokenizer
from edgeproof.notes import Note
from edgeproof.schema.plan import Inputs
from edgeproof.textfile import read_text

__all__ = ["SUFFIXES", "Sentences", "add_sentences", "find_tokenizer", "takes_text"]

SUFFIXES = {".txt"}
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
    read: Callable[[int], Array]
    tokenizer: Tokenizer | None = None
    # The most tokens that a sentence keeps.
    limit: int = 0
    kind = "sentence"

    @property
    def count(self) -> int:
        return len(self.lines)

    def name(self, index: int) -> str:
        return self.lines[index]


def add_sentences(files: Sequence[str], slots: Sequence[Slot], inputs: Inputs) -> list[Note]:
    lines = [line.strip() for file in files for line in read_text(file, MOST_MIB).split("\n") if line.strip()]
    if not lines:
        raise Refusal(f"{files[0]} holds no text.", "Write one sentence a line.")
    parts = [(slot, part) for slot in slots if (part := part_of(slot, len(slots) == 1))]
    for slot, part in parts:
        if part == "text":
            slot.settle(1)
            slot.column.add(Sentences(lines, partial(_string, lines, slot.baseline.sizes)))
            return []
    return _add_tokens(lines, parts, Tokenizer(inputs.tokenizer, slots[0].baseline.shipped))


def _string(lines: list[str], shape: tuple[int, ...], index: int) -> Array:
    return np.full(shape, lines[index])


def _wanted(slot: Slot) -> tuple[int | None, ...]:
    """Return the shape of a token input, with None for the length if that is free."""
    tensor = slot.baseline.tensor
    # An input whose only axis is dynamic is a sequence, not a batch of scalars.
    if slot.wanted == (1,) and all(port.tensor.shape == (None,) for port in slot.ports):
        return (1,) if "batch" in str(tensor.axis_names) else (None,)
    return slot.wanted or (1, None)


def _add_tokens(lines: list[str], parts: list[tuple[Slot, str]], tokenizer: Tokenizer) -> list[Note]:
    sizes = [len(tokenizer.ids(line)) for line in lines]
    wanted = {slot.name: _wanted(slot) for slot, _ in parts}
    fixed = next(filter(None, (shape[-1] for shape in wanted.values())), None)
    lengths = [fixed or min(size, tokenizer.limit) for size in sizes]
    longest = max(lengths)
    encode = lru_cache(maxsize=1)(lambda index: tokenizer.fitted([lines[index]], lengths[index]))

    def shape_of(slot: Slot, length: int) -> tuple[int, ...]:
        return (*(size or 1 for size in wanted[slot.name][:-1]), length)

    def read(slot: Slot, part: str, index: int) -> Array:
        return np.array(np.broadcast_to(encode(index)[part], shape_of(slot, lengths[index])))

    for slot, part in parts:
        if wanted[slot.name][-1] not in (None, longest):
            raise Refusal(f"The input {slot.name} does not take {longest} tokens, as the others do.", "Check --shape.")
        slot.take_shape(shape_of(slot, longest), "The longest sentence")
        for length, line in dict(zip(lengths, lines, strict=True)).items():
            slot.vary(shape_of(slot, length), repr(line[:60]))
        slot.column.add(Sentences(lines, partial(read, slot, part), tokenizer, fixed or tokenizer.limit))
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
