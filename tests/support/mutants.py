"""Gives mutated files to the commands, in a child process with caps on memory and time.

A mutant is a kind and a seed. `python tests/support/mutants.py FOLDER onnx:17 plan:0-500` tries some by hand.
"""

import contextlib
import functools
import io
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import in_process
import mutating
import onnx
import originals
import pytest
import scenes

from edgeproof import Refusal
from edgeproof.cli.main import dispatch
from edgeproof.devices.dpu import xmodel
from edgeproof.execute import run as executing
from edgeproof.hosts.base import LocalHost
from edgeproof.variants import pytorch

MOST_BYTES = 2 * 2**30
MOST_CPU_SECONDS, MOST_SECONDS = 30, 300
FORMATS = ("text", "json", "html", "markdown", "csv", "calls", "single", "avg", "trace")
STRUCTURES = {
    ".tflite": mutating.in_tflite,
    ".onnx": mutating.in_protobuf(onnx.ModelProto),
    ".xmodel": mutating.in_protobuf(xmodel._graph_class()),
    ".xml": mutating.in_xml,
    ".toml": mutating.in_toml,
    ".json": mutating.in_json,
    ".jsonl": mutating.in_json_lines,
    ".log": mutating.in_lines,
    ".gguf": mutating.in_gguf,
    ".npz": mutating.in_arrays,
    **dict.fromkeys((".yaml", ".yml"), mutating.in_yaml),
    **dict.fromkeys((".param", ".csv", ".txt", ".conll"), mutating.in_words),
    **dict.fromkeys((".ort", ".wav", ".flac", ".mp3", ".png", ".tif", ".npy", ".safetensors"), mutating.in_header),
}
ROUTES = {".tflite": "litert:cpu", ".onnx": "ort:cpu", ".xml": "openvino:cpu", ".xmodel": "vart:dpu"}


def run(file):
    return ["run", file, "--on", ROUTES[Path(file).suffix], "--runs", "0", "--timeout", "20"]


def on_model(rng, file):
    targets = [["--for", target] for target in ("edgetpu", "accel", "dpu")]
    flags = [[], *targets, rng.choice([["--json"], ["--device", "device.json"]])]
    return [*(["inspect", file, *more] for more in flags), *[run(file)] * (rng.random() < 0.4)]


def on_record(rng, file):
    folder = os.path.dirname(file)
    other = [
        ["compare", *rng.sample([folder, f"../originals/{folder}"], 2), "--format", rng.choice(["text", "junit"])],
        ["report", folder, "--anonymous", "--format", "html"],
    ]
    return [*(["report", folder, "--format", each] for each in rng.sample(FORMATS, 2)), rng.choice(other)]


def on_result(rng, file):
    return [["compare", *rng.sample([file, "run"], 2), "--format", rng.choice(["text", "markdown", "junit"])]]


# For each kind: its files, and the commands for one of them.
KINDS = {
    "tflite": (["float.tflite", "int8.tflite", "loop.tflite"], on_model),
    "edgetpu": (["coral_edgetpu.tflite"], on_model),
    "onnx": (["float.onnx", "int8.onnx", "tokens.onnx"], on_model),
    "ir": (["ir.xml"], on_model),
    "xmodel": (["model.xmodel"], on_model),
    "workers": (["float.tflite", "int8.tflite", "float.onnx", "int8.onnx", "ir.xml"], lambda _, file: [run(file)]),
    "plan": (["plan.toml"], lambda _, file: [["run", file]]),
    "record": (["run/record.json", "run/events.jsonl", "run/events.jsonl"], on_record),
    "resume": (["cut/record.json", "cut/events.jsonl"], lambda *_: [["run", "--resume", "cut"]]),
    "result": (["result.json"], on_result),
    "hosts": (["hosts.toml"], lambda _, file: [[*run("float.onnx"), "--hosts", file, "--tag", "arm"]]),
    "catalog": (["catalog.json"], lambda _, file: [["run", "net", "--catalog", file, "--on", "ort:cpu"]]),
    "profile": (["device.json"], lambda _, file: [["inspect", "float.tflite", "--device", file]]),
    "log": (["coral_edgetpu.log"], lambda _, file: [["inspect", file], ["inspect", "coral_edgetpu.tflite"]]),
}
# Kinds with a folder of their own: its builder, and where the workers run. A damaged model can crash its runtime,
# and so gets none or real ones. Other runs go on to their end in this process, since labels are read only there.
SCENES = {
    **{name: (getattr(scenes, name), "none") for name in ("ort", "ncnn", "gguf", "pytorch", "runs", "search")},
    **{f"{name}_workers": (getattr(scenes, name), "real") for name in ("ort", "ncnn", "gguf")},
    **{name: (getattr(scenes, name), "here") for name in ("image_configs", "audio_configs", "decoder_configs")},
    **{name: (getattr(scenes, name), "here") for name in ("tokenizers", "audio", "texts", "boxes", "masks", "tables")},
    **{name: (getattr(scenes, name), "real") for name in ("layers", "conversions")},
}


def outcomes(folder, mutants, program=__file__):
    """For each mutant, its commands' exit codes, or else what went wrong as text."""
    log, found = Path(folder, "outcomes.jsonl").absolute(), {}
    log.parent.mkdir(parents=True, exist_ok=True)
    while left := [name for name in mutants if name not in found]:
        log.write_text("")
        ended = subprocess.run(
            [sys.executable, program, log.parent, *left], capture_output=True, text=True, check=False
        )
        lines = log.read_text().splitlines()
        assert lines, ended.stderr
        for name, outcome in map(json.loads, lines):
            found[name] = outcome or f"It ended the process, with {ended.returncode}. {ended.stderr[-500:]}"
    return found


def _command(words):
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace", write_through=True) for _ in range(2)]
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        code = dispatch(words)
    out, err = (stream.buffer.getvalue().decode() for stream in streams)
    assert code in (0, 1, 2, 130) and "\x1b" not in out + err and "Traceback" not in err, (code, err)
    if code == 2:
        assert len(err[err.index("error: ") :].strip().splitlines()) > 1, f"A refusal without a fix: {err}"
    elif "--json" in words:
        json.loads(out)
    return code


@contextlib.contextmanager
def _without_workers(host):
    """One agent serves all runs, and each is cut short where it would start its workers. No board is reached."""

    def open_host(place, *_):
        if place:
            raise Refusal(f"{place} is not reached in this test.", "Leave it out.")
        return contextlib.nullcontext(host)

    with (
        mock.patch.object(executing, "open_host", open_host),
        mock.patch.object(executing, "CheckPass", side_effect=KeyboardInterrupt),
        mock.patch.object(executing, "measure_generation", side_effect=KeyboardInterrupt),
        mock.patch.object(pytorch, "_choose_interpreter", side_effect=KeyboardInterrupt),
    ):
        yield


@contextlib.contextmanager
def _workers(where, host):
    with pytest.MonkeyPatch.context() as patch, _without_workers(host) if where == "none" else contextlib.nullcontext():
        if where == "here":
            in_process.install(patch)
        yield


@functools.cache
def _scene(builder, home):
    """Builds where the mutants will be, since a search knows its folder."""
    shutil.rmtree(home / "scene", ignore_errors=True)
    (home / "scene").mkdir()
    with contextlib.chdir(home / "scene"), _workers("here", None):
        built = builder()
    shutil.rmtree(kept := home / "scenes" / builder.__name__, ignore_errors=True)
    return shutil.copytree(home / "scene", kept), *built


def _try_scene(name, host, home):
    """The seed 0 leaves the files as they are, which shows that the commands take them."""
    builder, where = SCENES[name.partition(":")[0]]
    (kept, files, commands), rng = _scene(builder, home), random.Random(name)
    shutil.rmtree(home / "scene")
    with contextlib.chdir(shutil.copytree(kept, home / "scene")):
        chosen = sorted(set(files)) if name.endswith(":0") else [_mutate(rng, Path(rng.choice(files)))]
        every = [words for file in chosen for words in (commands(rng, str(file)) if callable(commands) else commands)]
        return _codes(every, where, host)


def _mutate(rng, file):
    mutate = STRUCTURES.get(file.suffix, mutating.in_bytes)
    if rng.random() < 0.25:
        lines = file.suffix in (".toml", ".jsonl", ".param", ".csv", ".txt", ".conll") and rng.random() < 0.5
        mutate = mutating.in_lines if lines else mutating.in_bytes
    file.write_bytes(mutate(rng, file.read_bytes()))
    return file


def _codes(commands, where, host):
    codes = []
    for words in commands:
        try:
            with _workers(where, host):
                codes.append(_command(words))
        except Exception:
            return f"{' '.join(words)}\n{traceback.format_exc(-6)}"
        if codes == [2] and "trace" not in words:  # The others read it in the same way.
            break
    return codes


def _try(name, host):
    kind, rng = name.partition(":")[0], random.Random(name)
    files, commands = KINDS[kind]
    file = _mutate(rng, Path(rng.choice(files)))
    codes = _codes(commands(rng, str(file)), "real" if kind == "workers" else "none", host)
    if file.parent.name == "cut":
        shutil.rmtree("cut")
        shutil.copytree("../originals/cut", "cut")
    shutil.copyfile("../originals" / file, file)
    return codes


def _offline(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("this test has no network")


def _fresh_copy(home):
    shutil.rmtree(home / "mutant", ignore_errors=True)
    os.chdir(shutil.copytree(home / "originals", home / "mutant"))


def main(folder, *words):
    home = Path(folder).absolute()
    os.environ["EDGEPROOF_CACHE"] = str(home / "cache")
    if not (home / "originals").exists():
        originals.write(home / "originals")
    _fresh_copy(home)
    sys.addaudithook(_offline)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with LocalHost() as host, (home / "outcomes.jsonl").open("a", buffering=1) as log:
        for kind, _, seeds in (word.partition(":") for word in words):
            first, _, end = seeds.partition("-")
            for name in (f"{kind}:{seed}" for seed in range(int(first), int(end or int(first) + 1))):
                print(json.dumps([name, None]), file=log)
                # Neither signal is handled, so they also end a loop in native code.
                signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
                signal.alarm(MOST_SECONDS)
                outcome = _try_scene(name, host, home) if kind in SCENES else _try(name, host)
                print(json.dumps([name, outcome]), file=log)
                if isinstance(outcome, str):
                    print(name, outcome)
                    _fresh_copy(home)


if __name__ == "__main__":
    main(*sys.argv[1:])
