"""How often `edgeproof compare` raises a false alarm, and how often it catches a planted slowdown of 30 %.

Each repeat makes three runs at the default settings, in random order: the old one, an unchanged one and a slowed one.
Each old run is held against those of the repeat half the benchmark away, so that minutes lie between them.
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import MODELS

import edgeproof

PLANTED = {"old": 0, "unchanged": 0, "slowed": 0.3}


def install_slowed_runtime(site: Path) -> None:
    info = site / "slowed-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: slowed\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[edgeproof.runtimes]\nslowed = slowed_runtime\n")
    folder = str(Path(__file__).resolve().with_name("planted"))
    sys.path += [str(site), folder]
    os.environ["PYTHONPATH"] = folder


def show(home: Path, repeats: int) -> None:
    for kind in ("unchanged", "slowed"):
        found = [
            edgeproof.compare(home / f"old-{k}", home / f"{kind}-{(k + repeats // 2) % repeats}")
            for k in range(repeats)
        ]
        rows = [each.rows[0] for each in found]
        ours, bare = [row.slowdown.value for row in rows], [row.new.p50_ms / row.old.p50_ms - 1 for row in rows]
        held = sum(row.slowdown.low <= PLANTED[kind] <= row.slowdown.high for row in rows)
        reach = median((1 + row.slowdown.value) / (1 + row.slowdown.low) - 1 for row in rows)
        print(f"{kind}: the gate failed {sum(not each.passed for each in found)} of {repeats}")
        print(f"  the interval held {PLANTED[kind]:.0%} in {held}; its median reach downwards was {reach:.1%}")
        for name, changes in (("our change", ours), ("that of the p50s", bare)):
            print(f"  {name}: median {median(changes):+.1%}, from {min(changes):+.1%} to {max(changes):+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--model", default=MODELS["vww_int8"][0], help="a .tflite file")
    parser.add_argument("--keep", metavar="DIR", help="a new folder in which to leave the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        install_slowed_runtime(Path(scratch))
        home, order = Path(options.keep or scratch), random.Random(0)
        for k in range(options.repeats):
            for kind in order.sample(list(PLANTED), len(PLANTED)):
                os.environ["SLOWED_BY"] = str(PLANTED[kind])
                (row,) = edgeproof.run(options.model, on="slowed:cpu", out=home / f"{kind}-{k}").rows
                if (row.status, row.verdict) != ("ok", "pass"):
                    sys.exit(f"A run did not pass: {row.status}, {row.verdict}, {row.notes}")
        show(home, options.repeats)


if __name__ == "__main__":
    main()
