"""Arrays in .npz files."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeproof.store.files import draft_of

Array = NDArray[Any]


def stack_samples(samples: Sequence[Mapping[str, Array]]) -> Iterator[tuple[str, Array]]:
    for name in samples[0]:
        values = [s[name].astype(str) if s[name].dtype == object else s[name] for s in samples]
        if len({value.shape for value in values}) == 1:
            yield name, np.stack(values)
        else:
            yield from ((f"{name}[{number}]", value) for number, value in enumerate(values))


def write_arrays(
    path: Path, arrays: Mapping[str, Array] | Iterable[tuple[str, Array]], compressed: bool = True
) -> None:
    """Pairs are taken one at a time, so they need not fit in memory together."""
    # Not np.savez, whose own argument names, such as "file", could be a tensor's name.
    method = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    with draft_of(path) as draft:
        with draft.open("wb") as file, zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
            for name, array in arrays.items() if isinstance(arrays, Mapping) else arrays:
                with archive.open(name + ".npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        draft.replace(path)
