"""Where uploaded files lie: uploads/BATCH/ROLE/PATH. Files that are picked together share a batch."""

import os
import re
import secrets
import shutil
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from edgeproof.errors import Refusal
from edgeproof.schema import store

FOLDER = "uploads"
BATCH = "[0-9a-f]{8}"
# What the user added a file as. A file directly in its batch has no role, and goes by its suffix.
MODEL, INPUTS, LABELS = ROLES = ("model", "inputs", "labels")
PLAIN_NAME = re.compile(r'[^./\\:*?"<>|\0-\x1f][^/\\:*?"<>|\0-\x1f]*')
MOST_NAME_BYTES = 200
MOST_DEPTH = 12


class TooLarge(Refusal):
    pass


class Uploads:
    def __init__(self, home: Path, most_bytes: int) -> None:
        self.folder, self.most_bytes = home / FOLDER, most_bytes

    def batch(self, name: str) -> Path:
        if not re.fullmatch(BATCH, name):
            raise FileNotFoundError(name)
        return self.folder / name

    def batches(self) -> list[Path]:
        """Return the stored batches, oldest first."""
        found = [each for each in self.folder.glob("*") if re.fullmatch(BATCH, each.name) and each.is_dir()]
        return sorted(found, key=lambda each: each.stat().st_mtime_ns)

    async def save(self, batch: str, name: str, stated_bytes: int, chunks: AsyncIterator[bytes]) -> None:
        """Store one file whole, or not at all. `name` may have folders."""
        parts = name.split("/")
        if len(parts) > MOST_DEPTH or not all(map(_is_plain, parts)):
            raise Refusal(f"{name[:80]!r} cannot be a file's name here.", "Rename it, without special signs.")
        place = self.batch(batch).joinpath(*parts)
        self._require_small(place, stated_bytes)
        # Hidden until it is whole, so that a restart never offers half a file.
        draft = place.with_name(f".{secrets.token_hex(8)}.part")
        with store.writing(place.parent):
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.exists():
                raise Refusal(f"{place.name} is already in this upload.", "Add it again on its own.")
            if stated_bytes > shutil.disk_usage(place.parent).free // 2:
                raise Refusal(f"{place.name} would fill the disk.", "Free some space, or remove earlier uploads.")
            try:
                with draft.open("xb") as file:
                    async for chunk in chunks:
                        self._require_small(place, file.tell() + len(chunk))
                        file.write(chunk)
                draft.rename(place)
            finally:
                draft.unlink(missing_ok=True)

    def _require_small(self, place: Path, size: int) -> None:
        if size > self.most_bytes:
            raise TooLarge(
                f"{place.name} is over {self.most_bytes // 10**6:,} MB.",
                "Start the app with it instead: `edgeproof serve FILE`.",
            )

    def move(self, file: Path, place: Path) -> None:
        with store.writing(self.folder):
            place.parent.mkdir(parents=True, exist_ok=True)
            file.rename(place)
        self._prune(file.parent)

    def delete(self, place: Path) -> None:
        """Delete an uploaded file or folder."""
        with store.writing(self.folder):
            if place.is_dir() and not place.is_symlink():
                shutil.rmtree(place)
            else:
                place.unlink(missing_ok=True)
        self._prune(place.parent)

    def _prune(self, folder: Path) -> None:
        with suppress(OSError):  # It ends at the first folder that is not empty.
            while Path(os.path.abspath(self.folder)) in Path(os.path.abspath(folder)).parents:
                folder.rmdir()
                folder = folder.parent


def _is_plain(name: str) -> bool:
    return bool(PLAIN_NAME.fullmatch(name)) and len(name.encode()) <= MOST_NAME_BYTES


def role_and_name(file: Path, batch: Path) -> tuple[str, str]:
    """Return what a file was added as, or "", and the path that the user knows it by."""
    first, *rest = Path(os.path.abspath(file)).relative_to(os.path.abspath(batch)).parts
    return (first, "/".join(rest)) if first in ROLES and rest else ("", "/".join([first, *rest]))


def without_storage(text: str, home: Path) -> str:
    """Return a message with uploads under the names that the user knows them by."""
    homes = "|".join(re.escape(str(each / FOLDER)) for each in (home.absolute(), home))
    return re.sub(rf"(?:{homes})[/\\]{BATCH}[/\\](?:(?:{'|'.join(ROLES)})[/\\])?", "", text)
