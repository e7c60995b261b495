"""The types of the arguments that other functions share with `run`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class InputSettings(TypedDict, total=False):
    """How the inputs are prepared."""

    shapes: Mapping[str, Sequence[int] | str] | None
    signature: str | None
    normalize: str | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    bgr: bool | None
    resize: str | None
    roi: Sequence[float] | None
    frames: int | str | Sequence[int | str] | None
    sample_rate: int | None
    tokenizer: PathLike | None
    preprocess: str | Callable[[Any], Any] | None
    seed: int | None


class TuneSettings(InputSettings, total=False):
    """With routes, precisions and checks."""

    on: str | Sequence[str] | None
    threads: int | str | Sequence[int] | None
    host: str | Sequence[str] | None
    host_python: str | None
    inputs: Paths | None
    precision: str | Sequence[str] | None
    calibration: Paths | None
    calibrate_generated: bool | None
    task: str | None
    limits: Mapping[str, float] | None
    outputs: str | Sequence[str] | None
    joints: Mapping[str, Sequence[int] | str] | None
    columns: str | Sequence[str] | None
    depth_scale: float | None
    metric: str | Callable[[Any, Any], Any] | None
    labels: PathLike | None
    label_names: PathLike | None
    expected: Paths | None
    require_offload: bool | None
    timeout: float | None


def texts(values: Paths | None) -> tuple[str, ...]:
    if values is None:
        return ()
    return (os.fspath(values),) if isinstance(values, str | os.PathLike) else tuple(os.fspath(each) for each in values)
