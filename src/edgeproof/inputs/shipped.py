"""What a model ships with: the files that exporters leave beside it, on a hub too."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeproof.errors import Refusal
from edgeproof.formats.downloads.cache import beside, hub_file, is_remote
from edgeproof.formats.downloads.download import fetch
from edgeproof.progress import Progress, no_progress
from edgeproof.textfile import read_text

# All that is ever looked for, so that a job for a cluster can take them along.
SIDE_FILES = (
    "config.json",
    "genai_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "metadata.yaml",
    "inference.yml",
)
FORMAT_FOLDERS = ("onnx", "openvino", "tflite")
MOST_MIB = 64


class Shipped:
    """The side files of one model, each looked up once. `source` is the model's path, URL or name on the hub."""

    def __init__(self, source: str, progress: Progress = no_progress) -> None:
        self.source, self.progress = source, progress
        self._found: dict[str, Path | None] = {}

    @property
    def used(self) -> list[Path]:
        """The files that were looked for and found."""
        return list(filter(None, self._found.values()))

    def file(self, name: str) -> Path | None:
        """Return the file beside the model or, where that lies in a folder named for its format, the one above."""
        assert name in SIDE_FILES
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: str) -> Path | None:
        source = self.source
        if is_remote(source) and not hub_file(source):
            return None
        nested = Path(source if is_remote(source) else os.path.abspath(source)).parent.name in FORMAT_FOLDERS
        for place in (name, f"../{name}") if nested else (name,):
            with suppress(Refusal):
                if (file := fetch(beside(source, place), self.progress).path).is_file():
                    return file
        return None

    def config(self, name: str) -> dict[str, Any]:
        """Return a JSON side file's settings, or none if it is absent. A damaged one is refused."""
        if (file := self.file(name)) is None:
            return {}
        try:
            found = json.loads(read_text(file, MOST_MIB))
        except (ValueError, RecursionError) as error:
            raise Refusal(
                f"{file}, which lies beside the model, is not valid JSON: {error}.", "Download it again, or remove it."
            ) from None
        return found if isinstance(found, dict) else {}
