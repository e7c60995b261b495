"""The commands. Heavy modules are imported inside them, so that --help is quick."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Group, Parameter

import edgeproof
from edgeproof.cli import values

if TYPE_CHECKING:
    from edgeproof.result import Result

app = App(
    name="edgeproof",
    help="Find the fastest way to run a neural network, and prove that the answers are still right.",
    version=edgeproof.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)

DATA, TIMING, OUTPUT = (Group.create_ordered(name) for name in ("Inputs", "Timing", "Output"))
Json = Annotated[bool, Parameter(group=OUTPUT, help="Print one JSON document and nothing else.")]
Out = Annotated[Path | None, Parameter(group=OUTPUT, help="The run's folder. Default: a new one in edgeproof-runs.")]
Budget = Annotated[float | None, Parameter(group=TIMING, help="Seconds for timing; checks are never cut short.")]
On = Annotated[
    tuple[str, ...],
    Parameter(help="A route, such as litert:cpu or ort:cpu,threads=2; may be repeated. Default: all that apply."),
]
Shapes = Annotated[tuple[str, ...], Parameter(group=DATA, help="An input's open sizes: NAME=1x3x224x224.")]
Signature = Annotated[str | None, Parameter(group=DATA, help="The TFLite signature to use.")]
Numbers = Annotated[tuple[str, ...], Parameter(group=DATA, consume_multiple=True)]

MODEL_SUFFIXES = (".tflite", ".onnx", ".xml")


@app.command(sort_key=1)
def run(
    *models: str,
    on: On = (),
    inputs: Annotated[tuple[str, ...], Parameter(group=DATA, consume_multiple=True)] = (),
    shape: Shapes = (),
    signature: Signature = None,
    normalize: Annotated[str | None, Parameter(group=DATA, allow_leading_hyphen=True)] = None,
    mean: Numbers = (),
    std: Numbers = (),
    bgr: Annotated[bool, Parameter(group=DATA)] = False,
    seed: Annotated[int, Parameter(group=DATA)] = 0,
    threads: Annotated[tuple[str, ...], Parameter(group=TIMING)] = (),
    budget: Budget = None,
    runs: Annotated[int | None, Parameter(group=TIMING)] = None,
    warmup: Annotated[int | None, Parameter(group=TIMING)] = None,
    timeout: Annotated[float, Parameter(group=TIMING)] = 120.0,
    strict: Annotated[bool, Parameter(group=OUTPUT)] = False,
    out: Out = None,
    json: Json = False,
) -> int:
    """Time a model on each runtime, check its answers, and say which to use.

    Args:
        models: Variants of one model (.tflite, .onnx, .xml). The first is the baseline.
        inputs: Pictures, .npy or .npz files, or folders; NAME=PATH feeds one input. Default: generated data.
        normalize: Pixel values: unit (0..1), signed (-1..1), raw (0..255) or imagenet.
        mean: Subtracted from each pixel: one number, or one a channel.
        std: Divides each pixel, after the mean.
        bgr: Feed the channels as blue, green, red.
        seed: For generated data and the order of rounds.
        threads: Thread counts to sweep, such as 1,2. Default: 1.
        runs: Time exactly this many calls a candidate.
        warmup: Warm up each process with exactly this many calls.
        timeout: Seconds that a load or a call may take. Default: 120.
        strict: Exit with 1 unless every candidate passes.
    """
    # Flags that take several values also swallow the models that follow them.
    late = [word for word in (*inputs, *mean, *std) if word.lower().endswith(MODEL_SUFFIXES)]
    inputs, mean, std = (tuple(word for word in words if word not in late) for words in (inputs, mean, std))
    return _measure(
        lambda progress: edgeproof.run(
            *models,
            *late,
            on=on,
            inputs=inputs,
            shapes=values.shapes(shape),
            signature=signature,
            normalize=normalize,
            mean=values.numbers("--mean", mean),
            std=values.numbers("--std", std),
            bgr=bgr,
            threads=values.thread_counts(threads),
            budget=budget,
            runs=runs,
            warmup=warmup,
            timeout=timeout,
            seed=seed,
            out=out,
            progress=progress,
        ),
        json,
        strict,
    )


@app.command(sort_key=0)
def demo(*, budget: Budget = None, out: Out = None, json: Json = False) -> int:
    """Run a small bundled model; needs no files and no network."""
    return _measure(lambda progress: edgeproof.demo(budget=budget, out=out, progress=progress), json, strict=False)


@app.command(sort_key=2)
def report(
    run: Path,
    /,
    *,
    format: Annotated[Literal["text", "json", "markdown", "csv", "calls"], Parameter(group=OUTPUT)] = "text",
    json: Json = False,
) -> int:
    """Print an earlier run again, or export it.

    Args:
        run: The run's folder.
        format: csv has a line a row, and calls is CSV with a line a call.
    """
    from edgeproof.cli import output

    result = edgeproof.report(run)
    if json or format == "text":
        _show_result(result, json)
    else:
        output.show_document(edgeproof.export(result, format))
    return 0


@app.command(sort_key=3)
def inspect(model: str, /, *, shape: Shapes = (), signature: Signature = None, json: Json = False) -> int:
    """Show a model's inputs, outputs, true precision, operators, parameters and MACs.

    Args:
        model: A .tflite, .onnx or .xml file.
    """
    from edgeproof.cli import output
    from edgeproof.render.terminal import model_lines

    found = edgeproof.inspect(model, shapes=values.shapes(shape), signature=signature)
    output.show_either(found, model_lines, json)
    return 0


@app.command(sort_key=4)
def doctor(*, on: On = (), json: Json = False) -> int:
    """Compute on each route, and say how to get the missing ones."""
    from edgeproof.cli import output
    from edgeproof.render.terminal import health_lines

    with output.progress() as progress:
        health = edgeproof.doctor(on=on, progress=progress)
    output.show_either(health, health_lines, json)
    return 0 if any(route.status == "ok" for route in health.routes) else 1


def _measure(work: "Callable[[Callable[[str, float], None]], Result]", json: bool, strict: bool) -> int:
    from edgeproof.cli import output

    try:
        with output.progress() as progress:
            result = work(progress)
    except edgeproof.Interrupted as interrupted:
        _show_result(interrupted.result, json)
        return 130
    _show_result(result, json)
    if strict:
        return int(any(row.status != "ok" or row.verdict != "pass" for row in result.rows))
    return int(all(row.status != "ok" or row.verdict == "fail" for row in result.rows))


def _show_result(result: "Result", json: bool) -> None:
    from edgeproof.cli import output
    from edgeproof.render.terminal import result_lines

    output.show_either(result, result_lines, json)
