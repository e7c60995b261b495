"""llama.cpp's library, through ctypes. Its structs change from build to build, so they are read from its llama.h."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import re
import shutil
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from functools import lru_cache
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from .. import missing
from ..runtimes.base import Unavailable

VARIABLE = "EDGEPROOF_LLAMA_LIBRARY"
PACKAGE = "llama_cpp"
INSTALL = missing.pip_command("llama-cpp-python")
NAMES = ("libllama.so", "libllama.dylib", "llama.dll")
# Any other type in a struct is an enum or a pointer.
SCALARS = {"bool": c_bool, "int32_t": c_int, "uint32_t": c_uint, "float": c_float, "size_t": c_size_t}
SCALARS.update({"int": c_int, "int64_t": ctypes.c_int64, "uint64_t": ctypes.c_uint64, "double": ctypes.c_double})
GPU_KINDS = (1, 2)
TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
ERROR_LEVEL = 4
Log = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)


class Gpu(NamedTuple):
    handle: int
    name: str
    api: str


def _places(named: str | None) -> Iterator[Path]:
    """Yield the folders in which the library may lie, or the library itself."""
    named = named or os.environ.get(VARIABLE)
    if named:
        yield from (Path(named).expanduser() / inner for inner in ("", "lib", "bin", "build/bin"))
        return
    package = importlib.util.find_spec(PACKAGE)
    if package and package.origin:
        yield Path(package.origin).with_name("lib")
    yield Path(sys.prefix, "lib")
    program = shutil.which("llama-bench") or shutil.which("llama-cli")
    if program:
        folder = Path(program).resolve().parent
        yield from (folder, folder.with_name("lib"))


def find(named: str | None) -> Path | None:
    files = (file for place in _places(named) for file in (place, *(place / name for name in NAMES)))
    return next((file.absolute() for file in files if file.is_file()), None)


def _header(library: Path) -> str:
    """Return llama.h without its comments: from an installation, from llama-cpp-python's or from a build's source."""
    for folder in list(library.parents)[:4]:
        for file in (folder / "llama.h", folder / "include/llama.h"):
            if file.is_file():
                return re.sub(r"//.*|/\*[\s\S]*?\*/", "", file.read_text("utf-8"))
    raise Unavailable(f"No llama.h lies near {library}. Copy the one of the same version into its folder.")


def _struct(header: str, name: str) -> Any:
    body = re.search(r"struct " + name + r" \{(.*?)\}", header, re.S)
    fields = []
    for line in body.group(1).split(";")[:-1] if body else ():
        words = line.replace("*", " * ").split()
        kind = c_void_p if "*" in words else c_int if "enum" in words else SCALARS.get(words[-2], c_void_p)
        fields.append((words[-1], kind))
    if not fields:
        raise Unavailable(f"This llama.h does not describe {name}.")
    return type(name, (ctypes.Structure,), {"_fields_": fields})


class Library:
    def __init__(self, path: Path) -> None:
        self.path, self._header = path, _header(path)
        try:
            # Only Windows does not look for a name in the libraries that one depends on.
            beside = ("ggml.dll", "ggml-base.dll") if path.suffix == ".dll" else ()
            self._handles = [ctypes.CDLL(str(each)) for each in (path, *map(path.with_name, beside))]
        except OSError as error:
            raise Unavailable(f"{path} cannot be loaded: {error}.") from None
        self.lines: list[str] = []
        self.errors: list[str] = []
        self._log = Log(self._keep)
        self.call("llama_log_set", None, self._log, None)
        if not self.call("ggml_backend_reg_count", c_size_t):  # A build whose back ends are plug-ins.
            self.call("ggml_backend_load_all_from_path", None, os.fsencode(path.parent))
        self.call("llama_backend_init", None)
        context = self.parameters("context")
        if (context.n_ubatch, context.type_k, context.type_v) != (512, TYPES["f16"], TYPES["f16"]):
            raise Unavailable(f"The llama.h near {path} is of another version than the library.")

    def _keep(self, level: int, text: bytes, _: object) -> None:
        self.lines.append(text.decode(errors="replace"))
        if level == ERROR_LEVEL:
            self.errors.append(self.lines[-1].strip())

    def function(self, name: str, result: Any) -> Any:
        for handle in self._handles:
            if hasattr(handle, name):
                function = getattr(handle, name)
                function.restype = result
                return function
        raise Unavailable(f"{self.path} lacks {name}. It is too old or too new: builds 9222 and later are known.")

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call a function. A pointer comes back as a c_void_p, so that it can be passed on whole."""
        found = self.function(name, result)(*arguments)
        return c_void_p(found) if result is c_void_p else found

    def struct(self, name: str) -> Any:
        return _struct(self._header, name)

    def parameters(self, kind: str) -> Any:
        return self.call(f"llama_{kind}_default_params", self.struct(f"llama_{kind}_params"))

    def constant(self, name: str) -> int:
        found = re.search(r"\b" + name + r"\s*=\s*(\d+)", self._header)
        if not found:
            raise ValueError(f"this build of llama.cpp lacks {name}")
        return int(found.group(1))

    def failure(self, doing: str) -> ValueError:
        return ValueError(f"llama.cpp could not {doing}. " + " ".join(self.errors[:2]))

    @property
    def version(self) -> str:
        has_version = "llama_version" in self._header
        own = self.call("llama_version", c_char_p).decode() + ", " if has_version else ""
        return f"llama.cpp {own}ggml {self.call('ggml_version', c_char_p).decode()}"

    @property
    def features(self) -> list[str]:
        """The CPU features that it was built with, such as AVX2."""
        return re.findall(r"(\w+) = 1", self.call("llama_print_system_info", c_char_p).decode())

    def gpus(self) -> list[Gpu]:
        found = []
        for number in range(self.call("ggml_backend_dev_count", c_size_t)):
            device = self.call("ggml_backend_dev_get", c_void_p, c_size_t(number))
            if self.call("ggml_backend_dev_type", c_int, device) in GPU_KINDS:
                backend = self.call("ggml_backend_dev_backend_reg", c_void_p, device)
                name, api = ("ggml_backend_dev_description", device), ("ggml_backend_reg_name", backend)
                found.append(Gpu(device.value, *(self.call(f, c_char_p, of).decode() for f, of in (name, api))))
        return found

    def load(self, path: str, gpu: Gpu | None = None, **settings: Any) -> Any:
        """Load a model. Without a GPU it gets no device: one that has no layers would still do the prefill."""
        parameters, devices = self.parameters("model"), (c_void_p * 2)(gpu.handle if gpu else None, None)
        parameters.devices, parameters.n_gpu_layers = ctypes.addressof(devices), 0
        for name, value in settings.items():
            setattr(parameters, name, value)
        del self.lines[:], self.errors[:]
        model = self.call("llama_model_load_from_file", c_void_p, os.fsencode(path), parameters)
        if not model:
            raise self.failure("load the file")
        return model

    def logits(self) -> Any:
        return self.function("llama_get_logits", POINTER(c_float))


@lru_cache(maxsize=None)
def library(named: str | None) -> Library:
    path = find(named)
    if path is None:
        named = named or os.environ.get(VARIABLE)
        if named:
            raise Unavailable(f"There is no {NAMES[0]} at {named}.")
        raise Unavailable(
            f"llama.cpp is not installed. {missing.advice(INSTALL)} Or name your own build's folder in {VARIABLE}."
        )
    return Library(path)
