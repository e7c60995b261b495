"""A small classifier of drawn shapes, for `demo` and `doctor`. scripts/train_demo.py makes its files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from PIL import Image

from edgeproof.errors import Refusal
from edgeproof.example.images import draw_images
from edgeproof.worker import scratch

TFLITE = Path(__file__).with_name("shapes_fp32.tflite")
TFLITE_INT8 = Path(__file__).with_name("shapes_int8.tflite")
ONNX = Path(__file__).with_name("shapes_fp32.onnx")
NCNN = Path(__file__).with_name("shapes_fp32.ncnn.param")
CLASS_NAMES = Path(__file__).with_name("classes.txt")
# Prose of several kinds, for a language model that is given no text.
TEXT = Path(__file__).with_name("text.txt")


@contextmanager
def image_folder(count: int) -> Iterator[tuple[Path, list[int]]]:
    """Yield a temporary folder of images that the model has not been trained on, and their classes."""
    images, labels = draw_images(count, seed=0)
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(scratch.folder()))
            for number, image in enumerate(images):
                Image.fromarray(image).save(folder / f"{number}.png")
        except OSError as error:
            fix = "Free some space, or set TMPDIR to another folder."
            raise Refusal(f"Cannot write a temporary file: {error.strerror}.", fix) from None
        yield folder, labels.tolist()
