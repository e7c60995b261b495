"""The model files that a run offers for download: its winner, or the converted files that passed."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from edgeproof.app.library import Library
from edgeproof.app.offers import Variant as Offered
from edgeproof.app.offers import weights_of
from edgeproof.app.runs import own_files
from edgeproof.errors import Refusal
from edgeproof.formats.read import sha256_of
from edgeproof.inputs.files import files_in
from edgeproof.render.tables import kept_files
from edgeproof.schema.result import Result, Variant
from edgeproof.tuning.script import SAMPLE
from edgeproof.worker.system import cache_folder


@dataclass(frozen=True)
class Winner:
    variant: Variant
    # The row that it passed in, counted from 1.
    row: int
    file: Path
    # What came with it, such as a script that runs it.
    extras: list[Path]

    @property
    def model_files(self) -> list[Path]:
        return [self.file, *own_files(self.file.parent, weights_of(self.file))]

    def require_unchanged(self) -> None:
        if sha256_of(self.file) != self.variant.sha256:
            raise Refusal(f"{self.file.name} has changed since it was checked.", "Run again.")


def winners(result: Result, folder: Path, library: Library) -> list[Winner]:
    if result.anonymous or result.micro:
        return []
    if result.tuning:
        return list(_tuned(result, folder))
    return list(_converted(result, folder) if result.converted is not None else _best(result, library))


def _variant(result: Result, row: int) -> Variant:
    return result.groups[result.rows[row].group].variants[result.rows[row].variant or 0]


def _tuned(result: Result, folder: Path) -> Iterator[Winner]:
    tuning = result.tuning
    if tuning and tuning.file and result.best is not None:
        extras = own_files(folder, [folder / name for name in (tuning.script, tuning.plan, SAMPLE) if name])
        for file in own_files(folder, [folder / tuning.file]):
            yield Winner(_variant(result, result.best), result.best + 1, file, extras)


def _converted(result: Result, folder: Path) -> Iterator[Winner]:
    for path in kept_files(result):
        row = next((k for k, each in enumerate(result.rows) if each.model == path), None)
        # The run may have been moved since it stored the path.
        for file in own_files(folder, [folder.joinpath(*Path(path).parts[-2:])]):
            if row is not None and file.parent.resolve() != folder.resolve():
                extras = own_files(file.parent, [Path(each) for each in files_in(file.parent)])
                yield Winner(_variant(result, row), row + 1, file, extras)


def _best(result: Result, library: Library) -> Iterator[Winner]:
    """Yield each group's best file, if the run made it or the page offers it. A record may name any path."""
    offered = {os.path.abspath(library.words[key]) for key in library.all(Offered)}
    for group in result.groups:
        if group.best is None or (variant := _variant(result, group.best)).format == "torch":
            continue
        file = Path(variant.model)
        is_made = variant.recipe and own_files(Path(cache_folder(), "variants"), [file])
        if is_made or (os.path.abspath(file) in offered and file.is_file()):
            yield Winner(variant, group.best + 1, file, [])
