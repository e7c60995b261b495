"""What goes to a Dask worker and what comes back. Both are plain data, sent as MessagePack."""

import re
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from edgeproof.plan import Plan

# Stands for the job's copy of the user's file system, in front of each absolute path.
ROOT = "/<root>"
MOST_RESULT_BYTES = 2**30
RUN_FILE = re.compile(r"record\.json|events\.jsonl|outputs/[0-9]{1,9}\.npz|pictures/[0-9]{1,9}-[0-9]{1,12}\.jpg")

# Files by their absolute paths on the user's machine. A path is bytes, since it need not be valid text.
Parcel = dict[bytes, bytes]


class Job(Struct, frozen=True):
    plan: Plan
    # The user's working folder, and others that must exist.
    directory: str
    folders: list[str]
    # Samples that are another sample under a second name.
    links: dict[bytes, bytes]
    # By the path of a downloaded file, its source.
    sources: dict[str, str]


class Outcome(Struct, frozen=True):
    """Either a problem, or the files of a run's folder."""

    problem: str = ""
    files: dict[str, bytes] = {}
    # By its path in the record, each variant that was made there: the model first, then its weights.
    made: dict[str, dict[str, bytes]] = {}


def renamed(document: bytes, names: Mapping[str, str]) -> bytes:
    """JSON with other paths, wherever they stand: messages have them too."""
    for old in sorted(names, key=len, reverse=True):
        document = document.replace(msgspec.json.encode(old)[1:-1], msgspec.json.encode(names[old])[1:-1])
    return document
