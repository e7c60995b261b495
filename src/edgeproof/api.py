"""The Python API. Each command is a thin layer over one of these functions."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from edgeproof import example, store
from edgeproof.analysis.analyze import analyze
from edgeproof.errors import Refusal, suggest
from edgeproof.execute.doctor import examine
from edgeproof.execute.run import execute
from edgeproof.inputs.slots import make_slots
from edgeproof.models.description import Model
from edgeproof.models.read import read_model, require_signature
from edgeproof.plan import GroupPlan, Inputs, Plan, Timing
from edgeproof.render import csv, markdown, terminal
from edgeproof.result import Health, Result

PathLike = str | os.PathLike[str]
Progress = Callable[[str, float], None]
ExportFormat = Literal["text", "json", "markdown", "csv", "calls"]

DEMO_PICTURES = 64


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a run. `result` has what was measured until then."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def run(
    *models: PathLike | Sequence[PathLike],
    on: str | Sequence[str] = (),
    inputs: PathLike | Sequence[PathLike] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    normalize: str | None = None,
    mean: float | Sequence[float] = (),
    std: float | Sequence[float] = (),
    bgr: bool = False,
    threads: int | Sequence[int] = 1,
    budget: float | None = None,
    runs: int | None = None,
    warmup: int | None = None,
    timeout: float = 120.0,
    seed: int = 0,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> Result:
    """Check and time variants of one model; the first is the baseline.

    The arguments are the flags of `edgeproof run`. `progress` is called with what is being done and the share
    of it that is done. Raises `Refusal` for a request that cannot be carried out, and `Interrupted` on Ctrl-C.
    """
    group = GroupPlan(
        variants=tuple(path for each in models for path in _texts(each)),
        routes=_texts(on),
        threads=(threads,) if isinstance(threads, int) else tuple(threads),
        inputs=Inputs(_texts(inputs), _shapes(shapes), normalize, _numbers(mean), _numbers(std), bgr),
        signature=signature,
    )
    plan = Plan((group,), Timing(budget, runs, warmup, timeout), seed)
    folder, interrupted = execute(plan, None if out is None else Path(out), progress or _no_progress)
    result = report(folder)
    store.write_result(result)
    if interrupted:
        raise Interrupted(result)
    return result


def demo(*, budget: float | None = None, out: PathLike | None = None, progress: Progress | None = None) -> Result:
    """Run the bundled shape classifier, as fp32 and int8 TFLite and as ONNX, on freshly drawn pictures."""
    with example.picture_folder(DEMO_PICTURES) as (folder, _):
        files = (example.TFLITE, example.TFLITE_INT8, example.ONNX)
        return run(*files, inputs=folder, budget=budget, out=out, progress=progress)


def report(run: PathLike) -> Result:
    """The result of an earlier run, worked out again from its folder."""
    record = store.read_record(Path(run))
    try:
        return analyze(record)
    except (LookupError, ValueError, ArithmeticError) as error:
        raise Refusal(f"The record in {run} is damaged: its parts do not fit together.", "Run again.") from error


def export(result: Result, format: ExportFormat = "text") -> str:
    """A result as text, JSON, Markdown, CSV with a line a row, or ("calls") CSV with a line a call."""
    writers: dict[str, Callable[[Result], str]] = {
        "text": terminal.result_text,
        "json": lambda result: store.to_json(result).decode(),
        "markdown": markdown.result_markdown,
        "csv": csv.summary,
        "calls": lambda result: csv.calls(store.read_record(Path(result.folder))),
    }
    if format not in writers:
        raise Refusal(f"There is no format {format!r}.", suggest(format, writers))
    return writers[format](result)


def inspect(
    model: PathLike, *, shapes: Mapping[str, Sequence[int]] | None = None, signature: str | None = None
) -> Model:
    """What a model file holds. No runtime is loaded. `shapes` settles open sizes, so that MACs can be counted."""
    found = read_model(os.fspath(model), signature)
    require_signature([found], signature)
    if not shapes:
        return found
    ports = [slot.baseline for slot in make_slots([found], _shapes(shapes))]
    return read_model(found.path, signature, {port.tensor.name: port.sizes for port in ports if not port.open})


def doctor(*, on: str | Sequence[str] = (), progress: Progress | None = None) -> Health:
    """Compute on every route, or on those named, and say how to get the ones that are missing."""
    return examine(_texts(on), progress or _no_progress)


def _no_progress(doing: str, share: float) -> None:
    pass


def _texts(values: PathLike | Sequence[PathLike]) -> tuple[str, ...]:
    return (os.fspath(values),) if isinstance(values, str | os.PathLike) else tuple(os.fspath(each) for each in values)


def _numbers(values: float | Sequence[float]) -> tuple[float, ...]:
    return tuple(map(float, [values] if isinstance(values, int | float) else values))


def _shapes(shapes: Mapping[str, Sequence[int]] | None) -> dict[str, tuple[int, ...]]:
    return {name: tuple(map(int, shape)) for name, shape in (shapes or {}).items()}
