#!/usr/bin/env bash
# Has edgeproof make its converters' environments in .venv-converters, where the tests look. Needs `make install`.
set -euo pipefail
cd "$(dirname "$0")/.."

EDGEPROOF_CACHE=$PWD/.venv-converters .venv/bin/python -c '
from edgeproof.progress import no_progress
from edgeproof.variants.environments import ONNX2TF, PNNX, QUANTIZER

for environment in (QUANTIZER, ONNX2TF, PNNX):
    print(environment.python(no_progress))'
