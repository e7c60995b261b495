"""Saves the prepared tensors for other tools: one .npz file per variant, or a folder of raw little-endian files."""

import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.formats.description import Model
from edgeproof.inputs.arrays import OWN_SHAPES, RAW_INDEX
from edgeproof.inputs.feed import Feed
from edgeproof.worker import scratch


def destinations(place: str, labels: Sequence[str]) -> list[Path]:
    """Return where to save each variant's inputs. The baseline's .npz has exactly the name that was given."""
    path, safe = Path(place), [_safe(label) for label in labels]
    if path.suffix.lower() == ".npz":
        found = [path, *(path.with_stem(f"{path.stem}-{label}") for label in safe[1:])]
    else:
        found = [path / label for label in safe] if len(labels) > 1 else [path]
    for each in found:
        if each.exists() and (not each.is_dir() or any(each.iterdir())):
            raise Refusal(f"{each} exists, and --save-inputs never overwrites.", "Choose another name.")
    return found


def save_inputs(feed: Feed, models: Sequence[Model], places: Sequence[Path]) -> None:
    try:
        for variant, (model, place) in enumerate(zip(models, places, strict=True)):
            place.parent.mkdir(parents=True, exist_ok=True)
            (_save_npz if place.suffix.lower() == ".npz" else _save_raw)(feed, variant, model, place)
    except OSError as error:
        raise Refusal(
            f"Cannot write to {places[0]}: {error.strerror}.", "Free some space, or choose another place."
        ) from None


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).lstrip(".")


def _save_npz(feed: Feed, variant: int, model: Model, place: Path) -> None:
    """Save each input with the sample as a new first axis. Temporary files keep the memory use bounded.

    Samples of differing shapes are padded with zeros, and their own shapes are saved beside them.
    """
    ports = feed.ports(variant)
    largest = [tuple(port.varying.get(k, (0, size))[1] for k, size in enumerate(port.sizes)) for port in ports]
    with scratch.folder(place.parent, ".partial-") as folder:
        files = [Path(folder, f"{number}.npy") for number in range(len(model.inputs))]
        texts: list[list[object]] = [[] for _ in files]
        shapes: list[list[tuple[int, ...]]] = [[] for _ in files]
        for sample in range(feed.count):
            for k, value in enumerate(feed.sample(sample)[variant]):
                shapes[k].append(value.shape)
                if value.shape != largest[k]:
                    value = np.pad(
                        value, [(0, most - size) for most, size in zip(largest[k], value.shape, strict=True)]
                    )
                if value.dtype.kind in "SU":
                    texts[k].append(value)
                    continue
                with files[k].open("ab") as stream:
                    if sample == 0:
                        header = {"descr": value.dtype.str, "fortran_order": False, "shape": (feed.count, *value.shape)}
                        np.lib.format.write_array_header_1_0(stream, header)
                    stream.write(value.tobytes())
        with zipfile.ZipFile(Path(folder, "all.npz"), "w") as archive:
            for k, tensor in enumerate(model.inputs):
                if texts[k]:
                    np.save(files[k], np.array(texts[k]))
                archive.write(files[k], tensor.name + ".npy")
                if ports[k].varying:
                    with archive.open(f"{tensor.name}{OWN_SHAPES}.npy", "w") as member:
                        np.save(member, np.array(shapes[k]))
        Path(folder, "all.npz").replace(place)


def _save_raw(feed: Feed, variant: int, model: Model, place: Path) -> None:
    if any(tensor.dtype == "string" for tensor in model.inputs):
        raise Refusal("Strings have no raw form.", "Give --save-inputs a name that ends in .npz.")
    place.mkdir(exist_ok=True)
    shapes: dict[str, tuple[int, ...]] = {}
    for sample in range(feed.count):
        for port, value in zip(feed.ports(variant), feed.sample(sample)[variant], strict=True):
            file = place / f"{sample:06}_{_safe(port.tensor.name)}.bin"
            value.astype(value.dtype.newbyteorder("<")).tofile(file)
            if port.varying:
                shapes[file.name] = value.shape
    inputs = [
        {"name": t.name, "dtype": t.dtype, "shape": shape, "scale": t.scale, "zero_point": t.zero_point}
        for t, shape in zip(model.inputs, feed.shapes(variant), strict=True)
    ]
    names = list(map(feed.name, range(feed.count)))
    index = {
        "schema": "edgeproof.inputs/1",
        "inputs": inputs,
        "samples": names,
        **({"shapes": shapes} if shapes else {}),
    }
    (place / RAW_INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
