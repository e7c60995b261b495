"""The task and the classes that a model's own files state: Ultralytics' metadata, or the hub's config.json.

Nobody asked for these files, so one that cannot be read says nothing, and is no error.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from edgeproof.checks.tasks.base import Stated
from edgeproof.errors import Refusal
from edgeproof.formats.base import format_of
from edgeproof.formats.description import Model
from edgeproof.inputs.labels.names import structured_names
from edgeproof.inputs.shipped import MOST_MIB, Shipped
from edgeproof.textfile import read_text

# Each of Ultralytics' tasks as ours, with what follows a detector's scores.
ULTRALYTICS = {
    "detect": ("detection", "nothing"),
    "segment": ("detection", "masks"),
    "pose": ("detection", "keypoints"),
    "obb": ("detection", "angles"),
    "classify": ("classification", ""),
    "semantic": ("segmentation", ""),
}
# By the ending of an architecture's name in transformers.
ARCHITECTURES = {
    r"For(Image|Sequence|Audio|Video)Classification(WithTeacher)?": "classification",
    r"ForTokenClassification": "token-classification",
    r"ForCTC": "ctc",
    r"ForObjectDetection": "detection",
    r"ForSemanticSegmentation": "segmentation",
}
PROBLEM_TYPES = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
# transformers leaves the classes out of a config.json where they are two, without names.
DEFAULT_CLASSES = 2


def statements(model: Model, shipped: Shipped) -> list[Stated]:
    """Return what each source says. What is inside the model comes first, since it cannot be another's."""
    found = [
        _ultralytics(format_of(model).metadata(model), "the model's metadata"),
        _ultralytics(_yaml(shipped), "metadata.yaml"),
    ]
    with suppress(Refusal):
        found.append(_config(shipped.config("config.json")))
    return [each for each in found if each.task or each.names]


def class_names(model: Model, shipped: Shipped) -> list[str]:
    """Return the stated names if an output is a row of as many scores. Only then is that known before a run."""
    widths = {tensor.shape[-1] for tensor in model.outputs if tensor.shape and len(tensor.shape) <= 2}
    return next(
        (list(each.names) for each in statements(model, shipped) if each.names and len(each.names) in widths), []
    )


def _yaml(shipped: Shipped) -> dict[str, str]:
    """Return the entries of metadata.yaml as text, which is how a model holds them."""
    if (file := shipped.file("metadata.yaml")) is None:
        return {}
    import yaml

    try:
        # This loader makes nothing but strings, so that a class may be called "no".
        entries = yaml.load(read_text(file, MOST_MIB), yaml.BaseLoader)
        chosen = {key: entries[key] for key in ("task", "names", "kpt_shape") if key in entries}
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in chosen.items()}
    except (Refusal, yaml.YAMLError, RecursionError, ValueError, TypeError):
        return {}


def _ultralytics(metadata: Mapping[str, str], source: str) -> Stated:
    names = structured_names(metadata.get("names", ""))
    task, extras = ULTRALYTICS.get(metadata.get("task", ""), ("", ""))
    shape = [int(each) for each in re.findall(r"\d{1,4}", metadata.get("kpt_shape", ""))]
    keypoints = (shape[0], shape[1]) if len(shape) == 2 and shape[0] and shape[1] in (2, 3) else None
    return Stated(source, task, len(names) or None, names, extras, keypoints)


def _config(config: dict[str, Any]) -> Stated:
    listed = config.get("label_names")
    names = structured_names(json.dumps(listed if isinstance(listed, list | dict) else config))
    classes = len(names) or _count(config.get("num_classes")) or _count(config.get("num_labels"))
    # transformers calls classes without names LABEL_0 and so on.
    names = [] if names[:1] == ["LABEL_0"] else names
    if "architecture" in config and "num_classes" in config:  # timm, whose taggers look the same.
        task = "classification" if _count(config["num_classes"]) else ""
        return Stated("config.json", task, _count(config["num_classes"]), names, exact=False)
    architectures = str(config.get("architectures"))
    task = next((task for ending, task in ARCHITECTURES.items() if re.search(ending + "'", architectures)), "")
    if task == "ctc":
        vocabulary, blank = _count(config.get("vocab_size")), config.get("pad_token_id")
        known = type(blank) is int and 0 <= blank < (vocabulary or 0)
        return Stated("config.json", task, vocabulary, blank=blank if known else None)
    problem = PROBLEM_TYPES.get(str(config.get("problem_type")))
    if task == "classification":
        # One score may be a regression, or a reranker's logit.
        task = problem or ("" if classes == 1 else task)
    exact = task != "classification" or problem is not None
    return Stated("config.json", task, classes or DEFAULT_CLASSES, names, exact=exact)


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
