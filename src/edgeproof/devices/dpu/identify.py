"""`dpu fingerprint` and `dpu check`: finds the fingerprint in whatever names a DPU, and compares a model's with it.

The parsers for the output of AMD's tools are here too.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from edgeproof.devices.dpu import xmodel
from edgeproof.devices.dpu.config import compile_commands
from edgeproof.devices.dpu.config_files import read_arch_json, read_conf
from edgeproof.devices.dpu.containers import XCLBIN_MAGIC
from edgeproof.devices.dpu.fingerprint import (
    FAMILIES,
    FAMILY,
    OPTIONS,
    Fingerprint,
    Release,
    decode,
    differences,
    encode,
    of_name,
)
from edgeproof.errors import Refusal, listing
from edgeproof.formats.read import identify, parsing
from edgeproof.notes import Note
from edgeproof.textfile import read_text

# Parses what xdputil, show_dpu, xmutil and VART print, alone or as the log of a whole terminal.

HEX = r"(0x[0-9a-fA-F]{1,16})\b"
COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
LOG_LINE = re.compile(r"^[IWEF][0-9]{4,8} [0-9:.]+ .*\n", re.MULTILINE)
SHOWN_CORE = re.compile(rf"device_core_id= ?([0-9]{{1,3}}) [^\n]{{0,80}}?fingerprint = {HEX}\s+(?:batch|full_cu_name)")
QUERY = re.compile(r'\{\s*"(?:DPU IP Spec|VAI Version|kernels)"')
QUOTED = re.compile(rf'"fingerprint"\s*:\s*"{HEX}"')
MISMATCH = re.compile(rf"model_fingerprint {HEX}\s+(?:is un-matched with actual\s+)?dpu_fingerprint {HEX}")
BENCHMARK = re.compile(r"FPS= ?([0-9]+\.?[0-9]*) number_of_frames= ?([0-9]{1,18}) time= ?([0-9]+\.?[0-9]*)")
APP_TYPE = re.compile(r"(?:XRT|PL)_FLAT|\w{0,9}_DFX|RPU")
SLOTS = re.compile(r"-1|(?:[0-9]{1,3}(?:->[0-9]{1,3})?(?:,|$)){1,8}")
LOAD_ERROR = re.compile(r"^.{0,80}load error.*", re.IGNORECASE | re.MULTILINE)


class Dpu(NamedTuple):
    """A DPU as a board reports it, with a fingerprint per core.

    Unless `whole`, the text was an excerpt, and there may be more cores.
    """

    fingerprints: list[int]
    whole: bool = True
    mhz: float | None = None
    ip_version: str | None = None
    softmax: bool | None = None


class App(NamedTuple):
    """An app that dfx-mgr lists. `handles` has one number for each loaded copy, which `xmutil unloadapp` takes."""

    name: str
    type: str
    handles: list[int]


class Mismatch(NamedTuple):
    model: int
    dpu: int


class Benchmark(NamedTuple):
    fps: float
    frames: int
    seconds: float


def _plain(text: str) -> str:
    return COLOURS.sub("", text).replace("\r\n", "\n").replace("\xa0", " ")


def read_dpu(text: str) -> Dpu | None:
    """Return the last DPU reported in the text, since the app may have been switched on the way; or None."""
    text = LOG_LINE.sub("", _plain(text))
    reports = [dpu for _, dpu in sorted([*_shown(text), *_queried(text)], key=lambda pair: pair[0])]
    if reports:
        same = [dpu for dpu in reports if dpu.fingerprints == reports[-1].fingerprints]
        return next((dpu for dpu in reversed(same) if dpu.mhz), reports[-1])
    quoted = [value for found in QUOTED.findall(text) if (value := int(found, 16))]
    return Dpu(quoted, whole=False) if quoted else None


def _shown(text: str) -> Iterator[tuple[int, Dpu]]:
    place, cores = 0, dict[int, int]()
    for line in SHOWN_CORE.finditer(text):
        if int(line[1]) in cores:  # The command was run again.
            cores = {}
        place, cores[int(line[1])] = line.start(), int(line[2], 16)
    if any(cores.values()):
        yield place, Dpu([value for value in cores.values() if value])


def _queried(text: str) -> Iterator[tuple[int, Dpu]]:
    for start in [found.start() for found in QUERY.finditer(text)][-8:]:
        try:
            yield start, _of_query(json.JSONDecoder().raw_decode(text, start)[0])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            continue


def _of_query(query: Any) -> Dpu:
    """Read the JSON of `xdputil query`.

    Its "DPU Core Count" is not used: it includes the softmax core and other kernels, whose fingerprint is 0.
    """
    kernels, spec = query["kernels"], query.get("DPU IP Spec", {})
    cores = [kernel for kernel in kernels if 0 < int(kernel.get("fingerprint", "0"), 16) < 2**64]
    mhz, version = cores[0].get("DPU Frequency (MHz)") if cores else None, spec.get("IP version")
    named = any(str(kernel.get("cu_name")).startswith("sfm_xrt_top") for kernel in kernels)
    return Dpu(
        [int(core["fingerprint"], 16) for core in cores],
        mhz=float(mhz) if mhz else None,
        ip_version=str(version) if version else None,
        softmax=named or spec.get("enable softmax") == "True",
    )


def read_mismatch(text: str) -> Mismatch | None:
    found = MISMATCH.findall(_plain(text))
    return Mismatch(*(int(value, 16) for value in found[-1])) if found else None


def read_benchmark(text: str) -> Benchmark | None:
    found = BENCHMARK.findall(text)
    return Benchmark(float(found[-1][0]), int(found[-1][1]), float(found[-1][2])) if found else None


def read_apps(text: str) -> list[App] | None:
    """Return the apps in the last table of `xmutil listapps`, or None if there is no table.

    Up to 2024 a line starts with the name; later it ends with it.
    """
    apps: list[App] | None = None
    name_first = True
    for line in _plain(text).splitlines():
        words = line.split()
        if "Accelerator" in words[:1] + words[-1:] and "slot" in line:
            apps, name_first = [], words[0] == "Accelerator"
        elif apps is not None and len(words) > 3:
            name, slots = (words[0], words[-1]) if name_first else (words[-1], words[-2])
            if (kind := APP_TYPE.search(" ".join(words[1:-1]))) and SLOTS.fullmatch(slots):
                handles = [] if slots == "-1" else [int(each.split(">")[-1]) for each in slots.split(",") if each]
                apps.append(App(name, kind[0], handles))
    return apps


def read_load_error(text: str) -> str | None:
    """Return the error line of `xmutil loadapp`, or None. Up to 2023 it exits with 0 even after an error."""
    found = LOAD_ERROR.search(_plain(text))
    return found[0].strip() if found else None


KINDS = "Give a fingerprint, dpu_conf.vh, arch.json, an .xmodel, or the saved output of `xdputil query` or `show_dpu`."
MODEL_SUFFIXES = (".xmodel", ".onnx", ".tflite")


class Found(Struct, frozen=True):
    """The fingerprints found in a source.

    There are several `values` only if cores or subgraphs differ. `assumed` says that the release was a guess.
    """

    kind: str
    values: list[int]
    notes: list[Note] = []
    dpu: Dpu | None = None
    assumed: bool = False


class Identified(Fingerprint, frozen=True, kw_only=True):
    """The result of `dpu fingerprint`. Only a board's output has the cores, clock, IP version and softmax core."""

    schema: str = "edgeproof.dpu-fingerprint/1"
    source: str
    cores: int | None
    mhz: float | None
    ip_version: str | None
    softmax: bool | None
    notes: list[Note]


def describe(found: Found) -> Identified:
    dpu = found.dpu or Dpu([], whole=False)
    others = f"There are also other fingerprints: {listing(map(hex, found.values[1:]))}."
    return Identified(
        **asdict(decode(found.values[0])),
        source=found.kind,
        cores=len(dpu.fingerprints) if dpu.whole else None,
        mhz=dpu.mhz,
        ip_version=dpu.ip_version,
        softmax=dpu.softmax,
        notes=found.notes + ([Note("several-fingerprints", others)] if len(found.values) > 1 else []),
    )


def find(source: str, release: Release | None) -> Found:
    """Find the fingerprint in a number, a DPU's name, a file or a build's folder, or refuse."""
    if os.path.isdir(source):
        inside = (os.path.join(source, name) for name in ("arch.json", "dpu_conf.vh"))
        if not (file := next(filter(os.path.isfile, inside), None)):
            raise Refusal(f"The folder {source} has neither arch.json nor dpu_conf.vh.", KINDS)
        source = file
    if not os.path.exists(source):
        if re.search(r"[./\\]", source):
            raise Refusal(f"There is no file {source}.", "Check the path.")
        return _of_word(source, release, "value")
    head = _head(source) if os.path.isfile(source) else b""
    if head.startswith(XCLBIN_MAGIC):
        raise Refusal(f"{source} is an xclbin, which holds no fingerprint.", "Give the arch.json of the same build.")
    if source.lower().endswith(MODEL_SUFFIXES):
        return of_model(read_xmodel(Path(source)), source)
    try:
        text = read_text(source, 8)
    except Refusal as refusal:
        raise Refusal(refusal.problem, KINDS) from None
    return _of_text(text, source, release)


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(len(XCLBIN_MAGIC))
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None


def read_xmodel(path: Path) -> xmodel.Xmodel:
    if identify(path) != "xmodel":
        raise Refusal(f"{path} is not an .xmodel.", "Quantize it and compile it with Vitis AI first.")
    with parsing(path, "xmodel"):
        return xmodel.parse(path)


def of_model(model: xmodel.Xmodel, name: str) -> Found:
    values = list(dict.fromkeys(part.fingerprint for part in model.on_dpu if part.fingerprint))
    if not model.compiled:
        raise Refusal(f"{name} is not compiled, so it has no fingerprint.", "Compile it with vai_c_xir.")
    if not values:
        raise Refusal(f"{name} has no subgraph that is compiled for a DPU.", "`edgeproof inspect` shows what it holds.")
    return Found("xmodel", values)


def of_board(dpu: Dpu, name: str) -> Found:
    if not dpu.fingerprints:
        raise Refusal(f"{name} shows no DPU core.", "Load an app that has a DPU, and ask again.")
    values = list(dict.fromkeys(dpu.fingerprints))
    excerpt = Note("excerpt", "This is only a part of the board's answer, so it does not say how many cores there are.")
    return Found("board output", values, [excerpt] if not dpu.whole else [], dpu)


def _of_text(text: str, name: str, release: Release | None) -> Found:
    if name.lower().endswith(".vh") or "`define" in text:
        return _of_conf(text, name)
    if text.lstrip().startswith("{") and not QUERY.search(text):
        return _of_word(read_arch_json(text, name), release, "arch.json")
    if dpu := read_dpu(text):
        if not dpu.whole and not re.search(r'"(?:DPU Arch|kernels)"', text) and name.lower().endswith(".json"):
            return _of_word(hex(dpu.fingerprints[0]), release, "arch.json")  # With a comment or a fence around it.
        return of_board(dpu, name)
    if mismatch := read_mismatch(text):
        message = f"This is the DPU's. The model that was refused has {mismatch.model:#x}."
        note = Note("mismatch", " ".join([message, *differences(*mismatch)]))
        return Found("board output", [_checked(mismatch.dpu, hex(mismatch.dpu))], [note])
    if re.fullmatch(r"(?i)0x\w+|DPU\w+|[0-9]{15,}", text.strip()):
        return _of_word(text, release, "value")
    raise Refusal(f"{name} holds no fingerprint{_what_instead(text)}.", KINDS)


def _what_instead(text: str) -> str:
    if QUERY.search(text):
        return ": the answer of `xdputil query` is cut short"
    if "cannot open /dev/dpu" in text:
        return ": the command could not open /dev/dpu, which takes sudo"
    if error := read_load_error(text):
        return f": it shows an app that did not load ({error[:100]})"
    if benchmark := read_benchmark(text):
        return f": it is the log of `xdputil benchmark`, at {benchmark.fps:g} frames per second"
    return ": it is a list of apps" if read_apps(text) else ""


def _of_conf(text: str, name: str) -> Found:
    conf = read_conf(text, name)
    if len(conf.assumed) > 1:
        fix = "If it is cut short, copy it again. `edgeproof dpu config` adds the defaults."
        raise Refusal(f"{name} lacks options that decide the fingerprint, such as {listing(conf.assumed, 2)}.", fix)
    notes = [Note("assumed-macro", f"{name} lacks a line; we assumed {macro}.") for macro in conf.assumed]
    if conf.release == "2.5":
        if "SAVE_ARGMAX" in text and "DSP48_USAGE" not in text:
            raise Refusal(f"{name} is cut short at its argmax option.", "Copy it again.")
        notes.append(Note("release", "The file has no SAVE_ARGMAX line, so we took it to be for Vitis AI 2.5."))
    return Found("dpu_conf.vh", [encode(conf.core)], notes + conf.notes)


def _of_word(word: str, release: Release | None, kind: str) -> Found:
    word = word.strip().strip("\"',")
    if value := of_name(word, release or "3.0"):
        found, earlier = Found(kind, [_checked(value, word)]), of_name(word, "2.5")
        if release or earlier == value:
            return found
        message = f"This is what the name means from Vitis AI 3.0 on. With --vitis-ai 2.5 it is {earlier:#x}."
        return replace(found, notes=[Note("release", message)], assumed=True)
    digits = word.lower().replace("_", "")
    if re.fullmatch("[0-9]{17,20}", digits):  # As xir prints it.
        return Found(kind, [_checked(int(digits), word)])
    if re.fullmatch("0x[0-9a-f]{1,20}|[0-9a-f]{15,16}", digits):
        return Found(kind, [_checked(int(digits, 16), word)])
    raise Refusal(f"{word[:80]!r} is no file, fingerprint or name of a DPUCZDX8G that we know.", KINDS)


def _checked(value: int, written: str) -> int:
    if value >> 56 not in FAMILIES:
        fix = "A fingerprint has 15 hexadecimal digits, such as 0x101000056010407."
        raise Refusal(f"{written} is not the fingerprint of any family of DPU.", fix)
    return value


# `dpu check`: whether VART would accept a model on a DPU.

ARGMAX = 1 << OPTIONS[1]["argmax"].shift


class Checked(Struct, frozen=True, kw_only=True):
    """The result of `dpu check`. `model` is None for a file that is not compiled. `recompile` are shell commands."""

    schema: str = "edgeproof.dpu-check/1"
    file: str
    runs: bool
    model: Identified | None
    dpu: Identified
    differences: list[str]
    recompile: list[str]
    notes: list[Note]


def check(path: Path, find_dpu: Callable[[], Found]) -> Checked:
    """Compare a model's fingerprint with the DPU's. The model is read first, so a typo costs no login to a board."""
    xmodel = read_xmodel(path)
    model = of_model(xmodel, str(path)) if xmodel.compiled else None
    dpu = find_dpu()
    pairs = [(ours, theirs) for ours in (model.values if model else []) for theirs in dpu.values]
    if dpu.assumed and any(ours | ARGMAX == theirs for ours, theirs in pairs):
        raise Refusal(
            "The DPU is given by a name, whose fingerprint differs between releases, and here that decides.",
            "Add --vitis-ai 2.5 or --vitis-ai 3.0, for the release that the DPU was built with.",
        )
    found = list(dict.fromkeys(sentence for pair in pairs for sentence in differences(*pair)))
    if not model:
        found = ["It is quantized, but not compiled for any DPU."]
    described = describe(dpu)
    notes = [*described.notes, *(note for pair in pairs[:1] for note in _advice(*pair))]
    on_cpu = {xmodel.ops[name].type for part in xmodel.subgraphs if part.device == "CPU" for name in part.ops}
    if on_cpu := on_cpu - {"fix2float", "float2fix", "fix", "const", "const-fix"}:
        notes.append(Note("cpu-subgraphs", f"Your application must run these on the CPU: {listing(sorted(on_cpu))}."))
    arch_json = f"arch-{dpu.values[0]:x}.json"  # Not arch.json, which may be a build's own.
    writing = f"""echo '{{"fingerprint":"{dpu.values[0]:#x}"}}' > {arch_json}"""
    return Checked(
        file=str(path),
        runs=not found,
        model=describe(model) if model else None,
        dpu=described,
        differences=found,
        recompile=[writing, *compile_commands(arch_json)] if found else [],
        notes=notes,
    )


def _advice(model: int, dpu: int) -> list[Note]:
    if model ^ dpu == ARGMAX and decode(dpu).isa == 1:
        message = (
            "Argmax came with Vitis AI 3.0, so the same name stands for another fingerprint in 2.5. "
            "Compile for the number, not for the name; or keep the model, and build its DPU, with "
            f"`edgeproof dpu config --vitis-ai {'3.0' if model & ARGMAX else '2.5'}`."
        )
        return [Note("argmax", message)]
    if decode(dpu).family == FAMILY and decode(dpu).isa == 0 != decode(model).isa:
        return [Note("old-dpu", "This DPU is from Vitis AI 2.0 or earlier. Compile with the board's release.")]
    return []
