"""Samples that the user's own function prepares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal, suggest
from edgeproof.formats.description import Shape
from edgeproof.inputs import text
from edgeproof.inputs.arrays import divide
from edgeproof.inputs.slots import Array, Column, Slot, find_slot, shape_text
from edgeproof.inputs.text_files import name_of
from edgeproof.notes import Note
from edgeproof.plugins import UserFunction


@dataclass(frozen=True, slots=True)
class AnyFile:
    """A file that only the user's function can read."""

    path: str
    count = 1
    kind = "file"

    def name(self, index: int) -> str:
        return self.path

    def read(self, index: int) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class _Texts:
    """The texts in the files, for a function that asks for those."""

    texts: list[text.Texts]
    kind = "sentence"

    @property
    def count(self) -> int:
        return len(self.texts)

    def name(self, index: int) -> str:
        return name_of(self.texts[index])

    def read(self, index: int) -> Array:
        raise NotImplementedError


class Preprocessor:
    """Calls the user's function on each sample: with an RGB array for an image or a frame, else with the path.

    A function whose first parameter is called `text` gets each text in the files instead, or the two of a pair.
    """

    def __init__(self, function: UserFunction, raw: Column, slots: list[Slot]) -> None:
        self.function, self.raw, self.slots = function, raw, slots
        self._latest: tuple[int, dict[str, Array]] | None = None
        self._attached = False

    def attach(self) -> list[Note]:
        """Add a source to each input that the function feeds. The first sample shows which."""
        notes = self._read_texts() if self.function.parameters[:1] == ["text"] else []
        fed = [slot for slot in self.slots if slot.name in self.values(0)]
        # Workers must know beforehand whether shapes differ, and only the function can tell.
        is_dynamic = any((wanted := _wanted(slot)) is None or None in wanted for slot in fed)
        samples = range(self.raw.count if is_dynamic else 1)
        shapes = {tuple(self.values(k)[slot.name].shape for slot in fed): k for k in samples}
        for own in sorted(shapes, key=lambda own: -sum(map(math.prod, own))):
            for slot, shape in zip(fed, own, strict=True):
                slot.take_shape(shape, f"What {self.function.name} returned for {self.raw.name(shapes[own])}")
        for slot in fed:
            slot.column.add(_Prepared(self, slot.name))
        self._attached = True
        return notes

    def _read_texts(self) -> list[Note]:
        files = [source.path for source in self.raw.sources if isinstance(source, AnyFile)]
        if len(files) < len(self.raw.sources):
            return []
        texts, notes = text.read_samples(files, files if len(files) == 1 else ())
        self.raw = Column()
        self.raw.add(_Texts(texts))
        return notes

    def _arguments(self, sample: int) -> tuple[object, ...]:
        source, index = self.raw.locate(sample)
        if isinstance(source, _Texts):
            return source.texts[index]
        return (Path(source.path) if isinstance(source, AnyFile) else np.array(source.read(index)),)

    def values(self, sample: int) -> dict[str, Array]:
        if self._latest is None or self._latest[0] != sample:
            source, index = self.raw.locate(sample)
            made = self.function(source.name(index), *self._arguments(sample))
            if not isinstance(made, Mapping) and len(self.slots) > 1:
                names = ", ".join(slot.name for slot in self.slots)
                raise Refusal(f"{self.function.name} returned no dict.", f"Return one with the keys {names}.")
            named = made if isinstance(made, Mapping) else {self.slots[0].name: made}
            # A tokenizer or an image processor often returns more than the export takes.
            known = {name: value for name, value in named.items() if find_slot(self.slots, name)}
            named = known if len(known) == len(self.slots) else named
            values = dict(self._fitted(name, value, source.name(index)) for name, value in named.items())
            if not values or (self._latest and values.keys() != self._latest[1].keys()):
                raise Refusal(
                    f"{self.function.name} left out inputs for {source.name(index)}.", "Return the same ones."
                )
            self._latest = sample, values
        return self._latest[1]

    def _fitted(self, name: str, value: object, sample: str) -> tuple[str, Array]:
        slot = find_slot(self.slots, str(name))
        if slot is None:
            problem = f"{self.function.name} returned {name!r}, which is no input of the model."
            raise Refusal(problem, suggest(str(name), (slot.name for slot in self.slots)))
        array = np.asarray(value)
        division = divide(array.shape, _wanted(slot)) if array.dtype.kind in "biufSU" else None
        if division is None or division.count != 1:
            raise Refusal(
                f"{self.function.name} returned {shape_text(array.shape)} {array.dtype} for {sample}.",
                f"Return one sample of {slot.name}: an array of {shape_text(slot.wanted or ())}.",
            )
        if self._attached:
            slot.vary(division.shape, f"What {self.function.name} returned for {sample}")
        return slot.name, division.arrange(array)


def _wanted(slot: Slot) -> Shape | None:
    return (None,) if text.is_lone_sequence(slot) else slot.wanted


@dataclass(frozen=True)
class _Prepared:
    preprocessor: Preprocessor
    slot: str

    @property
    def kind(self) -> str:
        return "sentence" if isinstance(self.preprocessor.raw.sources[0], _Texts) else "preprocessed sample"

    @property
    def count(self) -> int:
        return self.preprocessor.raw.count

    def name(self, index: int) -> str:
        return self.preprocessor.raw.name(index)

    def read(self, index: int) -> Array:
        return self.preprocessor.values(index)[self.slot]
