"""Making a converter's environment, with the real venv and pip and a folder of wheels in place of an index."""

import importlib.metadata
import os
import shutil
import socket
import subprocess
import sys
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import refusal
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from edgeproof.errors import Refusal
from edgeproof.progress import no_progress
from edgeproof.variants import environments
from edgeproof.variants.environments import ONNX2TF, QUANTIZER, Environment


@pytest.fixture(autouse=True)
def plain_pip(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_") or name == QUANTIZER.setting]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)


def wheel(name, version, requires=""):
    with zipfile.ZipFile(f"{name}-{version}-py3-none-any.whl", "w") as archive:
        info = f"{name}-{version}.dist-info"
        archive.writestr(f"{name}.py", f"VERSION = '{version}'")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")


def test_it_is_made_once_without_pre_releases_and_again_when_broken(monkeypatch, tmp_path):
    wheel("ai_edge_quantizer", QUANTIZER.version, "Requires-Dist: part\n")
    wheel("part", "1.0")
    wheel("part", "2.0.dev1")
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_PRE": "1"}.items():
        monkeypatch.setenv(name, value)
    install, installs = Environment._install, []
    monkeypatch.setattr(Environment, "_install", lambda *given: installs.append(install(*given)))
    with ThreadPoolExecutor() as pool:
        (python,) = set(pool.map(QUANTIZER.python, [no_progress] * 3))
    assert QUANTIZER.python(pytest.fail) == python and len(installs) == 1
    assert subprocess.check_output([python, "-c", "import part; print(part.VERSION)"], text=True) == "1.0\n"
    home = Path(python).parents[1]
    (module,) = home.rglob("ai_edge_quantizer.py")
    shutil.copytree(home, "whole", symlinks=True)
    monkeypatch.setattr(Environment, "_install", lambda _, made, waiting: Path("whole").rename(made))
    module.unlink()
    assert QUANTIZER.python(no_progress) == python and module.exists()
    assert list(home.parent.iterdir()) == [home]


def test_no_network_is_named(monkeypatch):
    pip = [sys.executable, "-m", "pip", "download", QUANTIZER.requirement]
    monkeypatch.setattr(Environment, "_commands", lambda *_: [pip])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("PIP_RETRIES", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(Refusal, match=r"(?s)out of reach.*EDGEPROOF_QUANTIZER_PYTHON"):
            QUANTIZER.python(no_progress)
    assert not list(Path("cache/quantizer").iterdir())


def test_a_full_disk_is_named(monkeypatch):
    failing = [sys.executable, "-c", "raise OSError(28, 'No space left on device')"]
    monkeypatch.setattr(Environment, "_commands", lambda *_: [failing])
    assert "disk is too full" in refusal(QUANTIZER.python, no_progress)


def test_an_install_that_never_ends_shows_progress_and_is_given_up(monkeypatch):
    monkeypatch.setattr(Environment, "_commands", lambda *_: [[sys.executable, "-c", "import time; time.sleep(600)"]])
    monkeypatch.setattr(environments, "INSTALL_SECONDS", 0.5)
    shown = []
    assert "had not ended" in refusal(QUANTIZER.python, lambda doing, share: shown.append(doing)) and shown


def test_ctrl_c_leaves_nothing(monkeypatch):
    def interrupted(_, home, waiting):
        home.mkdir()
        raise KeyboardInterrupt

    monkeypatch.setattr(Environment, "_install", interrupted)
    with pytest.raises(KeyboardInterrupt):
        QUANTIZER.python(no_progress)
    assert not list(Path("cache/quantizer").iterdir())


@pytest.mark.parametrize(("python", "words"), [(sys.executable, "No module named"), ("absent", "No such file")])
def test_a_named_python_must_have_the_quantizer(monkeypatch, python, words):
    monkeypatch.setenv(QUANTIZER.setting, python)
    assert words in refusal(QUANTIZER.python, no_progress)


def test_no_extra_pulls_the_quantizer_or_a_nightly():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    # These two are not installed here.
    extras = [each for name, each in project["optional-dependencies"].items() if name not in ("ggml", "torch")]
    lines = [*project["dependencies"], *(line for each in extras for line in each)]
    waiting, found = [Requirement(line) for line in lines], {"edgeproof"}
    for requirement in waiting:
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            found.add(name)
            assert "quantizer" not in name and "nightly" not in name
            waiting += map(Requirement, importlib.metadata.requires(name) or [])
    assert {"ai-edge-litert", "openvino", "tqdm"} <= found


def test_another_python_is_found_or_its_install_is_named(monkeypatch, tmp_path):
    Path("bin").mkdir()
    for name, script in {"python3.12": "exit 127", "python3.13": "exit 0"}.items():  # The first is a dead shim.
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PYENV_ROOT", "nowhere")
    monkeypatch.setattr(sys, "executable", "/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert ONNX2TF._base_python(lambda: None) == str(tmp_path / "bin/python3.13")
    Path("bin/python3.13").unlink()
    assert "uv python install 3.12" in refusal(ONNX2TF._base_python, lambda: None)
