#!/usr/bin/env bash
# Installs Vulkan in software: Debian's loader, and Mesa's lavapipe in .lavapipe. The tests run the GPU routes on it.
# lavapipe comes from conda-forge, because WebGPU refuses the one in Debian 12.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$PWD/.lavapipe
version=26.2.3

if ! python3 -c 'import ctypes; ctypes.CDLL("libvulkan.so.1")' 2>/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -y -qq --no-install-recommends libvulkan1
fi
if ! compgen -G "$target/conda-meta/mesa-lavapipe-$version-*" >/dev/null; then
  command -v micromamba >/dev/null || { echo "Install micromamba first." >&2; exit 1; }
  rm -rf "$target"
  micromamba create --quiet --yes --prefix "$target" --channel conda-forge "mesa-lavapipe=$version"
fi
echo "To use it: export VK_ICD_FILENAMES=$(echo "$target"/share/vulkan/icd.d/*.json)"
