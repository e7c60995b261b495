"""Samples that the user's own function prepares."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal, suggest
from edgeproof.inputs.arrays import divide
from edgeproof.inputs.slots import Array, Column, Slot, find_slot, shape_text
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


class Preprocessor:
    """Calls the user's function on each sample: with an RGB array for an image or a frame, else with the path."""

    def __init__(self, function: UserFunction, raw: Column, slots: list[Slot]) -> None:
        self.function, self.raw, self.slots = function, raw, slots
        self._latest: tuple[int, dict[str, Array]] | None = None

    def attach(self) -> None:
        """Add a source to each input that the function feeds.

        The first sample shows which, and their dynamic dimensions.
        """
        for slot in self.slots:
            if slot.name in self.values(0):
                slot.column.add(_Prepared(self, slot.name))

    def values(self, sample: int) -> dict[str, Array]:
        if self._latest is None or self._latest[0] != sample:
            source, index = self.raw.locate(sample)
            given = Path(source.path) if isinstance(source, AnyFile) else np.array(source.read(index))
            made = self.function(source.name(index), given)
            if not isinstance(made, Mapping) and len(self.slots) > 1:
                names = ", ".join(slot.name for slot in self.slots)
                raise Refusal(f"{self.function.name} returned no dict.", f"Return one with the keys {names}.")
            named = made if isinstance(made, Mapping) else {self.slots[0].name: made}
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
        division = divide(array.shape, slot.wanted) if array.dtype.kind in "biufSU" else None
        if division is None or division.count != 1:
            raise Refusal(
                f"{self.function.name} returned {shape_text(array.shape)} {array.dtype} for {sample}.",
                f"Return one sample of {slot.name}: an array of {shape_text(slot.wanted or ())}.",
            )
        slot.take_shape(division.shape, self.function.name)
        return slot.name, division.arrange(array)


@dataclass(frozen=True)
class _Prepared:
    preprocessor: Preprocessor
    slot: str
    kind = "preprocessed sample"

    @property
    def count(self) -> int:
        return self.preprocessor.raw.count

    def name(self, index: int) -> str:
        return self.preprocessor.raw.name(index)

    def read(self, index: int) -> Array:
        return self.preprocessor.values(index)[self.slot]
