"""Scores `inspect --for edgetpu` against the files that the real compiler made, operator by operator."""

import sys
from pathlib import Path

import edgeproof
from edgeproof.formats.tflite.reader import operators_of


def score(twin: Path) -> tuple[int, int, int]:
    """The plain model's operators, those that stayed on the CPU, and those that were predicted rightly."""
    plain = twin.with_name(twin.name.replace("_edgetpu", ""))
    stayed = {op.outputs[0].name for op in operators_of(twin) if op.type != "edgetpu-custom-op"}
    truth = [op.outputs[0].name in stayed for op in operators_of(plain)]
    refused = {index for each in edgeproof.inspect(plain, target="edgetpu").refused for index in each.operators}
    return len(truth), sum(truth), sum(on_cpu == (index in refused) for index, on_cpu in enumerate(truth))


def main() -> None:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/corpus/tflite")
    for file in sorted(folder.glob("*_edgetpu.tflite")):
        print("{}: {} operators, {} on the CPU, {} predicted rightly".format(file.name, *score(file)))


if __name__ == "__main__":
    main()
