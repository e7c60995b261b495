"""Finds the files behind --inputs, and gives each to the input that it is for."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.inputs import pictures
from edgeproof.inputs.arrays import ArraySource, Division, StoredArray, divide, list_arrays
from edgeproof.inputs.layout import shape_text
from edgeproof.inputs.pictures import PictureFile
from edgeproof.inputs.slots import Port, Slot, find_slot
from edgeproof.result import Note

ARRAY_SUFFIXES = {".npy", ".npz"}
READABLE = "Inputs can be pictures (JPEG, PNG, BMP, WebP, TIFF), .npy or .npz files, or folders of them."
CLUTTER = re.compile(r"\..*|__MACOSX|Thumbs\.db|desktop\.ini", re.I)
# Networks that halve a picture five times need sides that 32 divides.
STRIDE = 32


def gather(paths: Sequence[str], slots: list[Slot]) -> list[Note]:
    """Fill the slots' columns, and settle the sizes that the data decides."""
    skipped: list[str] = []
    notes: dict[str, Note] = {}
    if paths and not slots:
        raise Refusal("The model has no inputs.", "Leave out --inputs.")
    for text in paths:
        named, path = _target(text, slots)
        in_folder, found = path.is_dir(), 0
        for file in _files(path) if in_folder else [str(path)]:
            suffix = Path(file).suffix.lower()
            if suffix in ARRAY_SUFFIXES:
                notes |= {note.code: note for note in _add_arrays(file, named, slots)}
            elif suffix in pictures.SUFFIXES:
                notes |= {note.code: note for note in _add_picture(file, named, slots)}
            elif in_folder:
                skipped.append(Path(file).name)
                continue
            else:
                raise Refusal(f"{file} is not a kind of input that edgeproof reads.", READABLE)
            found += 1
        if not found:
            raise Refusal(f"{path} holds no inputs.", READABLE)
    if skipped:
        notes["skipped"] = Note("files-skipped", f"Left out, as they are not inputs: {listing(skipped)}.")
    return list(notes.values())


def _target(text: str, slots: list[Slot]) -> tuple[Slot | None, Path]:
    """Splits NAME=PATH, unless a file really has that name."""
    name, equals, rest = text.partition("=")
    if equals and not os.path.exists(text) and os.path.exists(os.path.expanduser(rest)):
        slot = find_slot(slots, name)
        if slot is None:
            raise Refusal(f"The model has no input {name!r}.", suggest(name, (slot.name for slot in slots)))
        return slot, Path(rest).expanduser()
    if not os.path.exists(text):
        raise Refusal(f"The input {text} does not exist.", "Check the path.")
    return None, Path(text)


def natural_order(name: str) -> list[str]:
    """So that frame2 comes before frame10."""
    return [part.zfill(24) if k % 2 else part.lower() for k, part in enumerate(re.split(r"([0-9]+)", name))] + [name]


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    if folder.resolve() in above:  # A link back up.
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: natural_order(entry.name))
    except OSError as error:
        raise Refusal(f"Cannot read the folder {folder}: {error.strerror}.", "Check its permissions.") from None
    for entry in entries:
        if CLUTTER.fullmatch(entry.name):
            continue
        if entry.is_dir():
            yield from _files(Path(entry.path), above | {folder.resolve()})
        elif entry.is_file():
            yield entry.path


def _described(slots: Sequence[Slot]) -> str:
    return listing(f"{slot.name} {slot.baseline.tensor.shape_text}" for slot in slots)


def _add_picture(file: str, named: Slot | None, slots: list[Slot]) -> Iterator[Note]:
    choices = [named] if named else slots
    takers = [s for s in choices if all(p.layout and p.tensor.dtype not in ("bool", "string") for p in s.ports)]
    if not takers:
        raise Refusal(
            f"{file} is a picture, and the model takes none: {_described(choices)}.",
            "Give .npy or .npz data, or leave out --inputs to use generated data.",
        )
    slot = max(takers, key=lambda slot: len(slot.baseline.shape or ()))
    source = PictureFile(file)
    source.verify()
    slot.column.add(source)
    if slot.baseline.open:
        yield _size_from_picture(slot, *source.read(0).size)


def _size_from_picture(slot: Slot, width: int, height: int) -> Note:
    port = slot.baseline
    assert port.layout is not None and port.shape is not None
    axes, declared = port.layout.axes, port.shape

    def sized(step: int) -> tuple[int, ...]:
        own = {"H": max(step, round(height / step) * step), "W": max(step, round(width / step) * step)}
        return tuple(size or own.get(axis, 1) for size, axis in zip(declared, axes, strict=True))

    exact = _accepts(port, sized(1))
    port.shape = sized(1 if exact else STRIDE)
    slot.share_sizes()
    rounded = "" if exact else f", rounded to multiples of {STRIDE} for the model's sake"
    return Note(
        "size-from-data",
        f"{slot.name} is {shape_text(port.sizes)}, the first picture's size{rounded}. Choose another with --shape.",
    )


def _accepts(port: Port, shape: tuple[int, ...]) -> bool:
    if port.model.format != "onnx":
        return True
    from edgeproof.models import onnx

    return onnx.accepts(Path(port.model.path), {port.tensor.tensor: shape})


def _add_arrays(file: str, named: Slot | None, slots: list[Slot]) -> Iterator[Note]:
    arrays = list_arrays(file)
    choices = [named] if named else slots
    given = {id(s): (s, a) for a in arrays if (s := find_slot(choices, a.key or Path(file).stem))}
    if not given and len(choices) == 1:
        fitting = arrays if len(arrays) == 1 else [a for a in arrays if _division(a, choices[0].baseline)]
        given = {0: (choices[0], fitting[0])} if len(fitting) == 1 else {}
    unused = [array.key or "" for array in arrays if all(array is not used for _, used in given.values())]
    names = [slot.name for slot in choices]
    if not given and arrays and arrays[0].key is None:
        raise Refusal(
            f"The model has several inputs, and {file} does not say which it is for: {_described(slots)}.",
            f"Write --inputs {names[0]}={file}, or save one .npz file whose keys name the inputs.",
        )
    if not given or (unused and len(given) < len(choices)):
        raise Refusal(
            f"{file} has the keys {listing(unused) or '(none)'}, which name no input of the model.",
            suggest(unused[0] if unused else "", names),
        )
    for slot, array in given.values():
        _add_array(slot, array)
    if unused:
        yield Note("keys-skipped", f"Keys that name no input were left out: {listing(unused)}.")


def _division(array: StoredArray, port: Port) -> Division | None:
    # An input with one open axis and no other is a sequence, not a batch of scalars.
    lone_axis = port.tensor.shape == (None,) and port.shape == (1,) and "batch" not in str(port.tensor.axis_names)
    return divide(array.shape, (None,) if lone_axis else port.shape)


def _add_array(slot: Slot, array: StoredArray) -> None:
    port = slot.baseline
    if 0 in array.shape:
        raise Refusal(f"{array} is empty: its shape is {shape_text(array.shape)}.", "Save at least one sample.")
    division = divide(array.shape, port.shape) if slot.column.count else _division(array, port)
    if division is None:
        settled = " One run times one shape, so all samples need the same." if slot.column.count else ""
        wanted = shape_text(port.shape or ())
        raise Refusal(
            f"{array} is {shape_text(array.shape)}, which does not fit the input {slot.name} of {port.model.path}.",
            f"Save it as {wanted}, or as Nx{wanted} for N samples.{settled}",
        )
    if port.shape != division.shape:
        for other in slot.ports:
            other.shape = other.tensor.shape if other.tensor.shape == (None,) else other.shape
        port.shape = division.shape
        slot.share_sizes()
    for other in slot.ports:
        if port.order_to(other) is None:
            raise Refusal(
                f"{array} fits {port.model.path}, but {other.model.path} takes {other.tensor.shape_text}.",
                "Only pictures can be resized for each variant.",
            )
    slot.column.add(ArraySource(array, division))
