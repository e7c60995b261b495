"""What feeding real data costs: the time to check 200 images, and the memory for an hour of audio.

python benchmarks/preprocessing/costs.py RESNET_FOLDER    (resnet-50 from tuning/build.py)
"""

import argparse
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from common import CORPUS, program, run_edgeproof

IMAGES, MINUTES = 200, (2, 10, 60)


def bare_seconds(model, level):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = (
        1,
        getattr(onnxruntime.GraphOptimizationLevel, level),
    )
    session, values = onnxruntime.InferenceSession(model, options), np.random.default_rng(0).random((1, 3, 224, 224))
    inputs, started = {"pixel_values": values.astype(np.float32)}, time.perf_counter()
    for _ in range(IMAGES):
        session.run(None, inputs)
    return time.perf_counter() - started


def checking(folder):
    model = folder / "model.onnx"
    bare = bare_seconds(model, "ORT_ENABLE_ALL") + bare_seconds(model, "ORT_DISABLE_ALL")
    result, seconds = run_edgeproof(model, "--inputs", folder / "inputs", "--on", "ort:cpu", "--runs", 0)
    assert result["groups"][0]["samples"] == IMAGES and result["rows"][0]["verdict"] == "pass"
    print(f"The whole command took {seconds:.1f} s, {seconds / bare:.2f} times the {bare:.1f} s of bare inferences.")


def streaming(minutes):
    """Stream a word, said again and again, through Silero VAD, and watch the memory of all the processes together."""
    with wave.open(str(CORPUS / "data/yes_1000ms.wav")) as word, tempfile.TemporaryDirectory() as folder:
        with wave.open(f"{folder}/long.wav", "wb") as recording:
            recording.setparams(word.getparams())
            frames = word.readframes(word.getnframes())
            for _ in range(round(60 * minutes)):
                recording.writeframes(frames)
        words = ["run", CORPUS / "onnx/silero_vad.onnx", "--inputs", f"{folder}/long.wav", "--on", "ort:cpu"]
        line = [program("edgeproof"), *words, "--runs", "0", "--out", f"{folder}/run"]
        command, peak, started = (
            psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
            0,
            time.time(),
        )
        while command.poll() is None:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in (command, *command.children(recursive=True))))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.05)
    print(
        f"{minutes} minutes: {peak / 1e6:.0f} MB at most, in {time.time() - started:.0f} s, exit {command.returncode}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    checking(parser.parse_args().folder)
    for length in MINUTES:
        streaming(length)


if __name__ == "__main__":
    main()
