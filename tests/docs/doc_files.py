"""The files that the pages take for granted, by the names that they use. Each is made when a page first names it."""

import hashlib
import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import builders
import firmware
import numpy as np
import xmodels
from helpers import checked, quick
from PIL import Image

import edgeproof
from edgeproof import example
from edgeproof.example.images import draw_images
from edgeproof.microbench.tflite_writer import Graph

IMAGES = 10


def provide(name, reader):
    if name in reader.files and not Path(name).exists():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        reader.files[name](Path(name), reader)


def copy_of(source):
    return lambda path, _: shutil.copy(source, path)


def shared(name):
    """From the corpus, or the DPU's data beside it."""

    def copy(path, reader):
        source = reader.fixture("corpus").parent / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, path)

    return copy


def text(content):
    return lambda path, reader: path.write_text(reader.prepare(content, str(path)))


def data(content):
    return lambda path, _: path.write_bytes(content)


def script(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)


def interpreter(path, _):
    script(path, f'exec {sys.executable} "$@"')


def photos(path, _):
    path.mkdir()
    for number, picture in enumerate(draw_images(IMAGES, seed=0)[0]):
        Image.fromarray(picture).save(path / f"{number}.png")


def labels(path, _):
    path.write_text("".join(f"{k}.png,{label}\n" for k, label in enumerate(draw_images(IMAGES, seed=0)[1])))


def video(path, _):
    import av

    pictures = draw_images(24, seed=1)[0]
    with av.open(path, "w") as file:
        stream = file.add_stream("mpeg4", rate=8, options={"qmax": "2"})
        stream.height, stream.width = pictures[0].shape[:2]
        for picture in pictures:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())


def open_batch(path, _):
    graph = "(float[n,3,16,16] x) => (float[n,4,14,14] y) { y = Conv(x, k) }"
    builders.onnx_model(str(path), graph, k=np.float32(np.random.default_rng(0).normal(size=(4, 3, 3, 3))))


def pose(path, _):
    """It has the outputs of a SimCC model with 133 joints."""
    rows = {axis: np.zeros((1, 133, bins), np.float32) for axis, bins in (("x", 96), ("y", 128), ("z", 96))}
    for row in rows.values():
        row[..., 40] = 2
    graph = """(float[1,3,64,48] picture) => (float[1,133,96] a, float[1,133,128] b, float[1,133,96] c) {
        mean = ReduceMean<keepdims = 0>(picture) a = Mul(x, mean) b = Mul(y, mean) c = Mul(z, mean) }"""
    builders.onnx_model(str(path), graph, **rows)


def movenet(path, reader):
    """A small model stands in on the software GPU, where each call of the real one takes seconds."""
    real = shared("corpus/tflite/movenet_single_pose_lightning_ptq.tflite")
    (copy_of(example.TFLITE) if "web:webgpu" in reader.line else real)(path, reader)


def arm(path, _):
    graph = "(float[1,3,16,16] x) => (float[1,3] angles) { angles = ReduceMean<axes = [2, 3], keepdims = 0>(x) }"
    builders.onnx_model(str(path), graph)


def edge_tpu_pair(path, _):
    """The double of the device copies its input, so the plain model does too."""
    for name, compiled in ((path, False), (path.with_stem(f"{path.stem}_edgetpu"), True)):
        graph = Graph()
        graph.inputs, graph.outputs = ([graph.tensor(key, (1, 8, 8, 3), np.uint8, scale=1 / 255)] for key in "xy")
        if compiled:
            graph.op("CUSTOM", graph.inputs, graph.outputs, custom="edgetpu-custom-op")
        else:
            graph.op("MAXIMUM", graph.inputs * 2, graph.outputs, version=2)
        builders.tflite_model(name, graph)


def finished_run(path, _):
    quick(example.TFLITE, on="litert:cpu", out=path)


def run_cut_short(path, _):
    def interrupt(doing, share):
        if doing.startswith("Checking"):
            raise KeyboardInterrupt

    with suppress(edgeproof.Interrupted):
        checked(example.TFLITE, on="litert:cpu", out=path, progress=interrupt)
    assert not edgeproof.report(path).complete


def vectors(path, _):
    edgeproof.accel_dump(example.TFLITE_INT8, out=path.parent)


def hub(folder):
    """What the pages download, as `OWNER/REPO/PATH` in a folder."""
    minilm, poses = folder / "Xenova/all-MiniLM-L6-v2", folder / "OWNER/REPO"
    for name in ("model", "model_quantized"):
        builders.tokens(str(minilm / f"onnx/{name}.onnx"))
    words = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "red", "fox", "runs"])}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    tokenizer["model"] = {"type": "WordLevel", "vocab": words, "unk_token": "[UNK]"}
    (minilm / "tokenizer.json").write_text(json.dumps(tokenizer))
    return poses


def catalog(shown, folder):
    """The one that a page shows, with its files and their real hashes."""
    listed = json.loads(shown)
    for variant in listed["variants"]:
        pose(folder / variant["file"], None)
        variant["sha256"] = hashlib.sha256((folder / variant["file"]).read_bytes()).hexdigest()
    (folder / "models.json").write_text(json.dumps(listed))


PLAN = text('on = "litert:cpu"\n[[model]]\nvariants = ["model.tflite"]\n')
FLOAT_TFLITE = ("model.tflite", "model_fp32.tflite", "old/model.tflite", "new/model.tflite", "vww_fp32.tflite")
FILES = {
    **dict.fromkeys((*FLOAT_TFLITE, "mobilenet.tflite", "../base/model.tflite"), copy_of(example.TFLITE)),
    **dict.fromkeys(("model_int8.tflite", "vww_int8.tflite"), copy_of(example.TFLITE_INT8)),
    **dict.fromkeys(("model.onnx", "resnet50.onnx"), copy_of(example.ONNX)),
    **dict.fromkeys(("pose_fp32.onnx", "pose_fp16.onnx", "pose_int8_backbone.onnx"), pose),
    **dict.fromkeys(("arm_fp32.onnx", "arm_fp16.onnx"), arm),
    **dict.fromkeys(("face.onnx", "detector.onnx"), shared("corpus/onnx/ultraface_slim320.onnx")),
    "open.onnx": lambda path, *_: builders.open_convolution(str(path)),
    "movenet.tflite": movenet,
    "person.bmp": shared("corpus/data/squat.bmp"),
    "clip.mkv": shared("corpus/video/asl_book.mkv"),
    "photos": photos,
    "labels.csv": labels,
    "walk.mp4": video,
    "sentences.txt": text("red fox\nfox runs\n"),
    "plan.toml": PLAN,
    "models.toml": PLAN,
    "../base/models.toml": text('on = "litert:cpu"\n[[model]]\nvariants = ["../base/model.tflite"]\n'),
    **dict.fromkeys(("old/bin/python", "new/bin/python"), interpreter),
    "RUN": finished_run,
    "edgeproof-runs/20260131-140509-model": run_cut_short,
    "model_edgetpu.log": shared("corpus/data/edgetpu_compiler_partial.txt"),
    "vectors/layer-003.npz": vectors,
    **dict.fromkeys(("float.onnx", "model.xmodel"), lambda *_: xmodels.classifier()),
    "yolox.xmodel": shared("dpu/xmodel/b4096_yolox_nano_pt.xmodel"),
    "query.txt": shared("dpu/outputs/kv260_vai3.0.txt"),
    "utilization.rpt": shared("dpu/reports/k26_vitis_flow_b4096_utilization.rpt"),
    "pl.dtbo": data(firmware.dtbo()),
}
