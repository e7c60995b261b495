"""How often the default limits pass a sound runtime, and how often they fail one with a planted fault.

Every TFLite model of the corpus that a CPU can run gets the corpus photos, or generated data if it takes no picture.
Beside our verdicts stands what a script of one's own would say: np.allclose against the reference kernels.
"""

import os
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from common import CORPUS

import edgeproof

EVERYWHERE = ("swapped-channels", "wrong-zero-point", "corrupted-layer", "zeros")
WITH_PLACES = ("ssd", "movenet", "deeplab")
TOLERANCES = (1e-5, 1e-2, 1e-1, 1)


def install_planted_runtime(site: Path) -> None:
    info = site / "planted-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[edgeproof.runtimes]\nplanted = planted_runtime\n")
    folder = str(Path(__file__).with_name("planted"))
    sys.path += [str(site), folder]
    os.environ["PYTHONPATH"] = folder


def all_close(result: edgeproof.Result, row: edgeproof.Row, tolerance: float) -> bool:
    ours, reference = (np.load(Path(result.folder, each.outputs)) for each in (row, result.rows[-1]))
    return all(np.allclose(ours[name], reference[name], rtol=tolerance, atol=tolerance) for name in reference)


def main() -> None:
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        install_planted_runtime(Path(scratch))
        for file in sorted((CORPUS / "tflite").glob("*.tflite")):
            model = edgeproof.inspect(file)
            if model.compiled_for:
                continue
            shape = model.inputs[0].shape or ()
            coloured = len(model.inputs) == 1 and shape[-1] == 3
            faults = [*EVERYWHERE, *["shifted"] * file.name.startswith(WITH_PLACES)] * coloured
            routes = ["litert:cpu", *(f"planted:cpu,fault={fault}" for fault in faults), "litert:reference"]
            inputs = CORPUS / "images" if len(shape) > 2 else None
            result = edgeproof.run(file, on=routes, inputs=inputs, runs=0, out=Path(scratch, file.stem))
            for name, row in zip(["sound", *faults], result.rows[:-1], strict=True):
                verdict = row.verdict if row.status == "ok" else row.status
                verdicts[name][verdict] += 1
                for tolerance in TOLERANCES:
                    peer = f"np.allclose at {tolerance:g}, {'sound' if name == 'sound' else 'planted'}"
                    verdicts[peer]["pass" if all_close(result, row, tolerance) else "fail"] += 1
                if verdict != ("pass" if name == "sound" else "fail"):
                    print(
                        f"{file.name}, {name}: {verdict}; {row.checks.runtime and row.checks.runtime.summary}",
                        flush=True,
                    )
    for name, counts in verdicts.items():
        print(f"{name}: {', '.join(f'{count} {verdict}' for verdict, count in counts.most_common())}")


if __name__ == "__main__":
    main()
