"""How long the default `micro` takes on two CPU routes, and how far a survey's times lie from the full method's."""

import argparse
import statistics
from collections import Counter

from common import run_edgeproof

ROUTES = ("--on", "litert:cpu", "--on", "ort:cpu")
COMPARED = ("--only", "tanh_act,big_dense,simple_conv2d,depthwise_conv2d", "--depth", "3")
TARGET_SECONDS = 180


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against-thorough", action="store_true", help="compare a few networks in place of the whole")
    if parser.parse_args().against_thorough:
        survey, thorough = (run_edgeproof(*ROUTES, *COMPARED, *more, command="micro") for more in ([], ["--thorough"]))
        pairs = zip(survey[0]["rows"], thorough[0]["rows"], strict=True)
        ratios = sorted(ours["latency_ms"]["p50"] / full["latency_ms"]["p50"] for ours, full in pairs)
        print(f"Survey over full method, {len(ratios)} rows: median {statistics.median(ratios):.2f}", end=", ")
        print(f"from {ratios[0]:.2f} to {ratios[-1]:.2f}; in {survey[1]:.0f} s against {thorough[1]:.0f} s")
        return
    result, seconds = run_edgeproof(*ROUTES, command="micro")
    outcomes = Counter(row["verdict"] if row["status"] == "ok" else row["status"] for row in result["rows"])
    print(f"{len(result['groups'])} networks in {seconds:.0f} s (target: {TARGET_SECONDS}); rows: {dict(outcomes)}")


if __name__ == "__main__":
    main()
