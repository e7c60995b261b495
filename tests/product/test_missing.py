"""What is missing is named with the command that adds it."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from helpers import cli

import edgeproof
from edgeproof import example, plugins
from edgeproof.worker import bootstrap, missing

ROOT = Path(__file__).parents[2]
PIP = f"Add it with: {shlex.quote(sys.executable)} -m pip install "


@pytest.fixture
def bare(monkeypatch):
    """A core-only installation, on a machine without any program."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/doubles/core_only"))
    monkeypatch.setenv("PATH", "")
    for name in ("CC", "EDGEPROOF_SSH", "EDGEPROOF_BROWSER"):
        monkeypatch.delenv(name, raising=False)


def reasons(*routes):
    done = cli("doctor", "--json", *(f"--on={route}" for route in routes))
    found = json.loads(done.stdout)["routes"]
    assert {route["status"] for route in found} == {"unavailable"}
    return [route["message"] for route in found]


def test_a_route_names_what_it_lacks(bare):
    expected = {
        "openvino:cpu": PIP + "openvino",
        "ncnn:cpu": PIP + "ncnn",
        "ort:gpu": PIP + "onnxruntime-ep-webgpu",
        "accel:exact": missing.programs("cc"),
        "web:wasm": missing.programs("npm"),
    }
    for reason, ending in zip(reasons(*expected), expected.values(), strict=True):
        assert reason.endswith(ending)


def test_the_simulation_names_its_tools(delegate, request, tmp_path, monkeypatch):
    # The shared cache may hold a simulator, which then needs no tools.
    monkeypatch.setenv("EDGEPROOF_CACHE", str(tmp_path / "only-the-delegate"))
    edgeproof.accel_library()
    request.getfixturevalue("bare")
    assert reasons("accel:rtl")[0].endswith(missing.programs("verilator", "make", "g++"))


def test_the_browser_and_the_vulkan_loader_are_named(monkeypatch):
    from edgeproof.worker.drivers import vulkan
    from edgeproof.worker.runtimes.base import Unavailable
    from edgeproof.worker.runtimes.web import browser

    monkeypatch.setenv("PATH", "")
    with pytest.raises(Unavailable, match=re.escape(missing.programs("chromium")) + "$"):
        browser.find(None)
    monkeypatch.setattr(vulkan, "_loader", lambda: None)
    assert vulkan.why_no_adapter().endswith(missing.programs("vulkan"))


def test_a_run_without_an_extra_works_and_says_what_it_would_add(bare):
    done = cli("run", example.ONNX, "--runs", "0", "--json")
    assert [row["route"] for row in json.loads(done.stdout)["rows"]] == ["ort:cpu,threads=1"]
    assert PIP + 'openvino"' in done.stdout


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        (["serve"], PIP + "starlette uvicorn"),
        (["run", example.ONNX, "--inputs", "clip.mp4"], PIP + "av"),
        (["run", "text.onnx", "--inputs", "lines.txt"], PIP + "tokenizers"),
        (["run", example.ONNX, "--host", "OURS", "--scheduler", "tcp://OURS"], PIP + "cloudpickle distributed"),
        (["doctor", "--host", "OURS"], missing.programs("ssh")),
        (["accel", "synth", "--board", "kv260"], missing.programs("yosys")),
        (["dpu", "package", "pl.dtsi"], missing.programs("dtc")),
        (
            ["micro", "--on", "litert:edgetpu", "--only", "relu_act"],
            missing.advice("sudo apt install edgetpu-compiler"),
        ),
    ],
    ids=["app", "video", "text", "lab", "ssh", "yosys", "dtc", "edgetpu_compiler"],
)
def test_a_command_names_what_it_lacks(bare, words, ending):
    from onnx import parser, save

    graph = "g (int64[1,8] input_ids) => (float[1,8] y) { y = Cast <to = 1> (input_ids) }"
    save(parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'), "text.onnx")
    Path("clip.mp4").write_bytes(b"\0\0\0\x18ftypisom" + bytes(64))
    for name, text in (("lines.txt", "a line\n"), ("tokenizer.json", "{}"), ("pl.dtsi", "/dts-v1/;")):
        Path(name).write_text(text)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = cli(*(str(word).replace("OURS", f"127.0.0.1:{unused.getsockname()[1]}") for word in words))
    assert done.returncode == 2
    # On one line, so that it can be copied.
    assert done.stderr.strip().endswith(ending)


def test_the_named_packages_are_those_of_the_extras():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    names = {extra: tuple(each.partition(">=")[0] for each in needs) for extra, needs in declared.items()}
    assert names.pop("all") == (f"edgeproof[{','.join(sorted(set(names) - {'dev', 'ggml', 'torch'}))}]",)
    del names["dev"], names["torch"]
    assert names == {
        "openvino": ("openvino",),
        "ncnn": ("ncnn",),
        "ggml": ("llama-cpp-python",),
        "gpu": ("onnxruntime-ep-webgpu",),
        **plugins.PACKAGES,
    }


def test_the_command_fits_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    assert missing.pip_command("av") == "pip install av"

    venv.create(home := tmp_path / "no pip", symlinks=True)
    python, source = home / "bin/python", Path(missing.__file__).parents[1]
    code = f"import sys; sys.path.append({str(source)!r}); from worker import missing; print(missing.pip_command('av'))"
    assert subprocess.check_output([python, "-c", code], text=True).strip() == (
        f"'{python}' -m ensurepip && '{python}' -m pip install av"
    )
    with (home / "pyvenv.cfg").open("a") as settings:
        settings.write("uv = 0.13.15\n")
    assert subprocess.check_output([python, "-c", code], text=True).strip() == f"uv pip install --python '{python}' av"


@pytest.mark.parametrize(
    ("platform", "release", "advice"),
    [
        ("linux", "ID=ubuntu\nID_LIKE=debian", "Add it with: sudo apt install verilator g++"),
        ("linux", 'ID="rocky"\nID_LIKE="rhel centos fedora"', "Add it with: sudo dnf install verilator gcc-c++"),
        ("linux", "ID=poky", "On Debian, add it with: apt install verilator g++"),
        ("darwin", "", "Add it with: xcode-select --install && brew install verilator"),
        ("win32", "", "On Debian, add it with: apt install verilator g++"),
    ],
)
def test_the_command_fits_the_system(monkeypatch, platform, release, advice):
    Path("os-release").write_text(release)
    with monkeypatch.context() as patched:
        patched.setattr(missing, "OS_RELEASE", "os-release")
        patched.setattr(os, "geteuid", lambda: 1000)
        patched.setattr(sys, "platform", platform)
        assert missing.programs("verilator", "g++") == advice


@pytest.mark.parametrize(
    ("platform", "folder"),
    [("linux", ".cache/edgeproof"), ("darwin", "Library/Caches/edgeproof"), ("win32", "AppData/Local/edgeproof/Cache")],
)
def test_the_cache_is_where_the_system_keeps_them(monkeypatch, platform, folder):
    with monkeypatch.context() as patched:
        for name in ("EDGEPROOF_CACHE", "XDG_CACHE_HOME", "LOCALAPPDATA"):
            patched.delenv(name, raising=False)
        patched.setattr(sys, "platform", platform)
        assert bootstrap.cache_folder() == str(Path.home() / folder)
