"""Our values as JSON documents."""

from pathlib import Path

import msgspec

from edgeproof.result.run import Result


def to_json(value: object) -> bytes:
    if isinstance(value, Result) and value.anonymous:
        value = msgspec.structs.replace(value, folder=shown_folder(value))
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def shown_folder(result: Result) -> str:
    """Relative to the working folder where it lies inside that. Elsewhere, an anonymous result has only its name."""
    folder, here = Path(result.folder), Path.cwd()
    if folder.is_relative_to(here):
        return str(folder.relative_to(here))
    return folder.name if result.anonymous else str(folder)
