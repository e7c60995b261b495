#!/usr/bin/env bash
# Installs conda-forge's llama.cpp in .llama, for the tests. It has Vulkan, but no AVX, so take no figures with it.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$PWD/.llama
build=9222

if ! compgen -G "$target/conda-meta/llama.cpp-$build-*" >/dev/null; then
  command -v micromamba >/dev/null || { echo "Install micromamba first." >&2; exit 1; }
  rm -rf "$target"
  micromamba create --quiet --yes --prefix "$target" --channel conda-forge "llama.cpp=$build=cpu_*"
fi
