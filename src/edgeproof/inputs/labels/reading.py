"""Reads labels, and works out what kind they are, and so which tasks they can be for."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal, listing
from edgeproof.inputs.files import file_of, files_in
from edgeproof.inputs.labels.given import Labels
from edgeproof.inputs.labels.grids import Grid, array_grid, load_array, table_grid
from edgeproof.inputs.labels.matching import by_name, in_order, json_table
from edgeproof.inputs.labels.names import read_class_names, structured_names
from edgeproof.inputs.labels.sentences import Beside, labels_beside
from edgeproof.inputs.labels.texts import has_lists, has_tags
from edgeproof.inputs.tables import MOST_MIB, Line, read_table, whole_number
from edgeproof.notes import Note
from edgeproof.schema.plan import Checking
from edgeproof.textfile import read_text

# Labels in a folder: a subfolder for each class, or a mask or a text file for each image.

MASK_SUFFIXES = (".png", ".bmp", ".gif", ".pgm", ".tif", ".tiff")
BOX_SUFFIXES = (".txt",)
MASK_ENDING = re.compile(r"[-_.](mask|label|seg|segmentation|gt|gtfine_labeltrainids)$")


def class_folders(source: str, samples: Sequence[str]) -> list[str | None]:
    """Return the folder that each sample lies in, inside `source` or else inside the one that holds them all."""
    folders = [Path(file_of(name)).absolute().parent for name in samples]
    root = Path(source).absolute() if os.path.isdir(source) else Path(os.path.commonpath(folders))
    return [f.relative_to(root).parts[0] if f.is_relative_to(root) and f != root else None for f in folders]


def _stem(file: str) -> str:
    return unicodedata.normalize("NFKC", Path(file).stem).casefold().removesuffix("_leftimg8bit")


def files_by_sample(folder: str, samples: Sequence[str], suffixes: Collection[str]) -> list[str | None]:
    """Return the file that is named as each sample is, but for its extension and an ending such as `_mask`."""
    own, by_stem = set(map(os.path.abspath, samples)), defaultdict(list)
    for file in files_in(Path(folder)):
        if Path(file).suffix.lower() in suffixes and os.path.abspath(file) not in own:
            for stem in {_stem(file), MASK_ENDING.sub("", _stem(file))}:
                by_stem[stem].append(file)
    found = [_nearest(sample, by_stem.get(_stem(sample), [])) for sample in samples]
    owners: dict[str, str] = {}
    for sample, match in zip(samples, found, strict=True):
        if match and owners.setdefault(match, sample) != sample:
            raise Refusal(
                f"{match} could be the labels of {owners[match]} or of {sample}.",
                "Give each image a file of its own, with the same name and in the same subfolder.",
            )
    return found


def _nearest(sample: str, files: list[str]) -> str | None:
    """Return the one, among files with the same name, whose folders are most like the sample's."""
    folders = set(Path(sample).absolute().parent.parts)
    shared = [len(folders & set(Path(file).absolute().parent.parts)) for file in files]
    best = [file for file, count in zip(files, shared, strict=True) if count == max(shared)]
    if len(best) > 1:
        raise Refusal(f"The labels of {sample} could be {listing(best)}.", "Name the one folder that holds them.")
    return best[0] if best else None


HOW = "Write a file's name and its label on each line, or one label a line in the order of the samples."
CLASS_HEADING = re.compile(r"(label|class|category|target)([ _]?(id|index|idx))?", re.I)
# A larger JSON file can only be COCO's.
MOST_JSON_BYTES = 2**23
# One word or number for each sample. A recognizer's text may be either.
OF_ONE_LABEL = ("classification", "ctc", "token-classification", "regression")


def read_labels(checking: Checking, samples: Sequence[str], embedded: list[str]) -> Labels:
    """Read --labels and --label-names. `embedded` has the class names that the model itself carries."""
    source = checking.labels or ""
    labels = Labels(source, samples, names=embedded)
    if checking.label_names:
        labels.names = read_class_names(checking.label_names)
        if not labels.names:
            raise Refusal(f"{checking.label_names} holds no names.", "Write one class a line, in the model's order.")
    suffix = Path(source).suffix.lower()
    if source == "folders" or os.path.isdir(source):
        _read_folder(labels, checking.task)
    elif suffix in (".npy", ".npz"):
        _read_array(labels)
    elif source and (beside := labels_beside(source, samples)):
        _read_beside(labels, beside)
    elif suffix in (".json", ".jsonl"):
        _read_json(labels)
    elif source:
        _read_text(labels, bool(checking.label_names))
    return labels


def _read_folder(labels: Labels, task: str | None) -> None:
    source, samples = labels.source, labels.samples
    folders = class_folders(source, samples)
    if os.path.isdir(source) and (len(set(folders)) == 1 or task in ("detection", "segmentation")):
        if task != "segmentation" and any(files := files_by_sample(source, samples, BOX_SUFFIXES)):
            labels.form, labels.tasks, labels.files = "boxes", ("detection",), files
        elif any(files := files_by_sample(source, samples, MASK_SUFFIXES)):
            labels.form, labels.tasks, labels.files = "masks", ("segmentation",), files
    if labels.files:
        return
    if not any(folders):
        raise Refusal(
            f"No sample lies in a class's folder inside {source}, and no mask or text file there has a sample's name.",
            "Put each class in a folder of its own, or name each mask or YOLO file as its image is named.",
        )
    labels.form, labels.tasks, labels.written = "class folders", ("classification",), folders


def _read_beside(labels: Labels, beside: Beside) -> None:
    labels.form, labels.beside_texts, labels.tags = "a table", True, beside.tags()
    if labels.tags is not None:
        labels.tasks = ("token-classification",)
        labels.problem = Refusal(
            f"{labels.source} holds tags for words, and no class for each sample.", "Add a column `label`."
        )
        return
    labels.notes.append(Note("labels", beside.describe()))
    labels.grid = grid = beside.grid()
    if grid and not grid.given:
        raise Refusal(f"Every row of {labels.source} has an empty cell.", "Fill them in, or remove their column.")
    if grid is None or grid.given[0].size == 1:
        labels.written = beside.written()
    elif len(beside.columns) == 1 and not _is_binary(grid) and _is_integer(grid):  # Lists of classes, of one length.
        labels.written, labels.grid, grid = beside.written(), None, None
    if grid:
        _settle_grid(labels, grid)
    elif any(isinstance(row.cells[beside.columns[0]], list) for row in beside.rows if row):
        labels.tasks = ("multilabel", "classification")
    else:
        labels.tasks = ("classification", "multilabel")


def _read_json(labels: Labels) -> None:
    small = os.path.isfile(labels.source) and os.path.getsize(labels.source) < MOST_JSON_BYTES
    text = read_text(labels.source, MOST_MIB) if small else ""
    if table := json_table(text, labels.index):
        labels.form, labels.tasks = "an array", ("classification", "ctc")
        labels.written = _read_classes(labels, table, names_given=True)
    elif names := structured_names(text):
        labels.form, labels.names = "a list of names", names
    else:
        labels.form, labels.tasks = "boxes", ("detection",)


def _read_array(labels: Labels) -> None:
    values, count = load_array(labels.source), len(labels.samples)
    if len(values) != count or not values.size or values.dtype.kind not in "biufSU":
        raise Refusal(
            f"{labels.source} has the shape {list(values.shape)} and the type {values.dtype}, which are no labels "
            f"for the {count} samples.",
            "Save numbers or strings, with the sample as the first axis.",
        )
    labels.form = "an array"
    if values.dtype.kind in "SU":
        strings = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
        labels.written = [str(row[0]) for row in strings.reshape(count, -1)]
        labels.tasks = ("classification", "ctc")
        return
    labels.grid = array_grid(values)
    if not labels.grid.given:
        raise Refusal(f"Every sample in {labels.source} has a value that is not finite.", "Save numbers only.")
    if values.size == count:
        labels.written = [None if row is None else str(row.item() * 1) for row in labels.grid.rows]
    _settle_grid(labels, labels.grid)


def _settle_grid(labels: Labels, grid: Grid) -> None:
    """Infer the possible tasks from the values. Only rows that each hold one class are ever read as classes."""
    rows = grid.given
    if rows[0].ndim > 1:
        labels.tasks = ("segmentation", "regression") if _is_integer(grid) else ("regression",)
    elif rows[0].size == 1:
        labels.tasks = ("classification", "regression") if _is_integer(grid) else ("regression",)
    elif _one_class_each(grid):
        labels.tasks = ("classification", "token-classification", "regression")
    elif _is_binary(grid):
        labels.tasks = ("multilabel", "token-classification", "regression")
    else:
        labels.tasks = ("token-classification", "regression") if _is_integer(grid) else ("regression",)
    if "classification" not in labels.tasks:
        labels.problem = Refusal(
            f"{labels.source} does not give each sample one class: it looks like labels for {labels.tasks[0]}.",
            "Give a class's number or a one-hot row for each sample.",
        )


def _is_integer(grid: Grid) -> bool:
    return all(row.dtype.kind != "f" or (row == np.rint(row)).all() for row in grid.given)


def _is_binary(grid: Grid) -> bool:
    return all(((row == 0) | (row == 1)).all() for row in grid.given)


def _one_class_each(grid: Grid) -> bool:
    """Return whether the rows are one-hot, perhaps with label smoothing."""
    return all(
        row.min() >= 0 and np.count_nonzero(row == row.max()) == 1 and abs(row.sum(dtype=float) - 1) < 0.01
        for row in grid.given
    )


def _read_text(labels: Labels, names_given: bool) -> None:
    """Read labels from a text file.

    What cannot be read as classes is refused only once the model turns out to be a classifier.
    """
    table = read_table(labels.source)
    labels.form = "a table"
    with suppress(Refusal):
        labels.grid = table_grid(labels.source, table, labels.index)
    grid = labels.grid
    wide = grid and grid.given[0].size > 1 and not any(map(CLASS_HEADING.fullmatch, grid.headings))
    if grid and wide and (_is_binary(grid) or _one_class_each(grid)):
        _settle_grid(labels, grid)
        return
    labels.tasks = OF_ONE_LABEL
    try:
        labels.written = _read_classes(labels, table, names_given)
    except Refusal as refusal:
        labels.problem = refusal
    if labels.written and all(label is None or whole_number(label) is not None for label in labels.written):
        if _has_lists(labels):
            _settle_lists(labels)
    elif grid and not _is_integer(grid) and (labels.problem or grid.given[0].size == 1 or _all_numbers(labels.written)):
        _settle_grid(labels, grid)
    elif has_tags(labels.source) and not (labels.written and len(table[0].cells[0].split()) == 1):
        labels.tasks = ("token-classification",)
        labels.problem = Refusal(f"{labels.source} holds tags for words, and no class for each sample.", HOW)
    elif _has_lists(labels):
        _settle_lists(labels)
    elif not labels.written and not labels.problem:
        labels.form, labels.tasks, labels.names = "a list of names", (), read_class_names(labels.source)
    elif labels.problem or any(re.search(r"[\s,;|]", label or "") for label in labels.written if not labels.names):
        labels.tasks = (*OF_ONE_LABEL, "multilabel")


def _all_numbers(written: list[str | None]) -> bool:
    return bool(written) and all(re.fullmatch(r"[-+\d.,eE]+", label) for label in written if label)


def _has_lists(labels: Labels) -> bool:
    try:
        return has_lists(labels)
    except Refusal:
        return False


def _settle_lists(labels: Labels) -> None:
    labels.tasks = ("multilabel", "ctc", "token-classification", "regression")
    labels.problem = Refusal(f"{labels.source} gives some samples several labels.", "Keep one for each.")


def _read_classes(labels: Labels, table: list[Line], names_given: bool) -> list[str | None]:
    """Return each sample's single label, or an empty list if the file lists the classes' names."""
    path, samples = labels.source, labels.samples
    written = by_name(path, table, labels.index) or in_order(path, table, samples)
    if written is not None and not _is_list_of_classes(written, bool(labels.names), table):
        return written
    files = any(Path(sample).name in line.cells for line in table[:3] for sample in samples)
    if files or names_given or all(_all_numbers([line.cells[-1]]) for line in table[1:]):
        raise Refusal(f"{path} has {len(table)} lines, which are no labels for the {len(samples)} samples.", HOW)
    return []


def _is_list_of_classes(written: list[str | None], has_names: bool, table: list[Line]) -> bool:
    """Return whether the lines are class names that only happen to be as many as the samples.

    They are if each is a word that occurs once, and no other class names are known.
    """
    words = all(label and whole_number(label) is None for label in written) and not _all_numbers(written)
    return (
        words
        and not has_names
        and len(set(written)) == len(written) > 1
        and all(len(line.cells) == 1 for line in table)
    )
