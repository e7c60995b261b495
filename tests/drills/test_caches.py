"""Each kind of thing in the cache, damaged in each way, heals."""

import itertools
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import builders
import numpy as np
import onnx
import pytest
from drilling import SEEDS, costly
from helpers import checked, outputs, verdicts

from edgeproof import example
from edgeproof.devices.accel.runtime import build
from edgeproof.execute import reference_cache
from edgeproof.formats.downloads import cache, web_runtimes
from edgeproof.formats.downloads.download import fetch_model
from edgeproof.progress import no_progress
from edgeproof.variants import cache as shelf
from edgeproof.variants.environments import QUANTIZER, Environment

FILE_DAMAGES = {
    "truncated": lambda data, rng: data[: rng.randrange(len(data) or 1)],
    "emptied": lambda data, rng: b"",
    "garbage": lambda data, rng: rng.randbytes(len(data)),
    "one bit": lambda data, rng: (k := rng.randrange(len(data)), data[:k] + bytes([data[k] ^ 1]) + data[k + 1 :])[1],
}
DAMAGES = [*FILE_DAMAGES, "swapped", "dangling"]


def damage(path, how, rng):
    """`swapped` puts a file where a folder was, or the other way round. Nothing is written through a link."""
    data = None if path.is_dir() else path.read_bytes()
    shutil.rmtree(path) if data is None else path.unlink()
    if how == "dangling":
        path.symlink_to("nowhere")
    elif data is None:
        path.write_text("not a folder")
    elif how == "swapped":
        (path / "inside").mkdir(parents=True)
    else:
        path.write_bytes(FILE_DAMAGES[how](data, rng))


def every_damage(rng):
    """Damages the cache as it is now, each file and folder in each way, and yields after each."""
    for path, how in itertools.product(sorted(cache.folder().rglob("*")), DAMAGES):
        if path.is_file() or how not in FILE_DAMAGES:
            damage(path, how, rng)
            yield f"{path}: {how}"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("seed", SEEDS)
def test_downloads(rng, site, seed):
    onnx.save(onnx.load(example.ONNX), "site/m.onnx", save_as_external_data=True, location="m.data")
    fetch_model(f"{site}/m.onnx", no_progress)
    for case in every_damage(rng):
        assert contents(fetch_model(f"{site}/m.onnx", no_progress).path.parent) == contents(Path("site")), case


@pytest.mark.parametrize("seed", SEEDS)
def test_the_shelf_of_variants(rng, seed):
    def make(file):
        file.write_bytes(b"the variant")
        file.with_suffix(".data").write_bytes(b"its weights")
        return ["a change"]

    shelf.obtain({"from": 1}, "v.onnx", make)
    for case in every_damage(rng):
        file, changes = shelf.obtain({"from": 1}, "v.onnx", make)
        assert (file.read_bytes(), file.with_suffix(".data").read_bytes()) == (b"the variant", b"its weights"), case
        assert len(changes) == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_the_references_outputs(rng, seed):
    """Wrong outputs would fail a sound file. Most damage to the database misses them, so each byte gets its turn."""
    kept = {b"key": [np.arange(2000, dtype=np.float32), np.int8([1, 2])]}

    def assert_right_or_absent(case):
        if found := reference_cache.recall(list(kept)):
            np.testing.assert_equal(found, kept, case)

    reference_cache.keep(kept.items())
    with closing(sqlite3.connect(cache.folder() / reference_cache.FILE, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = OFF")
        ((whole,),) = database.execute("SELECT outputs FROM kept")
        for k in (*range(200), *range(len(whole) - 200, len(whole))):
            flipped = whole[:k] + bytes([whole[k] ^ 1 << rng.randrange(3)]) + whole[k + 1 :]
            database.execute("UPDATE kept SET outputs = ?", [{0: None, 1: "text"}.get(k, flipped)])
            assert_right_or_absent(f"byte {k}")
    for case in every_damage(rng):
        assert_right_or_absent(case)
        for _ in range(2):  # The first may only clear the damage away.
            reference_cache.keep(kept.items())
        assert reference_cache.recall(list(kept)), case


@pytest.mark.parametrize("seed", SEEDS)
def test_a_converted_file_with_its_weights(rng, seed):
    model = builders.three_products()
    before = checked(model, to="openvino", on="openvino:cpu,precision=f32")
    (weights,) = cache.folder().glob("variants/*/*.bin")
    damage(weights, "one bit", rng)
    after = checked(model, to="openvino", on="openvino:cpu,precision=f32")
    assert verdicts(after) == verdicts(before) and verdicts(after)[-1] == "pass"
    np.testing.assert_equal(outputs(after, -1), outputs(before, -1))


@pytest.mark.parametrize("seed", SEEDS)
def test_built_libraries(rng, seed):
    """The delegate, the simulator and the driver are all kept by `made_once`."""

    def library():
        return build.made_once("libdrill", build.folder_for(None, b"source"), lambda file: file.write_bytes(b"code"))

    library()
    for case in every_damage(rng):
        assert library().read_bytes() == b"code", case


@pytest.mark.parametrize("seed", SEEDS)
def test_a_web_runtime(rng, chromium, seed):
    """The smallest of the packages, from its tarball."""
    package, member = web_runtimes.LITERT_HELPER, "dist/index.js"
    tarball = web_runtimes._from_npm(package, Path.cwd(), no_progress)

    def script():
        return web_runtimes._pinned(package, [member], str(tarball), no_progress)[0].read_bytes()

    whole = script()
    for case in every_damage(rng):
        assert script() == whole, case


@pytest.mark.parametrize("seed", SEEDS)
def test_the_quantizers_environment(rng, monkeypatch, seed):
    """With a real virtual environment, into which a small wheel is unpacked in place of the download."""
    # Long enough that garbage of its size is never one comment, which would import.
    name, source = "ai_edge_quantizer", "def answer():\n    return 42\n" * 200

    def install(_, home, waiting):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
        (packages,) = home.glob("lib/*/site-packages")
        (info := packages / f"{name}-{QUANTIZER.version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {QUANTIZER.version}\n")
        (info / "RECORD").write_text(f"{name}.py,,{len(source)}\n")
        (packages / f"{name}.py").write_text(source)

    monkeypatch.delenv(QUANTIZER.setting, raising=False)
    monkeypatch.setattr(Environment, "_install", install)
    home = Path(QUANTIZER.python(no_progress)).parents[1]
    (module,) = home.rglob(f"{name}.py")
    cases = [(module, how) for how in ("truncated", "emptied", "garbage")]
    cases += [
        (home / "bin/python", "emptied"),
        (home / "pyvenv.cfg", "garbage"),
        (home, "swapped"),
        (home.parent, "swapped"),
    ]
    for path, how in cases:
        damage(path, how, rng)
        asked = [QUANTIZER.python(no_progress), "-B", "-c", f"import {name}; print({name}.answer())"]
        assert subprocess.run(asked, capture_output=True, check=False).stdout == b"42\n", (path, how)


RUNS = {
    "variant": {"on": "ort:cpu", "precision": "fp16"},
    "delegate": {"on": "accel:exact"},
    "simulator": {"on": "accel:rtl"},
    "web": {"on": "web:wasm"},
}


@costly
@pytest.mark.parametrize("kind", RUNS)
def test_a_run_on_a_cache_with_every_file_damaged_gives_the_same_outputs(rng, kind):
    bundled = example.TFLITE if kind == "web" else example.TFLITE_INT8  # LiteRT.js takes no int8 input.
    model = builders.scaled("m.onnx", 1.1) if kind == "variant" else bundled
    before = checked(model, **RUNS[kind])
    for how in DAMAGES:
        files = [file for file in cache.folder().rglob("*") if file.is_file() and file.stat().st_size]
        assert files
        for file in files:
            damage(file, how, rng)
        after = checked(model, **RUNS[kind])
        assert set(verdicts(after)) == {"pass"} and len(after.rows) == len(before.rows), how
        np.testing.assert_equal(outputs(after, -1), outputs(before, -1))
