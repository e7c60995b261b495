"""Each benchmark that needs no PyTorch runs to its end at a tiny size. No test looks at a time."""

import functools
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import builders
import language_models
import numpy as np
import pytest
import scenes
from helpers import checked

import edgeproof
from edgeproof import example
from edgeproof.devices.accel import synth
from edgeproof.devices.fpga import BOARDS

HERE = Path(__file__).parent
BENCHMARKS = HERE.parents[1] / "benchmarks"
STORED = HERE.parent / "drills/stored"
SHAPES = {"vww_int8": (example.TFLITE_INT8, "litert:cpu"), "mnist-8": (example.ONNX, "ort:cpu")}


def test_every_script_has_a_smoke_test():
    """A file without a main is covered by the scripts that import it, or that install it as a runtime."""
    tests = "".join(file.read_text() for file in HERE.glob("*.py"))
    tested = set(re.findall(r'script\(\s*"([\w/]+\.py)"', tests))
    texts = {file.relative_to(BENCHMARKS).as_posix(): file.read_text() for file in BENCHMARKS.rglob("*.py")}
    assert {name for name, text in texts.items() if "__main__" in text} == tested
    reached, left = list(tested), {name for name in texts if name not in tested and "__init__" not in name}
    for name in reached:
        used = re.findall(r"\w+", " ".join(re.findall(r"(?m)^\s*(?:from|import) .*|.*entry_points.*", texts[name])))
        reached += (found := [each for each in left if Path(each).stem in used])
        left -= set(found)
    assert not left


@pytest.fixture
def small_corpus():
    """The demo's models and images, under the corpus's names."""
    for name, file in (("resnet_fp32", example.TFLITE), ("resnet_int8", example.TFLITE_INT8)):
        Path("corpus/tflite").mkdir(parents=True, exist_ok=True)
        shutil.copy(file, f"corpus/tflite/{name}.tflite")
    with example.image_folder(6) as (folder, _):
        shutil.copytree(folder, "corpus/images")
    return Path("corpus").absolute()


# Verdicts.


def test_checks(script, no_processes, small_corpus):
    printed = script("checks.py", CORPUS=small_corpus).run()
    assert "\nsound: 2 pass\n" in f"\n{printed}" and "zeros: 2 fail" in printed and "corrupted-layer: 2 fail" in printed
    assert re.search(r"np.allclose at 1e-05, planted: \d fail", printed)


def test_accuracy_cost(script, no_processes, corpus):
    """Its --cache is run with the verdict benchmark."""
    Path("corpus/data").mkdir(parents=True)
    Path("corpus/tflite").symlink_to(corpus / "tflite")
    with np.load(corpus / "data/cifar10_1000.npz") as whole:
        np.savez("corpus/data/cifar10_1000.npz", **{key: whole[key][::40] for key in ("images", "labels")})
    small = {"NOISE_LEVELS": (1,), "SEEDS": (0,), "SET_SIZES": (20,), "SETS": 2}
    printed = script("accuracy_cost.py", CORPUS=Path("corpus"), **small).run()
    loss, share = re.search(r"noise_1_0.tflite +(\S+) .* fail +(\S+)", printed).groups()
    assert "25 samples" in printed and float(loss) > 20 and share == "0.0%"


def test_hub_model(script, no_processes):
    """With two local files in place of the hub's."""
    scenes.tokenizer(), scenes.sentiment("model_quantized.onnx")
    printed = script("hub_model.py", MINILM=scenes.sentiment("model.onnx")).run()
    assert re.search(r"model_quantized.onnx on ort:cpu\S*, in \w+: pass\n .* times \(", printed)


def test_vulkan(script, commands, lavapipe, small_corpus):
    cases = [("tflite/resnet_fp32.tflite", "litert:gpu,precision=f32")]
    printed = script("vulkan.py", CORPUS=small_corpus, PHOTOS=small_corpus / "images", CASES=cases).run()
    assert re.search(r": pass, in f\w+, (\d+) of \1 operators, largest error \S+, SNR \d+ dB", printed)


def test_conversions(script, no_processes, converters):
    """With one small file in place of the list of real models."""
    builders.onnx_model(
        "net.onnx", "(float[1,3,8,8] x) => (float[1,2,8,8] y) { y = Conv(x, k) }", k=np.ones((2, 3, 1, 1), "f")
    )
    Path("corpus").mkdir()
    scenes.photos("corpus/images")
    module = script("conversions.py", models=lambda *_: {}, ProcessPoolExecutor=lambda *_: ThreadPoolExecutor(1))
    printed = module.run("corpus", "built", Path("out").absolute(), "net.onnx")
    for target in ("ncnn", "openvino", "tflite"):
        assert f"{target}: 1 where the bare converter's is right and ours is right" in printed


# Timing.


def test_overhead(script, no_processes):
    printed = script("overhead.py", MODELS=SHAPES, BARE_SECONDS=0.002).run("--repeats", 1, "--models", *SHAPES)
    assert re.findall(r"(\S+): .* over 6 pairs", printed) == list(SHAPES) and "edgeproof --help: " in printed


def test_self_comparison(script, no_processes, monkeypatch):
    module = script("self_comparison.py", MODELS=SHAPES)
    monkeypatch.setattr(module, "litert_benchmark", functools.cache(module.litert_benchmark))
    printed = module.run("--repeats", 1, "--models", "vww_int8")
    assert re.search(r"held 1.0 in [01] of 1;", printed) and "litert-benchmark's strays: median 0.0%" in printed


def test_regression_gate(script, no_processes):
    printed = script("regression_gate.py").run("--repeats", 1, "--model", example.TFLITE_INT8, "--keep", "runs")
    assert re.findall(r"(\w+): the gate failed [01] of 1", printed) == ["unchanged", "slowed"]
    assert edgeproof.report("runs/slowed-0").rows[0].route.startswith("slowed:cpu")


def test_load_peers(script, monkeypatch):
    """Without MLPerf's LoadGen, which is not installed."""
    small = {"CORPUS": example.ONNX.parent, "MODELS": [example.ONNX], "STREAMS": 1}
    module = script("load_peers.py", loadgen_p90=lambda *_: 1.0, **small)
    fps = module.benchmark_app_fps(example.ONNX)  # It takes whole seconds.
    monkeypatch.setattr(module, "benchmark_app_fps", lambda _: fps)
    monkeypatch.setattr(module, "SECONDS", 0.05)
    printed = module.run("--repeats", 2)
    assert fps > 0 and re.findall(r"onnx, (.*): theirs \S+, ours [+-]", printed) == ["p90 in ms", "FPS"]


def test_browser_overhead(script, web):
    small = {"CORPUS": example.ONNX.parent, "MODELS": [example.ONNX.name], "WARMING_MS": 10, "SET_SECONDS": 0.01}
    printed = script("browser_overhead.py", **small).run(2)
    assert re.search(r"shapes_fp32.onnx: bare [\d.]+ ms; ours [+-][\d.]+ %", printed)


def test_micro(script, no_processes, commands):
    commands += ["--only", "tanh_act", "--depth", "3", "--precision", "fp32", "--runs", "6"]
    module = script("micro.py", COMPARED=())
    assert re.search(r"\d networks in .* rows: {'pass': \d}", module.run())
    assert re.search(r"Survey over full method, \d rows: median \d", module.run("--against-thorough"))


def test_device_estimate(script, no_processes, small_corpus):
    Path("device.json").write_text((STORED / "device.json").read_text().replace("made-up:cpu", "litert:cpu"))
    models = {"tflite/resnet_fp32.tflite": {}, "tflite/absent.tflite": {}}
    printed = script("device_estimate.py", CORPUS=small_corpus, MODELS=models).run("device.json")
    assert re.search(r"resnet_fp32.tflite \| litert:cpu\S* \| \S+ \| \S+ \| [+-]\d+% \|", printed)
    assert "does not exist" in printed and re.search(r"\| all \| \d \|", printed)


# Size.


def test_large_outputs(script, no_processes):
    """One model is watched, and the others are only built and checked."""
    module = script("large_outputs.py", VOCABULARY=500, TINY_BYTES=1000)
    for name, build in module.MODELS.items():
        file, size = build(Path(name), 1e4, True)
        (row,) = (result := checked(file, on="litert:cpu" if name == "int8" else "ort:cpu")).rows
        (first,) = np.load(Path(result.folder, row.outputs)).values()
        assert row.verdict == "pass" and first[0].size * (1 if name == "int8" else 4) == size
    printed = module.run("--megabytes", 0.01, "--models", "tensor", "--files", 2)
    assert re.search(r"tensor, with a lossy file, 0 MB: .* the command [1-9]\d* MB .*; pass, \w+", printed)


def test_scale(script, corpus):
    printed = script("scale.py", MODELS=[example.TFLITE], IMAGE_COUNTS=(2, 4), VIDEO_MINUTES=1).run()
    assert re.findall(r"exit code (\d+)", printed) == ["2"] * 3
    assert re.search(r"three frames of \d minutes", printed) and re.search(r"ratios: time \d", printed)


def test_report_size(script, no_processes, chromium, small_corpus):
    small = {"FILES": [example.TFLITE, example.TFLITE_INT8], "ROUTES": ["litert:cpu"]}
    printed = script("report_size.py", CORPUS=small_corpus, **small).run()
    assert re.search(r"2 candidates, [1-9][\d,]* \w+: 0.\d\d MB", printed) and "to load and paint it" in printed


def test_preprocessing_costs(script, no_processes, corpus):
    text = "(float[1,3,224,224] pixel_values) => (float[1,3,1,1] y) { y = GlobalAveragePool(pixel_values) }"
    builders.onnx_model("resnet/model.onnx", text), scenes.photos("resnet/inputs")
    printed = script("preprocessing/costs.py", IMAGES=2, MINUTES=[0.05]).run("resnet")
    assert "of bare inferences" in printed and re.search(r"0.05 minutes: [1-9]\d* MB at most, .* exit 0", printed)


# Boards and accelerators.


def test_boards(script, commands, corpus):
    commands += ["--runs", "0"]
    printed = script("boards.py", DELAY_SECONDS=0.001).run("--repeats", 2)
    first, second = map(int, re.findall(r"sends (\d+) kB", printed))
    assert first > 1000 > second and re.findall(r"With (\d) ms each way", printed) == ["0", "1"]


def test_lab(script):
    printed = script("lab.py", MODELS=3, BOARDS=1, WORKERS=1, JOB_SECONDS=0.2).run()
    assert printed.count("3 of 3 arrived exactly once") == printed.count("held twice 0 times") == 2


def test_delegate(script, no_processes, delegate, small_corpus):
    """With the build that all tests share, and without --avx2, which needs a CPU with AVX-512."""
    printed = script("delegate.py", CORPUS=small_corpus).run("--models", "resnet_int8")
    assert "partitions: 1" in printed and len(re.findall(r"as fast as litert:\w+ at", printed)) == 3


def test_engine(script, verilator, small_corpus, monkeypatch):
    """With the builds that all tests share, and with given cells in place of yosys's count."""

    def counted(macs, board):
        return synth.against_board({"LUT6": 3}, BOARDS[board], macs, "yosys")

    monkeypatch.setattr(edgeproof, "accel_synth", counted)
    small = {
        "MODELS": {"resnet_int8": small_corpus / "images/0.png"},
        "SIZES": {"256": "kv260"},
        "OPTIONS": ["macs=256"],
    }
    printed = script("engine.py", CORPUS=small_corpus, **small).run("--cache", os.environ["EDGEPROOF_CACHE"])
    assert re.search(r"macs=256: [\d,]+ cycles, .* partitions 1, ", printed) and "by yosys: fits True" in printed


def test_edgetpu_mapping(script, corpus):
    for file in corpus.glob("tflite/mobilenet_v1_0.25_128_quant*"):
        shutil.copy(file, ".")
    assert re.search(r": (\d+) operators, 0 on the CPU, \1 predicted rightly", script("edgetpu_mapping.py").run("."))


def test_dpu_speed(script, commands, dpu_data, monkeypatch):
    """On three networks, and with a small one in the place of ResNet-50."""
    fitted = ["pt_yolox-nano_coco_416_416_1G", "tf_mobilenetv1_1.0_imagenet_224_224_1.14G"]
    module = script("dpu_speed.py", FITTED=fitted, HELD_OUT=["pt_SESR-S_DIV2K_360_640_10.2G"])
    small = module.NETWORKS["tf_mobilenetv1_0.25_imagenet_128_128_27M"]
    monkeypatch.setitem(module.NETWORKS, "pt_resnet50_imagenet_224_224_8.2G", small)
    printed = module.run("--held-out", "--time")
    assert re.findall(r"kv260: median .* over (\d)", printed) == ["2", "1", "1"]
    assert "B1600 on an Ultra96" in printed and "A whole plan" in printed


# Language models.


def test_language_faults(script, commands, llama, monkeypatch):
    """One fault of each kind."""
    module = script("language/faults.py")
    commands += ["--prompt-tokens", "24", "--new-tokens", "8", "--check-tokens", "64"]
    monkeypatch.setattr(module.planted, "LEFT", [])
    monkeypatch.setattr(module.planted, "OTHER_FILES", ["layer-zeroed"])
    printed = module.run(language_models.gguf_file())
    verdicts = [line.split()[1:3] for line in printed.splitlines()]
    assert verdicts == [["none", "pass"], ["first-dropped", "fail"], ["layer-zeroed", "fail"]]


def test_language_peers(script, no_processes, llama_library, monkeypatch):
    """With llama.cpp's own programs, and without onnxruntime-genai, which is not installed."""
    monkeypatch.setenv("EDGEPROOF_LLAMA_LIBRARY", llama_library)
    monkeypatch.setattr(language_models, "CONTEXT", 256)
    files, module = (
        [language_models.gguf_file(), language_models.gguf_file("b.gguf", base=100)],
        script("language/peers.py"),
    )
    real_run, bench = module.output_of, functools.cache(module.bench)
    monkeypatch.setattr(module, "output_of", lambda path, *words: real_run(path.parent / "bin" / path.name, *words))
    monkeypatch.setattr(module, "bench", lambda files, *rest: bench(tuple(files), *rest))
    Path("text.txt").write_text(example.TEXT.read_text()[:200])
    monkeypatch.setattr(example, "TEXT", Path("text.txt"))
    assert re.search(r"times the peer's speed in \d+ sets", module.run("speed", files[0], "--repeats", 1))
    assert re.search(r"holds 1 in [01] of 1 runs", module.run("itself", files[0], "--repeats", 1))
    ratio = re.search(r"b.gguf: llama-perplexity \S+, edgeproof \S+: (\S+)", module.run("kl", *files))[1]
    assert float(ratio) == pytest.approx(1, abs=0.1)


def test_tuning_corpus(script, no_processes, commands, small_corpus):
    commands += ["--on", "ort:cpu", "--threads", "1", "--precision", "fp16", "--goal", "size"]
    shutil.copy(example.ONNX, small_corpus)
    small = {"EVERYTHING": ("--inputs", small_corpus / "images"), "MODELS": {example.ONNX.name: ()}}
    printed = script("tuning/corpus.py", CORPUS=small_corpus, **small).run()
    assert re.search(r"shapes_fp32.onnx: \d.* on ort:cpu\S*, pass, in ", printed) and "ours: geometric mean" in printed
