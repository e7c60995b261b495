#!/usr/bin/env bash
# Makes .venv-old: Python 3.7 with tflite-runtime, as an old board has them. The tests run workers in it.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$PWD/.venv-old

if "$target/bin/python" -c 'import tflite_runtime' 2>/dev/null; then
  exit 0
fi
rm -rf "$target"
for python in python3.7 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.7*/bin/python; do
  if "$python" -m venv "$target" 2>/dev/null; then
    break
  fi
done
if [ ! -x "$target/bin/python" ]; then
  command -v micromamba >/dev/null || { echo "Install Python 3.7 or micromamba first." >&2; exit 1; }
  micromamba create --quiet --yes --prefix "$target" --channel conda-forge python=3.7 pip
fi
"$target/bin/python" -m pip install --quiet 'pip==24.0'
"$target/bin/python" -m pip install --quiet 'numpy==1.21.6' 'tflite-runtime==2.11.0'
