"""The zip archive at the end of a TFLite file, in which Ultralytics keeps its metadata."""

import ast
import json
import zipfile
import zlib
from contextlib import suppress

LARGEST = 2**20
MOST_FILES = 8


def metadata(path: str) -> dict[str, str]:
    """Return the first dict in the archive, in JSON or in Python's form, with its values as text as in ONNX."""
    damaged = (zipfile.BadZipFile, zlib.error, OSError, EOFError, NotImplementedError, RuntimeError, ValueError)
    with suppress(*damaged), zipfile.ZipFile(path) as archive:
        for entry in [each for each in archive.infolist() if each.file_size < LARGEST][:MOST_FILES]:
            text = archive.read(entry).decode("utf-8-sig", "replace").strip()
            for parse in (json.loads, ast.literal_eval) if text.startswith("{") else ():
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    if isinstance(found := parse(text), dict):
                        return {str(key): str(value) for key, value in found.items()}
    return {}
