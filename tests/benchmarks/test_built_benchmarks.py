"""The benchmarks with a build step, on what building.py has that step make from tiny stand-ins."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def built(torch_python, tmp_path_factory):
    folder, offline = tmp_path_factory.mktemp("built"), {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    words = [torch_python, Path(__file__).with_name("building.py"), sysconfig.get_path("purelib")]
    subprocess.run(words, cwd=folder, env=os.environ | offline, check=True)
    return folder


def test_text(script, no_processes, built):
    """With two tiny BERTs in place of the hub's ten tokenizers."""
    printed = script("preprocessing/text.py").run("compare", built / "text")
    assert printed.count("20 of 20 texts and pairs have the same ids") == 2
    figures = re.findall(r": pass, \w+ (\S+); transformers (\S+)", printed)
    assert len(figures) == 3 and all(ours == theirs for ours, theirs in figures)


def test_audio(script, no_processes, built):
    module = script("preprocessing/audio.py", MINUTES=[0.02])
    printed = module.run("compare", built / "audio")
    errors = re.findall(r"(?:largest difference|pass, relative error) (\S+)", printed)
    assert len(errors) == len(module.EXTRACTORS) + 1 and max(map(float, errors)) < 1e-2
    assert len(re.findall(r"wav2vec2, pass: [cw]er (\S+); transformers: \1", printed)) == 2


def test_audio_memory(script, built, monkeypatch):
    module, printed = script("preprocessing/audio.py", MINUTES=[0.02]), []
    monkeypatch.setattr(subprocess, "run", lambda words, check: printed.append(module.run(*words[2:])))
    module.run("memory", built / "audio")
    assert re.findall(r"min\.(\w+): 3\d windows", "".join(printed)) == ["wav", "mp3"]


def test_images(script, no_processes, built):
    """Without the builders for timm, Ultralytics and RapidOCR, which need packages that are not installed."""
    module = script("preprocessing/images.py")
    steps = [float(line.split()[1]) for line in module.run("compare", built / "images").splitlines()[1:]]
    assert len(steps) == 4 and max(steps) < 0.1
    assert len(re.findall(r"(\S+), by its publisher \1", module.run("accuracy", built / "images"))) == 2


def test_mixed_shapes(script, no_processes, built):
    """Of the five builders, only the one for text."""
    printed = script("preprocessing/mixed_shapes.py").run("compare", built / "mixed")
    rows = re.findall(r"(\w+); cosine (\S+), and in truth (\S+);", printed)
    assert [verdict for verdict, *_ in rows] == ["pass", "pass", "fail"]
    assert all(float(ours) == pytest.approx(float(truth), abs=1e-3) for _, ours, truth in rows)


def test_tuning(script, no_processes, commands, built, monkeypatch):
    """Of the eleven builders, only MiniLM's."""
    commands += ["--on", "ort:cpu", "--threads", "1", "--precision", "fp16", "--goal", "size"]
    printed = script("tuning/measure.py").run(built / "tuning")
    assert re.search(r"minilm, 0 MB: \d.* on ort:cpu\S*, pass, in ", printed) and "Geometric mean" in printed
    printed = script("tuning/truth.py", TURNS=1).run(built / "tuning")
    assert re.findall(r"    (.*): \S+ times as fast, loses", printed) == ["ours", "ONNX Runtime's"]


def test_verdicts(script, no_processes, built, capsys):
    """With one tiny ONNX classifier in place of the real models and their data, and without TFLite's variants."""
    printed = script("verdicts/judge.py").run(
        "--cache", built / "verdicts-cache", "--half", "held-out", "--only", "ppocr-angle"
    )
    assert re.search(r"fp16 +0.00 sound +classification +pass", printed)
    assert len(re.findall(r"(?m)^ppocr-angle ", printed)) == 7
    assert re.search(r"Harmed files that pass: \d of [1-9]", printed)
    script("accuracy_cost.py", SETS=2, SET_SIZES=[20]).held_out(built / "verdicts-cache", Path.cwd())
    assert "ppocr-angle, 100 samples" in capsys.readouterr().out
