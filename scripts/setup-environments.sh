#!/usr/bin/env bash
# Install conda-forge's pixi and Apptainer in .venv/environments, for the tests of those environments.
set -euo pipefail
prefix=$(cd "$(dirname "$0")/.." && pwd)/.venv/environments
if PATH=$PATH:$prefix/bin hash pixi apptainer 2>/dev/null; then exit; fi
if ! command -v micromamba >/dev/null; then
  echo "micromamba is not on PATH, so the tests that need pixi or Apptainer will be skipped." >&2
  exit
fi
micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge pixi apptainer
