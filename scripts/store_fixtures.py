"""Writes one file of each stored format into tests/stored/VERSION, which every later release must open.

Run it once for a release that changes a format. It needs Verilator, a C compiler and scripts/install_llama.sh.
"""

import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests/support"))
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
os.environ["EDGEPROOF_LLAMA_LIBRARY"] = str(ROOT / ".llama")

import builders  # noqa: E402
import language_models  # noqa: E402
import numpy as np  # noqa: E402
from replay import replaying  # noqa: E402

import edgeproof  # noqa: E402
from edgeproof import example  # noqa: E402
from edgeproof.app.job import Job  # noqa: E402
from edgeproof.app.request import Request  # noqa: E402
from edgeproof.schema import store  # noqa: E402

BRIEF = {"runs": 4, "warmup": 0}
TYPED = {
    "plan.toml": """version = 1
on = ["ort:cpu"]
runs = 0

[[model]]
name = "doubling"
variants = ["twice.onnx", "thrice.onnx"]
inputs = "x.npy"
limits = { snr_db = 20 }
""",
    "hosts.toml": """version = 1

[[host]]
name = "pi4"
address = "pi@board.invalid:2222"
tags = ["arm", "coral"]
python = "~/venv/bin/python"
on = ["litert:cpu"]
""",
    "board.toml": "version = 1\nlut = 117120\nbram = 144\nuram = 64\ndsp = 1248\nmemory_gb_s = 19.2\nmhz = 275\n",
    "times.csv": "model,arch,cores,mhz,latency_ms\nshapes_fp32.onnx,B4096,1,275,0.5\n",
}


def runs() -> None:
    with example.image_folder(12) as (folder, labels):
        shutil.copytree(folder, "pictures")
    Path("labels.csv").write_text("".join(f"{k}.png,{label}\n" for k, label in enumerate(labels)))
    edgeproof.run(
        *("shapes_fp32.tflite", "shapes_int8.tflite"),
        on=["litert:cpu", "litert:edgetpu", "accel:python,function=skewed.py:layer"],
        **{"inputs": "pictures", "labels": "labels.csv", "locate": True, "profile": True, **BRIEF},
        out="runs/checked",
    )
    loads = {"streams": 2, "rate": 50, "duration": 0.1}
    edgeproof.run("twice.onnx", on="ort:cpu", inputs="x.npy", save_inputs="saved", **loads, **BRIEF, out="runs/loads")
    edgeproof.run("shapes_int8.tflite", on="accel:rtl,macs=64", inputs="pictures/0.png", out="runs/simulated")
    edgeproof.run("plan.toml", anonymous=True, out="runs/anonymous")
    edgeproof.tune("twice.onnx", on="ort:cpu", inputs="x.npy", precision="repaired", budget=20, out="runs/tuned")
    edgeproof.micro(on="litert:cpu", only="dense,relu_act", depth=[1, 3], precision="fp32", runs=4, out="runs/micro")
    # Outputs of whole layers are large, and no reader opens them.
    shutil.rmtree("runs/micro/outputs", ignore_errors=True)


def workloads() -> list[str]:
    """Runs of the other tasks and workloads. Returns the files that only they need."""
    random = np.random.default_rng(0)
    scores = np.float32(np.where(random.random((40, 6)) < 0.3, 4, -4))
    np.save("k.npy", np.arange(40, dtype=np.float32)[:, None])
    np.save("labels.npy", np.int64(scores > 0))
    files = [replaying("tags.onnx", scores), replaying("tags_int8.onnx", np.roll(scores, 1, 0), lossy=True)]
    edgeproof.run(*files, on="ort:cpu", inputs="k.npy", labels="labels.npy", task="multilabel", runs=0, out="runs/tags")

    text = """(float[1,8] x, float[1,8] state) => (float[1,8] y, float[1,8] state_out) {
        state_out = Add(x, state) noise = RandomNormalLike(x) y = Add(state_out, noise) }"""
    files.append(builders.onnx_model("noisy_sum.onnx", text))
    edgeproof.run("noisy_sum.onnx", on="ort:cpu", inputs="x=x.npy", **BRIEF, out="runs/streamed")

    files += [language_models.gguf_file(), language_models.gguf_file("half.gguf", half=True)]
    edgeproof.run(*files[-2:], on="ggml:cpu", prompt_tokens=16, new_tokens=8, check_tokens=48, out="runs/generated")

    edgeproof.convert("twice.onnx", to="openvino", inputs="x.npy", out="runs/converted")
    return [*files, "k.npy", "labels.npy"]


def mixed_shapes() -> None:
    Path("sized").mkdir()
    for side in (8, 12):
        np.save(f"sized/{side}.npy", np.full((1, 1, side, side), side, np.float32))
    for saved in ("saved-shapes", "saved-shapes.npz"):
        with tempfile.TemporaryDirectory() as out:
            edgeproof.run(builders.open_convolution(), on="ort:cpu", inputs="sized", save_inputs=saved, runs=0, out=out)
    shutil.rmtree("sized")


def unfinished_search() -> None:
    """A search that was stopped in its second trial."""

    def stop(doing: str, share: float) -> None:
        if len(list(Path("runs/searching", store.SEARCH).glob(f"*/{store.HEADER}"))) > 1:
            raise KeyboardInterrupt

    search = {"on": "ort:cpu", "threads": 1, "precision": "fp16", "goal": "size", "budget": 600}
    with suppress(edgeproof.Interrupted):
        edgeproof.tune("twice.onnx", inputs="x.npy", **search, out="runs/searching", progress=stop)


def from_the_app() -> None:
    request = Request("run", ["twice.onnx"], ["ort:cpu"], ["x.npy"], {"runs": "0", "locate": True}, os.getcwd())
    job = Job(request, Path("runs/app"), [*request.words(), "--out", "runs/app"])
    while job.running:
        time.sleep(0.1)


def cut_short() -> None:
    """A run whose --resume was cut short too, so that it still has its parts."""

    def stop(doing: str, share: float) -> None:
        if Path("runs/cut", store.HEADER).exists():
            raise KeyboardInterrupt

    def keep(doing: str, share: float) -> None:
        if any(Path("runs/cut").glob(f"*/*/*/{store.HEADER}")):
            shutil.copytree("runs/cut", "cut")
            raise KeyboardInterrupt

    with suppress(edgeproof.Interrupted):
        edgeproof.run("twice.onnx", on="ort:cpu", inputs="x.npy", **BRIEF, out="runs/cut", progress=stop)
    with suppress(edgeproof.Interrupted):
        edgeproof.run(resume="runs/cut", progress=keep)
    shutil.rmtree("runs/cut")
    Path("cut").rename("runs/cut")


def main() -> None:
    home = ROOT / "tests/stored" / edgeproof.__version__
    if home.exists():
        sys.exit(f"{home} exists, and a release's files never change.")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["EDGEPROOF_CACHE"] = f"{scratch}/cache"
        for name, text in TYPED.items():
            Path(name).write_text(text)
        Path("skewed.py").write_text("def layer(layer, input):\n    return layer.reference(input)[..., ::-1]\n")
        lent = [shutil.copy(model, ".") for model in (example.TFLITE, example.TFLITE_INT8, example.ONNX)]
        builders.scaled("twice.onnx", 2)
        builders.scaled("thrice.onnx", 3)
        np.save("x.npy", np.random.default_rng(0).normal(size=(16, 1, 8)).astype(np.float32))
        runs()
        lent += workloads()
        mixed_shapes()
        from_the_app()
        cut_short()
        unfinished_search()
        for kind in ("npz", "hex"):
            last = {"kinds": "MEAN,SOFTMAX", "format": kind}
            edgeproof.accel_dump("shapes_int8.tflite", **last, out=f"vectors/{kind}-unweighted")
        for kind in ("npz", "hex", "tdump"):
            edgeproof.accel_dump("shapes_int8.tflite", layers="0", format=kind, out=f"vectors/{kind}")
        edgeproof.dpu_calibrate(board="board.toml", measured="times.csv", out="calibration.json")
        for file in [*lent, "skewed.py", "labels.csv", "times.csv", *Path().rglob("*.html")]:
            os.remove(file)
        for file in Path().glob("runs/*/plan.toml"):
            file.write_text(file.read_text().replace(scratch, "../.."))
        for file in Path().rglob("*.json*"):
            file.write_text(file.read_text().replace(f"{scratch}/", "").replace(scratch, ".").replace(f"{ROOT}/", ""))
        for folder in ("pictures", "cache", "runs/micro/measurements", "__pycache__"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(".", home)


if __name__ == "__main__":
    main()
