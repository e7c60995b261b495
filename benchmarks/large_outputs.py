"""Peak memory and time of a run whose model has a large output, against the same model with a tiny one.

Memory is given as the excess over the tiny model's run, in multiples of one sample's output. The aim is 12 at most.
"""

import argparse
import json
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper
from scale import watched

from edgeproof.microbench.tflite_writer import Graph, options, serialize

TINY_BYTES = 100_000
CLASSES, VOCABULARY = 21, 32_000
# A builder writes a model with about this many bytes of output, and returns its file and the exact number.
Builder = Callable[[Path, float, bool], tuple[Path, int]]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def onnx_file(stem: Path, text: str, lossy: bool, w: np.ndarray, **constants: np.ndarray) -> Path:
    """Write a graph in ONNX's text form. A lossy file holds the weights `w` in int8."""
    if lossy:
        step = np.float32(np.abs(w).max() / 127)
        text = text.replace("{", "{ w = DequantizeLinear(steps, step)", 1)
        constants |= {"steps": np.rint(w / step).astype(np.int8), "step": step}
    else:
        constants["w"] = w
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    onnx.save(model, stem.with_suffix(".onnx"))
    return stem.with_suffix(".onnx")


def tensor(stem: Path, size: float, lossy: bool) -> tuple[Path, int]:
    side = math.isqrt(int(size / 4))
    text = f"(float[1,{side},1] x) => (float[1,{side},{side}] y) {{ y = MatMul(x, w) }}"
    return onnx_file(stem, text, lossy, noise(1, side)), 4 * side**2


def vector(stem: Path, size: float, lossy: bool) -> tuple[Path, int]:
    side = math.isqrt(int(size / 4))
    text = f"(float[1,{side},1] x) => (float[1,{side**2}] y) {{ table = MatMul(x, w) y = Flatten(table) }}"
    return onnx_file(stem, text, lossy, noise(1, side)), 4 * side**2


def _maps(stem: Path, size: float, lossy: bool, name: str, w: np.ndarray, zoom: int) -> tuple[Path, int]:
    side = max(16, math.isqrt(int(size / 4 / len(w))) // zoom)
    text = f"""(float[1,3,{side},{side}] x) => (float[1,{len(w)},{side * zoom},{side * zoom}] {name}) {{
        maps = Conv(x, w)
        {name} = Resize(maps, , zoom)
    }}"""
    file = onnx_file(stem, text, lossy, w, zoom=np.float32([1, 1, zoom, zoom]))
    return file, 4 * len(w) * (side * zoom) ** 2


def image(stem: Path, size: float, lossy: bool) -> tuple[Path, int]:
    return _maps(stem, size, lossy, "y", np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1) + noise(3, 3, 1, 1) / 20, 8)


def segmentation(stem: Path, size: float, lossy: bool) -> tuple[Path, int]:
    return _maps(stem, size, lossy, "segments", noise(CLASSES, 3, 1, 1), 16 if size > 1e6 else 2)


def language(stem: Path, size: float, lossy: bool) -> tuple[Path, int]:
    tokens = max(2, round(size / 4 / VOCABULARY))
    text = f"""(int64[1,{tokens}] input_ids) => (float[1,{tokens},{VOCABULARY}] logits) {{
        vectors = Gather(words, input_ids)
        logits = MatMul(vectors, w)
    }}"""
    return onnx_file(stem, text, lossy, noise(8, VOCABULARY), words=noise(VOCABULARY, 8)), 4 * tokens * VOCABULARY


def int8(stem: Path, size: float, lossy: bool) -> tuple[Path, int]:
    """Scores of classes for each pixel, in TFLite. The second file has a coarser output."""
    graph, side, zoom = Graph(), 32, max(1, round(math.sqrt(size / CLASSES) / 32))
    grid = {"dtype": np.int8, "scale": 0.05 if lossy else 0.04}
    graph.inputs = [graph.tensor("x", (1, side, side, 3), np.int8, scale=1 / 255, zero_point=-128)]
    maps = graph.tensor("maps", (1, side, side, CLASSES), **grid)
    graph.outputs = [graph.tensor("segments", (1, side * zoom, side * zoom, CLASSES), **grid)]
    weights = graph.constant("w", np.rint(40 * noise(CLASSES, 1, 1, 3)).clip(-127, 127).astype(np.int8), scale=0.025)
    bias = graph.constant("b", np.zeros(CLASSES, np.int32), scale=0.025 / 255)
    graph.op("CONV_2D", [*graph.inputs, weights, bias], [maps], options("Conv2D", strideW=1, strideH=1), version=3)
    sides = graph.constant("sides", np.int32([side * zoom] * 2))
    graph.op("RESIZE_NEAREST_NEIGHBOR", [maps, sides], graph.outputs, options("ResizeNearestNeighbor"), version=2)
    stem.with_suffix(".tflite").write_bytes(serialize(graph))
    return stem.with_suffix(".tflite"), CLASSES * (side * zoom) ** 2


MODELS: dict[str, Builder] = {each.__name__: each for each in (tensor, vector, image, segmentation, language, int8)}


def measured(
    build: Builder, size: float, files: int, routes: list[str], scratch: Path
) -> tuple[np.ndarray, float, str]:
    """Return the MB of the output and of both peaks, the seconds, and what the run found."""
    built = [build(scratch / f"model{number}", size, bool(number)) for number in range(files)]
    on = [word for route in routes or ["litert:cpu" if build is int8 else "ort:cpu"] for word in ("--on", route)]
    code, seconds, *peaks = watched("run", *(file for file, _ in built), *on, "--runs", 3, "--out", scratch / "run")
    if not (scratch / "run/result.json").exists():
        raise SystemExit(f"The run of {build.__name__} ended with code {code}, and left no result.")
    rows = json.loads((scratch / "run/result.json").read_bytes())["rows"]
    shutil.rmtree(scratch / "run")
    return np.array([built[0][1] / 1e6, *peaks]), seconds, ", ".join(row["verdict"] or row["status"] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--files", nargs="+", type=int, choices=(1, 2), default=[1, 2], help="2 adds a lossy file")
    parser.add_argument("--on", nargs="+", default=[], help="routes, instead of the format's own runtime")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in chosen.models:
            for files in chosen.files:
                tiny, *_ = measured(MODELS[name], TINY_BYTES, files, chosen.on, Path(temporary))
                large, seconds, found = measured(
                    MODELS[name], chosen.megabytes * 1e6, files, chosen.on, Path(temporary)
                )
                own, together = (large - tiny)[1:] / large[0]
                print(
                    f"{name}{', with a lossy file' * (files - 1)}, {large[0]:.0f} MB: {seconds:.0f} s; the command "
                    f"{large[1]:.0f} MB ({own:.1f} x), with its workers {large[2]:.0f} MB ({together:.1f} x); {found}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
