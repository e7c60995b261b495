"""Text files that are edited in place: whatever is not changed keeps its bytes."""

import codecs
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edgeproof.store import writing
from edgeproof.textfile import read_text

ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (b"", "utf-8"),
)


@dataclass
class Document:
    """`text` has the file's own line endings. `before` is None for a new file."""

    path: Path
    text: str = ""
    before: str | None = None
    mark: bytes = b""
    encoding: str = "utf-8"
    end: str = ""

    @property
    def state(self) -> str:
        return "written" if self.before is None else "unchanged" if self.text == self.before else "edited"

    def encoded(self) -> bytes:
        return self.mark + (self.text + self.end).encode(self.encoding, _errors(self.encoding))


def _errors(encoding: str) -> str:
    return "surrogateescape" if encoding == "utf-8" else "replace"


def open_document(path: Path) -> Document:
    with writing(path):
        if not path.exists():
            return Document(path)
        read_text(path, 1)  # Refuses what is unreadable, huge or binary.
        data = path.read_bytes()
    mark, encoding = next(pair for pair in ENCODINGS if data.startswith(pair[0]))
    whole = data[len(mark) :].decode(encoding, _errors(encoding))
    text = whole.rstrip("\x1a")
    return Document(path, text, text, mark, encoding, whole[len(text) :])


def newline_of(text: str) -> str:
    found = re.search(r"\r\n|\r|\n", text)
    return found[0] if found else "\n"


def save(documents: Sequence[Document]) -> None:
    """No file is replaced until all are written beside their places, so a full disk changes none."""
    changed = [(each, Path(os.path.realpath(each.path))) for each in documents if each.state != "unchanged"]
    drafts = [target.with_name(f".{target.name}.{os.getpid()}") for _, target in changed]
    try:
        for (document, target), draft in zip(changed, drafts, strict=True):
            with writing(document.path):
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(document.encoded())
                if target.exists():
                    shutil.copymode(target, draft)
        for (document, target), draft in zip(changed, drafts, strict=True):
            with writing(document.path):
                draft.replace(target)
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()
