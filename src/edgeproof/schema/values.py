"""The values of settings, and their readers. Each takes one as people type it, or as TOML and Python have it."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypeVar

from msgspec import Struct

from edgeproof.errors import Refusal, suggest
from edgeproof.schema.ranges import Count, Magnitude

# Recipes: how to convert a float model, and their text form `PRECISION[:PART]`.

GENERAL_PRECISIONS = ("repaired", "fp16", "int8", "int8-7bit", "int8-full", "int8-dynamic", "int8-dynamic-7bit")
WEIGHTS_ONLY = ("int8-weights", "int4")
GGUF_PRECISIONS = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
PRECISIONS = (*GENERAL_PRECISIONS, *WEIGHTS_ONLY, *GGUF_PRECISIONS)
OTHER_NAMES = {"float16": "fp16", "f16": "fp16", "half": "fp16", "dynamic": "int8-dynamic", "int8-static": "int8"}
OTHER_NAMES |= {"fp32": "repaired"} | {name.replace("_", "-"): name for name in GGUF_PRECISIONS}
STATIC = ("int8", "int8-7bit", "int8-full")
# What --to takes: formats, and the devices whose files we can make.
CONVERTIBLE = ("onnx", "tflite", "openvino", "ncnn", "edgetpu")
OTHER_FORMAT_NAMES = {"litert": "tflite", "xml": "openvino", "ir": "openvino", "ov": "openvino", "param": "ncnn"}


class Recipe(Struct, frozen=True):
    """A precision, and the part of the model to convert to it.

    `in_float` names further layers to keep in float, each by its first output.
    """

    precision: str
    part: str = ""
    in_float: tuple[str, ...] = ()
    # Whether activations' ranges leave out rare outliers, and whether outlying channels are moved into the weights.
    clipped: bool = False
    smoothed: bool = False
    # Whether dynamic dimensions are fixed at the samples' shape.
    fixed: bool = False
    # The format to convert to, unless that is the source's own.
    to: str = ""

    @property
    def lossy(self) -> bool:
        return self.precision != "repaired"

    def __str__(self) -> str:
        return f"{self._name}:{self.part}" if self.part else self._name

    @property
    def _name(self) -> str:
        return "-".join([self.precision, *(word for word in ("clipped", "smoothed") if getattr(self, word))])

    @property
    def calibrated(self) -> bool:
        return self.precision in STATIC or self.smoothed

    @property
    def label(self) -> str:
        """The recipe in a form that is safe in a file name."""
        part = "".join(char if char.isalnum() else "-" for char in self.part.replace("except=", "no-")).strip("-")
        kept = f"keep{len(self.in_float)}" if self.in_float else ""
        name = self._name if self.lossy or not self.to else ""
        return "-".join(filter(None, [self.to, name, part[:24], kept, "fixed" if self.fixed else ""]))


def read_recipe(text: str) -> Recipe:
    written, colon, part = text.partition(":")
    words = written.lower().replace("_", "-").split("-")
    name = "-".join(word for word in words if word not in ("clipped", "smoothed"))
    recipe = Recipe(OTHER_NAMES.get(name, name), part, clipped="clipped" in words, smoothed="smoothed" in words)
    if recipe.precision not in PRECISIONS:
        raise Refusal(f"There is no precision {written!r}.", suggest(name, PRECISIONS))
    smoothable = "int8" in recipe.precision and recipe.precision not in WEIGHTS_ONLY
    if (recipe.clipped and recipe.precision not in STATIC) or (recipe.smoothed and not smoothable):
        raise Refusal(
            f"There is no precision {written!r}.", "Any int8 can be -smoothed, and int8 or int8-7bit can be -clipped."
        )
    if colon and (recipe.precision == "repaired" or not all(part.removeprefix("except=").split("+"))):
        raise Refusal(f"{text!r} names no part to convert.", "Write int8:backbone+neck, int8:Conv or int8:except=head.")
    return recipe


# Parsers for a setting's value. Each takes it from the command line, TOML or Python. An invalid value raises Unreadable
# with what was expected; the caller knows where the value came from.

T = TypeVar("T")
MOST_KEYPOINTS = 10_000
MAX_THREADS = 1024
MAX_STREAMS = 64
MOST_SHAPES = 64


class Unreadable(Exception):
    pass


class Position(Struct, frozen=True):
    """A place in a video."""

    value: Magnitude
    unit: Literal["percent", "seconds", "frames"]


class Portion(Struct, frozen=True):
    """A subset of the samples: portions `first` to `last`, counted from 1, after a split into `of` portions."""

    first: Count
    last: Count
    of: Count

    def __str__(self) -> str:
        return f"{self.first}-{self.last}/{self.of}"

    def indices(self, count: int) -> list[int]:
        """Return the indices of this subset among `count` samples.

        Samples go to the portions in turn. Each full round starts at another portion, so that a periodic pattern in the
        samples cannot line up with the split.
        """
        starts = [int(block * 0.618 * self.of) for block in range(count // self.of)] + [0]
        return [k for k in range(count) if self.first <= (k + starts[k // self.of]) % self.of + 1 <= self.last]


def _several(value: object) -> list[Any]:
    single = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    return [value] if single else list(value)  # type: ignore[call-overload]


def text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise Unreadable("Give it as text, in quotes in a plan.")
    return str(os.fspath(value))


def texts(value: object) -> tuple[str, ...]:
    return tuple(map(text, _several(value)))


def words(value: object) -> tuple[str, ...]:
    """Split a list into words. It may use commas, semicolons, spaces or repeated flags, and may come in brackets."""
    return tuple(word for each in _several(value) for word in re.split(r"[\s,;]+", str(each).strip("[]() ")) if word)


def tags(value: object) -> tuple[str, ...]:
    return words(texts(value))


def flag(value: object) -> bool:
    answer = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}.get(str(value).lower())
    if answer is None:
        raise Unreadable("Give true or false.")
    return answer


def number(value: object) -> float:
    try:
        if isinstance(value, bool) or not isinstance(value, str | Real):
            raise ValueError
        typed = value.strip().replace("\u2212", "-") if isinstance(value, str) else value
        found = float(typed[:-1]) / 100 if isinstance(typed, str) and typed.endswith("%") else float(typed)
    except (ValueError, OverflowError):
        found = math.nan
    if not math.isfinite(found):
        raise Unreadable("It takes numbers, such as 0.5.")
    return found


def numbers(value: object) -> tuple[float, ...]:
    return tuple(map(number, words(value)))


def above_zero(value: object) -> float:
    if number(value) <= 0:
        raise Unreadable("Give a number above 0.")
    return number(value)


def whole(least: int, most: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        found = re.fullmatch(r"\+?([0-9]{1,18})(\.0*)?", str(value).strip())
        if found is None or not least <= int(found[1]) <= most:
            raise Unreadable(f"Give a whole number from {least} to {most:,}.")
        return int(found[1])

    return read


def between(least: float, most: float) -> Callable[[object], float]:
    def read(value: object) -> float:
        if not least <= number(value) <= most:
            raise Unreadable(f"Give a number from {least:g} to {most:,.10g}.")
        return number(value)

    return read


def list_of(read: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    return lambda value: tuple(dict.fromkeys(map(read, words(value))))


def choice(choices: Iterable[str]) -> Callable[[object], str]:
    def read(value: object) -> str:
        if str(value).strip().lower() not in choices:
            raise Unreadable(suggest(str(value), choices))
        return str(value).strip().lower()

    return read


def table(read: Callable[[object], T], example: str) -> Callable[[object], dict[str, T]]:
    """Return a parser for a mapping, or for texts of the form NAME=VALUE."""

    def read_all(value: object) -> dict[str, T]:
        pairs = value.items() if isinstance(value, Mapping) else (each.rpartition("=")[::2] for each in texts(value))
        try:
            return {str(name).strip(): read(each) for name, each in pairs}
        except Unreadable as error:
            raise Unreadable(f"{error} For example: {example}") from None

    return read_all


def thread_counts(value: object) -> tuple[int, ...]:
    counts = words(value)
    if not counts or not all(re.fullmatch(r"[0-9]{1,9}", c) and 1 <= int(c) <= MAX_THREADS for c in counts):
        raise Refusal(
            f"{','.join(counts)!r} is not a thread count.",
            f"Give whole numbers from 1 to {MAX_THREADS}, such as --threads 1,2 or threads=2 in a route.",
        )
    return tuple(map(int, counts))


def recipes(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(read_recipe(word)) for word in words(value)))


def formats(value: object) -> tuple[str, ...]:
    found = [OTHER_FORMAT_NAMES.get(name := word.lower().lstrip("."), name) for word in words(value)]
    if not found or (unknown := [word for word in found if word not in CONVERTIBLE]):
        raise Unreadable(suggest(unknown[0] if found else "", CONVERTIBLE))
    return tuple(dict.fromkeys(found))


def sizes(value: object) -> tuple[int, ...]:
    parts = [part for word in words(value) for part in re.split(r"[xX\u00d7*]", word) if word not in "xX\u00d7*"]
    if not parts or not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", part) for part in parts):
        raise Unreadable("Give sizes above 0, with an x between them.")
    return tuple(map(int, parts))


class Sweep(dict[str, tuple[int, ...]]):
    """Shapes of which some input was given several. `steps` has each set of them; as a mapping it is the last."""

    def __init__(self, steps: list[dict[str, tuple[int, ...]]]) -> None:
        super().__init__(steps[-1])
        self.steps = steps


def shapes(value: object) -> dict[str, tuple[int, ...]]:
    """Parse --shape. The n-th shapes of the inputs go together, and an input with only one keeps it throughout."""
    if isinstance(value, Mapping):
        given = [{name: one} for name, each in value.items() for one in (each if _is_several_shapes(each) else [each])]
    else:
        given = [{"": value}] if all(isinstance(each, int) for each in _several(value)) else _several(value)
    by_name: dict[str, list[tuple[int, ...]]] = {}
    for each in given:
        for name, shape in table(sizes, "input=1x3x224x224")(each).items():
            by_name.setdefault(name, []).append(shape)
    counts = {len(each) for each in by_name.values() if len(set(each)) > 1}
    if len(counts) > 1 or max(counts, default=0) > MOST_SHAPES:
        raise Unreadable(f"For a sweep, give each input one shape or the same number of them, at most {MOST_SHAPES}.")
    steps = [{name: each[k % len(each)] for name, each in by_name.items()} for k in range(max(counts, default=1))]
    return Sweep(steps) if counts else steps[0]


def _is_several_shapes(value: object) -> bool:
    whole = (isinstance(each, list | tuple) or re.search(r"\d\s*[xX]\s*\d", str(each)) for each in _several(value))
    return isinstance(value, list | tuple) and len(value) > 1 and all(whole)


def audio_length(value: object) -> str:
    """Parse a length of audio: a count of samples, or a time in ms or s."""
    match = re.fullmatch(r"([0-9]{1,9})(?:\.0*)?|([0-9]{0,6}[.,]?[0-9]{1,9}) ?(ms|s)", str(value).strip().lower())
    if match is None:
        raise Unreadable("Give a number of samples, such as 512, or a time, such as 32ms or 1.5s.")
    return match[1] or match[2].replace(",", ".") + match[3]


def states(value: object) -> tuple[str, ...]:
    found = tuple(
        dict.fromkeys(re.sub(r"\s*=\s*", "=", part.strip()) for each in texts(value) for part in each.split(","))
    )
    if not all(re.fullmatch(r"[^=]+=[^=]+|variables", each) for each in found) and found != ("none",):
        raise Unreadable("Give an output and an input, such as stateN=state, or the word variables, or none alone.")
    return found


def joints(value: object) -> tuple[int, ...]:
    found: list[int] = []
    for word in words([re.sub(r"\s*(-|\u2013|\.\.)\s*", "-", str(each)) for each in _several(value)]):
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", word)
        if match is None or int(match[2] or match[1]) < int(match[1]) or len(found) > MOST_KEYPOINTS:
            raise Unreadable("Give keypoints' numbers, or ranges with both ends.")
        found += range(int(match[1]), int(match[2] or match[1]) + 1)
    if not found:
        raise Unreadable("Give at least one keypoint.")
    return tuple(dict.fromkeys(found))


def columns(value: object) -> tuple[str, ...]:
    found = tuple(map(choice(("x", "y", "z", "score", "other")), words(value)))
    if found.count("x") != 1 or found.count("y") != 1:
        raise Unreadable("Name each column once, such as y,x,score.")
    return found


def region(value: object) -> tuple[float, ...]:
    found = numbers([word.rstrip("%") for word in words(value) if word != "%"])
    if (
        len(found) != 4
        or min(found[:2]) < 0
        or min(found[2:]) < 0.1
        or max(found[0] + found[2], found[1] + found[3]) > 100.001
    ):
        raise Unreadable("Give x,y,width,height in percent of the image, and inside it, such as 25,10,50,80.")
    if max(found) <= 1:
        raise Unreadable("Give percent, not fractions: 25,10,50,80.")
    return found


def portion(value: object) -> Portion:
    match = re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7}))?/([0-9]{1,7})", str(value).replace(" ", ""))
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= int(match[3]):
        raise Unreadable("Give portions of the samples: 1/4 is the first of four, and 2-4/4 the rest.")
    return Portion(int(match[1]), int(match[2] or match[1]), int(match[3]))


def frames(value: object) -> int | tuple[Position, ...]:
    """Parse --frames. One whole number is a count; otherwise each is a position: 20%, 1.5s, 1:30, or a frame number."""
    given = words([re.sub(r"\s+(?=%|s\b)", "", str(each)) for each in _several(value)])
    listed = isinstance(value, list | tuple) and not isinstance(value[0] if value else "", str)
    if len(given) == 1 and given[0].isdigit() and not listed:
        return whole(1, 10**6)(given[0])
    positions = []
    for word in given or [""]:
        match = re.fullmatch(r"(?:([0-9]{1,4}):)?([0-9]{1,9}(?:\.[0-9]+)?)(%|s)?", word)
        if (
            match is None
            or ("." in match[2] and not (match[1] or match[3]))
            or (match[3] == "%" and float(match[2]) > 100)
        ):
            raise Unreadable("Give a count, such as 8, or positions: 20%,50%,80% or 1.5s,3s or the frames 0,100,200.")
        unit: Literal["percent", "seconds", "frames"]
        unit = "percent" if match[3] == "%" else "seconds" if match[3] or match[1] else "frames"
        positions.append(Position(60 * int(match[1] or 0) + float(match[2]), unit))
    return tuple(positions)


# The path arguments of the public functions.

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


def as_paths(values: Paths | None) -> tuple[str, ...]:
    if values is None:
        return ()
    return (os.fspath(values),) if isinstance(values, str | os.PathLike) else tuple(os.fspath(each) for each in values)
