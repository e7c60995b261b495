"""Converts an ONNX file with fixed shapes to TFLite, with onnx2tf."""

import contextlib
import io
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import onnx2tf

COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def convert(model: dict[str, Any], out: str, half: bool) -> None:
    assert not half  # Its fp16 file takes fp16 inputs, so the quantizer makes ours.
    kept = [each["tensor"] for each in model["inputs"] if len(each["shape"]) > 2 and not each["is_image"]]
    source, said = Path(model["path"]), io.StringIO()
    with tempfile.TemporaryDirectory(prefix="edgeproof-") as folder:
        for file in source.parent.glob(f"{source.name}.data"):
            shutil.copy(file, folder)
        # It overwrites the file that it is given.
        copy = shutil.copyfile(source, Path(folder, "model.onnx"))
        try:
            with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said), contextlib.chdir(folder):
                onnx2tf.convert(
                    input_onnx_file_path=str(copy),
                    output_folder_path=folder,
                    keep_shape_absolutely_input_names=kept or None,
                    copy_onnx_input_output_names_to_tflite=True,
                    not_use_onnxsim=True,
                    not_use_opname_auto_generate=True,
                    verbosity="error",
                )
        except SystemExit:
            lines = COLOURS.sub("", said.getvalue()).strip().splitlines()
            raise ValueError(lines[-1] if lines else "it ended without a word") from None
        shutil.move(Path(folder, "model_float32.tflite"), out)
