"""Our values as JSON documents."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from edgeproof.errors import Refusal
from edgeproof.result.run import Result

# JSON must escape only the controls below the space, but these steer a terminal too.
STEERING = re.compile(r"[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def to_json(value: object) -> bytes:
    if isinstance(value, Result) and value.anonymous:
        value = msgspec.structs.replace(value, folder=shown_folder(value))
    with _as_utf8():
        text = msgspec.json.format(msgspec.json.encode(value)).decode()
    return STEERING.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"


def to_lines(values: Iterable[object]) -> bytes:
    with _as_utf8():
        return msgspec.json.Encoder().encode_lines(values)


@contextmanager
def _as_utf8() -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        problem = f"The name {error.object} is not UTF-8, so it cannot be stored."
        raise Refusal(problem, "Rename that file or folder.") from None


def shown_folder(result: Result) -> str:
    """Relative to the working folder where it lies inside that. Elsewhere, an anonymous result has only its name."""
    folder, here = Path(result.folder), Path.cwd()
    if folder.is_relative_to(here):
        return str(folder.relative_to(here))
    return folder.name if result.anonymous else str(folder)
