"""A runtime that is ggml or ONNX Runtime with one fault, for faults.py."""

import numpy as np

from edgeproof.worker.runtimes import ggml, ort
from edgeproof.worker.runtimes.base import Device
from edgeproof.worker.runtimes.ort import decoder

FORMATS, LIBRARY, INSTALL = ("gguf", "onnx"), "numpy", ""
DEVICES = {"cpu": Device(options={"fault": ()})}
POSITIONS = {
    "all-positions-later": lambda places: places + 1,
    "positions-slip-on": lambda places: places + (places >= 64),
    "positions-slip-back": lambda places: places - (places >= 64),
    "constant-positions": lambda places: 0 * places,
}
# These load another file than the reference does.
OTHER_FILES = ("rope-halved", "rope-tenth", "layer-zeroed")
# What a reset leaves in the cache.
LEFT = {"stale-cache": np.arange(1000, 1128), "extra-start": np.array([1])}


def probe(device):
    return "planted"


def open_decoder(spec):
    fault, honest_inputs = spec["options"]["fault"], decoder.step_inputs
    spec = spec | {"options": {}, "decoder": spec["decoder"] | {"context": spec["decoder"]["context"] + 128}}
    if fault in OTHER_FILES:
        spec["path"] = spec["path"].replace(".gguf", f".{fault}.gguf")

    def step_inputs(*arguments):
        found = honest_inputs(*arguments)
        return found | {"position_ids": POSITIONS[fault](found["position_ids"])}

    if fault in POSITIONS:
        decoder.step_inputs = step_inputs
    session = (ggml if spec["format"] == "gguf" else ort).open_decoder(spec)
    honest_reset, honest_forward = session.reset, session.forward

    def reset():
        honest_reset()
        if fault in LEFT:
            honest_forward(LEFT[fault], [len(LEFT[fault]) - 1])

    def forward(tokens, rows):
        if fault == "first-dropped" and len(tokens) > 1:
            # Its own row is right, so that only the others count.
            first = np.array(honest_forward(tokens[:1], [0]))[: int(0 in rows)]
            honest_reset()
            return np.concatenate([first, honest_forward(tokens[1:], [row - 1 for row in rows if row])])
        return honest_forward(tokens, rows)

    session.reset, session.forward = reset, forward
    return session
