"""Text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from edgeproof.errors import Refusal

MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


def read_text(path: str | Path, most_mib: int) -> str:
    """In any usual encoding, with every line ending as a line feed."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(most_mib * 2**20 + 1)
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > most_mib * 2**20:
        raise Refusal(f"{path} is larger than {most_mib} MiB, the limit for such a file.", "Split it.")
    encoding = next((name for mark, name in MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        fix = "Save the sheet as CSV." if data.startswith((b"PK", b"\xd0\xcf")) else "Save it as UTF-8 text."
        raise Refusal(f"{path} is not a text file.", fix)
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
