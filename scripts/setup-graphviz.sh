#!/usr/bin/env bash
# Install Debian's Graphviz for the tests that draw graphs, unless `dot` is on PATH.
set -euo pipefail
if command -v dot >/dev/null; then exit; fi
if ! command -v apt-get >/dev/null; then
  echo "The graph tests need Graphviz's 'dot' on PATH. Install it with your package manager." >&2
  exit 1
fi
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
as_root apt-get update -qq
as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  -o DPkg::Lock::Timeout=300 graphviz
