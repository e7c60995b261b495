"""Converts an ONNX file with fixed shapes to ncnn, with pnnx."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TYPES = {"float32": "f32", "float64": "f64", "int64": "i64", "int32": "i32", "uint8": "u8", "int8": "i8"}
# The keys of an Input layer's sizes, by their number: w, h, d and c are 0, 1, 11 and 2.
SIZE_KEYS = {1: (0,), 2: (1, 0), 3: (2, 1, 0), 4: (2, 11, 1, 0)}


def convert(model: dict[str, Any], out: str, half: bool) -> None:
    program = importlib.metadata.distribution("pnnx").locate_file("pnnx/pnnx" + ".exe" * (sys.platform == "win32"))
    shapes = [f"{list(each['shape'])}{TYPES.get(each['dtype'], each['dtype'])}" for each in model["inputs"]]
    flags = [f"fp16={int(half)}", "inputshape=" + ",".join(shapes).replace(" ", "")]
    source = Path(model["path"])
    with tempfile.TemporaryDirectory(prefix="edgeproof-") as folder:
        for file in source.parent.glob(f"{source.name}.data"):
            shutil.copy(file, folder)
        # It writes eight files beside the one that it is given.
        shutil.copyfile(source, Path(folder, "m.onnx"))
        done = subprocess.run(
            [str(program), "m.onnx", *flags], cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
        layers, weights, example = (Path(folder, name) for name in ("m.ncnn.param", "m.ncnn.bin", "m_ncnn.py"))
        if not all(each.exists() for each in (layers, weights, example)):
            ending = "it crashed" if done.returncode < 0 else "it wrote no file"
            raise ValueError(": ".join([ending, *done.stderr.strip().splitlines()[-1:]]))
        Path(out).write_text(_described(layers.read_text(), example.read_text(), model), "utf-8", newline="\n")
        shutil.move(weights, Path(out).with_suffix(".bin"))


def _described(layers: str, example: str, model: dict[str, Any]) -> str:
    """Return the .param with its inputs' shapes, which pnnx leaves out, and with the source's names for its own."""
    names = {f"in{k}": each["tensor"] for k, each in enumerate(model["inputs"])}
    names |= {f"out{k}": name for k, name in enumerate(model["outputs"])}
    names = {own: re.sub(r"\s", "_", name)[-100:] for own, name in names.items()}
    lines = [line.split() for line in layers.splitlines()]
    for words in lines[2:]:
        blobs = slice(4, 4 + int(words[2]) + int(words[3]))
        if words[0] == "Input":
            shape = list(model["inputs"][int(words[4].removeprefix("in"))]["shape"])
            # Only its example program tells whether it took the batch axis away.
            batch = re.search(rf"Mat\({words[4]}\.numpy\(\), batch_index=(\d)\)", example)
            if batch and shape.pop(int(batch[1])) != 1:
                raise ValueError("ncnn takes one sample at a time, so the batch size must be 1")
            if len(shape) > len(SIZE_KEYS):
                raise ValueError(f"ncnn has no tensors with {len(shape)} axes")
            words[5:] = [f"{key}={size}" for key, size in zip(SIZE_KEYS[len(shape) or 1], shape or [1], strict=True)]
        # Its inner blobs have numbers, as a source's outputs may.
        words[blobs] = [names.get(name, name + "_" * (name in names.values())) for name in words[blobs]]
    return "".join(" ".join(words) + "\n" for words in lines)
