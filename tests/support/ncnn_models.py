"""Hand-written ncnn models."""

from pathlib import Path

import numpy as np

TAGS = {"float32": 0, "float16": 0x01306B47, "int8": 0x000D4B38}


def tagged(values, dtype="float32"):
    data = np.asarray(values, dtype).tobytes()
    return TAGS[dtype].to_bytes(4, "little") + data + bytes(-len(data) % 4)


def plain(values):
    return np.asarray(values, np.float32).tobytes()


def ncnn_model(name, *layers, weights=b""):
    blobs = sum(int(layer.split()[3]) for layer in layers)
    Path(name).write_text("\n".join(["7767517", f"{len(layers)} {blobs}", *layers, ""]))
    if weights:
        Path(name).with_suffix(".bin").write_bytes(weights)
    return name


def dense(name, weights, dtype="float32"):
    rows, columns = weights.shape
    layer = f"InnerProduct dense 1 1 x y 0={rows} 2={weights.size}"
    return ncnn_model(name, f"Input x 0 1 x 0={columns}", layer, weights=tagged(weights, dtype))
