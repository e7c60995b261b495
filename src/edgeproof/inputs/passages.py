"""Cuts a text into passages of token ids, which a language model is checked and timed on."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.inputs.files import files_in
from edgeproof.inputs.slots import Array
from edgeproof.inputs.text import SUFFIXES
from edgeproof.inputs.text_files import MOST_MIB, read_text_file
from edgeproof.textfile import read_text

PROSE = (".txt", ".md", ".raw")
IDS = ".npy"
# Of a longer text, evenly spaced pieces of this many characters in all are read for each token that is checked.
CHARACTERS_A_TOKEN, PIECES = 100, 16


def text_files(paths: Sequence[str]) -> list[str] | None:
    """Return the files of text or of token ids among these paths, or None if the paths name other inputs."""
    known = {*PROSE, *SUFFIXES, IDS}
    found = [
        [f for f in files_in(Path(p)) if Path(f).suffix.lower() in known] if os.path.isdir(p) else [p] for p in paths
    ]
    files = [file for each in found for file in each]
    named = any("=" in file and not os.path.exists(file) for file in files)
    return None if named or not all(found) or any(Path(f).suffix.lower() not in known for f in files) else files


def read_ids(files: Sequence[str]) -> list[int]:
    found = []
    for file in files:
        try:
            values = np.load(file)
        except (OSError, ValueError, EOFError) as error:
            raise Refusal(
                f"Cannot read token ids from {file}: {error}.", "Give text, or ids from numpy.save."
            ) from None
        if values.dtype.kind not in "iu":
            raise Refusal(f"{file} holds {values.dtype} values, and not token ids.", "Give text, or whole numbers.")
        found += values.ravel().tolist()
    return found


def read_prose(files: Sequence[str], tokens: int) -> str:
    """Return the files' text, of which `tokens` will be checked. A table gives its column of text."""
    texts = []
    for file in files:
        if Path(file).suffix.lower() in PROSE:
            texts.append(read_text(file, MOST_MIB).strip())
        else:
            table = read_text_file(file)
            texts.append("\n".join(" ".join(table.texts(row)) for row in table.rows))
    text, piece = "\n\n".join(texts), CHARACTERS_A_TOKEN * tokens // PIECES
    if len(text) <= piece * PIECES:
        return text
    return "\n\n".join(text[k * len(text) // PIECES :][:piece] for k in range(PIECES))


@dataclass(frozen=True)
class Passages:
    """Token ids, a row for each passage: its prompt, and then the tokens that are fed one by one."""

    tokens: Array
    kind = "passage"

    @property
    def count(self) -> int:
        return len(self.tokens)

    def name(self, index: int) -> str:
        return f"passage {index + 1}"

    def read(self, index: int) -> Array:
        return self.tokens[index : index + 1]


def cut(start: Sequence[int], ids: Sequence[int], length: int, most_tokens: int) -> Passages:
    """Return evenly spaced passages of this length, each of which begins with the special tokens in `start`.

    A text that is too short for one is repeated.
    """
    room = length - len(start)
    whole = max(len(ids) // room, 1)
    count = min(whole, math.ceil(most_tokens / length))
    body = np.resize(np.array(ids, np.int32), (whole, room))[[k * whole // count for k in range(count)]]
    return Passages(np.hstack([np.tile(np.array(start, np.int32), (count, 1)), body]))
