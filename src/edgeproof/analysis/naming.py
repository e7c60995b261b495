"""Short names for a group and its variants, taken from the files' paths."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from edgeproof.formats.torch import REPOSITORY, SCRIPT

LONGEST_LABEL = 12
# A folder's name may have dots too, as resnet18.a1_in1k has.
SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,11}")
RECIPE = re.compile(r"_((?:int[48]|fp16)[a-z0-9-]{0,13})$")
FORMAT_WORDS = {".xml": "openvino", ".param": "ncnn", ".pt2": "torch"}


def bare_source(source: str) -> str:
    """Return a source without a URL's query, hash or revision."""
    return re.sub(r"[?#@][^/]*$", "", source) if re.match("hf:|https?:", source) else source


def _words(text: str) -> list[str]:
    return re.split(r"(?<=[_\-/ ])", text)


def group_name(paths: Sequence[str]) -> str:
    stems = [_stem(path) for path in paths]
    shared = ""
    for words in zip(*map(_words, stems), strict=False):
        if len({word.rstrip("_- ") for word in words}) > 1:
            break
        shared += words[0]
    return shared.rstrip("_- ") or stems[0]


def _stem(path: str) -> str:
    """Return a file's stem, with the folder's name in place of "model", which exporters call every file."""
    if repository := REPOSITORY.fullmatch(path):
        return repository["repository"].partition("/")[2]
    file = PurePath(script["file"] if (script := SCRIPT.fullmatch(path)) else bare_source(path))
    stem = file.stem if SUFFIX.fullmatch(file.suffix) else file.name or "model"
    folder = next((part for part in reversed(file.parent.parts) if part not in ("onnx", "openvino", "..", "/")), "")
    return re.sub(r"^model(?=$|_(fp|u?int|q|O)\w*$)", lambda _: folder or "model", stem)


def _format_word(path: str) -> str:
    """Return a file's suffix, or "torch" for a repository, a folder or a function."""
    suffix = PurePath(bare_source(path)).suffix
    is_file = SUFFIX.fullmatch(suffix) and not REPOSITORY.fullmatch(path)
    return FORMAT_WORDS.get(suffix, suffix[1:]) if is_file else "torch"


def variant_labels(paths: Sequence[str], precisions: Sequence[str]) -> list[str]:
    """Return a label for each variant, by the first way of naming that is short and tells them all apart."""
    if not paths:
        return []
    stems = [_stem(path) for path in paths]
    suffixes = [_format_word(path) for path in paths]
    shared = group_name(paths)
    endings = [stem.removeprefix(shared).strip("_- ") for stem in stems]
    filled = [ending or precision for ending, precision in zip(endings, precisions, strict=True)]
    with_format = [f"{ending} {suffix}".strip() for ending, suffix in zip(endings, suffixes, strict=True)]
    several = len(set(suffixes)) > 1
    # Converted files have their source's name and that of their recipe, but lie in other folders.
    names = [RECIPE.split(PurePath(bare_source(path)).stem) for path in paths]
    if several and len({name[0] for name in names}) == 1:
        labels = [" ".join([suffix, *name[1:2]]) for suffix, name in zip(suffixes, names, strict=True)]
        if len(set(labels)) == len(labels):
            return labels
    for labels in (endings, stems, with_format if several else stems, filled, list(precisions)):
        if len(set(labels)) == len(labels) and all(0 < len(label) <= LONGEST_LABEL for label in labels):
            return labels
    return ["model"] if len(paths) == 1 else [f"file {number + 1}" for number in range(len(paths))]
