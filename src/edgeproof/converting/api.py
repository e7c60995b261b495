"""The function behind `edgeproof convert`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from edgeproof.analysis.naming import group_name
from edgeproof.converting.handover import hand_over
from edgeproof.errors import Refusal
from edgeproof.execute.group import PreparedGroup, print_link
from edgeproof.execute.run import execute
from edgeproof.planning.settings import group_plan, read_arguments, require_keywords, swept
from edgeproof.progress import Progress, no_progress
from edgeproof.results import conclude
from edgeproof.schema import store
from edgeproof.schema.plan import CONVERT_SETTINGS, Plan
from edgeproof.schema.result import Result
from edgeproof.schema.values import PathLike


def convert(
    source: PathLike,
    *,
    to: str | Sequence[str],
    out: PathLike | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Result:
    """Convert an ONNX or PyTorch source, check each file against it, and keep in `out` those that pass.

    `settings` are the arguments of `run` for routes, inputs, precisions and checks. In the result, `converted` has each
    format's files, and a passing row's `model` is its file. Nothing is timed.
    """
    require_keywords("convert", settings, CONVERT_SETTINGS)
    if not to:
        raise Refusal("`convert` needs the formats to make.", "Add such as --to tflite,ncnn,openvino.")
    given, functions = read_arguments({**settings, "to": to, "runs": 0})
    plan = group_plan([os.fspath(source)], given, group_name([os.fspath(source)]))
    if len(swept(plan.inputs.shapes)) > 1:
        raise Refusal("`convert` makes files for one shape.", "Give one --shape for each input.")
    groups: list[PreparedGroup] = []
    folder, interrupted = execute(
        Plan((replace(plan, converting=True),)),
        None if out is None else Path(out),
        functions,
        progress or no_progress,
        print_link,
        on_prepared=groups.append,
    )
    if not interrupted:
        with store.holding(folder):
            hand_over(folder, groups[0])
    return conclude(folder, interrupted)
