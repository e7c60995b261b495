"""Short names for a group and its variants, taken from the files' paths, and for routes."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from edgeproof.formats.torch import REPOSITORY, SCRIPT

LONGEST_LABEL, LONGEST_FALLBACK = 12, 20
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
    return _by_precision(paths, precisions, suffixes)


def _by_precision(paths: Sequence[str], precisions: Sequence[str], formats: Sequence[str]) -> list[str]:
    """Label each variant by its precision, and add what tells those of the same precision apart."""
    kinds = [precision.partition("+")[0] or "model" for precision in precisions]
    labels = list(kinds)
    for kind, count in Counter(kinds).items():
        alike = [k for k, each in enumerate(kinds) if each == kind]
        ways = ([formats[k] for k in alike], _own_words([paths[k] for k in alike], kind))
        choices = [[kind] * count, *([f"{kind} {word}".strip() for word in way] for way in ways)]
        fitting = (each for each in choices if len(set(each)) == count and max(map(len, each)) <= LONGEST_FALLBACK)
        numbered = [f"{kind} {place + 1}" for place in range(count)]
        for k, label in zip(alike, next(fitting, numbered), strict=True):
            labels[k] = label
    return labels


def _own_words(paths: Sequence[str], known: str) -> list[str]:
    """Return the words of each path that not all of them have."""
    words = [re.split(r"[\W_]+", bare_source(path)) for path in paths]
    shared = set.intersection(*map(set, words)) | {known}
    return [" ".join(word for word in each if word not in shared) for each in words]


def file_names(paths: Sequence[str]) -> list[str]:
    """Return the files' names, with their folders if two are called the same."""
    files = list(map(PurePath, paths))
    distinct = len({file.name for file in files}) == len(files)
    return [file.name if distinct else str(PurePath(*file.parts[-2:])) for file in files]


def brief_route(route: str) -> str:
    """Return a route in which each path is cut to its last part."""
    return re.sub(r"=[^,=]*[/\\](?=[^,/\\]+(,|$))", "=", route)


def brief_routes(routes: Sequence[str]) -> list[str]:
    """Return the brief routes, or the whole ones where two different routes would look the same."""
    meanings = Counter(map(brief_route, set(routes)))
    return [brief_route(route) if meanings[brief_route(route)] == 1 else route for route in routes]
