"""The values that the user gave for one input, read one sample at a time."""

from bisect import bisect_right
from typing import Any, Protocol

from numpy.typing import NDArray
from PIL.Image import Image

Array = NDArray[Any]
# A picture is RGB at its own size. An array has the shape of the baseline's input.
Value = Image | Array


class Source(Protocol):
    """The samples of one file."""

    @property
    def count(self) -> int: ...

    @property
    def kind(self) -> str:
        """What to call its samples, such as "picture"."""

    def name(self, index: int) -> str: ...

    def read(self, index: int) -> Value: ...


class Column:
    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._starts: list[int] = []
        self.count = 0

    def add(self, source: Source) -> None:
        self.sources.append(source)
        self._starts.append(self.count)
        self.count += source.count

    def name(self, sample: int) -> str:
        source, index = self.locate(sample)
        return source.name(index)

    def locate(self, sample: int) -> tuple[Source, int]:
        """A column of one value serves every sample."""
        sample %= self.count
        position = bisect_right(self._starts, sample) - 1
        return self.sources[position], sample - self._starts[position]
