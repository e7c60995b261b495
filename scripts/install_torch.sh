#!/usr/bin/env bash
# Makes .venv-torch, which stands for a user's own environment with PyTorch. The tests run PyTorch sources in it.
# It has no ONNX Runtime, as a user's may not, and no torchvision, which would bring a CUDA build of several GB.
set -euo pipefail
cd "$(dirname "$0")/.."
target=${1:-$PWD/.venv-torch}

[ -x "$target/bin/python" ] || python3 -m venv "$target"
# pip prefers the build 2.13.0+cpu, where one of its indexes has that.
"$target/bin/python" -m pip install --quiet torch==2.13.0 transformers==5.27.1 onnx==1.24.0 onnxscript==0.7.2 pillow
"$target/bin/python" -m pip install --quiet --no-deps timm==1.0.32
