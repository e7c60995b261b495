"""Identifies a file's format, and reads any model into one description."""

import hashlib
import os
import re
import shutil
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from edgeproof.errors import Refusal, suggest
from edgeproof.formats.base import format_named, format_of, formats, suffixes
from edgeproof.formats.description import Model
from edgeproof.formats.graph import Graph, total
from edgeproof.formats.network import Network

# Identifying a file from its first bytes, and the advice for files that are not models that we read.

AGAIN = "Download or export it again."
SAFETENSORS = rb"(?s).{4}\0{4}\{"
EXPORT_KERAS = "Convert it to TFLite first, with tf.lite.TFLiteConverter."
UNPACK = "Unpack it, and give the model inside."
SIGNATURES = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the model itself", "Run `git lfs pull` to fetch it."),
    (
        rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(?><!--.*?-->\s*)*<(!doctype html|html|head|body)",
        "a saved web page, not a model",
        "Download it again with the site's Raw or Download link.",
    ),
    (rb"\x89HDF", "a Keras (HDF5) file", EXPORT_KERAS),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd", "a compressed archive", UNPACK),
    (rb"(?s).{257}ustar", "a tar archive", UNPACK),
    (rb"(?s)\x89PNG|\xff\xd8\xff|BM.{4}\0{4}|\x93NUMPY", "input data, not a model", "Give it after --inputs."),
]


def identify(path: Path) -> str:
    """Return the name of the file's format, or raise a refusal that says what it is instead."""
    head = _read_head(path)
    claimed = suffixes().get(path.suffix.lower())
    if claimed and format_named(claimed).recognizes(head):
        return claimed
    # A magic number is surer than a likely start.
    surest = sorted(formats().known.values(), key=lambda each: not each.has_magic)
    found = next((each for each in surest if each.recognizes(head)), None)
    if found is None:
        _refuse_known_content(path, head)
    if found is None and claimed and not format_named(claimed).has_magic:
        return claimed
    if found is not None:
        raise Refusal(
            f"{path} has the wrong extension: its content is {found.title}.",
            f"Rename it to {path.with_suffix(found.suffixes[0]).name}; runtimes go by the extension.",
        )
    if claimed is not None:
        raise damaged(path, claimed, "it does not start as one")
    if path.suffix.lower() == ".py":
        fix = f"Name its function that returns a module and example inputs, as in {path}:build."
        raise Refusal(f"{path} is a script, not a model.", fix)
    if path.suffix.lower() == ".bin" and path.with_suffix(".xml").exists():
        raise Refusal(f"{path} holds only an OpenVINO model's weights.", f"Give {path.with_suffix('.xml')}.")
    if path.suffix.lower() == ".bin" and path.with_suffix(".param").exists():
        raise Refusal(f"{path} holds only an ncnn model's weights.", f"Give {path.with_suffix('.param')}.")
    if path.suffix.lower() == ".pb":
        raise Refusal(f"{path} looks like a TensorFlow graph.", EXPORT_KERAS)
    *others, last = (each.suffixes[0] for each in formats().known.values())
    broken = "".join(f" {refusal.problem}" for refusal in formats().broken.values())
    raise Refusal(f"{path} is not a model that edgeproof reads.", f"Give a {', '.join(others)} or {last} file.{broken}")


def damaged(path: Path, model_format: str, detail: str) -> Refusal:
    return Refusal(
        f"{path} is a truncated or damaged {format_named(model_format).title} file: {detail}.",
        f"It has {path.stat().st_size:,} bytes. {AGAIN}",
    )


def require_inside(model: Path, location: str) -> None:
    """Refuse external weights outside the model's folder.

    A model may name any file as its weights, which would then be read, shown as outputs and sent to boards.
    """
    if any(kind(location).anchor or ".." in kind(location).parts for kind in (PurePosixPath, PureWindowsPath)):
        raise Refusal(
            f"{model} names external data outside its own folder: {location!r}.",
            "Save the model again with its data beside it.",
        )
    weights, home = Path(os.path.realpath(model.parent / location)), Path(os.path.realpath(model)).parent
    # A model that is itself a link, as in Hugging Face's cache, has its weights where it really lies.
    if (
        not weights.is_relative_to(os.path.realpath(model.parent))
        and home != weights.parent != (home / location).parent
    ):
        raise Refusal(
            f"{model} has its weights outside its own folder: {location} is a link to {weights}.",
            "If that is the right file, put a copy of it in place of the link.",
        )


def require_weights(model: Path, weights: Path, needed: int, role: str) -> None:
    """Refuse a model whose separate file of weights is absent or too short."""
    if not os.path.isfile(weights):
        raise Refusal(
            f"{model} keeps its weights in {role}, and {weights} is missing.",
            f"Copy {weights.name} there, from where the model came.",
        )
    if weights.stat().st_size < needed:
        _refuse_known_content(weights, _read_head(weights))
        raise Refusal(
            f"{weights} is truncated: it has {weights.stat().st_size:,} bytes, and {model.name} needs {needed:,}.",
            AGAIN,
        )


def _read_head(path: Path) -> bytes:
    try:
        if path.is_dir():
            inside = sorted(p.name for p in path.iterdir() if p.suffix.lower() in suffixes())
            fix = f"Name the file, such as {path / inside[0]}." if inside else "Images go after --inputs."
            raise Refusal(f"{path} is a folder, not a model file.", fix)
        if not path.exists():
            beside = sorted(p.name for p in path.parent.glob("*") if p.suffix.lower() in suffixes())
            # Names share their extension, so a likely typo must be closer than usual.
            fix = suggest(path.name, beside, limit=4, cutoff=0.8) if beside else "Check the path."
            raise Refusal(f"{path} does not exist.", fix)
        if not path.is_file():
            raise Refusal(f"{path} is not a regular file.", "Save the model to a file first.")
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
    if not head:
        raise Refusal(f"{path} is empty (0 bytes).", AGAIN)
    return head


def require_safetensors(path: Path) -> None:
    if not re.match(SAFETENSORS, head := _read_head(path)):
        _refuse_known_content(path, head)
        raise Refusal(f"{path} is not a safetensors file.", AGAIN)


def require_pt2(path: Path) -> None:
    """Refuse a file that torch.export.save did not write, without loading it."""
    if not _is_pt2(_names_in_zip(path, head := _read_head(path))):
        _refuse_known_content(path, head)
        raise damaged(path, "torch", "it is no archive of torch.export")


def _is_pt2(names: bytes) -> bool:
    return b"archive_format" in names or b"serialized_exported_program.json" in names


def _names_in_zip(path: Path, head: bytes) -> bytes:
    try:
        with zipfile.ZipFile(path) as archive:
            return " ".join(archive.namelist()).encode()
    except (zipfile.BadZipFile, OSError, ValueError):
        return head


def _bare_checkpoint(path: Path, what: str, loading: str) -> Refusal:
    """Return the refusal of weights without their network. `loading` is the line of Python that gives `model`."""
    if path.suffix == ".safetensors" and path.with_name("config.json").is_file():
        return Refusal(f"{path} holds only the weights of a model.", f"Give its folder: {path.parent}")
    return Refusal(
        f"{path} is {what}.",
        "Put these lines into net.py, with your own network and input shape, and give net.py:build as the model:",
        ["def build():", f"    {loading}", "    return model, (torch.randn(1, 3, 224, 224),)"],
    )


def _refuse_checkpoint(path: Path, head: bytes, names: bytes) -> None:
    unopened, file = "It was not opened, as loading one can run code", repr(str(path))
    into = "model = MyNet(); model.load_state_dict"
    if re.match(SAFETENSORS + b'"', head):
        loading = f"import torch, safetensors.torch; {into}(safetensors.torch.load_file({file}))"
        raise _bare_checkpoint(path, "a safetensors file, which holds only weights", loading)
    if _is_pt2(names):
        raise Refusal(
            f"{path} is a program of torch.export. {unopened}.",
            "If you trust it, give it to the command as a file on this machine whose name ends in .pt2.",
        )
    if b"constants.pkl" in names:
        raise _bare_checkpoint(path, f"a TorchScript file. {unopened}", f"import torch; model = torch.jit.load({file})")
    if b"data.pkl" in names or re.match(rb"\x80[\x02-\x05]", head):
        what = "a PyTorch checkpoint" if names else "a Python pickle, most likely a PyTorch checkpoint"
        raise _bare_checkpoint(path, f"{what}. {unopened}", f"import torch; {into}(torch.load({file}, 'cpu'))")


def _refuse_known_content(path: Path, head: bytes) -> None:
    is_zip = head.startswith(b"PK\x03\x04")
    names = _names_in_zip(path, head) if is_zip else b""
    _refuse_checkpoint(path, head, names)
    for pattern, what, fix in SIGNATURES:
        if re.match(pattern, head):
            raise Refusal(f"{path} is {what}.", fix)
    if is_zip:
        if b"model.weights.h5" in names:
            raise Refusal(f"{path} is a Keras file.", EXPORT_KERAS)
        if b".npy" in names:
            raise Refusal(f"{path} is input data, not a model.", "Give it after --inputs.")
        raise Refusal(f"{path} is a zip archive.", UNPACK)


# Reading a model.


@contextmanager
def parsing(file: Path, model_format: str) -> Iterator[None]:
    """Turn a parser's errors in the block into a refusal that calls the file damaged."""
    try:
        yield
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, OverflowError, struct.error) as error:
        detail = str(error) if type(error) is ValueError else "its tables point at data that is not there"
        raise damaged(file, model_format, detail) from None


def side_files(file: Path, model_format: str) -> list[str]:
    """Return the files of weights that the model needs, relative to its folder, whether they are there or not."""
    with parsing(file, model_format):
        return format_named(model_format).side_files(file)


def copy_side_files(file: Path, model_format: str, folder: Path) -> None:
    """Copy the model's files of weights, so that a copy of it in this folder finds them."""
    for name in side_files(file, model_format):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.parent / name, folder / name)


def read_model(
    path: str | Path, signature: str | None = None, shapes: Mapping[str, tuple[int, ...]] | None = None
) -> Model:
    """Read a model file's description. `shapes` serves only to count the MACs of a model with dynamic dimensions."""
    file = Path(path)
    model_format = identify(file)
    with parsing(file, model_format):
        graph = format_named(model_format).read(file, signature, shapes or {})
    if not graph.outputs:
        raise damaged(file, model_format, "it has no outputs")
    beside = graph.side_files
    if graph.opaque_precision:
        beside = [str(file.parent / name) for name in side_files(file, model_format)]
        for weights in beside:
            require_inside(file, os.path.relpath(weights, file.parent))
            require_weights(file, Path(weights), 0, "another file")
    files = [file, *map(Path, beside)]
    size, hashes = format_named(model_format).content(file) or (sum(f.stat().st_size for f in files), _hashes(files))
    return Model(
        path=str(path),
        format=model_format,
        bytes=size,
        hashes=hashes,
        precision=graph.precision(),
        parameters=graph.parameters,
        macs=None if graph.opaque_precision else total(node.macs for node in graph.nodes),
        inputs=graph.bounded_inputs(),
        outputs=graph.traced_outputs(),
        operators=graph.operators(),
        signature=graph.signature,
        signatures=graph.signatures,
        subgraph=graph.subgraph,
        stateful=graph.stateful,
        compiled_for=graph.compiled_for,
        notes=graph.notes,
        gguf=graph.gguf,
    )


def read_graph(model: Model, shapes: Mapping[str, tuple[int, ...]] | None = None) -> Graph:
    """Return the model's graph, with the individual operators that its description leaves out."""
    with parsing(Path(model.path), model.format):
        return format_of(model).read(Path(model.path), model.signature, shapes or {})


def read_network(
    path: Path, shapes: Mapping[str, tuple[int, ...]], signature: str | None = None, strict_names: bool = True
) -> Network:
    """Return the layers with their sizes. Without `strict_names`, `shapes` may also name the inputs of other models."""
    found = format_named(identify(path))
    with parsing(path, found.name):
        network = found.network(path, signature, shapes, strict_names)
    if network is None:
        raise Refusal(f"{path} is {found.title}, which AMD's tools do not take.", "Give the ONNX file.")
    return network


def require_signature(models: list[Model], signature: str | None) -> None:
    """Refuse a signature that the models lack. Files without any signatures may be given beside those that have it."""
    if signature is None:
        return
    if not any(model.signatures for model in models):
        raise Refusal(f"{models[0].path} has no signatures.", "Leave out --signature.")
    for model in models:
        if model.signatures and model.signature != signature:
            raise Refusal(f"{model.path} has no signature {signature!r}.", suggest(signature, model.signatures))


def _hashes(files: list[Path]) -> dict[str, str]:
    """Return each file's SHA-256 by its name or, where an earlier one has that name, by its path from the first."""
    found: dict[str, str] = {}
    for file in files:
        name = Path(os.path.relpath(file, files[0].parent)).as_posix() if file.name in found else file.name
        found[name] = sha256_of(file)
    return found


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None
