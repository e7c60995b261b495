"""Plants faults in a language model's runtime, and prints the verdict on each.

python benchmarks/language/faults.py FILE ...

Faults of positions need an ONNX file with position_ids, and those of weights a GGUF file.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import gguf
import planted

sys.path.insert(0, str(Path(__file__).parents[1]))
from common import run_edgeproof


def spoil(source, fault):
    """Write a GGUF file's faulty twin, and return whether the fault applies to it."""
    reader = gguf.GGUFReader(shutil.copyfile(source, source.with_suffix(f".{fault}.gguf")), "r+")
    architecture = reader.fields["general.architecture"].contents()
    if fault == "layer-zeroed":
        layer = reader.fields[f"{architecture}.block_count"].contents() // 2
        for tensor in reader.tensors:
            if tensor.name.startswith((f"blk.{layer}.attn_output", f"blk.{layer}.ffn_down")):
                tensor.data[...] = 0
    elif base := reader.fields.get(f"{architecture}.rope.freq_base"):
        base.parts[-1][0] /= 2 if fault == "rope-halved" else 10
    return fault == "layer-zeroed" or bool(base)


def main():
    for given in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            (info := Path(folder, "planted-1.dist-info")).mkdir()
            (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
            (info / "entry_points.txt").write_text("[edgeproof.runtimes]\nplanted = planted\n")
            os.environ["PYTHONPATH"] = os.pathsep.join([folder, str(Path(__file__).parent.absolute())])
            file, faults = given, list(planted.POSITIONS)
            if given.suffix == ".gguf":
                file = Path(shutil.copy(given, folder))
                faults = [*planted.LEFT, "first-dropped", *(each for each in planted.OTHER_FILES if spoil(file, each))]
            routes = [f"--on=planted:cpu,fault={fault}" for fault in ("none", *faults)]
            result, _ = run_edgeproof(file, *routes, "--runs", 0, "--check-tokens", 320)
        for fault, row in zip(("none", *faults), result["rows"], strict=True):
            runtime = row["checks"]["runtime"]
            print(given.name, fault, row["verdict"], runtime["summary"] if runtime else row["notes"][0], flush=True)


if __name__ == "__main__":
    main()
