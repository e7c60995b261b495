"""Opens what the user names as a model: a file, which may be remote, or a PyTorch source. Exports the latter."""

import time
from pathlib import Path

import msgspec

from edgeproof.errors import listing
from edgeproof.formats.description import Model
from edgeproof.formats.downloads.download import Fetched, fetch_model
from edgeproof.formats.torch import Description, kind_of, read_description
from edgeproof.progress import Progress
from edgeproof.variants import cache, pytorch
from edgeproof.variants.converter import Converter, ConverterCrashed, NoTime, NotMade
from edgeproof.variants.maker import Made
from edgeproof.worker import scratch

# Each exporter, with its name for the user and the packages that it needs.
EXPORTERS = {"torchscript": ("TorchScript", ["onnx"]), "dynamo": ("torch.export", ["onnx", "onnxscript"])}
NO_TRACE = (
    "The module reads a tensor's value in Python ({}), so a trace would keep only the example's branch. "
    "Write that with torch.where or torch.cond, or return torch.jit.script(model)."
)


def fetch_source(source: str, progress: Progress, sha256: str | None = None) -> Fetched:
    """Return the file that `read_model` reads. For a PyTorch source, that is its description in the cache."""
    return (pytorch.describe if kind_of(source) else fetch_model)(source, progress, sha256)


def export_onnx(model: Model, progress: Progress, limit: float | None = None) -> Made:
    """Export a PyTorch source, and check the file at several shapes. `limit` is in seconds. Raises NotMade."""
    description = read_description(model.path)
    # By content: neither the source's place nor the way in which it was named changes the export.
    how = {key: value for key, value in description.source.items() if key != "path"}
    content = msgspec.structs.replace(description, source=how, python="", notes=[], operators=[], makers=[])
    made_from = {"export": msgspec.to_builtins(content), "loader": pytorch.loader_hash()}
    export = _Export(model.path, description, progress, limit)
    path, words = cache.obtain(made_from, f"{Path(model.path).stem}.onnx", export.write)
    return Made(str(path), "; ".join(words))


def _why_no_trace(description: Description) -> str:
    """Return why a trace may hold the example's branch alone, or "". No set of samples could show that harmless."""
    if description.value_read:
        return NO_TRACE.format(description.value_read)
    deciding = {"cond", "while_loop", *(["_local_scalar_dense"] if description.source["kind"] == "pt2" else [])}
    if deciding.intersection(description.operators):
        return "The module decides by a tensor's value, which a trace would lose."
    return ""


class _Export:
    def __init__(self, path: str, description: Description, progress: Progress, limit: float | None) -> None:
        self._path, self._description, self._progress = str(Path(path).absolute()), description, progress
        self._deadline = None if limit is None else time.monotonic() + limit

    def _left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def write(self, out: Path) -> list[str]:
        """Try each exporter until one gives a file that is right. Return what was done."""
        python, failures, lacking, crashed = self._description.python, [], list[str](), False
        # TorchScript's is several times quicker, and its graphs are plainer. A .pt2 file is torch.export's own.
        order = sorted(EXPORTERS, reverse=self._description.source["kind"] != "pt2")
        with scratch.folder() as folder, Converter(pytorch.TOOL, self._progress, python) as tool:
            for exporter in order:
                title, packages = EXPORTERS[exporter]
                if exporter == "torchscript" and (why := _why_no_trace(self._description)):
                    failures.append(why)
                    continue
                if absent := [name for name in packages if name not in self._description.versions]:
                    lacking += absent
                    continue
                try:
                    checked = self._attempt(tool, exporter, out, str(Path(folder, "cases.npz")))
                except NoTime:
                    raise
                except NotMade as reason:
                    failures.append(f"With {title}: {str(reason).rstrip('.')}.")
                    crashed |= isinstance(reason, ConverterCrashed)
                    for file in out.parent.iterdir():
                        file.unlink()
                else:
                    return [f"exported from PyTorch with {title}", checked]
        described = self._description
        if failures and described.source["kind"] == "script" and described.sizes and not _why_no_trace(described):
            failures.append("If the example's shapes will do, return {} as the function's third result.")
        if lacking := sorted(set(lacking)):
            advice = pytorch.examine(python, self._progress).advice(lacking)
            needs = "The other exporter needs" if failures else "It needs"
            failures.append(f"{needs} {' and '.join(lacking)}, which {python} lacks. {advice}")
        raise (ConverterCrashed if crashed else NotMade)(" ".join(["The export to ONNX failed.", *failures]))

    def _attempt(self, tool: Converter, exporter: str, out: Path, cases: str) -> str:
        """Export and check. Return at which shapes the file is right, or raise NotMade with those where it is not."""
        common = {"description": self._path, "cases": cases}
        tool.call(f"Exporting {out.name}", "export", self._left(), exporter=exporter, out=str(out), **common)
        # In our own interpreter, since the user's may lack ONNX Runtime.
        with Converter(pytorch.TOOL, self._progress) as runner:
            results = runner.call(f"Checking {out.name}", "compare", self._left(), path=str(out), **common)
        if wrong := {each["shapes"]: each["fault"].rstrip(".") for each in results if each["fault"]}:
            first = next(iter(wrong))
            raise NotMade(f"the file is wrong for inputs of {listing(wrong)}. At {first}, {wrong[first]}.")
        shapes = listing(dict.fromkeys(each["shapes"] for each in results))
        if self._description.random:
            return f"it draws random numbers, so only its outputs' shapes were compared with the module's, at {shapes}"
        return f"it matched the module on generated inputs of {shapes}"
