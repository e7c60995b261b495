"""Installs the committed tree as a user would, outside the checkout, and uses it. Needs the dev extra, for uv.

By default: the wheel, on this Python, core only and then with [all]. docs/install.md has the whole matrix.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]
SECONDS = 1800
GGUF = f"import runpy; runpy.run_path({str(ROOT / 'tests/support/language_models.py')!r})['gguf_file']()"
NET = "import torch\n\ndef build():\n    return torch.nn.Linear(4, 2), (torch.randn(1, 4),)\n"


def run(*words, folder):
    done = subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, text=True, timeout=SECONDS)
    require(not done.returncode, f"{done.args} ended with {done.returncode}:\n{done.stdout[-3000:]}\n{done.stderr}")
    return done.stdout


def require(holds, problem):
    if not holds:
        sys.exit(problem)


def build(clone):
    """uv makes the wheel from the sdist, so this checks both."""
    run(*UV, "build", "--out-dir", clone.parent / "dist", folder=clone)
    (wheel,), (sdist,) = (clone.parent.glob(f"dist/*.{ending}") for ending in ("whl", "tar.gz"))
    tracked = set(run("git", "ls-files", folder=clone).splitlines())
    sources = {name.removeprefix("src/"): (clone / name).read_bytes() for name in tracked if name.startswith("src/")}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}
    differing = sorted({name for name, _ in packed.items() ^ sources.items()})
    require(not differing, f"The wheel and src/ differ in {differing}.")
    require(wheel.name.endswith("-py3-none-any.whl"), f"{wheel.name} is not pure Python.")
    with tarfile.open(sdist) as archive:
        strays = {name.partition("/")[2] for name in archive.getnames()} - tracked - {"PKG-INFO"}
    require(not strays, f"The sdist holds files that are not tracked: {sorted(strays)}.")
    print(
        f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB, the {len(packed)} files of src/ and no other", flush=True
    )
    return wheel


def constraints(versions, clone, python):
    if versions == "lowest":
        lowest = ["--extra", "all", "--resolution", "lowest-direct", "--only-binary", ":all:", "-o", "lowest.txt"]
        run(*UV, "pip", "compile", "pyproject.toml", "--python", python, *lowest, folder=clone)
    return [] if versions == "newest" else ["-c", clone / ("lowest.txt" if versions == "lowest" else "constraints.txt")]


class Installation:
    def __init__(self, home, python, installer, requirement):
        self.home, self.programs = home, home / "venv" / ("Scripts" if sys.platform == "win32" else "bin")
        inner = self.programs / "python"
        run(python, "-m", "venv", *["--without-pip"] * (installer == "uv"), "venv", folder=home)
        install = [*UV, "pip", "install", "--python", inner] if installer == "uv" else [inner, "-m", "pip", "install"]
        run(*install, *requirement, folder=home)
        found = run(inner, "-c", "import edgeproof; print(edgeproof.__file__)", folder=home)
        self.package = Path(found.strip()).parent
        require(self.package.is_relative_to(home), f"edgeproof came from {self.package}.")

    def result(self, *words):
        return json.loads(run(self.programs / "edgeproof", *words, "--json", folder=self.home))

    def demo(self, runtimes):
        result = self.result("demo", "--budget", "1")
        ran = {row["route"].partition(":")[0] for row in result["rows"] if row["verdict"] == "pass"}
        require(ran == runtimes and result["best"] is not None, f"The demo passed on {ran}, not on {runtimes}.")
        require(all(row["status"] == "ok" for row in result["rows"]), f"A row did not run: {result['rows']}")
        require("<svg" in Path(result["folder"], "report.html").read_text("utf-8"), "The report has no chart.")

    def passes(self, model, routes, *flags):
        """Checked, and not timed."""
        routes = [word for route in routes for word in ("--on", route)]
        return self.result("run", self.package / "example" / model, *routes, "--runs", "0", "--strict", *flags)

    def converts(self, model, route, precisions):
        rows = self.passes(model, [route], "--precision", ",".join(precisions), "--normalize", "unit")["rows"]
        require(len(rows) == 1 + len(precisions), f"{model} was not converted to each of {precisions}.")

    def reaches(self, source, formats):
        converted = self.result("convert", source, "--to", ",".join(formats))["converted"]
        require(all(converted.get(each) for each in formats), f"{source} did not reach each of {formats}.")

    def computes(self, route):
        (found,) = self.result("doctor", "--on", route)["routes"]
        require(found["status"] == "ok", f"{route} does not work: {found}")

    def serves(self):
        command = [self.programs / "edgeproof", "serve"]
        with subprocess.Popen(command, cwd=self.home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as app:
            try:
                link = next(filter(None, (re.search(r"http://127\S+", line.decode()) for line in app.stdout)), None)
                require(link, "The app gave no link.")
                fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
                require(json.load(fetch(link[0] + "state", timeout=SECONDS)), "The app has no state.")
                for file in (self.package / "app/static").iterdir():
                    served = fetch(link[0] + file.name, timeout=SECONDS).read()
                    require(served == file.read_bytes(), f"The app does not serve {file.name}.")
            finally:
                app.terminate()


def use(installed, extras, thorough):
    if extras == "core":
        installed.demo({"litert", "ort"})
        return
    if extras == "torch":
        (installed.home / "net.py").write_text(NET)
        installed.reaches("net.py:build", ["onnx"])
        installed.demo({"litert", "ort", "openvino"})
        return
    if extras == "ggml":
        run(sys.executable, "-c", GGUF, folder=installed.home)
        installed.result("run", "tiny.gguf", "--prompt-tokens", "8", "--new-tokens", "8", "--runs", "0", "--strict")
        return
    installed.demo({"litert", "ort", "openvino"})
    installed.computes("ncnn:cpu")
    installed.reaches(installed.package / "example/shapes_fp32.onnx", ["openvino", *["tflite", "ncnn"] * thorough])
    installed.passes("shapes_int8.tflite", ["accel:exact", *["accel:rtl"] * thorough])
    installed.serves()
    installed.converts("shapes_fp32.onnx", "ort:cpu", ["fp16"])
    if thorough:
        installed.converts("shapes_fp32.tflite", "litert:cpu", ["fp16"])
        for model in ("shapes_fp32.onnx", "shapes_fp32.tflite"):
            installed.passes(model, ["web:wasm"])


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", default=[sys.executable])
    parser.add_argument("--source", nargs="+", choices=("wheel", "git"), default=["wheel"])
    parser.add_argument("--installer", choices=("uv", "pip"), default="uv")
    parser.add_argument("--versions", choices=("pinned", "newest", "lowest"), default="pinned")
    parser.add_argument("--thorough", action="store_true", help="also the RTL, the browser and the converters")
    parser.add_argument("--extras", nargs="+", choices=("core", "all", "torch", "ggml"), default=["core", "all"])
    return parser.parse_args()


def main():
    given = arguments()
    for name in [name for name in os.environ if name == "PYTHONPATH" or name.startswith("EDGEPROOF_")]:
        del os.environ[name]
    os.environ.setdefault("UV_SYSTEM_CERTS", "1")
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch).resolve() / "clone"
        run("git", "clone", "--quiet", ROOT, clone, folder=scratch)
        sources = {"wheel": build(clone).as_uri(), "git": f"git+{clone.as_uri()}"}
        for python, source, extras in itertools.product(given.python, given.source, given.extras):
            began, named = time.monotonic(), {"core": "", "torch": "[all,torch]"}.get(extras, f"[{extras}]")
            requirement = f"edgeproof{named} @ {sources[source]}"
            with tempfile.TemporaryDirectory(dir=clone.parent) as home:
                # Empty, so that each installation builds from its own files.
                os.environ["EDGEPROOF_CACHE"] = str(Path(home, "cache"))
                # transformers requires another version of tokenizers than the one that is pinned.
                words = [requirement, *constraints("newest" if extras == "torch" else given.versions, clone, python)]
                use(Installation(Path(home), python, given.installer, words), extras, given.thorough)
            print(f"{python}, from {source}, {extras}: works ({time.monotonic() - began:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
