"""Gets the networks compiled for the Edge TPU: on this machine, or from a folder that was compiled elsewhere."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from edgeproof.errors import Refusal
from edgeproof.formats.compiled import targets
from edgeproof.formats.read import read_model
from edgeproof.worker import missing

COMPILER = "edgetpu_compiler"
TARGET = targets()["Edge TPU"]
SCRIPT_NAME = "compile_for_edgetpu.sh"
SCRIPT = f"""#!/bin/sh
# One call a network: those compiled together share the chip's memory, and even small ones then stream their weights.
cd "$(dirname "$0")" || exit 1
status=0
for model in *_int8.tflite; do
    {COMPILER} "$model" || status=1
done
exit $status
"""
ELSEWHERE = (
    f"Write the networks with `edgeproof micro --export DIR`, run DIR/{SCRIPT_NAME} on x86-64 Linux with "
    f"{COMPILER}, and give that folder to --compiled."
)
NO_COMPILER = (
    f"{ELSEWHERE} Coral's apt repository has the compiler. {missing.advice('sudo apt install edgetpu-compiler')}"
)


@dataclass(frozen=True)
class Compiled:
    """The file for the device, or why there is none."""

    path: Path | None = None
    reason: str = ""


def has_source(folder: Path | None) -> bool:
    """Return whether compiled networks are available: in `folder` or, without one, from an installed compiler."""
    if folder is None:
        return shutil.which(COMPILER) is not None
    if not any(folder.glob("*_int8_edgetpu.tflite")):
        raise Refusal(f"{folder} holds no compiled network, such as relu_act_int8_edgetpu.tflite.", ELSEWHERE)
    return True


def compiled_for(plain: Path, folder: Path | None) -> Compiled:
    """Return a network's compiled file, from the user's folder or, without one, from the compiler."""
    path = (folder or plain.parent / "edgetpu") / f"{plain.stem}_edgetpu.tflite"
    if folder is None:
        try:
            TARGET.compile(plain, path)
        except ValueError as failure:
            return Compiled(reason=str(failure))
    if not path.is_file():
        return Compiled(reason="The folder of compiled networks lacks this one.")
    try:
        model = read_model(path)
    except Refusal as refusal:
        return Compiled(reason=f"{refusal.problem} Compile it again.")
    if model.compiled_for != TARGET.name:
        return Compiled(reason="The compiler mapped nothing to the Edge TPU, so a time would be the CPU's.")
    if not TARGET.was_made_from(model, read_model(plain)):
        return Compiled(reason="The compiled file was made from another network. Export and compile it again.")
    return Compiled(path)
