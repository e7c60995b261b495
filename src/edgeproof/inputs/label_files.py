"""Label files and lists of class names, as people and spreadsheets save them."""

import csv
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.inputs.arrays import list_arrays
from edgeproof.textfile import read_text

MOST_MIB = 64
DELIMITERS = "\t;,|"


@dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]


def whole_number(cell: str) -> int | None:
    """Spreadsheets write 3 as 3.0, 3,00 or '3, and numpy.savetxt as 3.000e+00."""
    match = re.fullmatch(r"'?\+?(\d{1,9}(\.\d*)?([eE]\+?\d{1,2})?)(,0{1,2})?", cell.strip())
    return int(float(match[1])) if match and float(match[1]).is_integer() else None


def text_lines(path: str) -> Iterator[tuple[int, str]]:
    """Without empty rows and comments."""
    for number, line in enumerate(read_text(path, MOST_MIB).split("\n"), 1):
        if line.strip(DELIMITERS + ' "\xa0') and not re.match(r"\s*#(\s|$)", line):
            yield number, line


def read_table(path: str, delimited_share: float = 0.75) -> list[Line]:
    if Path(path).suffix.lower() in (".npy", ".npz"):
        return [Line(number, [str(value)]) for number, value in enumerate(_array(path), 1)]
    lines = [(number, line) for number, line in text_lines(path) if not re.fullmatch(r'"?sep=."?', line)]

    def split(delimiter: str) -> list[Line]:
        def cells(line: str) -> list[str]:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]

        return [Line(number, cells(line)) for number, line in lines]

    # Names may hold commas, so a delimiter counts only if nearly every line has it.
    present = Counter(each for _, line in lines for each in DELIMITERS if each in line)
    delimiter = next((each for each in DELIMITERS if present[each] >= max(1, delimited_share * len(lines))), "\t")
    try:
        return split(delimiter)
    except csv.Error as error:
        raise Refusal(
            f"{path} is not a table: {error}.", "Save it as CSV, with a file and its label on each line."
        ) from None


def _array(path: str) -> list[object]:
    arrays = list_arrays(path)
    named = [array for array in arrays if re.match(r"label|target|class|y$|y_", array.key or "", re.I)]
    if len(named or arrays) != 1:
        raise Refusal(f"{path} has several arrays.", "Name the one with the labels `labels`.")
    values = np.asarray((named or arrays)[0].load())
    rows = values.reshape(len(values), -1) if values.ndim and values.size else values.reshape(-1, 1)
    if rows.shape[1] > 1 and rows.dtype.kind in "biuf":  # One-hot.
        return list(rows.argmax(1).tolist())
    return list(
        (rows.astype(str) if rows.dtype.kind == "S" else rows * 1 if rows.dtype == bool else rows)[:, 0].tolist()
    )


def read_class_names(path: str) -> list[str]:
    return _names([line for _, line in text_lines(path)])


def _names(lines: list[str]) -> list[str]:
    """One name a line, perhaps after its number."""
    numbered = [re.match(r'\s*"?([0-9]{1,6})"?\s*[\s:;,]\s*(.*)', line) for line in lines]
    if len(lines) > 1 and all(numbered[1:]) and len({match[1] for match in numbered if match}) >= len(lines) - 1:
        names = {int(match[1]): match[2].strip(" \t;,\"'") for match in numbered if match}
        return [names.get(number, f"class {number}") for number in range(max(names) + 1)]
    return [line.strip(' \t;,"') for line in lines]


def embedded_class_names(model: str) -> list[str]:
    """TFLite metadata keeps label files in a zip archive at the end of the model."""
    try:
        with zipfile.ZipFile(model) as archive:
            files = [each for each in archive.infolist() if "label" in each.filename.lower() and each.file_size < 2**22]
            text = archive.read(files[0]).decode("utf-8-sig", "replace") if files else ""
    except (zipfile.BadZipFile, OSError, NotImplementedError, RuntimeError, ValueError):
        return []
    return _names([line for line in text.splitlines() if line.strip()])
