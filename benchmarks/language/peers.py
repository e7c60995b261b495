"""Sets a language model's figures beside those of llama.cpp's own programs and of onnxruntime-genai.

python benchmarks/language/peers.py speed FILE.gguf        decoding, in turns with llama-bench
python benchmarks/language/peers.py speed DIR/model.onnx   the same with onnxruntime-genai, in --python
python benchmarks/language/peers.py kl FLOAT.gguf FILE.gguf ...
python benchmarks/language/peers.py itself FILE.gguf

EDGEPROOF_LLAMA_LIBRARY must name the folder that has the library and the programs of one build.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median, quantiles

sys.path.insert(0, str(Path(__file__).parents[1]))
from common import run_edgeproof

import edgeproof
from edgeproof import example

GENAI = """
import sys, time, onnxruntime_genai as og
og.disable_telemetry_events()
config = og.Config(sys.argv[1])
config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
model, rates = og.Model(config), []
for _ in range(2):
    settings = og.GeneratorParams(model)
    settings.set_search_options(max_length=162, min_length=162)
    generator = og.Generator(model, settings)
    generator.append_tokens(list(range(1000, 1128)))
    generator.generate_next_token()
    started = time.perf_counter()
    for _ in range(32):
        generator.generate_next_token()
    rates.append(32 / (time.perf_counter() - started))
print(rates[-1])
"""


def output_of(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout


def llama(program, *words):
    return output_of(Path(os.environ["EDGEPROOF_LLAMA_LIBRARY"], program), "-t", 1, "-dev", "none", *words)


def bench(files, depth, repeats):
    """Return llama-bench's tokens a second for each file: each repeat's."""
    words = ["-m", ",".join(map(str, files)), "-p", 0, "-n", 32, "-d", depth, "-r", repeats, "-fa", "on", "-o", "json"]
    return [each["samples_ts"] for each in json.loads(llama("llama-bench", *words))]


def speed(flags):
    """The peer runs before each of our sets and on the same core: a shared machine's speed changes quickly."""
    (file,), ratios = flags.files, []
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    def peer():
        if file.suffix == ".gguf":
            return bench([file], 128, 1)[0][0]
        return float(output_of(flags.python, "-c", GENAI, file.parent))

    for _ in range(flags.repeats or 3):
        theirs, route = [], "ggml:cpu" if file.suffix == ".gguf" else "ort:cpu"

        def between_sets(doing, _, theirs=theirs):
            if doing.startswith("Timing"):
                theirs.append(peer())

        with tempfile.TemporaryDirectory() as folder:
            edgeproof.run(file, on=route, check_tokens=160, runs=192, out=folder, progress=between_sets)
            blocks = [each for each in events_in(folder) if each["event"] == "block"]
        theirs.append(peer())
        for number, around in enumerate(itertools.pairwise(theirs)):
            ours = 1e9 / median(ns for each in blocks if each["set"] == number for ns in each["times_ns"])
            ratios.append(ours / fmean(around))
    low, middle, high = quantiles(ratios)
    print(f"{file}: {middle:.3f} times the peer's speed in {len(ratios)} sets (quartiles {low:.2f}-{high:.2f})")


def events_in(folder):
    return list(map(json.loads, Path(folder, "events.jsonl").read_text().splitlines()))


def peer_kl(file, words):
    """llama-perplexity exits without waiting for its log's thread, so a busy machine often loses its summary."""
    for _ in range(200):
        if found := re.search(r"Mean +KLD: +(\S+) ", llama("llama-perplexity", "-m", file, *words, "--kl-divergence")):
            return float(found[1])
    sys.exit(f"llama-perplexity printed no mean KL for {file}.")


def kl(flags):
    """llama-perplexity scores the second half of each passage, but for its last token."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["-f", example.TEXT, "-c", 128, "--kl-divergence-base", Path(folder, "logits")]
        llama("llama-perplexity", "-m", flags.files[0], *words)
        given = {"prompt_tokens": 96, "new_tokens": 32, "check_tokens": 10_000, "runs": 0}
        result = edgeproof.run(*flags.files, inputs=example.TEXT, on="ggml:cpu", out=Path(folder, "run"), **given)
        events = events_in(Path(folder, "run"))
        for row, file in enumerate(flags.files[1:], 1):
            theirs = peer_kl(file, words)
            own = (e for e in events if (e["event"], e.get("kind"), e.get("subject")) == ("forced", "overall", row))
            ours = fmean(kl for e in own for place, kl in zip(e["places"], e["kl"], strict=True) if 64 <= place < 127)
            print(f"{file}: llama-perplexity {theirs:.4g}, edgeproof {ours:.4g}: {ours / theirs:.3f}")
    print(*(f"{row.model}: {row.verdict}, {row.checks.runtime.summary}" for row in result.rows), sep="\n")


def itself(flags):
    (file,), held, ours, theirs = flags.files, 0, [], []
    for _ in range(flags.repeats or 20):
        result, _ = run_edgeproof(file, file, "--prompt-tokens", 8, "--check-tokens", 40, "--runs", 192)
        found = result["rows"][1]["speedup"]
        first, second = map(fmean, bench([file, file], 8, 3))
        held += found["low"] <= 1 <= found["high"]
        ours.append(found["value"])
        theirs.append(second / first)
        print(
            f"{found['value']:.3f} ({found['low']:.3f}-{found['high']:.3f}); llama-bench {theirs[-1]:.3f}", flush=True
        )
    print(f"{file}: the interval holds 1 in {held} of {len(ours)} runs")
    print(f"edgeproof {min(ours):.3f}-{max(ours):.3f}, llama-bench {min(theirs):.3f}-{max(theirs):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "kl", "itself"))
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has onnxruntime-genai")
    flags = parser.parse_args()
    {"speed": speed, "kl": kl, "itself": itself}[flags.what](flags)


if __name__ == "__main__":
    main()
