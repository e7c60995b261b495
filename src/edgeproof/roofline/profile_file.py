"""A device profile on disk."""

from pathlib import Path

import msgspec

from edgeproof.errors import Refusal
from edgeproof.result.device_profile import PROFILE_FILE, PROFILE_SCHEMA, DeviceProfile
from edgeproof.textfile import read_text

MOST_MIB = 16
FIX = f"Give the folder of an `edgeproof micro` run, or the {PROFILE_FILE} in it."


def read_profile(path: Path) -> DeviceProfile:
    """From the file, from its run's folder, or from the JSON of that run."""
    if path.is_dir() and not (path / PROFILE_FILE).exists():
        raise Refusal(f"{path} holds no {PROFILE_FILE}.", FIX)
    path = path / PROFILE_FILE if path.is_dir() else path
    try:
        document = msgspec.json.decode(read_text(path, MOST_MIB), type=dict)
    except Refusal as refusal:
        raise Refusal(refusal.problem, FIX) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refusal(f"{path} is not a device profile: {error}.", FIX) from None
    if isinstance(document.get("device_profile"), dict):
        document = document["device_profile"]
    schema = str(document.get("schema"))
    if not schema.startswith(PROFILE_SCHEMA.partition("/")[0]):
        raise Refusal(f"{path} is not a device profile.", FIX)
    if schema != PROFILE_SCHEMA:
        raise Refusal(f"{path} has the format {schema}, which this version cannot read.", "Upgrade edgeproof.")
    try:
        return msgspec.convert(document, DeviceProfile)
    except msgspec.ValidationError as error:
        raise Refusal(f"The profile {path} is damaged: {error}.", "Run `edgeproof micro` again.") from None
