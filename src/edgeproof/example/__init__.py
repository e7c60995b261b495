"""A small classifier of drawn shapes, for `demo` and `doctor`. scripts/train_demo.py makes its files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from edgeproof.example.pictures import draw_pictures

TFLITE = Path(__file__).with_name("shapes_fp32.tflite")
TFLITE_INT8 = Path(__file__).with_name("shapes_int8.tflite")
ONNX = Path(__file__).with_name("shapes_fp32.onnx")


@contextmanager
def picture_folder(count: int) -> Iterator[tuple[Path, list[int]]]:
    """A temporary folder of pictures that the model has not been trained on, and their classes."""
    pictures, labels = draw_pictures(count, seed=0)
    with tempfile.TemporaryDirectory(prefix="edgeproof-") as folder:
        for number, picture in enumerate(pictures):
            Image.fromarray(picture).save(Path(folder, f"{number}.png"))
        yield Path(folder), labels.tolist()
