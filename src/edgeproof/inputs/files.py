"""The files in a folder, in the order that a person expects."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from edgeproof.errors import Refusal

CLUTTER = re.compile(r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini", re.I)


def natural_order(name: str) -> list[str]:
    """So that frame2 comes before frame10."""
    return [part.zfill(24) if k % 2 else part.lower() for k, part in enumerate(re.split(r"([0-9]+)", name))] + [name]


def files_in(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """A file itself, or what a folder and its subfolders hold."""
    if not path.is_dir():
        yield str(path)
        return
    if path.resolve() in above:  # A link back up.
        return
    try:
        names = sorted(os.listdir(path), key=natural_order)
    except OSError as error:
        raise Refusal(f"Cannot read the folder {path}: {error.strerror}.", "Check its permissions.") from None
    for entry in (os.path.join(path, name) for name in names if not CLUTTER.fullmatch(name)):
        if os.path.isdir(entry):
            yield from files_in(Path(entry), above | {path.resolve()})
        elif os.path.isfile(entry):
            yield entry
