"""Runs edgetpu_compiler, and says what it would make of a file."""

import subprocess
import tempfile
from pathlib import Path

from edgeproof.checks.placement import share
from edgeproof.devices.edgetpu.rules import predict
from edgeproof.errors import listing
from edgeproof.formats.description import Model
from edgeproof.schema import store

COMPILER = "edgetpu_compiler"
# Its own limit is 180 s.
COMPILER_SECONDS = 240


def outlook(model: Model) -> list[str]:
    found, name = predict(model), Path(model.path).name
    assert found.placement is not None
    taken = f"{found.placement.ops_on_device} of its {found.placement.ops} operators"
    macs = "" if found.placement.mac_share is None else f", with {share(found.placement.mac_share)} of the MACs"
    sentences = [f"By prediction, the Edge TPU takes of {name} {taken}{macs}."]
    if found.refused:
        left = listing(dict.fromkeys(each.type for each in found.refused))
        sentences.append(f"The CPU keeps {left}; `edgeproof inspect {name} --for edgetpu` says why.")
    return sentences + [note.message for note in found.notes if note not in model.notes]


def compile_alone(plain: Path, target: Path) -> None:
    """Write the compiled file and its log. Models that are compiled together would share the chip's memory."""
    with store.writing(target.parent):
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            try:
                done = subprocess.run(
                    [COMPILER, "-o", scratch, str(plain)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    timeout=COMPILER_SECONDS,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                raise ValueError(f"{COMPILER} did not finish in {COMPILER_SECONDS} s.") from None
            except OSError as error:
                raise ValueError(f"{COMPILER} cannot be started: {error.strerror}.") from None
            if done.returncode or not Path(scratch, target.name).is_file():
                raise ValueError(f"{COMPILER} failed: " + " ".join(done.stdout.decode(errors="replace").split())[-300:])
            for made in Path(scratch).iterdir():
                made.replace(target.parent / made.name)
