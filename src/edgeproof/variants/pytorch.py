"""PyTorch sources: finds the interpreter that has PyTorch, and has it describe a source."""

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from edgeproof.analysis.naming import group_name
from edgeproof.errors import Refusal, listing, plural
from edgeproof.formats.downloads.cache import require_hash
from edgeproof.formats.downloads.download import Fetched
from edgeproof.formats.downloads.pretrained import Pretrained, fetch_pretrained
from edgeproof.formats.read import require_pt2, sha256_of
from edgeproof.formats.torch import SCHEMA, SCRIPT, SUFFIX, Description, kind_of
from edgeproof.inputs.image_configs import transformers
from edgeproof.inputs.image_configs.base import Unusable
from edgeproof.inputs.shipped import Shipped
from edgeproof.notes import Note
from edgeproof.plugins import named_interpreter, user_interpreters
from edgeproof.progress import Announcement, Progress
from edgeproof.variants import cache
from edgeproof.variants.converter import Converter, NotMade
from edgeproof.worker import missing, runtimes

TOOL = "from_torch"
VARIABLE = "EDGEPROOF_TORCH_PYTHON"
ASKING_SECONDS = 60


@dataclass(frozen=True)
class Interpreter:
    python: str
    versions: dict[str, str]
    # The start of the command that installs a package there.
    pip: str

    def lacks(self, packages: Sequence[str]) -> list[str]:
        return [name for name in packages if name not in self.versions]

    def advice(self, packages: Sequence[str]) -> str:
        return missing.advice(" ".join([self.pip, *packages]))


def examine(python: str, progress: Progress) -> Interpreter:
    """Return what an interpreter has installed. It imports none of it. Raises NotMade."""
    with Converter(TOOL, progress, python) as tool:
        return Interpreter(python, **tool.call("Looking for PyTorch", "environment", ASKING_SECONDS))


def _interpreters(script: Path | None, progress: Progress) -> Iterator[Interpreter]:
    if named := os.environ.get(VARIABLE):
        try:
            yield examine(named_interpreter(named, VARIABLE), progress)
        except NotMade as reason:
            cause = str(reason).removeprefix("The converter crashed. ").rstrip(".")
            raise Refusal(f"{VARIABLE} names {named}, which cannot be used: {cause}.", "Fix or unset it.") from None
        return
    for python in (sys.executable, *(python for python, _ in user_interpreters(script))):
        try:
            yield examine(python, progress)
        except NotMade:  # It is too old, or has no NumPy, and so has no PyTorch that we could use.
            continue


def _choose_interpreter(source: str, needed: Sequence[str], script: Path | None, progress: Progress) -> Interpreter:
    """Return the first interpreter that has the packages, or refuse with the command for the likeliest one."""
    tried = []
    for each in _interpreters(script, progress):
        if not each.lacks(needed):
            return each
        tried.append(each)
    ours = Interpreter(sys.executable, {}, missing.pip_command())
    best = min(tried, key=lambda each: "torch" not in each.versions, default=ours)
    raise Refusal(
        f"{source} needs {' and '.join(best.lacks(needed))}, which {best.python} lacks.",
        f"{VARIABLE} can name another interpreter. {best.advice(best.lacks([*needed, 'onnx', 'onnxscript']))}",
    )


def loader_hash() -> str:
    """Return the hash of our code that builds a module, on which all that is cached of one depends."""
    return "".join(
        sha256_of(Path(runtimes.__file__).with_name(name)) for name in ("torch_modules.py", "torch_cache.py")
    )


def describe(source: str, progress: Progress, sha256: str | None) -> Fetched:
    if kind_of(source) in ("repository", "folder"):
        return _describe_pretrained(source, progress, sha256)
    script = SCRIPT.fullmatch(source)
    given = script["file"] if script else source
    file = Path(os.path.abspath(given))
    if not file.is_file():
        raise Refusal(f"{given} does not exist.", "Check the path.")
    if not script:
        require_pt2(Path(given))
    hashes = {file.name: sha256_of(file)}
    require_hash(given, hashes[file.name], sha256)
    python = _choose_interpreter(source, ["torch"], file, progress)
    how = {"kind": "script", "function": script["function"]} if script else {"kind": "pt2"}
    why = "is a Python function" if script else "can hold pickled objects"
    warning = Note("runs-code", f"{source} {why}, so loading it runs code. It runs in {python.python}.")
    progress(Announcement(warning.message), 0)
    described = _Describer(source, how | {"path": str(file)}, python, hashes, file.stat().st_size, [warning], progress)
    return Fetched(described.script() if script else described.files(), given)


def _describe_pretrained(source: str, progress: Progress, sha256: str | None) -> Fetched:
    found = fetch_pretrained(source, progress)
    require_hash(source, found.hashes[found.weights[0]], sha256)
    python = _choose_interpreter(source, ["torch", found.library], None, progress)
    how: dict[str, Any] = {"kind": found.library, "path": str(found.folder), "weights": found.weights}
    if found.library == "transformers":
        how["image_size"] = _image_size(found, progress)
    notes = []
    if (stored := found.settings.get("dtype") or found.settings.get("torch_dtype")) in ("float16", "bfloat16"):
        notes.append(Note("torch-loading", f"Its weights are stored as {stored}, and are loaded and run as float32."))
    size = sum((found.folder / name).stat().st_size for name in found.weights)
    described = _Describer(source, how, python, found.hashes, size, notes, progress)
    return Fetched(described.files(), found.config.source, found.config.revision)


def _image_size(found: Pretrained, progress: Progress) -> tuple[int, int] | None:
    """Return the height and the width that the model's processor gives every image, if it has one such size."""
    if "vocab_size" in found.settings:
        return None
    shipped = Shipped(found.config.source, progress)
    settings = shipped.config("processor_config.json").get("image_processor")
    settings = settings or shipped.config("preprocessor_config.json")
    if not settings or not isinstance(settings, dict):
        return None
    try:
        framing = transformers.read(settings, "", found.settings.get("model_type")).framing
    except Unusable:
        return None
    return framing.made_for[::-1] if framing and framing.made_for else None


@dataclass(frozen=True)
class _Describer:
    name: str
    source: dict[str, Any]
    interpreter: Interpreter
    hashes: dict[str, str]
    size: int
    notes: list[Note]
    progress: Progress

    def files(self) -> Path:
        """Return the description of a source whose files say everything, so that PyTorch runs only once for them."""
        made_from = {"source": self.source, "sha256": self.hashes, "notes": self.notes}
        return self._cached(made_from, None)

    def script(self) -> Path:
        """Return the description of a function. It always runs, since it may read files that we cannot see."""
        text = self._describe()
        return self._cached({"description": hashlib.sha256(text).hexdigest()}, text)

    def _cached(self, made_from: dict[str, Any], text: bytes | None) -> Path:
        setting = {"python": self.interpreter.python, "versions": self.interpreter.versions, "loader": loader_hash()}
        name = group_name([self.name if kind_of(self.name) == "repository" else os.path.abspath(self.name)])
        made_from = {"schema": SCHEMA} | made_from | setting
        return cache.obtain_file(made_from, name + SUFFIX, lambda out: out.write_bytes(text or self._describe()))

    def _describe(self) -> bytes:
        python = self.interpreter
        try:
            with Converter(TOOL, self.progress, python.python) as tool:
                facts = tool.call(f"Loading {self.name} in PyTorch", "describe", None, source=self.source)
        except NotMade as reason:
            facts = {"problem": str(reason), "fix": f"Check that PyTorch loads it in {python.python}."}
        if "problem" in facts:
            raise Refusal(f"Cannot load {self.name}. {facts['problem']}", facts["fix"])
        hashes, size = self.hashes, self.size
        if self.source["kind"] == "script":
            folder = Path(self.source["path"]).parent
            imported = {Path(f).relative_to(folder).as_posix(): sha256_of(Path(f)) for f in facts["imported"]}
            hashes, size = {"weights": facts["weights"]} | hashes | imported, size + facts["weight_bytes"]
        ours = {"source": self.source, "python": python.python, "versions": python.versions, "bytes": size}
        notes = msgspec.to_builtins(self.notes + _notes(facts))
        return msgspec.json.encode(msgspec.convert(facts | ours | {"hashes": hashes, "notes": notes}, Description))


def _notes(facts: dict[str, Any]) -> list[Note]:
    notes = []
    if facts["only_encoder"]:
        message = "The model has an encoder and a decoder. Only its encoder is run, checked and exported."
        notes.append(Note("encoder-only", message))
    if unused := facts["unused"]:
        count = f"{len(unused)} {plural('tensor', len(unused))}"
        message = f"The class that config.json names has no place for {count} of the checkpoint: {listing(unused, 3)}."
        notes.append(Note("torch-loading", message))
    if facts["fixed"]:
        message = f"The module refused every other size of {listing(facts['fixed'])} that was tried, so that is fixed."
        notes.append(Note("torch-loading", message))
    if place := facts["value_read"]:
        message = f"The module reads a tensor's value in Python ({place}), as an `if` does. A trace would lose that."
        notes.append(Note("python-branch", message))
    return notes
