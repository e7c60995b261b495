"""Memory and time for 10,000 pictures against 1,000, the time to read three frames of a long video, and how soon
oversized inputs are refused."""

import struct
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

import av
import numpy as np
import psutil
from common import CORPUS, program
from PIL import Image

from edgeproof.inputs.video import VideoFile
from edgeproof.schema.values import Position

MODELS = [CORPUS / "tflite/vww_fp32.tflite", CORPUS / "tflite/vww_int8.tflite"]
IMAGE_COUNTS, VIDEO_MINUTES = (1_000, 10_000), 60


def watched(*words: object) -> tuple[int, float, float, float]:
    """The exit code, the seconds, and the peak MB of the command itself and of all its processes together."""
    started, own, together = time.perf_counter(), 0, 0
    command = psutil.Popen(
        [program("edgeproof"), *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while command.poll() is None:
        try:
            sizes = [each.memory_info().rss for each in (command, *command.children(recursive=True))]
            own, together = max(own, sizes[0]), max(together, sum(sizes))
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.02)
    return command.returncode, time.perf_counter() - started, own / 1e6, together / 1e6


def pictures(scratch: Path) -> None:
    photos = [Image.open(file).convert("RGB") for file in sorted((CORPUS / "images").iterdir())]
    rng, figures = np.random.default_rng(0), []
    for count in IMAGE_COUNTS:
        folder = scratch / str(count)
        folder.mkdir()
        for number in range(count):
            photo = photos[number % len(photos)]
            x, y = (int(rng.integers(side - 200)) for side in photo.size)
            photo.crop((x, y, x + 200, y + 200)).save(folder / f"{number}.jpg")
        _, *found = watched("run", *MODELS, "--inputs", folder, "--runs", 2, "--out", scratch / f"run{count}")
        print(f"{count:,} pictures: {found[0]:.1f} s, {found[1]:.0f} MB, {found[2]:.0f} MB with its workers")
        figures.append(found)
    print("ratios: time {:.1f}, memory {:.2f}, memory with workers {:.2f}".format(*np.divide(figures[1], figures[0])))


def video(scratch: Path) -> None:
    """The corpus clip, repeated without encoding it again."""
    file, offset = scratch / "long.mp4", 0
    with av.open(file, "w") as long:
        track, track_tick = None, 0
        while offset * track_tick < VIDEO_MINUTES * 60:
            with av.open(CORPUS / "video/one-by-one-person-detection.mp4") as clip:
                source = clip.streams.video[0]
                track, track_tick = track or long.add_stream_from_template(source), source.time_base
                for packet in (each for each in clip.demux(source) if each.dts is not None):
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, track
                    long.mux(packet)
                offset += source.duration
    started = time.perf_counter()
    frames = VideoFile(str(file), tuple(Position(share, "percent") for share in (20, 50, 80)))
    for index in range(frames.count):
        frames.read(index)
    sought = time.perf_counter() - started
    print(f"three frames of {float(offset * track_tick) / 60:.0f} minutes of video: {sought:.2f} s")


def oversized(scratch: Path) -> None:
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    chunks = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (header, b"IDAT", b"IEND")]
    (scratch / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    np.lib.format.open_memmap(scratch / "huge.npy", "w+", np.float32, (1, 1, 40_000, 40_000))
    (scratch / "huge.toml").write_text("# filler\n" * 10**7)
    for name, words in {
        "a picture of 3.6 billion pixels": [MODELS[0], "--inputs", scratch / "huge.png"],
        "a sample of 6.4 GB": [CORPUS.parent / "cases/08_dynamic.onnx", "--inputs", scratch / "huge.npy"],
        "a plan of 90 MB": [scratch / "huge.toml"],
    }.items():
        code, seconds, memory, _ = watched("run", *words)
        print(f"{name}: exit code {code} after {seconds:.1f} s, with {memory:.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        for part in (oversized, video, pictures):
            part(Path(temporary))


if __name__ == "__main__":
    main()
