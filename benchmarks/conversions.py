"""Counts the conversions that are right, by each bare converter and by `edgeproof convert`.

python benchmarks/conversions.py CORPUS BUILT FOLDER [NAME or FILE.onnx ...]

BUILT is a folder of tuning/build.py. Each file is judged here, without edgeproof: its own runtime runs a sample that
edgeproof has not seen, and ONNX Runtime runs the source. It needs scripts/install_converters.sh.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}

import numpy as np
import onnxruntime
from PIL import Image

CONVERTERS = Path(__file__).parents[1] / ".venv-converters"
SUFFIXES = {"tflite": ".tflite", "ncnn": ".param", "openvino": ".xml"}
TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}
# The worst output's relative L2 error that counts as right: for fp32, and for a source that rounds by itself.
RIGHT, RIGHT_IF_ROUNDED = 1e-3, 0.1
# ONNX Runtime's own sigmoid is off by 1e-7, which is much of an output that is all but zero.
NEGLIGIBLE = 1e-6
ROUNDED = ("squeezenet", "shufflenet", "winml-int8")


def models(corpus, built):
    """Return each model's file, its inputs, and the shapes that are left open."""
    onnx, photos = corpus / "onnx", corpus / "images"
    tokens = dict.fromkeys(("input_ids", "token_type_ids", "attention_mask"), (1, 48))
    return {
        "mnist": (onnx / "mnist-8.onnx", photos, {}),
        "squeezenet": (onnx / "squeezenet_fp16.onnx", photos, {}),
        "super-resolution": (onnx / "super_resolution.onnx", photos, {}),
        "ultraface": (onnx / "ultraface_slim320.onnx", photos, {}),
        "yunet": (onnx / "yunet_n_dynamic.onnx", photos, {"input": (1, 3, 320, 320)}),
        "winml": (next((onnx / "winml_resnet_fp32").glob("*.onnx")), photos, {}),
        "winml-int8": (next((onnx / "winml_resnet_w8a8").glob("*.onnx")), photos, {}),
        "shufflenet": (next((onnx / "shufflenet-v2-12-int8").glob("*.onnx")), photos, {}),
        "silero": (onnx / "silero_vad.onnx", next(corpus.rglob("yes_1000ms.wav")), {}),
        "resnet-50": (built / "resnet-50/model.onnx", photos, {}),
        "vit-base": (built / "vit-base/model.onnx", photos, {}),
        "minilm": (built / "minilm/model.onnx", built / "minilm/inputs.txt", tokens),
        "detr": (built / "detr/model.onnx", photos, {"pixel_values": (1, 3, 320, 416)}),
    }


def sample_for(session, shapes, photo):
    random, sample = np.random.default_rng(0), {}
    shapes = {"input": (1, 576), "state": (2, 1, 128)} if session.get_inputs()[-1].name == "sr" else shapes
    for each in session.get_inputs():
        shape = shapes.get(each.name) or [size if isinstance(size, int) else 1 for size in each.shape]
        if len(shape) == 4 and {1, 3} & {shape[1], shape[3]}:
            channels, height, width = np.roll(shape[1:], 1) if shape[3] == 3 else shape[1:]
            image = Image.open(photo).convert("RGB" if channels == 3 else "L").resize((width, height))
            value = np.atleast_3d(image.transpose(Image.FLIP_LEFT_RIGHT))[None] / 255
            value = value if shape[3] == 3 else np.moveaxis(value, 3, 1)
        else:
            value = {
                "input_ids": random.integers(1000, 9000, shape),
                "attention_mask": np.broadcast_to(np.arange(48) < 41, (1, 48)),
                "token_type_ids": np.zeros(shape),
                "sr": np.array(16000),
            }.get(each.name, random.normal(0, 0.1, shape))
        sample[each.name] = np.array(value, TYPES[each.type], order="C")
    return sample


def run_tflite(file, sample):
    from ai_edge_litert.interpreter import Interpreter

    model, values = Interpreter(str(file)), {}
    for tensor in model.get_input_details():
        value = sample[max((name for name in sample if re.sub(r"\W", "_", name) in tensor["name"]), key=len)]
        if value.ndim > 2 and value.shape != tuple(tensor["shape"]):
            value = np.moveaxis(value, 1, -1)
        if -1 in tensor["shape_signature"]:
            model.resize_tensor_input(tensor["index"], value.shape)
        values[tensor["index"]] = value.astype(tensor["dtype"])
    model.allocate_tensors()
    for tensor in model.get_input_details():
        model.set_tensor(tensor["index"], values[tensor["index"]].reshape(tensor["shape"]))
    model.invoke()
    return [model.get_tensor(tensor["index"]) for tensor in model.get_output_details()]


def run_ncnn(file, sample):
    import ncnn

    net, found = ncnn.Net(), []
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if net.load_param(str(file)) or net.load_model(str(file.with_suffix(".bin"))):
        raise ValueError("It does not load.")
    extractor = net.create_extractor()
    for name, value in zip(sorted(net.input_names()), sample.values(), strict=True):
        value = sample.get(name, value)[0]
        extractor.input(name, ncnn.Mat(value := value.astype("f" if value.dtype.kind == "f" else "i")).clone())
    for name in net.output_names():
        error, mat = extractor.extract(name)
        if error:
            raise ValueError("It does not run.")
        found.append(np.array(mat))
    return found


def run_openvino(file, sample):
    import openvino

    return list(openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(sample).values())


def error_of(target, file, sample, expected):
    """Return the worst output's error, each against whichever of the file's outputs is nearest in any layout."""
    runner = {"tflite": run_tflite, "ncnn": run_ncnn, "openvino": run_openvino}[target]
    found, worst = [np.squeeze(each).astype(float) for each in runner(file, sample)], 0
    for right in (np.squeeze(each).astype(float) for each in expected):
        moved = (value.transpose(order) for value in found for order in itertools.permutations(range(value.ndim)))
        gaps = (np.maximum(np.abs(each - right) - NEGLIGIBLE, 0) for each in moved if each.shape == right.shape)
        errors = [np.linalg.norm(each) / np.linalg.norm(right) for each in gaps]
        worst = max(worst, min(np.nan_to_num(errors, nan=np.inf), default=np.inf))
    return float(worst)


def judged(target, file, sample, expected, limit):
    """Return right, wrong or fails, with the error. It runs apart, since a bad file can crash its runtime."""
    if file is None or not file.exists():
        return "fails", None
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            error = pool.submit(error_of, target, file, sample, expected).result()
    except (ValueError, RuntimeError, BrokenProcessPool):
        return "fails", None
    return "right" if error <= limit else "wrong", error


def bare(target, source, sample, folder):
    """Convert as the converter's own manual says, and return where the file should be."""
    folder.mkdir(parents=True)
    for file in source.parent.glob(f"{source.name}*data"):
        shutil.copy(file, folder)
    shutil.copyfile(source, folder / "m.onnx")
    shapes = {name: ",".join(map(str, value.shape)) for name, value in sample.items()}
    types = {"float32": "f32", "float16": "f16", "int64": "i64"}
    if target == "tflite":
        fixed = [f"{name}:{shape}" for name, shape in shapes.items() if shape]
        python = next(CONVERTERS.glob("onnx2tf/*/bin/python"))
        command, made = [python, "-m", "onnx2tf", "-i", "m.onnx", "-o", ".", "-ois", *fixed], "m_float32.tflite"
    elif target == "ncnn":
        fixed = ",".join(f"[{shapes[name]}]{types[value.dtype.name]}" for name, value in sample.items())
        program = next(CONVERTERS.glob("pnnx/*/lib/*/site-packages/pnnx/pnnx"))
        command, made = [program, "m.onnx", "fp16=0", f"inputshape={fixed}"], "m.ncnn.param"
    else:
        code = "import openvino as o; o.save_model(o.Core().read_model('m.onnx'), 'm.xml', compress_to_fp16=False)"
        command, made = [sys.executable, "-c", code], "m.xml"
    # onnx2tf calls onnxsim by its name.
    path = {"PATH": f"{Path(command[0]).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=folder, env=os.environ | path, capture_output=True, check=False)
    return None if done.returncode else folder / made


def measure(name, source, inputs, shapes, photo, folder):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.graph_optimization_level = 4, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(source, options)
    sample = sample_for(session, shapes, photo)
    expected, limit = session.run(None, sample), RIGHT_IF_ROUNDED if name in ROUNDED else RIGHT
    flags = [word for key, shape in shapes.items() for word in ("--shape", f"{key}={'x'.join(map(str, shape))}")]
    command = ["convert", source, "--to", ",".join(SUFFIXES), "--out", folder / "ours", *flags]
    command += ["--inputs", inputs] if inputs else []
    if not (folder / "ours").exists():
        subprocess.run([sys.executable, "-m", "edgeproof", *command], stdout=subprocess.DEVNULL, check=False)
    found = {}
    for target, suffix in SUFFIXES.items():
        ours = next((folder / "ours" / target).glob(f"*{suffix}"), None)
        found[target] = {
            "bare": judged(target, bare(target, source, sample, folder / target), sample, expected, limit),
            "ours": judged(target, ours, sample, expected, limit),
        }
        shutil.rmtree(folder / target)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpus", "built", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*")
    flags = parser.parse_args()
    known, counts = models(flags.corpus, flags.built), Counter()
    for name in flags.names or known:
        model, name = known.get(name, (Path(name).absolute(), None, {})), Path(name).stem
        if not (saved := flags.folder / name / "found.json").exists():
            saved.parent.mkdir(parents=True, exist_ok=True)
            photo = max((flags.corpus / "images").iterdir(), key=lambda file: file.stat().st_size)
            saved.write_text(json.dumps(measure(name, *model, photo, saved.parent)))
        found = json.loads(saved.read_text())
        print(name, found, flush=True)
        counts.update((target, found[target]["bare"][0], found[target]["ours"][0]) for target in SUFFIXES)
    for (target, theirs, ours), count in sorted(counts.items()):
        print(f"{target}: {count} where the bare converter's is {theirs} and ours is {ours}")


if __name__ == "__main__":
    main()
