"""What a page needs beside its files: a board, a device, a browser or a cluster. Each is here, or a double."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import doc_files as files
import firmware
import language_models
import xmodels
from dask_cluster import dask_cluster
from doc_pages import PAGES, ROOT, blocks
from ssh_server import ssh_server

from edgeproof import example
from edgeproof.devices.accel.runtime import build
from edgeproof.execute import load_patterns
from edgeproof.formats.downloads.web_runtimes import web_runtime
from edgeproof.progress import no_progress

DOUBLES = ROOT / "tests/support/doubles"


class Stage:
    """Until a scene says otherwise, there is no host to reach."""

    def __init__(self, reader, stack):
        self.reader, self.fixture, self.enter = reader, reader.fixture, stack.enter_context
        self.folder, self.patch, self.later = self.fixture("tmp_path"), self.fixture("monkeypatch"), stack.callback
        self.bin = self.folder / "bin"
        (self.folder / "work").mkdir()
        self.patch.chdir("work")
        self.patch.setenv("PATH", f"{self.bin}{os.pathsep}{Path(sys.executable).parent}", prepend=os.pathsep)
        self.patch.delenv("EDGEPROOF_SSH", raising=False)
        self.patch.setenv("GITHUB_STEP_SUMMARY", str(self.folder / "summary.md"))
        files.script(self.bin / "ssh", "echo this page needs the scene board >&2; exit 255")
        self.patch.setenv("HF_HUB_OFFLINE", "1")


def timed(stage):
    stage.reader.timed = True


def blocks_apart(stage):
    stage.reader.blocks_apart = True


def using(**named):
    """Other files than the usual ones: model_onnx=... is for model.onnx."""
    return lambda stage: stage.reader.files.update({".".join(k.rsplit("_", 1)): v for k, v in named.items()})


def board(stage):
    """Whatever host a page names, `ssh` gets only the command, for the server on loopback."""
    (home := stage.folder / "board").mkdir()
    server = stage.enter(ssh_server(home))
    (login, port), ssh = server.host.split(":"), shutil.which("ssh", path=os.defpath)
    words = f"{ssh} {server.command.removeprefix('ssh ')} -T -o BatchMode=yes -p {port} {login}"
    files.script(stage.bin / "ssh", f'for command; do :; done\nexec {words} "$command"')
    passed_on = " ".join(f"{key}={os.environ.get(key, '')}" for key in ("LD_LIBRARY_PATH", "DOUBLE_DEVICES"))
    for name in ("bin/python3", "venv/bin/python"):
        files.script(home / name, f'{passed_on} EDGEPROOF_LOCK={home}/lock exec {sys.executable} "$@"')


def kria(stage):
    found = firmware.Kria(stage.folder / "kria")
    board(stage)
    for program in found.bin.iterdir():
        (stage.folder / "board/bin" / program.name).symlink_to(program)
    stage.reader.added["dpu load"] = ["--firmware-dir", str(found.firmware)]

    def configured():
        (arch,) = Path().glob("**/prj/Vitis/arch.json")
        return json.loads(arch.read_text())["fingerprint"]

    def compiled(path, _):
        xmodels.two_heads(int(configured(), 16))

    def built(path, _):
        path.write_bytes(firmware.xclbin(2, firmware.bit(f"DPU={configured()}*2")))

    stage.reader.files |= {"model.xmodel": compiled, "dpu.xclbin": built}


def vart(stage):
    stage.patch.setenv("PYTHONPATH", str(DOUBLES / "vitis"))
    stage.patch.setenv("PATH", str(DOUBLES / "vitis/bin"), prepend=os.pathsep)
    stage.patch.setenv("DOUBLE_DPU", hex(xmodels.B4096))


def edge_tpu(stage):
    stage.fixture("double")
    stage.patch.setenv("DOUBLE_DEVICES", "u")
    stage.patch.setenv("DOUBLE_COMPILER_LOG", str(stage.folder / "compiler.log"))
    files.script(stage.bin / "edgetpu_compiler", f'exec {sys.executable} {DOUBLES}/edgetpu_compiler.py "$@"')
    stage.reader.files["model.tflite"] = files.edge_tpu_pair


def vulkan(stage):
    stage.fixture("lavapipe")


def delegate(stage):
    stage.fixture("delegate")
    stage.reader.files["model.tflite"] = files.copy_of(example.TFLITE_INT8)
    stage.reader.files["mine"] = lambda *_: Path("mine.py").write_text(
        "def layer_model(layer, x):\n    return layer.reference(x)\n"
    )


def fpga(stage):
    stage.fixture("verilator")
    kernel, words = stage.folder / "kernel.so", [sys.executable, DOUBLES / "board.py", build.simulator("256")]
    subprocess.run(["cc", "-shared", "-fPIC", "-o", kernel, DOUBLES / "board_kernel.c", "-ldl"], check=True)
    process = stage.enter(subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
    stage.later(process.kill)
    assert process.stdout.readline() == "ready\n"
    stage.patch.setenv("LD_PRELOAD", str(kernel))
    stage.reader.places["accel:fpga"] = "accel:fpga,root=board"
    # The traced build that test_engine.py uses too.
    stage.reader.places["accel:rtl --waveform"] = "accel:rtl,macs=64 --waveform"


def browser(stage):
    stage.fixture("web")
    stage.reader.on_link = lambda link: stage.fixture("browser").new_page().goto(link)

    def own_build(path, _):
        (path / "dist").mkdir(parents=True)
        for name, file in web_runtime("onnx", "webgpu", {}, no_progress).files.items():
            shutil.copy(file, path / "dist" / name)

    stage.reader.files["onnxruntime/js/web"] = own_build


def cluster(stage):
    found = stage.enter(dask_cluster(stage.folder / "dask"))
    found.add_workers(["pi4", "kria"])
    stage.reader.places["tcp://10.0.0.2:8786"] = found.address
    stage.reader.files["plan.toml"] = files.text('[[model]]\nvariants = ["model.tflite"]\n')


class HubHandler(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        _, owner, repository, _, _, name = path.split("/", 5)
        return super().translate_path(f"/{owner}/{repository}/{name}")

    def end_headers(self):
        if (file := Path(self.translate_path(self.path))).is_file():
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha256(file.read_bytes()).hexdigest())
        super().end_headers()

    def log_message(self, *_):
        pass


def hub(stage):
    site = stage.folder / "hub"
    (shown,) = (block.text for block in blocks(PAGES["reference/plans"]) if block.language == "json")
    files.catalog(shown, files.hub(site))
    server = stage.enter(ThreadingHTTPServer(("127.0.0.1", 0), partial(HubHandler, directory=site)))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    stage.later(server.shutdown)
    stage.patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    for name in ("HF_HUB_OFFLINE", "HF_TOKEN"):
        stage.patch.delenv(name, raising=False)


def hub_model_as(source):
    """The models that the pages take from the hub are large, and need the network."""
    names = "hf:timm/resnet34.a1_in1k", "hf:timm/mobilenetv3_large_100.ra_in1k"
    return lambda stage: stage.reader.places.update(dict.fromkeys(names, source))


def converters(stage):
    stage.fixture("converters")


def pytorch(stage):
    stage.fixture("pytorch")
    converters(stage)


def language_model(stage):
    stage.fixture("llama")
    stage.reader.files["smol-f16.gguf"] = lambda path, _: language_models.gguf_file(str(path), half=True)
    stage.reader.files["text.txt"] = files.text("The quick brown fox jumps over the lazy dog. " * 8)
    few = ["--prompt-tokens", "8", "--new-tokens", "8", "--check-tokens", "32"]
    stage.reader.added |= {"run": few, "tune": few}


def enough_for_a_fit(stage):
    stage.reader.networks += ["small_dense", "dense_256", "depthwise_7x7x512"]


def short_loads(stage):
    whole = load_patterns.patterns_of
    stage.patch.setattr(load_patterns, "patterns_of", lambda loads: ((*each[:2], 0.1) for each in whole(loads)))
    stage.reader.added["run"] = ["--on", "ort:cpu"]


DPU_TIMES = files.text("model,arch,cores,mhz,latency_ms\nresnet50.onnx,B4096,1,300,0.4\n")
WALK = files.shared("corpus/video/one-by-one-person-detection.mp4")
SCENES = {
    "README": [hub_model_as("model.onnx")],
    "getting-started": [converters],
    "guides/board": [board],
    "guides/browser": [browser, blocks_apart, using(walk_mp4=WALK)],
    "guides/ci": [timed],
    "guides/dpu": [kria],
    "guides/language-model": [language_model],
    "guides/pytorch": [pytorch, hub_model_as("net.py:build")],
    "hardware/accelerators": [vulkan, timed],
    "hardware/boards": [board],
    "hardware/browser": [browser],
    "hardware/delegate": [delegate],
    "hardware/device-profile": [enough_for_a_fit],
    "hardware/dpu-deploy": [kria],
    "hardware/dpu-plan": [using(times_csv=DPU_TIMES)],
    "hardware/dpu-run": [vart],
    "hardware/edgetpu": [edge_tpu],
    "hardware/engine": [delegate, fpga],
    "hardware/lab": [edge_tpu, board, cluster],
    "hardware/micro": [edge_tpu],
    "reference/compare": [timed],
    "reference/convert": [converters],
    "reference/load": [timed, short_loads, using(model_onnx=files.open_batch)],
    "reference/plans": [hub],
    "reference/text": [hub],
}
