"""The functions behind `edgeproof accel`."""

import os
from pathlib import Path
from typing import Any

from edgeproof.devices.accel import dump, replay, synth
from edgeproof.devices.accel.runtime import build
from edgeproof.devices.fpga import read_board
from edgeproof.errors import Refusal
from edgeproof.planning.settings import group_plan, read_settings, require_keywords
from edgeproof.progress import Progress, no_progress
from edgeproof.schema.plan import PREPROCESSING, Plan
from edgeproof.schema.values import PathLike, Paths
from edgeproof.worker.runtimes.base import Unavailable


def accel_library(*, cc: str | None = None, fpga: bool = False) -> Path:
    """Build the delegate for `load_delegate` or, with `fpga`, its back end for a board, and return its path.

    `cc` is a compiler for another machine.
    """
    try:
        return build.board_driver(cc) if fpga else build.built(cc)
    except Unavailable as error:
        raise Refusal(str(error)) from None


def accel_sources() -> Path:
    """Return the folder that holds the engine's `rtl`, `driver` and `vivado`."""
    return build.HOME


def accel_dump(
    model: PathLike,
    *,
    out: PathLike,
    inputs: Paths | None = None,
    layers: str | None = None,
    format: str = "npz",
    rounding: str | None = None,
    samples: int = 1,
    progress: Progress | None = None,
    kinds: str | None = None,
    **preparation: Any,
) -> dump.Dump:
    """Write test vectors of a model's layers. `preparation` takes `run`'s arguments for inputs, such as `normalize`."""
    require_keywords("accel_dump", preparation, PREPROCESSING)
    plan = Plan(
        (group_plan([os.fspath(model)], read_settings({"inputs": inputs, "on": "accel:exact", **preparation})),)
    )
    return dump.dump(plan, Path(out), format, layers, kinds, rounding, samples, progress or no_progress)


def accel_replay(
    *files: PathLike,
    on: str = "accel:exact",
    timeout: float = 120,
    waveform: PathLike | None = None,
    progress: Progress | None = None,
) -> replay.Replay:
    """Run .npz or tdump files, or folders of them, on a back end of the delegate."""
    seconds = read_settings({"timeout": timeout})["timeout"]
    return replay.replay(
        [os.fspath(file) for file in files], on, seconds, Path(waveform) if waveform else None, progress or no_progress
    )


def accel_synth(*, board: PathLike, macs: int | None = None, rtl: PathLike | None = None) -> synth.Synthesis:
    """Count with yosys what the engine, or the design in the folder `rtl`, needs, and compare that with a board.

    It also finds the longest path between registers.
    """
    return synth.synthesize(macs, read_board(board), None if rtl is None else os.fspath(rtl))
