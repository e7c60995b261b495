"""One function a command: flags in, output and an exit code out."""

from argparse import Namespace
from collections.abc import Callable

from edgeproof import api
from edgeproof.cli import output, values
from edgeproof.models.diagnosis import SUFFIXES
from edgeproof.render import terminal
from edgeproof.result import Result
from edgeproof.routes import parse_threads


def run(flags: Namespace) -> int:
    # Flags that take several values also swallow the models that follow them.
    for words in (flags.inputs, flags.mean, flags.std, flags.threads):
        models = [word for word in words if word.lower().endswith(tuple(SUFFIXES))]
        words[:] = [word for word in words if word not in models]
        flags.models += models
    return _measure(
        lambda progress: api.run(
            *flags.models,
            on=flags.on,
            inputs=flags.inputs,
            shapes=values.shapes(flags.shape),
            signature=flags.signature,
            normalize=flags.normalize,
            mean=values.numbers("--mean", flags.mean),
            std=values.numbers("--std", flags.std),
            bgr=flags.bgr,
            threads=parse_threads(values.words(flags.threads) if flags.threads else [1]),
            budget=flags.budget,
            runs=flags.runs,
            warmup=flags.warmup,
            timeout=flags.timeout,
            seed=flags.seed,
            out=flags.out,
            progress=progress,
        ),
        flags.json,
        flags.strict,
    )


def demo(flags: Namespace) -> int:
    return _measure(lambda progress: api.demo(budget=flags.budget, out=flags.out, progress=progress), flags.json)


def report(flags: Namespace) -> int:
    result = api.report(flags.run)
    if flags.json or flags.format == "text":
        output.show(result, terminal.result_lines, flags.json)
    else:
        output.show_document(api.export(result, flags.format))
    return 0


def inspect(flags: Namespace) -> int:
    model = api.inspect(flags.model, shapes=values.shapes(flags.shape), signature=flags.signature)
    output.show(model, terminal.model_lines, flags.json)
    return 0


def doctor(flags: Namespace) -> int:
    with output.progress() as progress:
        health = api.doctor(on=flags.on, progress=progress)
    output.show(health, terminal.health_lines, flags.json)
    return 0 if any(route.status == "ok" for route in health.routes) else 1


def _measure(work: Callable[[api.Progress], Result], json: bool, strict: bool = False) -> int:
    try:
        with output.progress() as progress:
            result = work(progress)
    except api.Interrupted as interrupted:
        output.show(interrupted.result, terminal.result_lines, json)
        return 130
    output.show(result, terminal.result_lines, json)
    if strict:
        return int(any(row.status != "ok" or row.verdict != "pass" for row in result.rows))
    return int(all(row.status != "ok" or row.verdict == "fail" for row in result.rows))
