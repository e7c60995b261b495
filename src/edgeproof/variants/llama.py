"""llama.cpp's quantizer and tokenizers on this machine. A route of ggml says which library."""

from pathlib import Path
from typing import Any

from edgeproof.errors import Refusal
from edgeproof.formats.description import Model
from edgeproof.progress import Progress
from edgeproof.schema.plan import Route
from edgeproof.variants import cache
from edgeproof.variants.converter import Converter, NotMade


def quantize(model: Model, precision: str, name: str, route: Route, progress: Progress, limit: float | None) -> Path:
    """Return a GGUF file in another precision, made by llama.cpp or taken from the cache. Raises NotMade."""
    with Llama(route, progress) as llama:

        def write(out: Path) -> None:
            llama.call(f"Making {name}", "convert", limit, path=model.path, out=str(out), precision=precision)

        version = llama.call("Looking for llama.cpp", "version", limit)
        made_from = {"sha256": list(model.hashes.values()), "precision": precision, "by": version}
        return cache.obtain_file(made_from, name, write)


class Llama(Converter):
    def __init__(self, route: Route, progress: Progress) -> None:
        super().__init__("for_gguf", progress, route.python)
        self._library = route.options.get("library")

    def call(self, doing: str, function: str, limit: float | None, **arguments: object) -> Any:
        """Raises a Refusal if the library is missing."""
        try:
            return super().call(doing, function, limit, library=self._library, **arguments)
        except NotMade as reason:
            if not str(reason).startswith("Unavailable: "):
                raise
            raise Refusal("A GGUF file needs llama.cpp on this machine.", str(reason).partition(" ")[2]) from None
